"""The default captioner, from top to bottom. The paper's captioners are built on its first two parts.

1. An LSTM reads the words so far, and attends to aimNet's 36 regions.
2. `Captioner` scores the next word by its vector, trains on likelihood and searches. The concept map sways the search.
3. `SubwordCaptioner` writes in public subwords, so that its decoder has no weight for any word and can be shared.
"""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from fedaim.aimnet.blocks import zeroed
from fedaim.aimnet.concepts import projected, seeded_vectors
from fedaim.aimnet.dropout import Dropout, heavy_dropout
from fedaim.aimnet.shared import SharedEncoder
from fedaim.data.samples import Sample
from fedaim.features.batches import Batches, Groups
from fedaim.features.seen import Seen
from fedaim.machine.recurrent import LSTM
from fedaim.models.abilities import Validation
from fedaim.models.aimnet_input import home_parameter, joined, rows_apart
from fedaim.models.captioning.beam_search import State, Step, beam_search
from fedaim.models.captioning.phrasebook import Phrasebook
from fedaim.models.encoded import Encoded
from fedaim.models.on_aimnet import AimNetModel
from fedaim.models.spec import ModelSpec
from fedaim.models.text.encoder import TextEncoder
from fedaim.models.texts import CAPTIONS_PER_STEP, pad_texts, some_of
from fedaim.models.vocabulary import END, PAD, START, UNKNOWN
from fedaim.settings.model import ModelSettings

ATTENTION_WIDTH = 48
# Multiples of training.learning_rate, by how a weight's name starts: beside a phrasebook, and without one.
RATES_BESIDE_PHRASES, RATES = {"decoder.": 2.0, "trust.": 2.0}, {"embedding": 2, "shared.aimnet.": 0.25}
# The share of the decoder's own caption beside a phrasebook, and the concept map's weight. On a tie the first wins.
# They are few, as a small validation split picks among many by chance.
CHOICES = [(share, weight) for share in (1.0, 0.03) for weight in (0.0, 0.35)]
RANKED_AT_ONCE = 16  # images; each takes its caption's length times the vocabulary in memory


class RegionAttention(nn.Module):
    """Additive attention. `region_key` depends on the image alone, so callers apply it once."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.region_key = nn.Linear(width, ATTENTION_WIDTH)
        self.state_key = nn.Linear(width, ATTENTION_WIDTH, bias=False)
        self.relevance = nn.Parameter(torch.randn(ATTENTION_WIDTH) * ATTENTION_WIDTH**-0.5)

    def forward(self, keys: Tensor, states: Tensor) -> Tensor:
        """keys (B, regions, ATTENTION_WIDTH), states (B, T, width) > logits (B, T, regions)"""
        # tanh(x) = 2 sigmoid(2x) - 1, which a CPU computes faster.
        keys, queries, weights = 2 * keys[:, None], 2 * self.state_key(states)[:, :, None], 2 * self.relevance[:, None]
        # One image's pairs of a word and a region stay in a CPU's cache. A batch's do not.
        parts = (
            zip(keys.split(1), queries.split(1), strict=True) if self.training and keys.is_cpu else [(keys, queries)]
        )
        logits = torch.cat([(key + query).sigmoid_() @ weights for key, query in parts])
        return logits[..., 0] - self.relevance.sum()


class AttendingLstm(nn.Module):
    """The LSTM reads a word and the mean region; its new state then chooses where to look."""

    def __init__(self, settings: ModelSettings) -> None:
        super().__init__()
        width = settings.width
        self.summary = nn.Sequential(nn.Linear(width, width), nn.ReLU())
        self.lstm = LSTM(2 * width, width, batch_first=True)
        self.state_norm = nn.LayerNorm(width)
        self.attention = RegionAttention(width)
        self.dropout = Dropout(settings.dropout)

    def prepare(self, memory: Tensor) -> tuple[Tensor, ...]:
        """What depends on the image alone, computed once for all its words and beams."""
        return memory, self.attention.region_key(memory), self.summary(memory.mean(1))

    def attend(self, image: tuple[Tensor, ...], words: Tensor, state: State) -> tuple[Tensor, Tensor, State]:
        """The LSTM's output and what it looked at, each (B, texts x T, width), and the state to go on from."""
        memory, keys, summary = image
        inputs = torch.cat([self.dropout(words), self.dropout(summary)[:, None, None].expand_as(words)], dim=-1)
        hidden, state = self.lstm(inputs.flatten(0, 1), tuple(part[None] for part in state) or None)
        hidden = self.state_norm(hidden).reshape(len(memory), -1, memory.shape[-1])
        return hidden, self.attention(keys, hidden).softmax(-1) @ memory, tuple(part[0] for part in state)


class SpatialDecoder(AttendingLstm):
    """Lu et al., "Knowing When to Look", CVPR 2017."""

    def __init__(self, settings: ModelSettings) -> None:
        super().__init__(settings)
        width = settings.width
        self.output = nn.Sequential(nn.Linear(width, width), nn.GELU(), nn.LayerNorm(width))

    def forward(self, image: tuple[Tensor, ...], words: Tensor, state: State = ()) -> tuple[Tensor, State]:
        """words (B, texts, T, width) > the same shape, and the state to go on from."""
        hidden, attended, state = self.attend(image, words, state)
        return self.dropout(self.output(attended + hidden)).view(words.shape), state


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
            evidence = encoded.evidence[:, None]
            if encoded.said is not None:  # or the clearest concept fills every gap: "a bus riding a bus on a bus"
                evidence = evidence.masked_fill(encoded.said & (evidence > 0), 0)
            gate, by_word = 0.5 + self.evidence_gate(hidden), evidence.index_select(2, self._word_concepts)
            logits = logits.addcmul_(gate.to(logits.dtype), by_word.to(logits.dtype))
        return logits.float().log_softmax(-1)

    @property
    def _word_concepts(self) -> Tensor:
        return self.row_concepts[: len(self.vocabulary)]

    def _said(self, ids: Tensor) -> Tensor | None:
        """ids (B, texts, 1 + T) > `Encoded.said` before each word, for a captioner that keeps track."""
        if not self.spec.as_written:
            return None
        named, places = self.row_concepts[ids[..., :-1]], torch.arange(ids.shape[-1] - 1, device=ids.device)
        first = ids.new_full((*ids.shape[:2], len(self.spec.concepts) + 1), len(places))
        first.scatter_reduce_(-1, named, places.expand_as(named), "amin")
        return (first[:, :, None] <= places[:, None]).flatten(1, 2)

    def log_probs_of(self, ids: Tensor, encoded: Encoded) -> Tensor:
        """ids (B, texts, 1 + T), from START on > each word's own, (B, texts, T), and 0 for padding"""
        targets, every = ids[..., 1:], self.log_probs(self.follow(ids, encoded), replace(encoded, said=self._said(ids)))
        return every.gather(-1, targets.flatten(1)[..., None]).view_as(targets).masked_fill(targets == PAD, 0)

    def follow(self, ids: Tensor, encoded: Encoded) -> Tensor:
        """ids (B, texts, 1 + T), from START on > the decoder's output before each word, (B, texts x T, width)"""
        image, words = self.decoder.prepare(encoded.memory), self.read(ids[..., :-1], encoded)
        return self.decoder(image, words, ())[0].flatten(1, 2)

    def decoder_loss(self, encoded: Encoded, groups: Groups) -> Tensor:
        captions = [some_of(group[0].references, self.captions_per_step) for group in groups]
        ids = pad_texts([[self.bracket(text) for text in texts] for texts in captions], encoded.memory.device)
        return self.loss_of(ids, encoded, groups)

    def loss_of(self, ids: Tensor, encoded: Encoded, groups: Groups) -> Tensor:
        # The output layer costs the most, so move each image's real words to the front and drop the rest.
        targets = ids[..., 1:].flatten(1)
        real = (targets == PAD).argsort(dim=1, stable=True)[:, : int((targets != PAD).sum(1).max())]
        hidden = self.follow(ids, encoded)
        hidden = hidden.gather(1, real[..., None].expand(-1, -1, hidden.shape[-1]))
        if (said := self._said(ids)) is not None:
            encoded = replace(encoded, said=said.take_along_dim(real[..., None], dim=1))
        return self.word_loss(hidden, targets.gather(1, real), encoded, groups)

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
        return self.map_weight * by_entry[:, self._word_entries]

    @cached_property
    def _word_entries(self) -> list[int]:
        return [-1 if (entry := self.listed.entry_of(word)) is None else entry for word in self.vocabulary.words]

    def search(self, encoded: Encoded, beams: int) -> Tensor:
        """(B, beams, 1 + T) ids, the best caption first."""
        prepared, device = self.decoder.prepare(encoded.memory), encoded.memory.device
        never = torch.tensor([END, PAD, START, UNKNOWN], device=device)
        lifts, spec = self._lifts(encoded), self.spec

        def step_for(images: Tensor) -> Step:
            some, image = encoded.of(images), tuple(part.index_select(0, images) for part in prepared)

            def step(last: Tensor, state: State, is_first: bool) -> tuple[Tensor, State]:
                """The state ends with which concepts each beam has named."""
                hidden, own = self.decoder(image, self.read(last, some)[:, :, None], state[:-1])
                named = F.one_hot(self.row_concepts[last], len(spec.concepts) + 1).bool()
                said = named if is_first else named | state[-1].view_as(named)
                log_probs = self.log_probs(hidden[:, :, 0], replace(some, said=said) if spec.as_written else some)
                if lifts is not None:
                    is_spent = said[..., self._word_concepts] & (self._word_concepts < len(spec.concepts))
                    log_probs = (log_probs + lifts[images, None].masked_fill(is_spent, 0)).log_softmax(-1)
                if spec.as_written:
                    log_probs = self._in_one_letter_case(log_probs)
                log_probs.index_fill_(-1, never if is_first else never[1:], -torch.inf)
                return log_probs, (*own, said.flatten(0, 1))

            return self.advice.on_words(step, some, self._word_concepts) if self.advice else step

        images = torch.arange(len(encoded.memory), device=device)
        return beam_search(step_for, images, beams, spec.max_length + 1, spec.longest_repeat, spec.as_written)

    def _in_one_letter_case(self, log_probs: Tensor) -> Tensor:
        """Only a word's likeliest spelling stays, or the beams would fill with one caption."""
        kin = self._first_spellings.to(log_probs.device).expand_as(log_probs)
        best = log_probs.scatter_reduce(-1, kin, log_probs, "amax").gather(-1, kin)
        return log_probs.masked_fill(log_probs < best, -torch.inf)

    @cached_property
    def _first_spellings(self) -> Tensor:
        rows: dict[str, int] = {}
        with torch.inference_mode(False):
            return torch.tensor([rows.setdefault(word.lower(), row) for row, word in enumerate(self.vocabulary.words)])

    def predict(self, seen: Seen, groups: Groups, quick: bool = False) -> list[str]:
        ids = self.search(self.encode(seen), 1 if quick else self.spec.beam_size)
        return [self.vocabulary.decode(row) for row in ids[:, 0].tolist()]

    def rank(self, seen: Seen, groups: Groups, top: int) -> list[dict[str, float]]:
        """Each caption with the geometric mean of its words' probabilities, whoever chose it."""
        captions, found = self.predict(seen, groups), list[float]()
        for rows in torch.arange(len(captions)).split(RANKED_AT_ONCE):
            encoded = self.encode(seen[rows])
            ids = pad_texts([[self.bracket(captions[row])] for row in rows.tolist()], self.device)
            found += (self.log_probs_of(ids, encoded).sum((1, 2)) / (ids[:, 0, 1:] != PAD).sum(1)).exp().tolist()
        return [{caption: likelihood} for caption, likelihood in zip(captions, found, strict=True)]


class SubwordCaptioner(Captioner):
    """It scores only the subwords that its site uses, by vectors that start alike at every site.

    Beside a phrasebook it seldom has the last word, so it trains quickly and keeps those vectors.
    """

    at_home = ("embedding", "word_bias")
    text_encoder: TextEncoder | None = None  # needed only to start from
    decodes_concepts = False
    regions_per_step = 4
    captions_per_step = 2

    def __init__(self, spec: ModelSpec, shared: SharedEncoder) -> None:
        super().__init__(spec, shared, SpatialDecoder(spec.settings))
        self.phrasebook, self._rates = None, RATES_BESIDE_PHRASES
        if spec.phrases and shared.concept_map:
            self.phrasebook = Phrasebook(spec.phrases, self.listed, shared.concept_map)
            self.embedding.requires_grad_(False)
            return
        self._rates, self.weight_decay = RATES, 0.3
        if spec.of_large_site:
            self.regions_per_step, self.captions_per_step = 9, CAPTIONS_PER_STEP
        else:  # a small site soon learns its captions by heart
            self.decoder.dropout = heavy_dropout(spec.settings.dropout)

    def calibrate(self, train: Batches, judge: Validation) -> float | None:
        """With a phrasebook, the site also chooses between that and its decoder."""
        book, concept_map = self.phrasebook, self.shared.concept_map
        if book is None or concept_map is None:
            return super().calibrate(train, judge)
        book.fit(train, concept_map)

        def score_with(choice: tuple[float, float]) -> float:
            book.writers_share.fill_(choice[0])
            self.map_weight.fill_(choice[1])
            return judge.validate()

        choices = [choice for choice in CHOICES if len(concept_map.columns) or not choice[1]]
        with self.remembering():
            share, weight = max(choices, key=score_with)
        book.writers_share.fill_(share)
        self.map_weight.fill_(weight)
        return weight

    def predict(self, seen: Seen, groups: Groups, quick: bool = False) -> list[str]:
        written, book, concept_map = super().predict(seen, groups, quick), self.phrasebook, self.shared.concept_map
        if book is None or concept_map is None or book.writers_share == 1:
            return written
        return book.choose(self.listed.images(seen), written, concept_map, self.map_weight)

    def rate_of(self, parameter: str) -> float:
        return next((rate for start, rate in self._rates.items() if parameter.startswith(start)), 1)

    def first_word_vectors(self) -> Tensor:
        """Subwords of like meaning start near each other. The seeded part keeps any two apart."""
        words, seeded = self.vocabulary.words, super().first_word_vectors()
        if cased := [row for row, word in enumerate(words) if word != word.lower()]:
            own = seeded_vectors([words[row].encode().hex() for row in cased], seeded.shape[1])
            seeded[cased] = F.normalize(seeded[cased] + own, dim=-1)
        meanings = self.text_encoder.subword_vectors(words) if self.text_encoder else None
        return seeded if meanings is None else F.normalize(projected(meanings, seeded.shape[1]) + seeded, dim=-1)
