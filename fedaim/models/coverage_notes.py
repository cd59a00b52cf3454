"""Tells a site what of its texts its model cannot take in, and whether the concept list suits them.

The notes hold counts alone, and quote nothing.
"""

from collections import Counter
from collections.abc import Iterator, Sequence

from fedaim.data.samples import Sample
from fedaim.data.word_lists import common_words, read_concepts
from fedaim.models.building import spread, texts_of
from fedaim.models.on_aimnet import AimNetModel
from fedaim.models.vocabulary import UNKNOWN, ConceptIndex
from fedaim.settings.member import Member
from fedaim.settings.model import CONCEPT_LISTS

POOR_FIT = 0.3  # the everyday list has 85% of the main words of COCO's captions, and 3% of radiology answers
MANY_UNKNOWN = 0.05  # of the words or answers. A decoder that is shared tells of any


def notes_on(model: AimNetModel, member: Member, samples: Sequence[Sample]) -> list[str]:
    notes = [*_on_texts(model, member, samples), *_on_concepts(model, samples)]
    return [f"{member.name}: {note}" for note in notes]


def _outputs(samples: Sequence[Sample]) -> list[str]:
    return [text for sample in spread(samples) for text in sample.references]


def _on_concepts(model: AimNetModel, samples: Sequence[Sample]) -> Iterator[str]:
    texts, settings = _outputs(samples), model.spec.settings
    if (
        not (settings.uses_concepts or settings.concept_map)
        or (share := listed_share(texts, model.concept_index)) >= POOR_FIT
    ):
        return
    shares = {name: listed_share(texts, ConceptIndex(read_concepts(path))) for name, path in CONCEPT_LISTS.items()}
    best, fix = max(shares, key=shares.__getitem__), "Name a public list of your field's terms in features.concepts."
    if shares[best] > share + 0.1:
        fix = f'With features.concepts = "{best}" it would be {shares[best]:.0%}.'
    kind = "answers" if model.spec.task == "vqa" else "captions"
    yield f"the concept list does not fit its {kind}: it has only {share:.0%} of their main words. {fix}"


def listed_share(texts: Sequence[str], index: ConceptIndex) -> float:
    """Of the words that could name something, the share that are concepts. 1 if there are none."""
    minor, counts = {*common_words(), "yes"}, Counter[bool]()
    for concept, words in (run for text in texts for run in index.cover(text)):
        counts[concept is not None] += sum(word.lower() not in minor and not word.isdigit() for word in words)
    return counts[True] / counts.total() if counts.total() else 1.0


def _on_texts(model: AimNetModel, member: Member, samples: Sequence[Sample]) -> Iterator[str]:
    spec = model.spec
    tolerated = 0 if member.share_decoder else MANY_UNKNOWN
    if spec.words:
        texts = [model.vocabulary.encode(text) for text in texts_of(spec.task, samples)]
        if cut := sum(len(ids) > spec.max_length for ids in texts):
            yield f"{cut:,} of its {len(texts):,} training texts are cut to {spec.max_length:,} words. Shorten them."
        unknown, total = sum(ids.count(UNKNOWN) for ids in texts), sum(map(len, texts))
        if unknown > tolerated * total:
            other = "matching" if spec.task == "vqa" else "subword"
            why = f'are too rare for {spec.decoder}, and are left out. The decoder "{other}" keeps every word.'
            yield f"{unknown:,} of the {total:,} words of its training texts {why}"
    if spec.answers:
        known = {answer.casefold() for answer in spec.answers}
        lost = sum(known.isdisjoint(map(str.casefold, sample.references)) for sample in samples)
        if lost > tolerated * len(samples):
            why = f"are not among the {len(known):,} kept."
            yield f"the answers to {lost:,} of its {len(samples):,} training questions cannot be given: they {why}"
