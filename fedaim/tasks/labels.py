"""Labels: a sample is an image, and its references are any number of labels."""

import re
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, ClassVar

import numpy as np

from fedaim.data.annotations.cells import as_texts
from fedaim.data.samples import LIST_MARK, Sample
from fedaim.errors import FedaimError
from fedaim.eval.labels import Chosen, as_table, auroc_terms, label_scores, mean_of, mistakes
from fedaim.eval.scores import Scores
from fedaim.eval.task import Scoring, TaskKind
from fedaim.features.batches import Batches
from fedaim.features.extraction import FeatureFacts
from fedaim.models.labeller import MOST_LABELS, NO_LABEL, Labeller, LabellerSpec
from fedaim.models.seam import Arm, Family, LocalModel
from fedaim.settings.member import Member
from fedaim.settings.schema import Plan
from fedaim.storage.files import write_json

_TYPED = "\0"  # marks a cell that was text and no list, until it is known what parts its labels
CHANCE = 50.0


class Labels(TaskKind):
    column, text, headers = (
        "labels",
        "label",
        ("labels", "findinglabels", "problems", "tags", "label", "classes", "class"),
    )
    title, does, pipeline = "Labelling images", "gives images any number of labels", "image-classification"
    floor, floor_by = "Chance for AUROC, and always stating every label for F1.", "chance"
    rightness_is = "An image is right if no label is missed or invented."
    has_slices = False
    meanings: ClassVar[Mapping[str, str]] = {
        "AUROC": "How often an image that has a label gets a higher probability of it than one that has not, as a mean "
        "over labels. Chance is 50, and 100 is perfect.",
        "F1": "Whether the model states the labels that people gave, from 0 to 100, as a mean over labels. It is high "
        "only if few are missed and few are invented.",
    }

    def references(self, cell: Any) -> list[str]:
        """An empty cell is an image with no label."""
        texts = as_texts(cell)
        is_typed = isinstance(cell, str) and not cell.lstrip().startswith("[")
        return [_TYPED * is_typed + text for text in texts] or [NO_LABEL]

    def tidied(self, samples: list[Sample]) -> list[Sample]:
        """Commas part labels only where nothing else does: "Hernia, Hiatal" may be one. Letter case never does."""
        cells = {text for sample in samples for text in sample.references} - {NO_LABEL}
        has_other = any(re.search("[|;]", cell) or not cell.startswith(_TYPED) for cell in cells)
        parts = {cell: re.split("[|;]" if has_other else ",", cell.removeprefix(_TYPED)) for cell in cells}
        spellings: dict[str, str] = {}

        def labels_of(sample: Sample) -> tuple[str, ...]:
            found = (label for cell in sample.references for part in parts.get(cell, ()) if (label := part.strip()))
            return tuple(dict.fromkeys(spellings.setdefault(label.casefold(), label) for label in found)) or (NO_LABEL,)

        return [replace(sample, references=labels_of(sample)) if sample.references else sample for sample in samples]

    def score(self, samples: Sequence[Sample], predictions: Sequence[str], how: Scoring) -> Scores:
        """Over the labels of the samples, so that every model is judged by the same. One that it lacks gets chance."""
        names = labels_in(samples)
        keys = [name.casefold() for name in names]
        true = as_table(keys, [_folded(sample.references) for sample in samples])
        said = as_table(keys, [_folded(text.split(LIST_MARK)) for text in predictions])
        labels = label_scores(names, true, said)
        if not any(one.in_mean for one in labels.values()):
            return Scores(notes=["No label is in some of the test samples and not in others, so there are no scores."])
        known = [
            {n.casefold(): p for n, p in text.chances.items()} if isinstance(text, Chosen) else {}
            for text in predictions
        ]
        terms = []
        for name, key, has, stated in zip(names, keys, true.T, said.T, strict=True):
            if not has.all():
                own = auroc_terms(
                    has, np.array([row.get(key, flag) for row, flag in zip(known, stated, strict=True)], float)
                )
                labels[name].AUROC = float(own.mean())
                terms += [own] * labels[name].in_mean
        values = {metric: mean_of(labels, metric) for metric in ("AUROC", "F1")}
        floor = Scores({"AUROC": CHANCE, "F1": mean_of(labels, "F1_floor")}, [CHANCE] * len(samples))
        return Scores(values, np.mean(terms, axis=0).tolist(), floor=floor, labels=labels)

    def rightness(self, sample: Sample, prediction: str) -> float:
        return float(not self.mistakes(sample, prediction))

    def mistakes(self, sample: Sample, prediction: str) -> dict[str, list[str]]:
        return mistakes(_folded(sample.references), _folded(prediction.split(LIST_MARK))) if sample.references else {}

    def write(self, path: Path, samples: Sequence[Sample], predictions: Sequence[str]) -> None:
        rows = [
            {
                "image_id": sample.id,
                "labels": [n for n in text.split(LIST_MARK) if n != NO_LABEL],
                "probabilities": getattr(text, "chances", {}),
            }
            for sample, text in zip(samples, predictions, strict=True)
        ]
        write_json(path, rows)


def labels_in(samples: Sequence[Sample]) -> list[str]:
    """Commonest first, each in one letter case."""
    counts = Counter(label for sample in samples for label in sample.references if label != NO_LABEL)
    spellings: dict[str, str] = {}
    return list(dict.fromkeys(spellings.setdefault(label.casefold(), label) for label, _ in counts.most_common()))


def _folded(labels: Sequence[str]) -> list[str]:
    return [label.casefold() for label in labels if label != NO_LABEL]


class LabelFamily(Family):
    arms: ClassVar[Mapping[str, Arm]] = {"baseline": Arm({"concept_map": False})}

    def build(self, plan: Plan, member: Member, train: Batches, facts: FeatureFacts) -> LocalModel:
        if not 0 < len(names := labels_in(train.samples)) <= MOST_LABELS:
            raise FedaimError(
                f"{member.name}: its training images have {len(names):,} different labels, and from 1 to "
                f"{MOST_LABELS:,} can be learnt. Name the column of labels in `columns`."
            )
        model = Labeller(LabellerSpec(**LabellerSpec.fields_for(plan, member.task, train, facts), names=names))
        model.fit(train)
        return model

    def rebuild(self, description: Mapping[str, Any], source: str) -> LocalModel:
        return Labeller(LabellerSpec.model_validate(description))

    def common_description(
        self, description: Mapping[str, Any], cohorts: Sequence[Sequence[Sample]]
    ) -> dict[str, Any] | None:
        groups = Counter(label for samples in cohorts for label in _folded(labels_in(samples)))
        names = [name for name in description["names"] if groups[name.casefold()] > 1]
        return {**description, "names": names} if names else None
