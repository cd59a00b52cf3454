"""aimNet's way into a vision-language model. It starts with no effect, so the model starts as it was downloaded."""

import math
from collections.abc import Mapping, Sequence

from torch import Tensor, nn
from torch.nn import functional as F

from fedaim.aimnet.blocks import zeroed
from fedaim.features.batches import Groups
from fedaim.models.aimnet_input import AimNetInput
from fedaim.models.encoded import Encoded
from fedaim.models.vqa.answerer import MatchingAnswerer
from fedaim.settings.model import REGION_GRID

PROPOSAL_WEIGHTS = (0.0, 0.25, 0.5, 0.75, 0.9)  # a site picks one on its validation split
PROPOSALS = 20


class ImageReader(AimNetInput):
    decodes_concepts = False
    image_noise = 1.0


class Bridge(nn.Module):
    """It corrects the model's image tokens. For questions it also proposes answers, as the matching decoder does.

    The tokens learn only through the language model, whose steps are slow. The proposals learn without it, in many
    quick steps, and so carry most of what a small specialist site can teach.
    """

    proposal_weight: Tensor

    def __init__(self, reader: AimNetInput, width: int) -> None:
        """`width` is the language model's."""
        super().__init__()
        self.reader = reader
        reader.embedding.requires_grad_(False)
        self.tokens = zeroed(nn.Linear(reader.spec.settings.width, width))
        self.register_buffer("proposal_weight", self.tokens.bias.new_zeros(()))

    @property
    def answerer(self) -> MatchingAnswerer | None:
        return self.reader if isinstance(self.reader, MatchingAnswerer) else None

    def correction(self, encoded: Encoded, count: int) -> Tensor:
        """(B, count, width) to add to the model's own image tokens, each from the regions at its place."""
        side, memory = math.isqrt(count), encoded.memory
        if side * side != count:
            return self.tokens(memory.mean(1, keepdim=True))
        grid = F.interpolate(memory.mT.unflatten(2, (REGION_GRID, REGION_GRID)), (side, side), mode="bilinear")
        return self.tokens(grid.flatten(2).mT)

    def with_proposals(
        self, encoded: Encoded, groups: Groups, chances: Sequence[Mapping[str, float]]
    ) -> list[dict[str, float]]:
        """For each question: a weighted mean of the language model's chances and the answerer's."""
        assert self.answerer
        weight, answers = float(self.proposal_weight), self.answerer.spec.answers
        logits = self.answerer.log_probs(encoded, [[sample.question for sample in group] for group in groups])
        values, places = (part.tolist() for part in logits.softmax(-1).topk(min(PROPOSALS, len(answers))))
        mixed = [{answer: (1 - weight) * chance for answer, chance in own.items()} for own in chances]
        for found, row, columns in zip(mixed, values, places, strict=True):
            for chance, column in zip(row, columns, strict=True):
                found[answers[column]] = found.get(answers[column], 0) + weight * chance
        return mixed
