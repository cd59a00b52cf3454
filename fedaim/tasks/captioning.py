"""Captioning: a sample is an image, and its references are people's captions or reports."""

import csv
import io
from collections.abc import Mapping, Sequence
from pathlib import Path
from statistics import fmean
from typing import ClassVar

from fedaim.data.findings import are_reports, findings_in, truth_of
from fedaim.data.samples import Sample
from fedaim.data.words import split_words
from fedaim.eval.captions import cider_of_each, score_captions
from fedaim.eval.constant_text import best_constant
from fedaim.eval.labels import mistakes, score_findings
from fedaim.eval.scores import Scores
from fedaim.eval.task import Scoring, TaskKind
from fedaim.storage.files import write_atomically, write_json

FEWEST_FOR_A_FLOOR = 50  # test images that stand in for training ones. Among fewer, a caption would score itself


class Captioning(TaskKind):
    title, does, pipeline = "Writing captions", "writes captions for images", "image-to-text"
    floor = "Writing one and the same text for every image: the training text that scores best."
    floor_by = "one constant text"
    rightness_is = "A caption’s accuracy is the share of its words that a person used for the same image."
    meanings: ClassVar[Mapping[str, str]] = {
        "CIDEr": "How closely captions agree with those that people wrote, with telling words counting most. It is no "
        "percentage: it runs from 0 to 1,000, and is high wherever captions repeat. Compare it on one test set only.",
        "BLEU": "The share of a caption's words (BLEU-1) and of its runs of up to four words (BLEU-4) that people also "
        "used, from 0 to 100.",
        "METEOR": "Agreement with people's words, allowing for word endings and synonyms, from 0 to 100.",
        "ROUGE-L": "How much of people's wording a caption has in the same order, from 0 to 100.",
        "SPICE": "Agreement with people on the objects, their properties and their relations, from 0 to 100.",
        "WER": "The word error rate: how many words must be changed, added or removed to get the one right text, for "
        "each 100 of its words. Lower is better.",
        "findings F1": "Whether reports state the findings that people did, from 0 to 100, as a mean over findings. "
        "It is high only if both precision and recall are.",
        "findings precision": "Of the findings that the model stated, the share that people found too.",
        "findings recall": "Of the findings that people found, the share that the model stated.",
    }

    def score(self, samples: Sequence[Sample], predictions: Sequence[str], how: Scoring) -> Scores:
        stand_ins = samples if how.floor_from is not None and len(samples) >= FEWEST_FOR_A_FLOOR else ()
        constant = best_constant(train) if (train := how.floor_from or stand_ins) else None
        scores = score_captions([s.references for s in samples], predictions, how.metrics, how.exact, constant)
        scores.different_texts = len(set(predictions))
        if are_reports(samples) and (how.exact or not how.metrics):  # validation needs only the main metric
            found = score_findings(samples, predictions)
            scores.values, scores.labels, scores.notes = (
                scores.values | found.values,
                found.labels,
                scores.notes + found.notes,
            )
            if scores.floor and constant:
                scores.floor.values |= score_findings(samples, [constant] * len(samples)).values
        return scores

    def main_scores(self, samples: Sequence[Sample], several: Sequence[Sequence[str]]) -> list[float]:
        return cider_of_each([sample.references for sample in samples], several)

    def rightness(self, sample: Sample, prediction: str) -> float:
        used = {word for reference in sample.references for word in split_words(reference.casefold())}
        return fmean([word in used for word in split_words(prediction.casefold())] or [0])

    def mistakes(self, sample: Sample, prediction: str) -> dict[str, list[str]]:
        if not (sample.report and sample.references):
            return {}
        return mistakes(truth_of(sample.report), findings_in(sample.report.listed, prediction).stated)

    def write(self, path: Path, samples: Sequence[Sample], predictions: Sequence[str]) -> None:
        """Reports also go to two tables that CheXbert's labeller reads, row for row."""
        write_json(path, [{"image_id": s.id, "caption": text} for s, text in zip(samples, predictions, strict=True)])
        if are_reports(samples):
            for name, texts in (("written", predictions), ("reference", [" ".join(s.references[:1]) for s in samples])):
                table = io.StringIO()
                safe = ("'" * text.startswith(("=", "+", "-", "@")) + text for text in texts)  # or it is a formula
                csv.writer(table).writerows([["Report Impression"], *zip(safe)])
                write_atomically(path.with_name(f"reports-{name}.csv"), table.getvalue().encode())
