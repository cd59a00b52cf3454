"""One client's model, with the data that it is trained and judged on."""

from dataclasses import dataclass

import torch

from fedaim.data.samples import Dataset
from fedaim.errors import FedaimError
from fedaim.features.batches import Batches
from fedaim.features.extraction import Features
from fedaim.models.families import schedule_of
from fedaim.models.seam import LocalModel
from fedaim.settings.base import Split
from fedaim.settings.member import Member
from fedaim.settings.schema import Plan
from fedaim.storage.checkpoints import Arrays, State
from fedaim.training.curve import Curve


@dataclass
class Learner:
    plan: Plan
    member: Member
    model: LocalModel
    dataset: Dataset
    features: Features

    def __post_init__(self) -> None:
        self.schedule = schedule_of(self.plan, self.member, len(self.dataset.images("train")))
        self.curve = self.new_curve(self.plan.rounds)
        self.final_average: Arrays = {}  # the server's weights after the last round, named as in `model.shareable`

    def batches(self, split: Split) -> Batches:
        return Batches.of(self.dataset, split, self.features.cache)

    def new_curve(self, rounds: int) -> Curve:
        validation = self.batches("val").spread(self.schedule.validation_images)
        return Curve(self.model, self.member.task, validation, self.schedule.validate_every, rounds)

    @torch.no_grad()
    def take_final_average(self) -> None:
        for name, parameter in self.model.shareable().items():
            if name in self.final_average:
                parameter.copy_(torch.tensor(self.final_average[name]))

    def state(self) -> State:
        """Which features it was trained on: settings name a backbone's folder, not what is in it."""
        return State(values={"backbone": self.features.cache.extractor.key})

    def restore(self, state: State) -> None:
        if state.values and state.values != self.state().values:
            raise FedaimError(
                f"{self.member.name}: the weights of {self.features.settings.backbone} have changed since this run "
                "began. Put the earlier ones back, or choose another --out."
            )
