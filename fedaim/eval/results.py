"""What a finished run knows about each client. Reports are made from these alone."""

from pathlib import Path

from pydantic import BaseModel, ConfigDict, Field

from fedaim.eval.intervals import Interval, interval_of
from fedaim.eval.pages import counted
from fedaim.eval.reliability import Reliability
from fedaim.eval.scores import LabelScore
from fedaim.eval.task import task_of
from fedaim.settings.base import Task
from fedaim.settings.catalog import main_metric
from fedaim.storage.formats import RESULT
from fedaim.storage.site_record import Sent

ENOUGH_IMAGES = 100  # with fewer, an accuracy is uncertain by 10 points or more either way
SAME_TEXTS = 50  # images for each different caption, from which a model is said to repeat itself


class RoundRecord(BaseModel):
    round: int
    loss: float | None = None
    val: float | None = None
    sent: int = 0  # bytes of tensors, from the client's side
    received: int = 0


class Pointer(BaseModel):
    word: str
    box: tuple[float, float, float, float]  # left, top, right, bottom, as shares of the image


class Example(BaseModel):
    image: str
    jpeg: str  # a thumbnail, in base64
    concepts: list[str]
    question: str
    prediction: str
    references: list[str]
    pointers: list[Pointer] = []
    mistakes: dict[str, list[str]] = {}  # by "missed" and "invented"


class Slice(BaseModel):
    """The main metric on some of the test samples."""

    samples: int
    images: int
    score: float
    ci95: Interval | None
    floor: float | None


class Assessment(BaseModel):
    floor: float | None = None  # the main metric without the images
    floors: dict[str, float] = {}  # likewise, by metric
    labels: dict[str, LabelScore] = {}  # or findings
    different_texts: int | None = None  # among the captions written
    questions: dict[str, Slice] = {}  # closed and open
    columns: dict[str, dict[str, Slice]] = {}  # by the test file's column, then by its value
    too_varied: list[str] = []  # columns with too many values to list


class ClientResult(BaseModel):
    model_config = ConfigDict(populate_by_name=True)

    name: str
    task: Task
    decoder: str
    images: dict[str, int]  # by split
    test: dict[str, float]
    rounds: list[RoundRecord]
    best_round: int | None = None
    ancestors: list[str] = []  # the runs that this one went on from, in a few words each
    forgotten_ancestors: int = 0  # so many of those, from the first, have left nothing in its weights
    epsilon: float | None = None  # over all the runs in its record. None: no noise, or a note says why none holds
    # The rest exists only where the client's data lives.
    earlier_runs: list[Sent] = []  # those in its record, with what it sent in each
    warnings: list[str] = []  # held-out images that were, or may have been, trained on; they name no file or group
    self_critical: list[RoundRecord] = []  # the rounds of that last stage, if its model was kept
    map_weight: float | None = None  # how far the concept map sways the final model, from 0 to 1
    # Only releases 0.1 and 0.2 set these four.
    fine_tuned: bool = False  # at home, after the last round
    kept_alone: bool = False  # the final model and its scores are those of training alone
    predictor_weight: float | None = Field(default=None, validation_alias="reliance", serialization_alias="reliance")
    second_opinion: float | None = None
    notes: list[str] = []
    skipped: list[str] = []
    holdings: dict[str, int] = {}  # as in `Dataset.holdings`
    data_notes: list[str] = []  # what reading the data found; they name files
    examples: list[Example] = []
    by_image: list[tuple[float, int]] = []  # each test image's summed main metric, and its number of samples
    groups: list[int] = []  # each test image's group, such as a patient, by number; empty if the file has none
    assessment: Assessment = Assessment()
    reliability: Reliability | None = None

    @property
    def metric(self) -> str:
        return main_metric(self.task)

    @property
    def interval(self) -> Interval | None:
        """95% for the main metric."""
        return interval_of(self.by_image, self.groups)

    @property
    def cautions(self) -> list[str]:
        """Reasons to doubt the test score. They quote nothing from the site's files."""
        found, count, floor = [], len(set(self.groups)) or len(self.by_image), self.assessment.floor
        if 0 < count < ENOUGH_IMAGES:
            size = (
                counted(count, "image")
                if count == len(self.by_image)
                else f"{counted(count, 'group')}, such as patients"
            )
            found.append(
                f"{self.name}'s test split has only {size}, too few for its scores to mean much. "
                f"Aim for {ENOUGH_IMAGES} or more."
            )
        if floor is not None and count and min(self.interval or [self.test[self.metric]]) <= floor:
            found.append(
                f"{self.name}'s {self.metric}, {self.test[self.metric]:.1f}, is not clearly above the {floor:.1f} that "
                f"{task_of(self.task).floor_by} reaches. Its model may make little use of the images."
            )
        if (texts := self.assessment.different_texts) and texts * SAME_TEXTS <= len(self.by_image):
            found.append(
                f"{self.name}'s model wrote only {counted(texts, 'different text')} for {len(self.by_image):,} images."
            )
        return found

    def save(self, path: Path) -> None:
        RESULT.write(path, self.model_dump(by_alias=True))

    @classmethod
    def load(cls, path: Path) -> "ClientResult":
        return RESULT.read_as(cls, path)
