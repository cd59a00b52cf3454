"""Reads which findings of a list a report states, and which it denies."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cache, lru_cache
from importlib.resources import files
from itertools import chain
from pathlib import Path
from typing import NamedTuple

from fedaim.data.annotations.headers import fold
from fedaim.data.annotations.text_files import read_text
from fedaim.data.negation import stances
from fedaim.data.samples import LIST_MARK, Report, Sample
from fedaim.errors import FedaimError
from fedaim.settings.data import DataSettings

MAX_FINDINGS, MAX_TERMS = 200, 5_000
LABEL_HEADERS = ("labels", "problems", "findinglabels")
GAP = r"[^,;]{0,40}?"  # what + stands for
_SENTENCE_END = re.compile(r"(?<=[.!])\s+|(?<=[a-z]\.)(?=[A-Z])")
_CHEST_WORDS = re.compile(r"lung|pleura|pneumothora|effusion|mediastin|cardi[ao]|heart size|pulmonary|consolidat")


class Findings(NamedTuple):
    stated: tuple[str, ...]
    denied: tuple[str, ...]


@dataclass(frozen=True)
class FindingList:
    """Patterns, by the finding's name."""

    terms: dict[str, list[re.Pattern[str]]]
    opposites: dict[str, list[re.Pattern[str]]]  # such as "heart + normal"
    labels: dict[str, list[re.Pattern[str]]]  # further names, that count only in a column of labels


@cache
def chest_list() -> str:
    return (files("fedaim.data") / "chest_findings.txt").read_text(encoding="utf-8")


@cache
def parse_list(text: str, source: str = "The list of findings") -> FindingList:
    found = FindingList({}, {}, {})
    lines = (line.partition("#")[0].strip().lower() for line in text.splitlines())
    for number, line in ((number, line) for number, line in enumerate(lines, 1) if line):
        head, *terms = (" ".join(term.split()) for term in re.split(r"[:,;\t]", line.replace('"', "")))
        kind, _, rest = head.partition(" ")
        table = {"not": found.opposites, "label": found.labels}.get(kind, found.terms) if rest else found.terms
        name = head if table is found.terms else rest
        if not re.search(r"\w", name) or (table is not found.terms and name not in found.terms):
            raise FedaimError(f"{source}, line {number}: names no finding of the lines above. Write name: term, term.")
        own = [name] * (table is found.terms) + [term for term in terms if re.search(r"\w", term)]
        table.setdefault(name, []).extend(map(_pattern, own))
    if not 1 <= len(found.terms) <= MAX_FINDINGS or text.count(",") > MAX_TERMS:
        raise FedaimError(f"{source}: list from 1 to {MAX_FINDINGS} findings, with at most {MAX_TERMS:,} terms.")
    return found


def _pattern(term: str) -> re.Pattern[str]:
    """Its one group is the last part, at which negation is judged: "the heart is not enlarged"."""
    parts = (re.sub(r"\*+", "*", part.strip()) for part in term.split("+", 2))
    *first, last = (r"\b" + r"\w{0,20}".join(map(re.escape, part.split("*"))) + r"\b" for part in parts)
    return re.compile(GAP.join([*first, f"({last})"]), re.IGNORECASE)


def sentences_of(text: str) -> list[str]:
    return [sentence for part in _SENTENCE_END.split(text) if re.search(r"\w", sentence := part.strip())]


def findings_in(listed: str, text: str) -> Findings:
    """A finding that one sentence states is stated, whatever the others say. One that is doubted is neither."""
    read = [_in_sentence(listed, sentence) for sentence in sentences_of(text)]
    stated = dict.fromkeys(chain.from_iterable(one.stated for one in read))
    denied = dict.fromkeys(name for one in read for name in one.denied if name not in stated)
    return Findings(tuple(stated), tuple(denied))


@lru_cache(maxsize=100_000)
def _in_sentence(listed: str, sentence: str) -> Findings:
    known = parse_list(listed)
    mentions = [
        (name, is_opposite, match.span(1))
        for table, is_opposite in ((known.terms, False), (known.opposites, True))
        for name, patterns in table.items()
        for pattern in patterns
        for match in pattern.finditer(sentence)
    ]
    stated, denied = list[str](), list[str]()
    for (name, is_opposite, _), stance in zip(
        mentions, stances(sentence, [m[2] for m in mentions]) if mentions else (), strict=True
    ):
        if stance == "stated":
            (denied if is_opposite else stated).append(name)
        elif stance == "denied" and not is_opposite:
            denied.append(name)
    return Findings(tuple(dict.fromkeys(stated)), tuple(dict.fromkeys(denied)))


@lru_cache(maxsize=10_000)
def findings_in_label(listed: str, label: str) -> list[str]:
    known = parse_list(listed)
    return [name for name, own in known.terms.items() if any(p.search(label) for p in own + known.labels.get(name, []))]


def truth_of(report: Report) -> tuple[str, ...]:
    return report.stated if report.labelled is None else report.labelled


def are_reports(samples: Sequence[Sample]) -> bool:
    return bool(samples) and all(sample.report for sample in samples)


def with_reports(splits: list[list[Sample]], settings: DataSettings) -> list[list[Sample]]:
    """If most texts are reports, all count as such. Otherwise only those do that plainly are."""
    if settings.findings is False:
        return splits
    listed = read_text(settings.findings) if isinstance(settings.findings, Path) else chest_list()
    parse_list(listed, str(settings.findings))
    plain = [[bool(settings.findings) or _looks_like_one(sample) for sample in samples] for samples in splits]
    written = [sample for sample in chain(*splits) if sample.references]
    is_most = 2 * sum(chain(*plain)) > len(written)
    header = _label_header(written, settings) if is_most else None

    def read(sample: Sample, is_plain: bool) -> Sample:
        stated = findings_in(listed, " . ".join(sample.references)).stated
        labels = re.split(r"[|;]", sample.columns.get(header, "").replace(LIST_MARK, "|")) if header else None
        labelled = (
            None
            if labels is None
            else tuple(dict.fromkeys(n for one in labels for n in findings_in_label(listed, one)))
        )
        return replace(sample, report=Report(listed, stated, labelled, is_plain))

    return [
        [
            read(sample, is_plain) if is_most or is_plain else sample
            for sample, is_plain in zip(samples, flags, strict=True)
        ]
        for samples, flags in zip(splits, plain, strict=True)
    ]


def _looks_like_one(sample: Sample) -> bool:
    text = sample.references[0] if sample.references else ""
    return len(set(_CHEST_WORDS.findall(text.lower()))) > 1 and len(sentences_of(text)) > 1


def _label_header(samples: Sequence[Sample], settings: DataSettings) -> str | None:
    headers, given = {fold(header): header for sample in samples for header in sample.columns}, settings.columns.labels
    if given and fold(given) not in headers:
        source = (settings.annotations or settings.train or settings.test or (settings.images,))[0]
        raise FedaimError(f"{source}: has no column '{given}' to read the labels from. Correct `columns`.")
    return next(
        (headers[name] for name in (LABEL_HEADERS if given is None else [fold(given)]) if name in headers), None
    )
