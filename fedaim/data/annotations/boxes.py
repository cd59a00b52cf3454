"""Reads the true boxes of objects from a file in COCO's instances format."""

from collections import defaultdict
from pathlib import Path
from typing import Annotated

from pydantic import BaseModel, Field, FiniteFloat, ValidationError

from fedaim.data.annotations.text_files import read_text
from fedaim.data.samples import TrueBox
from fedaim.errors import FedaimError

Size = Annotated[FiniteFloat, Field(gt=0)]
_FIX = "`boxes` takes COCO's instances format, with images, annotations and categories."


class _Image(BaseModel):
    id: int | str
    file_name: str
    width: Size
    height: Size


class _Object(BaseModel):
    image_id: int | str
    category_id: int | str
    bbox: tuple[FiniteFloat, FiniteFloat, FiniteFloat, FiniteFloat]  # left, top, width, height


class _Category(BaseModel):
    id: int | str
    name: str


class _Instances(BaseModel):
    images: list[_Image] = Field(fail_fast=True)
    annotations: list[_Object] = Field(fail_fast=True)
    categories: list[_Category] = Field(fail_fast=True)


def read_boxes(path: Path, encoding: str) -> dict[str, list[TrueBox]]:
    """By image, as the file names it."""
    try:
        file = _Instances.model_validate_json(read_text(path, encoding))
    except ValidationError as error:
        first = error.errors(include_input=False)[0]
        place = " ".join(str(part + 1 if isinstance(part, int) else part) for part in first["loc"])
        raise FedaimError(f"{path}{', ' if place else ''}{place}: {first['msg']}. {_FIX}") from None
    images, categories = {str(i.id): i for i in file.images}, {str(c.id): c.name for c in file.categories}
    boxes = defaultdict(list)
    for number, found in enumerate(file.annotations, 1):
        image, category = images.get(str(found.image_id)), categories.get(str(found.category_id))
        if image is None or category is None:
            raise FedaimError(f"{path}, annotations {number}: names an image or a category that is not listed. {_FIX}")
        left, top, width, height = found.bbox
        box = left / image.width, top / image.height, (left + width) / image.width, (top + height) / image.height
        boxes[image.file_name].append(TrueBox(category, box))
    return boxes
