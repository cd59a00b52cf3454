"""What a finished run knows about each client. Reports are made from these alone."""

from pathlib import Path

from pydantic import BaseModel, ConfigDict, Field

from fedaim.eval.scores import MAIN_METRIC
from fedaim.settings.base import Task
from fedaim.storage.files import read_versioned_json, write_json

FORMAT = 1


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


class ClientResult(BaseModel):
    model_config = ConfigDict(populate_by_name=True)

    name: str
    task: Task
    decoder: str
    images: dict[str, int]  # by split
    test: dict[str, float]
    rounds: list[RoundRecord]
    best_round: int | None = None
    # The rest exists only where the client's data lives.
    self_critical: list[RoundRecord] = []  # the rounds of that last stage, if its model was kept
    # How much the concept predictor counts in the final model, from 0 to 1. Files call it "reliance".
    predictor_weight: float | None = Field(default=None, validation_alias="reliance", serialization_alias="reliance")
    notes: list[str] = []
    skipped: list[str] = []
    examples: list[Example] = []
    by_image: list[tuple[float, int]] = []  # each test image's summed main metric, and its number of samples

    @property
    def metric(self) -> str:
        return MAIN_METRIC[self.task]

    def save(self, path: Path) -> None:
        write_json(path, {"format": FORMAT, **self.model_dump(by_alias=True)})

    @classmethod
    def load(cls, path: Path) -> "ClientResult":
        return cls.model_validate(read_versioned_json(path, FORMAT))
