"""Scores for images that have any number of labels, and for the findings that reports state."""

from collections.abc import Collection, Mapping, Sequence
from statistics import fmean
from typing import Any, Self

import numpy as np

from fedaim.data.findings import findings_in, parse_list, truth_of
from fedaim.data.samples import Sample
from fedaim.eval.scores import LabelScore, Scores

FEWEST_POSITIVES = 5  # test images. The score of a rarer label is mostly chance, and stays out of the means


class Chosen(str):
    """A prediction that names labels or findings, with the probability of each that the model knows."""

    chances: dict[str, float]

    def __new__(cls, text: str, chances: Mapping[str, float]) -> Self:
        chosen = super().__new__(cls, text)
        chosen.chances = dict(sorted(chances.items(), key=lambda item: -item[1]))
        return chosen

    def __getnewargs__(self) -> tuple[Any, ...]:
        return str(self), self.chances


def counted_labels(true: np.ndarray) -> np.ndarray:
    """Which labels count in a mean. If all are rare, the rare ones do."""
    varying = (true.sum(0) > 0) & (true.sum(0) < len(true))
    common = varying & (true.sum(0) >= FEWEST_POSITIVES)
    return common if common.any() else varying


def label_scores(names: Sequence[str], true: np.ndarray, said: np.ndarray) -> dict[str, LabelScore]:
    """true and said are (samples, names). The commonest come first."""
    positives, stated, hits = true.sum(0), said.sum(0), (true & said).sum(0)
    counts = counted_labels(true)
    return {
        names[i]: LabelScore(
            positives=positives[i],
            F1=200 * hits[i] / max(1, positives[i] + stated[i]),
            precision=100 * hits[i] / max(1, stated[i]),
            recall=100 * hits[i] / max(1, positives[i]),
            F1_floor=200 * positives[i] / (positives[i] + len(true)),
            in_mean=bool(counts[i]),
        )
        for i in np.argsort(-positives, kind="stable")
    }


def mean_of(labels: Mapping[str, LabelScore], metric: str) -> float:
    return fmean(getattr(one, metric) for one in labels.values() if one.in_mean)


def auroc_terms(true: np.ndarray, chances: np.ndarray) -> np.ndarray:
    """For one label, a term for each sample. Their mean is the AUROC, and their spread gives its standard error.

    They are DeLong's: a sample's term grows with the share of the other class that it is ranked rightly against.
    """
    placed = np.empty(len(true))
    for own, sign in ((true, 1), (~true, -1)):
        others, values = np.sort(sign * chances[~own]), sign * chances[own]
        placed[own] = (np.searchsorted(others, values, "left") + np.searchsorted(others, values, "right")) / (
            2 * len(others)
        )
    area = placed[true].mean()
    return 100 * (area + (placed - area) / np.where(true, true.mean(), 1 - true.mean()))


def as_table(names: Sequence[str], rows: Sequence[Collection[str]]) -> np.ndarray:
    columns, table = {name: column for column, name in enumerate(names)}, np.zeros((len(rows), len(names)), bool)
    for row, some in zip(table, rows, strict=True):
        row[[columns[name] for name in some if name in columns]] = True
    return table


def mistakes(true: Collection[str], said: Collection[str]) -> dict[str, list[str]]:
    found = {"missed": [n for n in true if n not in said], "invented": [n for n in said if n not in true]}
    return {kind: names for kind, names in found.items() if names}


def score_findings(samples: Sequence[Sample], predictions: Sequence[str]) -> Scores:
    """Against people's labels if the samples have them, and otherwise against what their reports state."""
    reports = [sample.report for sample in samples if sample.report]
    listed = reports[0].listed
    names, written = list(parse_list(listed).terms), [findings_in(listed, text) for text in predictions]
    true = as_table(names, list(map(truth_of, reports)))
    labels = label_scores(names, true, as_table(names, [one.stated for one in written]))
    to_deny = as_table(names, [findings_in(listed, " . ".join(sample.references)).denied for sample in samples])
    both = to_deny & as_table(names, [one.denied for one in written])
    for name, asked, given in zip(names, to_deny.sum(0), both.sum(0), strict=True):
        labels[name].denied = float(100 * given / asked) if asked else None
    if not any(one.in_mean for one in labels.values()):
        return Scores(notes=["Findings are not scored: no finding of the list is in some test samples and not others."])
    values = {f"findings {metric}": mean_of(labels, metric) for metric in ("F1", "precision", "recall")}
    against = "the references, as the same reader reads them" if reports[0].labelled is None else "the file's labels"
    return Scores(
        values,
        labels=labels,
        notes=[f"Findings are read from the written reports by rules, and scored against {against}."],
    )
