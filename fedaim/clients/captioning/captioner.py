"""A captioning site's model: aimNet, a decoder, and an output layer tied to the word embedding."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from fedaim.aimnet.blocks import zeroed
from fedaim.aimnet.shared import SharedEncoder
from fedaim.clients.captioning.beam_search import State, beam_search
from fedaim.clients.captioning.spatial import SpatialDecoder
from fedaim.clients.captioning.transformer import TransformerDecoder
from fedaim.clients.site_model import Encoded, Groups, ModelSpec, SiteModel, pad_texts, some_of
from fedaim.clients.vocabulary import END, PAD, START, UNKNOWN
from fedaim.data.samples import Sample

DECODERS: dict[str, type[SpatialDecoder | TransformerDecoder]] = {
    "spatial": SpatialDecoder,
    "transformer": TransformerDecoder,
}
CAPTIONS_PER_STEP = 5  # of one image


class Captioner(SiteModel):
    word_concepts: Tensor

    def __init__(self, spec: ModelSpec, shared: SharedEncoder) -> None:
        super().__init__(spec, shared)
        self.decoder = DECODERS[spec.decoder](spec.settings)
        self.word_bias = nn.Parameter(torch.zeros(len(self.vocabulary)))
        # How much the next word should lean on the concept scores: much for a noun, not for "the".
        self.trust = zeroed(nn.Linear(spec.settings.width, 1))
        self.register_buffer("word_concepts", self.concepts_of(self.vocabulary.words), persistent=False)

    def describing_text(self, sample: Sample) -> str:
        return " ".join(sample.references)

    def logits(self, hidden: Tensor, encoded: Encoded) -> Tensor:
        """(B, positions, width) > (B, positions, V)"""
        logits = F.linear(hidden, self.embedding.weight[: len(self.vocabulary)], self.word_bias)
        if encoded.evidence is None:
            return logits
        evidence = encoded.evidence[:, None, self.word_concepts]
        return logits.baddbmm_((0.5 + self.trust(hidden)).to(logits.dtype), evidence.to(logits.dtype))

    def decoder_loss(self, encoded: Encoded, groups: Groups) -> Tensor:
        captions = [some_of(group[0].references, CAPTIONS_PER_STEP) for group in groups]
        ids = pad_texts([[self._bracket(text) for text in texts] for texts in captions], encoded.memory.device)
        hidden, _ = self.decoder(self.decoder.prepare(encoded.memory), self.embed(ids[..., :-1]))
        # The output layer costs the most, so move each image's real words to the front and drop the rest.
        targets = ids[..., 1:].flatten(1)
        real = (targets == PAD).argsort(dim=1, stable=True)[:, : int((targets != PAD).sum(1).max())]
        rows = torch.arange(len(ids), device=ids.device)[:, None]
        logits = self.logits(hidden.flatten(1, 2)[rows, real], encoded)
        return F.cross_entropy(logits.flatten(0, 1).float(), targets[rows, real].flatten(), ignore_index=PAD)

    def _bracket(self, caption: str) -> list[int]:
        """A caption cut short has no END."""
        return [START, *self.vocabulary.encode(caption), END][: self.spec.max_length + 2]

    def predict(self, features: Tensor, groups: Groups, quick: bool = False) -> list[str]:
        encoded = self.encode(features)
        image = self.decoder.prepare(encoded.memory)

        def step(last: Tensor, state: State) -> tuple[Tensor, State]:
            is_first = not state
            hidden, state = self.decoder(image, self.embed(last)[:, :, None], state)
            log_probs = self.logits(hidden[:, :, 0], encoded).float().log_softmax(-1)
            log_probs[..., [PAD, START, UNKNOWN, *([END] if is_first else [])]] = -torch.inf
            return log_probs, state

        beams = 1 if quick else self.spec.beam_size
        ids = beam_search(step, len(features), beams, self.spec.max_length + 1, features.device)
        return [self.vocabulary.decode(row) for row in ids.tolist()]
