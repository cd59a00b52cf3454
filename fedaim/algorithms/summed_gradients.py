"""Teaches the concept map: a site sends its patients' summed gradient, and the server steps along the sites' mean."""

from typing import Any

from fedaim.aimnet.map_learning import map_step
from fedaim.aimnet.private_map import UNIT, bounded_terms, private_step
from fedaim.algorithms.base import Algorithm, SiteRound
from fedaim.storage.checkpoints import Arrays


class SummedGradients(Algorithm):
    follows_training = False
    group_bound = UNIT

    def prepare(self, model: Any, train: Any) -> None:
        self._teacher = model.map_teacher(train)

    def contribution(self, local: SiteRound) -> Arrays:
        teacher = self._teacher
        return (
            bounded_terms(teacher.concept_map, teacher.examples) if self.agreement.privacy.epsilon else teacher.terms()
        )

    def step(self, weights: Arrays, mean: Arrays, memory: Arrays) -> Arrays:
        return (private_step if self.agreement.privacy.epsilon else map_step)(weights, mean, memory)
