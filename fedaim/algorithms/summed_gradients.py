"""Teaches the concept map: a site sends its patients' summed gradient, and the server steps along the sites' mean."""

from typing import Any

from fedaim.aimnet.map_learning import map_step
from fedaim.algorithms.base import Algorithm, SiteRound
from fedaim.storage.checkpoints import Arrays


class SummedGradients(Algorithm):
    follows_training = False

    def prepare(self, model: Any, train: Any) -> None:
        self._teacher = model.map_teacher(train)

    def contribution(self, local: SiteRound) -> Arrays:
        return self._teacher.terms()

    def step(self, weights: Arrays, mean: Arrays, memory: Arrays) -> Arrays:
        return map_step(weights, mean, memory)
