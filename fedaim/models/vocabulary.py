"""A site's words. The vocabulary is part of its model and never leaves it."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from functools import lru_cache
from itertools import islice

from fedaim.data.words import join_words, split_words

PAD, START, END, UNKNOWN = range(4)
SPECIALS = ("<pad>", "<start>", "<end>", "<unknown>")
# Beyond the commonest MIN_WORDS, a word needs MIN_COUNT uses.
MIN_WORDS, MAX_WORDS, MIN_COUNT = 600, 20_000, 5
REMEMBERED_TEXTS = 20_000


class Vocabulary:
    def __init__(self, words: Sequence[str]) -> None:
        self.words = [*SPECIALS, *words]
        self._ids = {word.lower(): i for i, word in enumerate(self.words)}

    def __len__(self) -> int:
        return len(self.words)

    def find(self, word: str) -> int | None:
        return self._ids.get(word.lower())

    def encode(self, text: str) -> list[int]:
        return [self._ids.get(word.lower(), UNKNOWN) for word in split_words(text)]

    def decode(self, ids: Iterable[int]) -> str:
        return join_words(self.words[i] for i in ids if i >= len(SPECIALS))


def count_words(texts: Iterable[str]) -> dict[str, int]:
    """Commonest first, each in the letter case that it usually has inside a sentence."""
    counts: Counter[str] = Counter()
    spellings: dict[str, Counter[str]] = defaultdict(Counter)
    for text in texts:
        for position, word in enumerate(split_words(text)):
            counts[word.lower()] += 1
            if position:
                spellings[word.lower()][word] += 1
    return {spellings[word].most_common(1)[0][0] if word in spellings else word: n for word, n in counts.most_common()}


def frequent_words(texts: Iterable[str]) -> list[str]:
    ranked = enumerate(islice(count_words(texts).items(), MAX_WORDS))
    return [word for rank, (word, count) in ranked if rank < MIN_WORDS or count >= MIN_COUNT]


class ConceptIndex:
    """Finds the concept that a word or a phrase stands for, English plurals and verb forms included."""

    def __init__(self, concepts: Sequence[str]) -> None:
        self._ids = {word: i for i, word in enumerate(concepts)}
        self._found = lru_cache(REMEMBERED_TEXTS)(lambda text: [c for c, _ in self.cover(text) if c is not None])
        self._phrase_lengths: dict[str, int] = {}  # the most words of any, by the first word
        for i, concept in enumerate(concepts):
            if " " in concept and len(words := split_words(concept)) > 1:
                self._ids[" ".join(words)] = i
                self._phrase_lengths[words[0]] = max(len(words), self._phrase_lengths.get(words[0], 0))

    def add_form(self, form: str, concept: str) -> None:
        self._ids[form] = self._ids[concept]

    def find(self, word: str) -> int | None:
        word = word.lower()
        forms = [word, word.removesuffix("s"), word.removesuffix("es"), word.removesuffix("ies") + "y"]
        if len(word) > 2:
            stem = word.removesuffix("s")
            forms += [word + "s", stem + "ing", stem.removesuffix("e") + "ing", stem + stem[-1] + "ing"]
        return next((self._ids[form] for form in forms if form in self._ids), None)

    def find_all(self, text: str) -> list[int]:
        return list(self._found(text))

    def cover(self, text: str) -> Iterator[tuple[int | None, list[str]]]:
        """The text's words in runs: the longest phrase that is a concept, or else one word."""
        words, start = split_words(text), 0
        while start < len(words):
            for length in range(self._phrase_lengths.get(words[start].lower(), 1), 0, -1):
                run = words[start : start + length]
                if (concept := self.find(" ".join(run))) is not None:
                    break
            yield concept, run
            start += len(run)
