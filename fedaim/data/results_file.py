"""Pairs a file of predictions with a file of references."""

from collections import defaultdict
from pathlib import Path

from fedaim.data.cells import BadCell, as_id, as_text, as_texts
from fedaim.data.readers import Reader
from fedaim.data.samples import Sample
from fedaim.errors import FedaimError


def pair_predictions(reader: Reader, samples: list[Sample], path: Path) -> list[tuple[Sample, str]]:
    """In the order of `samples`. A row names its sample by id, or else by image (and question)."""
    is_vqa = reader.task == "vqa"
    id_field, text_field = ("question_id", "answer") if is_vqa else ("image_id", "caption")
    named: dict[object, list[Sample]] = defaultdict(list)
    for sample in samples:
        for key in {sample.id, (sample.image, ""), (sample.image, sample.question)}:
            named[key].append(sample)
    predictions: dict[int | str, str] = {}
    for place, fields in reader.rows(path):
        if "listing" in fields:
            continue
        try:
            image = as_text(fields.get("image", fields.get("image_id"))).replace("\\", "/")
            given, question = as_id(fields.get(id_field)), " ".join(as_text(fields.get("question")).split())
            matches = named.get(given) or (named.get((image, question)) if given == "" or not is_vqa else None)
            label = repr(image if given == "" else given)
            texts = as_texts(fields.get(text_field))
            if text_field not in fields or len(texts) > 1:
                raise BadCell(f"must have exactly one '{text_field}'")
            if not matches:
                raise BadCell(f"{label} is not in the references. Check that the files belong together")
            if len(matches) > 1:
                raise BadCell(f"{label} has several questions. Add 'question_id' or 'question'")
            if matches[0].id in predictions:
                raise BadCell(f"is a second prediction for {label}. Keep one")
        except BadCell as error:
            raise FedaimError(f"{path}, {place}: {error}.") from None
        predictions[matches[0].id] = texts[0] if texts else ""
    if not predictions:
        raise FedaimError(f"{path}: holds no predictions. Check the file.")
    return [(sample, predictions[sample.id]) for sample in samples if sample.id in predictions]
