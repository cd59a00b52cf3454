"""A captioner that either writes a word or points at a region and names it, as in Neural Baby Talk."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn

from fedaim.aimnet.blocks import zeroed
from fedaim.aimnet.shared import SharedEncoder
from fedaim.data.object_names import names_of
from fedaim.eval.results import Pointer
from fedaim.features.batches import Groups
from fedaim.features.regions import BOX, CONFIDENCE, LABEL, overlap_ratios
from fedaim.features.seen import Seen
from fedaim.models.abilities import Explanation
from fedaim.models.captioning.captioner import Captioner, RegionAttention
from fedaim.models.captioning.nbt import NbtDecoder
from fedaim.models.encoded import Encoded
from fedaim.models.spec import ModelSpec
from fedaim.models.texts import pad_texts
from fedaim.models.vocabulary import PAD

MIN_CONFIDENCE, MIN_OVERLAP = 0.5, 0.5  # for a region to be what a caption's word means
NEVER = -1e4  # a logit; -inf would make a region with no name NaN


class Choices(NamedTuple):
    """Log-probabilities for each image and position."""

    written: Tensor  # (B, T, V): the sentinel, and then this word
    region: Tensor  # (B, T, 36)
    name: Tensor  # (B, T, 36, names), given the region
    number: Tensor  # (B, T, 36, 2): singular and plural, given the region


class PointingCaptioner(Captioner):
    forms: Tensor
    fits: Tensor
    word_forms: Tensor

    def __init__(self, spec: ModelSpec, shared: SharedEncoder, decoder: NbtDecoder) -> None:
        super().__init__(spec, shared, decoder)
        width, labels = spec.settings.width, spec.labels or []
        self.pointer, self.sentinel = RegionAttention(width), nn.Linear(2 * width, 1)
        self.name_of_state, self.name_of_region = (zeroed(nn.Linear(width, width)) for _ in range(2))
        self.number_of_state, self.number_of_region = (zeroed(nn.Linear(width, 2)) for _ in range(2))
        # Each name's singular and plural in the vocabulary; PAD where the site has no such word.
        forms = torch.tensor([[self.vocabulary.find(word) or PAD for word in name] for name in spec.object_names])
        # Which names suit each label. The last row is for regions without one, which any name suits.
        fits = [[name in names_of(label) for name in spec.object_names] for label in labels]
        places = {word: place for place, word in enumerate(forms.flatten().tolist()) if word != PAD}
        word_forms = torch.tensor([places.get(word, -1) for word in range(len(self.vocabulary))])
        self.register_buffer("forms", forms, persistent=False)
        self.register_buffer("fits", torch.tensor([*fits, [not labels] * len(forms)]), persistent=False)
        self.register_buffer("word_forms", word_forms, persistent=False)  # 2 x name + is plural, or -1

    def _fitting_names(self, encoded: Encoded) -> Tensor:
        assert encoded.regions is not None
        return self.fits[encoded.regions[..., LABEL].long()]  # (B, 36, names)

    def _choices(self, joined: Tensor, encoded: Encoded) -> Choices:
        hidden, memory, fits = joined.chunk(2, dim=-1)[0], encoded.memory, self._fitting_names(encoded)
        at_regions = self.pointer(self.pointer.region_key(memory), hidden).masked_fill(~fits.any(-1)[:, None], NEVER)
        where = torch.cat([at_regions, self.sentinel(joined) + 4], dim=-1).float().log_softmax(-1)
        rows = self.forms.masked_fill(self.forms == PAD, len(self.vocabulary)).amin(1)  # the commoner form
        vectors = encoded.word_vectors[rows].T
        of_state = (hidden + self.name_of_state(hidden)) @ vectors + self.word_bias[rows]
        of_region = (self.name_of_region(memory) @ vectors).masked_fill(~fits, NEVER)
        number = self.number_of_state(hidden)[:, :, None] + self.number_of_region(memory)[:, None]
        return Choices(
            super().log_probs(hidden, encoded) + where[..., -1:],
            where[..., :-1],
            (of_state[:, :, None] + of_region[:, None]).float().log_softmax(-1),
            number.float().log_softmax(-1),
        )

    def log_probs(self, hidden: Tensor, encoded: Encoded) -> Tensor:
        """A word's chance is that of writing it, plus that of pointing at any region and so naming it."""
        choices = self._choices(hidden, encoded)
        with torch.autocast(hidden.device.type, enabled=False):
            named = choices.name.exp().mT @ (choices.region[..., None] + choices.number).exp()  # (B, T, names, 2)
        return choices.written.exp().index_add(-1, self.forms.flatten(), named.flatten(2)).clamp(min=1e-30).log()

    def _ways(self, hidden: Tensor, targets: Tensor, encoded: Encoded) -> tuple[Tensor, Tensor]:
        """The log-probability of writing each target, (B, T), and of reaching it by each region, (B, T, 36)."""
        choices, forms = self._choices(hidden, encoded), self.word_forms[targets]
        index = forms.clamp(min=0)[..., None, None].expand(*choices.region.shape, 1)
        pointed = choices.region + (choices.name.gather(-1, index // 2) + choices.number.gather(-1, index % 2))[..., 0]
        return choices.written.gather(-1, targets[..., None])[..., 0], pointed.masked_fill(forms[..., None] < 0, NEVER)

    def word_loss(self, hidden: Tensor, targets: Tensor, encoded: Encoded, groups: Groups) -> Tensor:
        """A word that names a region must be pointed at; any other must be written."""
        written, pointed = self._ways(hidden, targets, encoded)
        forms, meant = self.word_forms[targets], self._meant(encoded, groups)
        rows = torch.arange(len(targets), device=targets.device)[:, None]
        meant = meant.mT[rows, forms.clamp(min=0) // 2] & (forms >= 0)[..., None]  # (B, T, 36)
        likelihood = torch.where(meant.any(-1), pointed.masked_fill(~meant, NEVER).logsumexp(-1), written)
        return -likelihood[targets != PAD].mean()

    def _meant(self, encoded: Encoded, groups: Groups) -> Tensor:
        """(B, 36, names): which regions a name may mean, by the image's true boxes if it has any."""
        assert encoded.regions is not None
        fits = self._fitting_names(encoded)
        meant = fits & ((encoded.regions[..., CONFIDENCE] >= MIN_CONFIDENCE) & bool(self.spec.labels))[..., None]
        for image, group in enumerate(groups):
            if objects := group[0].objects:
                boxes = encoded.regions[image, :, BOX]
                close = overlap_ratios(boxes, boxes.new_tensor([o.box for o in objects])) >= MIN_OVERLAP
                named = [[name in names_of(o.category) for name in self.spec.object_names] for o in objects]
                meant[image] = fits[image] & (close[..., None] & close.new_tensor(named)).any(1)
        return meant

    def explain(self, seen: Seen, predictions: Sequence[str]) -> list[Explanation]:
        pairs = zip(self.noticed(seen), self.pointers(seen, predictions), strict=True)
        return [Explanation(concepts, pointers) for concepts, pointers in pairs]

    def pointers(self, seen: Seen, captions: Sequence[str]) -> list[list[Pointer]]:
        """The words of each caption that were likelier pointed at than written, with their boxes."""
        encoded = self.encode(seen)
        ids = pad_texts([[self.bracket(caption)] for caption in captions], seen.device)
        written, pointed = self._ways(self.follow(ids, encoded), ids[:, 0, 1:], encoded)
        found: list[list[Pointer]] = [[] for _ in captions]
        for image, position in (pointed.logsumexp(-1) > written).nonzero().tolist():
            left, top, right, bottom = seen.middle_frame()[image, 1 + pointed[image, position].argmax(), BOX].tolist()
            word = self.vocabulary.words[ids[image, 0, 1 + position]]
            found[image].append(Pointer(word=word, box=(left, top, right, bottom)))
        return found
