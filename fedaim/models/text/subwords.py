"""The subwords that a site's texts use. They spell every one of those texts as it was written."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence

from fedaim.data.words import GLUE, split_words
from fedaim.models.text.encoder import TextEncoder
from fedaim.models.vocabulary import MAX_WORDS, MIN_COUNT, UNKNOWN, Vocabulary

# Beyond the commonest MIN_SUBWORDS, a subword needs MIN_COUNT uses. Rarer ones are spelled in shorter ones, which
# keeps the output layer as small as one of whole words.
MIN_SUBWORDS = 2_000
LONGEST = 40  # letters of a subword


class SubwordVocabulary(Vocabulary):
    def __init__(self, words: Sequence[str], as_written: bool = True) -> None:
        """A model of release 0.2 is not `as_written`: it knows no signs, and one letter case of each subword."""
        super().__init__(words)
        self._as_written, self._spelled = as_written, dict[str, list[int]]()
        if as_written:
            self._ids = {word: i for i, word in enumerate(self.words)}

    def find(self, word: str) -> int | None:
        return self._ids.get(word) if self._as_written else super().find(word)

    def encode(self, text: str) -> list[int]:
        return [token for word in split_words(text, self._as_written) for token in self._spell(word)]

    def _spell(self, word: str) -> list[int]:
        if word not in self._spelled:
            self._spelled[word] = [self.find(part) or UNKNOWN for part in _longest_first(word, self.find)]
        return self._spelled[word]


def used_subwords(texts: Iterable[str], encoder: TextEncoder) -> list[str]:
    """Commonest first."""
    words, counts = Counter(word for text in texts for word in split_words(text, with_signs=True)), Counter[str]()
    for subwords, count in zip(encoder.cut(list(words)) if words else [], words.values(), strict=True):
        for subword in subwords:
            counts[subword] += count
    ranked = enumerate(counts.most_common(MAX_WORDS))
    kept = {subword: True for rank, (subword, count) in ranked if rank < MIN_SUBWORDS or count >= MIN_COUNT}
    for word in words:
        kept |= dict.fromkeys(_longest_first(word, kept.get), True)
    return list(kept)


def longest_repeat(ids: Sequence[int]) -> int:
    """The length of the longest run of subwords that occurs twice in a text."""
    length = 0
    while len(runs := [tuple(ids[i : i + length + 1]) for i in range(len(ids) - length)]) > len(set(runs)):
        length += 1
    return length


def _longest_first(word: str, is_known: Callable[[str], object]) -> Iterator[str]:
    """The longest known beginning, again and again. Where there is none, one letter."""
    mark, letters = GLUE if word.startswith(GLUE) else "", word.removeprefix(GLUE)
    while letters:
        lengths = range(min(len(letters), LONGEST), 1, -1)
        length = next((n for n in lengths if is_known(mark + letters[:n])), 1)
        yield mark + letters[:length]
        mark, letters = GLUE, letters[length:]
