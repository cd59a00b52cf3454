"""One model for a site with captions and questions: two decoders on one aimNet.

The first is the client's own, and keeps its names and its part in the federation. The second stays at home.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

import torch
from PIL.Image import Image
from torch import Tensor, nn

from fedaim.aimnet.map_learning import MapTeacher
from fedaim.data.samples import Sample
from fedaim.features.batches import Batches, Groups, of_task
from fedaim.features.seen import Seen
from fedaim.models.abilities import Explaining, Explanation, UsesMap, Validation
from fedaim.models.on_aimnet import AimNetModel
from fedaim.models.seam import LocalModel, Loss
from fedaim.settings.base import Task
from fedaim.storage.checkpoints import Arrays

ALSO = "also."
T = TypeVar("T")


class TwoTasks(LocalModel, UsesMap, Explaining):
    def __init__(self, first: AimNetModel, second: AimNetModel) -> None:
        super().__init__()
        second.shared = first.shared
        self.first, self.second = first, second
        self.tasks, self.input_shape, self.notes = (
            first.tasks + second.tasks,
            first.input_shape,
            first.notes + second.notes,
        )

    def _model_for(self, question: object) -> AimNetModel:
        return self.first if bool(question) == (self.tasks[0] == "vqa") else self.second

    def _both(self, named: Callable[[AimNetModel], Mapping[str, T]]) -> dict[str, T]:
        second = {ALSO + name: value for name, value in named(self.second).items() if not name.startswith("shared.")}
        return {**named(self.first), **second}

    def _apart(self, weights: Arrays) -> tuple[Arrays, Arrays]:
        first = {name: array for name, array in weights.items() if not name.startswith(ALSO)}
        second = {name.removeprefix(ALSO): a for name, a in weights.items() if name.startswith((ALSO, "shared."))}
        return first, second

    def loss(self, seen: Seen, groups: Groups) -> Tensor:
        first, second = (on_task(model.tasks[0], model.loss, seen, groups) for model in (self.first, self.second))
        return first + second

    def predict(self, seen: Seen, groups: Groups, quick: bool = False) -> list[str]:
        return self._by_task(seen, groups, lambda model, *batch: model.predict(*batch, quick))

    def rank(self, seen: Seen, groups: Groups, top: int) -> list[dict[str, float]]:
        return self._by_task(seen, groups, lambda model, *batch: model.rank(*batch, top))

    def _by_task(self, seen: Seen, groups: Groups, run: Callable[..., list[T]]) -> list[T]:
        found = {}
        for model in (self.first, self.second):
            places, own = of_task(groups, model.tasks[0])
            found[model] = iter(run(model, seen[places], own) if own else [])
        return [next(found[self._model_for(sample.question)]) for group in groups for sample in group]

    def description(self) -> dict[str, Any]:
        return {**self.first.description(), "also": self.second.description()}

    def trainable(self) -> dict[str, nn.Parameter]:
        return self._both(lambda model: model.trainable())

    def shareable(self) -> dict[str, nn.Parameter]:
        return self.first.shareable()

    def rate_of(self, parameter: str) -> float:
        return (self.second if parameter.startswith(ALSO) else self.first).rate_of(parameter.removeprefix(ALSO))

    def row_names(self) -> Mapping[str, Sequence[str]]:
        return self._both(lambda model: model.row_names())

    def statistics(self) -> Mapping[str, Tensor]:
        return self._both(lambda model: model.statistics())

    def map_teacher(self, train: Batches) -> MapTeacher | None:
        return self.first.map_teacher(train)

    def calibrate(self, train: Batches, judge: Validation) -> float | None:
        """Only the first task is validated, so the concept map has no say in the second."""
        return self.first.calibrate(train.of_task(self.tasks[0]), judge)

    def weights(self) -> Arrays:
        return self._both(lambda model: model.weights())

    def load_weights(self, weights: Arrays) -> None:
        for model, own in zip((self.first, self.second), self._apart(weights), strict=True):
            model.load_weights(own)

    def explain(self, seen: Seen, predictions: Sequence[str]) -> list[Explanation]:
        return self.first.explain(seen, predictions)

    def image_vectors(self, seen: Seen) -> Tensor:
        return self.first.image_vectors(seen)

    def question_vectors(self, questions: Sequence[str]) -> Tensor:
        return self._model_for(questions).question_vectors(questions)

    def concepts_behind(self, seen: Seen, said: Sample) -> list[str]:
        return self._model_for(said.question).concepts_behind(seen, said)

    def doubts(self, question: str) -> list[str]:
        return self._model_for(question).doubts(question)

    def look(self, pictures: Sequence[Image], seen: Seen, said: Sample) -> Image:
        return self._model_for(said.question).look(pictures, seen, said)


def on_task(task: Task, loss: Loss, seen: Seen, groups: Groups) -> Tensor:
    """The loss of a batch's samples of one task, of which it may have none."""
    places, own = of_task(groups, task)
    return loss(seen[places], own) if own else torch.zeros((), device=seen.device, requires_grad=True)
