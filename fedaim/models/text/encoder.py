"""A frozen, public text encoder: vectors for whole texts, and its vocabulary of subwords."""

from collections import defaultdict
from collections.abc import Sequence
from functools import cached_property
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from fedaim.data.words import GLUE
from fedaim.errors import FedaimError
from fedaim.features.pretrained import Pretrained
from fedaim.machine.products import fast_products
from fedaim.models.text import pooling, spelling
from fedaim.settings.model import SPELLING

SETTING = "features.text_encoder"
# Every batch has this many rows, and a length that follows from each of its texts alone. A text's vector then has
# the same bits whichever texts it came with.
BATCH_ROWS, LENGTH_STEP = 8, 4
REMEMBERED_TEXTS = 500_000
TEXT_SCALE = 16  # brings the numbers of a text's vector near unit variance


class TextEncoder:
    """Knows spelling alone. `PretrainedTextEncoder` adds meaning."""

    key = SPELLING  # differs whenever the vectors would
    pinned_name = SPELLING  # opens the same encoder on any machine
    source: Pretrained | None = None
    width = spelling.WIDTH

    def __init__(self) -> None:
        self._remembered: dict[str, Tensor] = {}

    def embed(self, texts: Sequence[str]) -> Tensor:
        """(texts, width). Each half, meaning and spelling, is a unit vector."""
        if len(self._remembered) > REMEMBERED_TEXTS:
            self._remembered.clear()
        new = [text for text in dict.fromkeys(texts) if text not in self._remembered]
        with torch.inference_mode(False), torch.no_grad(), torch.autocast("cpu", enabled=False):
            if new:
                self._remembered.update(zip(new, self._compute(new).half(), strict=True))
            return torch.stack([self._remembered[text] for text in texts]).float()

    def _compute(self, texts: Sequence[str]) -> Tensor:
        return spelling.spelling_vectors(texts)

    def cut(self, words: Sequence[str]) -> list[list[str]]:
        """Each word's subwords, in its own letters. All but the first start with GLUE."""
        return [[word] for word in words]

    def subword_vectors(self, subwords: Sequence[str]) -> Tensor | None:
        """(subwords, any width): unit vectors, and zeros for those that the encoder lacks."""
        return None


class PretrainedTextEncoder(TextEncoder):
    source: Pretrained

    def __init__(self, source: Pretrained, own_pooling: bool) -> None:
        super().__init__()
        config = source.config
        meaning_width = config.get("hidden_size") or config.get("dim")
        if not meaning_width or "vocab_size" not in config or config.get("is_encoder_decoder"):
            raise FedaimError(
                f"{SETTING}: '{source.name}' is not a text encoder built like BERT. Name one that is, such as "
                "sentence-transformers/all-MiniLM-L6-v2."
            )
        self.source, self.key, self.pinned_name = source, source.key, source.pinned_name
        self._own_pooling = own_pooling
        self.width = meaning_width + spelling.WIDTH

    @cached_property
    def model(self) -> Any:
        # Loading draws random numbers, and may happen in the middle of a seeded round.
        with torch.random.fork_rng(devices=[]), torch.inference_mode(False):
            return self.source.load_model("AutoModel", attn_implementation="eager")  # faster on short texts

    @cached_property
    def tokenizer(self) -> Any:
        return self.source.load("AutoTokenizer")

    @cached_property
    def pool(self) -> pooling.Pool:
        return pooling.stated_by(self.source) if self._own_pooling else pooling.mean

    def _compute(self, texts: Sequence[str]) -> Tensor:
        """The encoder reads as many tokens as it has positions for. The spelling covers the whole text."""
        longest = min(self.tokenizer.model_max_length, self.source.config.get("max_position_embeddings", 512) - 2)
        ids = self.tokenizer(list(texts), truncation=True, max_length=longest)["input_ids"]
        by_length = defaultdict(list)
        for row, tokens in enumerate(ids):
            by_length[min(longest, -(-len(tokens) // LENGTH_STEP) * LENGTH_STEP)].append(row)
        meanings = torch.zeros(len(texts), self.width - spelling.WIDTH)
        for length, rows in by_length.items():
            for start in range(0, len(rows), BATCH_ROWS):
                batch = rows[start : start + BATCH_ROWS]
                meanings[batch] = self._pooled_states([ids[row] for row in batch], length)
        return torch.cat([F.normalize(meanings, dim=-1), super()._compute(texts)], dim=-1)

    @fast_products()  # always, so that a text has the same vector in training and out of it
    def _pooled_states(self, texts: list[list[int]], length: int) -> Tensor:
        ids = torch.full((BATCH_ROWS, length), self.tokenizer.pad_token_id or 0)
        is_real = torch.zeros(BATCH_ROWS, length, dtype=torch.long)
        is_real[:, 0] = 1  # spare rows need something to attend to
        for row, tokens in enumerate(texts):
            ids[row, : len(tokens)], is_real[row, : len(tokens)] = torch.tensor(tokens), 1
        states = self.model(input_ids=ids, attention_mask=is_real).last_hidden_state
        return self.pool(states, is_real[..., None])[: len(texts)]

    def cut(self, words: Sequence[str]) -> list[list[str]]:
        bare = [word.removeprefix(GLUE) for word in words]
        spans = self.tokenizer(bare, add_special_tokens=False, return_offsets_mapping=True)["offset_mapping"]
        pieces = []
        for word, letters, offsets in zip(words, bare, spans, strict=True):
            starts = sorted({0, *(start for start, _ in offsets if start < len(letters))})
            first, *rest = (letters[start:end] for start, end in zip(starts, [*starts[1:], None], strict=True))
            pieces.append([word.removesuffix(letters) + first, *(GLUE + piece for piece in rest)])
        return pieces

    @torch.no_grad()
    def subword_vectors(self, subwords: Sequence[str]) -> Tensor:
        ids, table = self.tokenizer.get_vocab(), self.model.get_input_embeddings().weight
        vectors, centre = torch.zeros(len(subwords), table.shape[1]), table.mean(0)
        for row, subword in enumerate(map(str.lower, subwords)):
            # WordPiece marks a word's later parts. SentencePiece and byte-level BPE mark its first.
            forms = (subword, subword.removeprefix(GLUE)) if subword.startswith(GLUE) else _first_forms(subword)
            if known := [ids[form] for form in forms if form in ids]:
                vectors[row] = table[known[0]] - centre
        return F.normalize(vectors, dim=-1)


def _first_forms(subword: str) -> tuple[str, ...]:
    return f"\u2581{subword}", f"\u0120{subword}", subword


_opened: dict[tuple[object, ...], TextEncoder] = {}


def forget_texts() -> None:
    for encoder in _opened.values():
        encoder._remembered.clear()


def open_text_encoder(name: str, own_pooling: bool = False) -> TextEncoder:
    """Models that name the same weights share one encoder, and what it has embedded.

    Without `own_pooling` a text is the mean of its tokens, as earlier releases' models need.
    """
    encoder = TextEncoder() if name == SPELLING else PretrainedTextEncoder(Pretrained(name, SETTING), own_pooling)
    return _opened.setdefault((encoder.key, encoder.source and (encoder.source.folder, own_pooling)), encoder)
