"""Pairs a file of predictions with a file of references."""

import re
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

from fedaim.data.annotations.cells import BadCell, as_id, as_names, as_text, as_texts
from fedaim.data.annotations.columns import TASK_FIELDS, TEXT_FIELD, Row, fold
from fedaim.data.annotations.conversations import without_placeholder
from fedaim.data.annotations.readers import Reader
from fedaim.data.annotations.results_checks import Predicted, check_not_the_truth, check_order
from fedaim.data.annotations.results_rows import ResultsReader, names_a_sample
from fedaim.data.images.names import ImageNames
from fedaim.data.samples import Sample
from fedaim.data.skips import log_skipped
from fedaim.data.splits import by_image
from fedaim.errors import FedaimError
from fedaim.machine.terminal import log
from fedaim.settings.base import Task
from fedaim.settings.data import Columns, DataSettings


def read_pairs(data: DataSettings, references: Path, results: Path, own: Columns) -> list[tuple[Sample, str]]:
    """A column in `data` counts for whichever of the two files has it, and one in `own` for the results."""
    reader = Reader(data.task, data.columns, data.encoding, may_lack_columns=True)
    samples = reader.read([references])
    answered = [sample for sample in samples if sample.references]
    if not answered:
        raise FedaimError(f"{references}: holds no references. Name the file that has them.")
    log_skipped(references.name, reader.skipped + reader.set_aside)
    own_columns = own.model_dump(exclude_none=True)
    columns = Columns(**{**data.columns.model_dump(), **own_columns})
    is_told = TEXT_FIELD[data.task] in own_columns
    results_reader = ResultsReader(data.task, columns, data.encoding, is_told=is_told)
    try:
        rows = results_reader.predictions(results)
        is_named = any(names_a_sample(fields) for _, fields in rows) or not rows
        if is_named and data.task == "vqa" and columns.question_id is None:
            answered = _with_meant_ids(answered, rows, results) if _are_numbered_by_row(samples) else answered
        predicted = _by_name(results_reader, rows, answered, results) if is_named else []
    except FedaimError:
        results_reader = ResultsReader(data.task, columns, data.encoding, is_told=is_told)
        if not (rows := results_reader.without_ids(results)):
            raise
        is_named = False
    if not is_named:
        predicted = _by_order(rows, answered if len(rows) == len(answered) else samples, data.task, results)
    if not is_told:
        check_not_the_truth(results, predicted, TEXT_FIELD[data.task])
    pairs = [(one.sample, one.text) for one in predicted]
    for name, header in columns:
        found = results_reader.findings.columns | (set() if name in own_columns else reader.findings.columns)
        if header and name in TASK_FIELDS[data.task] and name not in found:
            raise FedaimError(f"{results}: has no column '{header}' to read the {name} from. Correct the option.")
    for note in (*reader.findings.notes, *results_reader.findings.notes):
        log.warning("%s", note)
    if len(pairs) < len(answered):
        log.warning("Only the %d of %d samples that have a prediction are scored.", len(pairs), len(answered))
    return pairs


def _are_numbered_by_row(samples: list[Sample]) -> bool:
    return all(sample.id == row for row, sample in enumerate(samples))


def _with_meant_ids(samples: list[Sample], rows: list[Row], results: Path) -> list[Sample]:
    """Questions without a `question_id` are numbered by row. Another tool's results go by their column `id`."""
    header = next((header for header in samples[0].columns if fold(header) == "id"), None)
    if header is None:
        return samples
    own = [replace(sample, id=as_id(sample.columns.get(header))) for sample in samples]
    written = {str(fields.get("question_id")).strip() for _, fields in rows}
    if own == samples or not written <= {str(sample.id) for sample in own}:
        return samples
    if written == {str(sample.id) for sample in samples}:
        log.warning("%s: its ids are taken as row numbers from 0. If not, add --column question_id=%s", results, header)
        return samples
    return own


def _by_name(reader: Reader, rows: list[Row], samples: list[Sample], path: Path) -> list[Predicted]:
    """In the order of `samples`. A row names its sample by id, or else by image (and question)."""
    finder = _Finder(samples, reader.task == "vqa")
    found: dict[int, Predicted] = {}
    for place, fields in rows:
        with _at(path, place):
            text = _one_text(fields, TEXT_FIELD[reader.task])
            sample, label = finder.find({**fields, "image": reader.packed.named(fields.get("image"), path)})
            if id(sample) in found:
                raise BadCell(f"is a second prediction for {label}. Keep one")
        found[id(sample)] = Predicted(sample, text, fields)
    if not found:
        raise FedaimError(f"{path}: holds no predictions. Check the file.")
    return [found[id(sample)] for sample in samples if id(sample) in found]


def _by_order(rows: list[Row], samples: list[Sample], task: Task, path: Path) -> list[Predicted]:
    id_field, unit = ("question_id", "questions") if task == "vqa" else ("image", "images")
    if len(rows) != len(samples):
        raise FedaimError(
            f"{path}: has no ids, so it is paired by order, but it has {len(rows):,} predictions and the references "
            f"have {len(samples):,} {unit}. Give one for each, or add a column '{id_field}'. "
            "A header that was counted can be named with --results-column."
        )
    found = []
    for (place, fields), sample in zip(rows, samples, strict=True):
        with _at(path, place):
            found.append(Predicted(sample, _one_text(fields, TEXT_FIELD[task]), fields))
    check_order(path, found, id_field)
    log.warning("%s: has no ids, so its predictions were paired by order with the references' %s.", path, unit)
    return [one for one in found if one.sample.references]


@contextmanager
def _at(path: Path, place: str) -> Iterator[None]:
    try:
        yield
    except BadCell as error:
        raise FedaimError(f"{path}, {place}: {error}.") from None


def _one_text(fields: dict[str, Any], name: str) -> str:
    """A model may well answer "[2001, 2003]"."""
    if name not in fields:
        raise BadCell(f"must have exactly one '{name}'. Name its column with --results-column")
    value = fields[name]
    texts = as_texts(value)
    if len(texts) > 1 and isinstance(value, str):
        texts = as_texts([value])
    if len(texts) > 1:
        raise BadCell(f"must have exactly one '{name}'")
    return texts[0] if texts else ""


class _Finder:
    def __init__(self, samples: list[Sample], is_vqa: bool) -> None:
        self._is_vqa, self._by_image = is_vqa, by_image(samples)
        self._names = ImageNames(self._by_image)
        self._by_id = defaultdict(list)
        for sample in samples:
            self._by_id[sample.id].append(sample)

    def find(self, fields: dict[str, Any]) -> tuple[Sample, str]:
        written = next(iter(as_names(fields.get("image"))), "")
        image = written or as_text(fields.get("image_id"))
        given = as_id(fields.get("question_id" if self._is_vqa else "image_id"))
        if given == "" and not self._is_vqa:
            given = as_id(written)  # a key of a file that is keyed by id
        label = repr(image if given == "" else given)
        question = without_placeholder(" ".join(as_text(fields.get("question")).split()))
        # References without ids are numbered by row, so an id alone is not believed against the image.
        named = self._images(image) if image else []
        matches = [s for s in self._by_id.get(given, ()) if not (written and named) or s.image in named]
        if not matches or (self._is_vqa and question and matches[0].question != question):
            if len(named) > 1 and not matches:
                raise BadCell(f"{label} could be {named[0]} or {named[1]}. Write its whole path")
            on_image = self._by_image[named[0]] if named else []
            asked = [sample for sample in on_image if sample.question == question]
            matches = asked or matches or ([] if self._is_vqa and question else on_image)
        if not matches:
            raise BadCell(f"{label} is not in the references. Check that the files belong together")
        if len(matches) > 1:
            raise BadCell(f"{label} has several questions. Add 'question_id' or 'question'")
        return matches[0], label

    def _images(self, written: str) -> list[str]:
        """References may name by id alone an image that the results name by its file."""
        images = self._names.find(written).images
        number = re.search(r"([0-9]{1,18})\.\w{3,4}$", written)
        return images or ([str(int(number[1]))] if number and str(int(number[1])) in self._by_image else [])
