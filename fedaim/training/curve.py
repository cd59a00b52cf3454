"""A model's learning curve, and its score on the validation split."""

from fedaim.eval.predictions import validation_scores
from fedaim.eval.results import RoundRecord
from fedaim.features.batches import Batches
from fedaim.models.seam import LocalModel
from fedaim.settings.base import Task
from fedaim.settings.catalog import main_metric
from fedaim.storage.checkpoints import State


class Curve:
    def __init__(self, model: LocalModel, task: Task, validation: Batches, every: int, last_round: int) -> None:
        self.model, self.task, self.validation = model, task, validation
        self._every, self._last_round = every, last_round
        self.rounds: list[RoundRecord] = []

    @property
    def latest_round(self) -> int:
        return self.rounds[-1].round if self.rounds else 0

    def end_round(self, number: int, loss: float | None) -> RoundRecord:
        is_due = number % self._every == 0 or number == self._last_round
        self.rounds.append(RoundRecord(round=number, loss=loss, val=self.validate() if is_due else None))
        return self.rounds[-1]

    def validate(self, quick: bool = True) -> float:
        scores = validation_scores(self.task, self.validation.samples, self.model.predict_all(self.validation, quick))
        return scores.values.get(main_metric(self.task), 0.0)

    def state(self) -> State:
        return State(values={"rounds": [record.model_dump() for record in self.rounds]})

    def restore(self, state: State) -> None:
        self.rounds = [RoundRecord(**values) for values in state.values["rounds"]]
