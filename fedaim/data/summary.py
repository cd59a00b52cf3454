"""Counts and lengths of a site's data."""

from collections import Counter
from dataclasses import asdict
from statistics import fmean
from typing import Any

from fedaim.data.reading import reading_of
from fedaim.data.samples import Dataset
from fedaim.data.words import split_words
from fedaim.settings.base import Task


def summarise(task: Task, dataset: Dataset) -> dict[str, Any]:
    train, asks = dataset.splits["train"], reading_of(task).asks
    texts = [sample.question for sample in train] if asks else [text for s in train for text in s.references]
    lengths = [len(split_words(text)) for text in texts]
    summary: dict[str, Any] = {
        "task": task,
        "splits": {
            split: {
                "images": len({sample.image for sample in samples}),
                "texts": len(samples) if asks else sum(len(sample.references) for sample in samples),
            }
            for split, samples in dataset.splits.items()
        },
        "words": {"shortest": min(lengths), "mean": round(fmean(lengths), 2), "longest": max(lengths)},
        "skipped": [asdict(skip) for skip in dataset.skipped],
        "unnamed_images": dataset.unnamed,
        "blank_images": sorted(dataset.blank),
        "notes": dataset.notes,
    }
    if (column := reading_of(task).column) != "caption":  # its references recur
        answers = Counter(answer for sample in train for answer in sample.references)
        summary[f"commonest_{column.removesuffix('s')}s"] = dict(answers.most_common(10))
    return summary
