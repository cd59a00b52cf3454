"""The description of a model on aimNet that its model.json holds."""

from pydantic import BaseModel, Field

from fedaim.aimnet.shared import InputShape
from fedaim.settings.base import Task
from fedaim.settings.model import ModelSettings

MAX_LENGTH = 2_000  # words or subwords of a text that a model reads or writes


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
    # A shared decoder of the paper's has the public words and answers first. So many at the end are the site's own.
    home_words: int = 0
    home_answers: int = 0
    max_length: int
    beam_size: int
    as_written: bool = False  # its words include signs, and each letter case apart
    longest_repeat: int | None = None  # the most words in a run that a caption may say again
    labels: list[str] | None = None  # the detector's, if the features are regions with boxes
    object_names: list[tuple[str, str]] = []  # what a captioner may call a region: singular and plural
    language_model: LanguageModelSize | None = None
    text_encoder: str | None = None  # what the model needs to read a question
    own_pooling: bool = False  # of that encoder
    question_words: list[str] = []  # what such a model has been asked with
    of_large_site: bool = False  # a default decoder then trains otherwise, and an answerer has one more part
    phrases: list[str] = []  # whole captions that a captioner may pick
    second_opinion: str | None = None  # the text encoder of that part, which only models of release 0.2 have
    on_pixels: bool = Field(default=False, exclude=True)  # only training asks, so it is not stored
    is_shared: bool = Field(default=False, exclude=True)  # whether its decoder is averaged; likewise

    @property
    def rows_of_texts(self) -> dict[str, list[str]]:
        """The buffers with a row for each answer or phrase, whichever of them a model has."""
        of_answers = dict.fromkeys(("answer_vectors", "advice.opinion.answer_vectors"), self.answers)
        return of_answers | dict.fromkeys(("phrasebook.by_image", "phrasebook.by_words"), self.phrases)
