"""The chest runs of a comparison, scored as others have. Usage: python -m benchmarks.chest REPORTS.jsonl COMPARISON

Each figure is the mean over an arm's sites and seeds, on the test split.
"""

import json
import re
import sys
from collections import defaultdict
from pathlib import Path
from statistics import fmean
from typing import Any

import numpy as np
from pycocoevalcap.bleu.bleu import Bleu
from pycocoevalcap.cider.cider import Cider
from pycocoevalcap.rouge.rouge import Rouge

from fedaim.data.findings import chest_list, findings_in, findings_in_label, parse_list
from fedaim.eval.labels import as_table, auroc_terms, label_scores, mean_of

# Eight common terms under which people indexed the studies, each with its name in the built-in list.
EIGHT = {
    "Cardiomegaly": "cardiomegaly",
    "Pleural Effusion": "pleural effusion",
    "Opacity": "opacity",
    "Pulmonary Atelectasis": "atelectasis",
    "Aorta": "abnormal aorta",
    "Calcified Granuloma": "granuloma",
    "Markings": "increased markings",
    "Cicatrix": "scarring",
}


def cleaned(report: str) -> str:
    """As R2Gen's scores are computed: in lower case, without signs or list numbers, and with each full stop a word."""
    text = re.sub(r"(^|(?<=\. ))[1-5]\. ", "", re.sub(r"\.\.+", ".", report)).strip().lower()
    sentences = (re.sub(r"""[.,?;*!%^&_+():-\[\]{}"/\\']""", "", sentence).strip() for sentence in text.split(". "))
    return " . ".join(sentences) + " ."


def of_reports(studies: list[dict[str, Any]], rows: list[dict[str, Any]]) -> dict[str, float]:
    truth = {i: [cleaned(study["report"])] for i, study in enumerate(studies)}
    written = {i: [cleaned(row["caption"])] for i, row in enumerate(rows)}
    said = as_table(list(EIGHT.values()), [findings_in(chest_list(), row["caption"]).stated for row in rows])
    found = label_scores(list(EIGHT), as_table(list(EIGHT), [study["problems"] for study in studies]), said)
    return {
        "BLEU-4": 100 * Bleu(4).compute_score(truth, written, verbose=0)[0][3],
        "ROUGE-L": 100 * Rouge().compute_score(truth, written)[0],
        "CIDEr": 100 * Cider().compute_score(truth, written)[0],
        "F1 of eight": fmean(one.F1 for one in found.values()),
    } | {name: one.F1 for name, one in found.items()}


def of_labels(studies: list[dict[str, Any]], rows: list[dict[str, Any]]) -> dict[str, float]:
    true = as_table(list(EIGHT), [study["problems"] for study in studies])
    chances = np.array([[row["probabilities"].get(name, 0) for name in EIGHT] for row in rows])
    found = label_scores(list(EIGHT), true, as_table(list(EIGHT), [row["labels"] for row in rows]))
    return {
        "AUROC of eight": fmean(auroc_terms(*pair).mean() for pair in zip(true.T, chances.T, strict=True)),
        "F1 of eight": fmean(one.F1 for one in found.values()),
    }


def of_the_reader(studies: list[dict[str, Any]]) -> float:
    """The mean F1 of what the reference reports state, against people's terms."""
    listed, names = chest_list(), list(parse_list(chest_list()).terms)
    true = [[name for term in study["problems"] for name in findings_in_label(listed, term)] for study in studies]
    said = [findings_in(listed, study["report"]).stated for study in studies]
    return mean_of(label_scores(names, as_table(names, true), as_table(names, said)), "F1")


def main(reports: Path, comparison: Path) -> None:
    studies = {row["study"]: row for row in map(json.loads, reports.read_text().splitlines())}
    print(f"the reader: F1 {of_the_reader([study for study in studies.values() if study['split'] == 'test']):.1f}")
    arms = defaultdict(list)
    for path in comparison.glob("runs/*/*/**/predictions.json"):
        rows = json.loads(path.read_text())
        own = [studies[row["image_id"].partition("_")[0]] for row in rows]
        arm = path.relative_to(comparison).parts[2].partition("-")[0]
        arms[arm].append((of_reports if "caption" in rows[0] else of_labels)(own, rows))
    for arm, scores in sorted(arms.items()):
        print(f"{arm}:", ", ".join(f"{name} {fmean(one[name] for one in scores):.1f}" for name in scores[0]))


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
