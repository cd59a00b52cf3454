"""The one text that scores best over a site's training images. A captioner must beat it to be of any use."""

from collections import Counter
from collections.abc import Iterable, Sequence

from fedaim.data.samples import Sample
from fedaim.data.words import split_words
from fedaim.eval.cider_reward import CiderReward, Text

IMAGES, FINALISTS = 600, 12


def best_constant(samples: Sequence[Sample], among: Iterable[str] | None = None) -> str | None:
    """By CIDEr. The finalists are the commonest texts, and those nearest to the mean text."""
    some = [sample.references for sample in samples[:: 1 + len(samples) // IMAGES] if sample.references]
    counts = Counter(among if among is not None else (text for texts in some for text in texts))
    if not (some and counts):
        return None
    corpus = [list(map(_words, texts)) for texts in some]
    reward, texts = CiderReward(corpus), list(counts)
    nearness = reward.nearness_to_mean(map(_words, texts), [text for texts in corpus for text in texts])
    nearest = [text for _, text in sorted(zip(nearness, texts, strict=True), reverse=True)[:FINALISTS]]
    finalists = list(dict.fromkeys([*(text for text, _ in counts.most_common(FINALISTS)), *nearest]))
    totals = reward.totals(map(_words, finalists), corpus[:: 1 + len(corpus) * len(corpus[0]) // IMAGES])
    return finalists[totals.index(max(totals))]


def _words(text: str) -> Text:
    return tuple(split_words(text.lower()))
