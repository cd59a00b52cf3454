"""A captioning site's model: aimNet, a decoder, and an output layer tied to the word embedding."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from fedaim.aimnet.blocks import zeroed
from fedaim.aimnet.shared import SharedEncoder
from fedaim.data.samples import Sample
from fedaim.features.batches import Groups
from fedaim.models.captioning.beam_search import State, Step, beam_search
from fedaim.models.captioning.likelihood import with_likelihoods
from fedaim.models.captioning.prefixes import Prefixes
from fedaim.models.captioning.transformer import TransformerDecoder
from fedaim.models.encoded import Encoded
from fedaim.models.on_aimnet import AimNetModel
from fedaim.models.reader import home_parameter, joined, rows_apart
from fedaim.models.spec import ModelSpec
from fedaim.models.texts import CAPTIONS_PER_STEP, pad_texts, some_of
from fedaim.models.vocabulary import END, PAD, START, UNKNOWN

LIFT = 1.0


class Captioner(AimNetModel):
    captions_per_step = CAPTIONS_PER_STEP

    def __init__(self, spec: ModelSpec, shared: SharedEncoder, decoder: Any, width: int | None = None) -> None:
        """`width` is that of the decoder's output, if it is not aimNet's."""
        super().__init__(spec, shared)
        self.decoder = decoder
        self.word_bias = nn.Parameter(torch.zeros(len(self.vocabulary) - spec.home_words))
        self.home_word_bias = home_parameter(spec.home_words)
        self.add_module("trust", zeroed(nn.Linear(width or spec.settings.width, 1)))

    @property
    def evidence_gate(self) -> nn.Module:
        """How far a word leans on the concept scores: much for a noun, not for "the". Files call it "trust"."""
        return self.get_submodule("trust")

    @torch.no_grad()
    def start_from_frequencies(self, captions: Iterable[str]) -> None:
        ids = torch.tensor([word for caption in captions for word in self.bracket(caption)[1:]])
        self.word_bias.copy_(ids.bincount(minlength=len(self.vocabulary)).log1p())

    def row_names(self) -> dict[str, Sequence[str]]:
        return super().row_names() | rows_apart("word_bias", self.vocabulary.words, self.spec.home_words)

    def describing_text(self, sample: Sample) -> str:
        return " ".join(sample.references)

    def read(self, ids: Tensor, encoded: Encoded) -> Tensor:
        """Words as the decoder takes them."""
        return encoded.embed(ids)

    def output_vectors(self, encoded: Encoded) -> Tensor:
        return encoded.word_vectors[: len(self.vocabulary)]

    def log_probs(self, hidden: Tensor, encoded: Encoded) -> Tensor:
        """(B, positions, width) > (B, positions, V)"""
        logits = F.linear(hidden, self.output_vectors(encoded), joined(self.word_bias, self.home_word_bias))
        if encoded.evidence is not None:
            evidence = encoded.evidence[:, None, self.row_concepts[: len(self.vocabulary)]]
            logits = logits.baddbmm_((0.5 + self.evidence_gate(hidden)).to(logits.dtype), evidence.to(logits.dtype))
        return logits.float().log_softmax(-1)

    def follow(self, ids: Tensor, encoded: Encoded) -> Tensor:
        """ids (B, texts, 1 + T), from START on > the decoder's output before each word, (B, texts x T, width)"""
        image, words = self.decoder.prepare(encoded.memory), self.read(ids[..., :-1], encoded)
        return self.decoder(image, words, ())[0].flatten(1, 2)

    def decoder_loss(self, encoded: Encoded, groups: Groups) -> Tensor:
        captions = [some_of(group[0].references, self.captions_per_step) for group in groups]
        ids = pad_texts([[self.bracket(text) for text in texts] for texts in captions], encoded.memory.device)
        if isinstance(self.decoder, TransformerDecoder):
            return self._loss_by_prefix(ids, encoded)
        # The output layer costs the most, so move each image's real words to the front and drop the rest.
        targets = ids[..., 1:].flatten(1)
        real = (targets == PAD).argsort(dim=1, stable=True)[:, : int((targets != PAD).sum(1).max())]
        hidden = self.follow(ids, encoded)
        hidden = hidden.gather(1, real[..., None].expand(-1, -1, hidden.shape[-1]))
        return self.word_loss(hidden, targets.gather(1, real), encoded, groups)

    def _loss_by_prefix(self, ids: Tensor, encoded: Encoded) -> Tensor:
        prefixes, targets = Prefixes(ids), ids[..., 1:]
        image, words = self.decoder.prepare(encoded.memory), self.read(ids[..., :-1], encoded)
        hidden, _ = self.decoder.packed(image, words, prefixes)
        evidence = None if encoded.evidence is None else encoded.evidence[prefixes.images]
        log_probs = self.log_probs(hidden[:, None], replace(encoded, evidence=evidence))
        return -log_probs.flatten().gather(0, (prefixes.rows * log_probs.shape[-1] + targets)[targets != PAD]).mean()

    def word_loss(self, hidden: Tensor, targets: Tensor, encoded: Encoded, groups: Groups) -> Tensor:
        return F.nll_loss(self.log_probs(hidden, encoded).flatten(0, 1), targets.flatten(), ignore_index=PAD)

    def bracket(self, caption: str) -> list[int]:
        """A caption cut short has no END."""
        return [START, *self.vocabulary.encode(caption), END][: self.spec.max_length + 2]

    def _lifts(self, encoded: Encoded) -> Tensor | None:
        """(B, V): how much likelier the concept map finds each word for this image than for the usual one."""
        if (concept_map := self.trusted_map) is None:
            return None
        columns = concept_map.columns
        by_entry = encoded.images.new_zeros(len(encoded.images), len(concept_map.uses) + 1)
        by_entry[:, columns] = self.listed.predict(concept_map, encoded.images) - concept_map.uses[columns].log()
        return LIFT * self.map_weight * by_entry[:, self._word_entries]

    @cached_property
    def _word_entries(self) -> list[int]:
        return [-1 if (entry := self.listed.entry_of(word)) is None else entry for word in self.vocabulary.words]

    def search(self, encoded: Encoded, beams: int) -> Tensor:
        """(B, beams, 1 + T) ids, the best caption first."""
        prepared, device = self.decoder.prepare(encoded.memory), encoded.memory.device
        never = torch.tensor([END, PAD, START, UNKNOWN], device=device)

        lifts = self._lifts(encoded)

        def step_for(images: Tensor) -> Step:
            some, image = encoded.of(images), tuple(part.index_select(0, images) for part in prepared)

            def step(last: Tensor, state: State, is_first: bool) -> tuple[Tensor, State]:
                hidden, state = self.decoder(image, self.read(last, some)[:, :, None], state)
                log_probs = self.log_probs(hidden[:, :, 0], some)
                if lifts is not None:
                    log_probs = (log_probs + lifts[images, None]).log_softmax(-1)
                return log_probs.index_fill_(-1, never if is_first else never[1:], -torch.inf), state

            return self.advice.on_words(step, some, self.row_concepts[: len(self.vocabulary)]) if self.advice else step

        return beam_search(step_for, torch.arange(len(encoded.memory), device=device), beams, self.spec.max_length + 1)

    def predict(self, features: Tensor, groups: Groups, quick: bool = False) -> list[str]:
        ids = self.search(self.encode(features), 1 if quick else self.spec.beam_size)
        return [self.vocabulary.decode(row) for row in ids[:, 0].tolist()]

    def rank(self, features: Tensor, groups: Groups, top: int) -> list[dict[str, float]]:
        return with_likelihoods(self, features, self.predict(features, groups))
