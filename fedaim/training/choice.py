"""A model's learning curve, and the weights of the round that validated best."""

import hashlib

from fedaim.eval.results import RoundRecord
from fedaim.features.batches import Batches
from fedaim.models.seam import LocalModel
from fedaim.settings.base import Task
from fedaim.storage.checkpoints import Arrays, State
from fedaim.training.validation import Validated


class ModelChoice:
    def __init__(self, model: LocalModel, task: Task, validation: Batches, every: int, last_round: int) -> None:
        self.model, self.task, self.validation = model, task, validation
        self._every, self._last_round = every, last_round
        self.rounds: list[RoundRecord] = []
        self.best: Arrays = {}
        self._latest: tuple[bytes, Validated] | None = None

    @property
    def latest_round(self) -> int:
        return self.rounds[-1].round if self.rounds else 0

    @property
    def best_round(self) -> int | None:
        """The round with the highest validation score. On a tie the later one wins."""
        scored = [(record.val, record.round) for record in self.rounds if record.val is not None]
        return max(scored)[1] if scored else None

    @property
    def best_score(self) -> float:
        return max(record.val for record in self.rounds if record.val is not None)

    def end_round(self, number: int, loss: float | None) -> RoundRecord:
        record = RoundRecord(round=number, loss=loss)
        self.rounds.append(record)
        if number % self._every == 0 or number == self._last_round:
            self._validate(record)
        return record

    def validate(self) -> Validated:
        """The last steps of a run ask for the same weights' score several times."""
        weights = hashlib.sha256()
        for array in self.model.weights().values():
            weights.update(array.tobytes())
        if self._latest is None or self._latest[0] != weights.digest():
            self._latest = weights.digest(), Validated.of(self.model, self.task, self.validation)
        return self._latest[1]

    def _validate(self, record: RoundRecord) -> None:
        record.val = self.validate().score
        if self.best_round == record.round:
            self.best = self.model.weights()

    def load_best(self) -> float:
        """Put the best weights into the model, and return their validation score."""
        if self.rounds[-1].val is None:  # the site missed the last round
            self._validate(self.rounds[-1])
        self.model.load_best(self.best)
        return self.best_score

    def state(self) -> State:
        return State(self.best, {"rounds": [record.model_dump() for record in self.rounds]})

    def restore(self, state: State) -> None:
        self.best, self.rounds = state.arrays, [RoundRecord(**values) for values in state.values["rounds"]]
