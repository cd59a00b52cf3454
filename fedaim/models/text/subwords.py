"""The subwords that a site's texts use. They spell every one of its words, so none is unknown."""

from collections import Counter
from collections.abc import Container, Iterable, Iterator, Sequence

from fedaim.data.words import GLUE, split_words
from fedaim.models.text.encoder import TextEncoder
from fedaim.models.vocabulary import MAX_WORDS, MIN_COUNT, UNKNOWN, Vocabulary, count_words

# Beyond the commonest MIN_SUBWORDS, a subword needs MIN_COUNT uses. Rarer ones are spelled in shorter ones, which
# keeps the output layer as small as one of whole words.
MIN_SUBWORDS = 2_000
LONGEST = 40  # letters of a subword


class SubwordVocabulary(Vocabulary):
    def __init__(self, words: Sequence[str]) -> None:
        super().__init__(words)
        self._spelled: dict[str, list[int]] = {}

    def encode(self, text: str) -> list[int]:
        return [token for word in split_words(text) for token in self._spell(word)]

    def _spell(self, word: str) -> list[int]:
        if word not in self._spelled:
            self._spelled[word] = [self._ids.get(part.lower(), UNKNOWN) for part in _longest_first(word, self._ids)]
        return self._spelled[word]


def used_subwords(texts: Iterable[str], encoder: TextEncoder) -> list[str]:
    """Commonest first, each in the letter case of the commonest word that has it."""
    words = count_words(texts)
    counts: Counter[str] = Counter()
    spellings: dict[str, str] = {}
    for subwords, count in zip(encoder.cut(list(words)) if words else [], words.values(), strict=True):
        for subword in subwords:
            counts[subword.lower()] += count
            spellings.setdefault(subword.lower(), subword)
    ranked = enumerate(counts.most_common(MAX_WORDS))
    kept = {key: spellings[key] for rank, (key, count) in ranked if rank < MIN_SUBWORDS or count >= MIN_COUNT}
    for word in words:
        for part in _longest_first(word, kept):
            kept.setdefault(part.lower(), part)
    return list(kept.values())


def _longest_first(word: str, known: Container[str]) -> Iterator[str]:
    """The longest known beginning, again and again. Where there is none, one letter."""
    mark, letters = GLUE if word.startswith(GLUE) else "", word.removeprefix(GLUE)
    while letters:
        lengths = range(min(len(letters), LONGEST), 1, -1)
        length = next((n for n in lengths if (mark + letters[:n]).lower() in known), 1)
        yield mark + letters[:length]
        mark, letters = GLUE, letters[length:]
