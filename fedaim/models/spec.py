"""The description of a model on aimNet that its model.json holds."""

from pydantic import BaseModel

from fedaim.aimnet.shared import InputShape
from fedaim.settings.base import Task
from fedaim.settings.model import ModelSettings

MAX_LENGTH = 100  # words of a text that a model reads or writes


class LanguageModelSize(BaseModel):
    width: int
    heads: int
    layers: int


class ModelSpec(BaseModel):
    """All that is needed to build a site's model again."""

    task: Task
    decoder: str
    settings: ModelSettings
    shape: InputShape
    concepts: list[str]
    words: list[str]
    answers: list[str] = []
    max_length: int
    beam_size: int
    labels: list[str] | None = None  # the detector's, if the features are regions with boxes
    object_names: list[tuple[str, str]] = []  # what a captioner may call a region: singular and plural
    language_model: LanguageModelSize | None = None
