"""Local training: the optimiser, its schedule and one round's steps."""

import hashlib
import math
from collections.abc import Iterable, Iterator
from itertools import islice

import torch
from torch import Tensor, nn

from fedaim.errors import FedaimError
from fedaim.features.batches import Batches
from fedaim.machine.devices import autocast, pick_device
from fedaim.machine.products import fast_products
from fedaim.models.abilities import Tuned
from fedaim.models.seam import LocalModel, Loss, Schedule, Stage
from fedaim.settings.schema import Plan
from fedaim.storage.checkpoints import State
from fedaim.training import data_parallel

WARM_UP = 0.05  # share of all steps


class Trainer:
    def __init__(
        self,
        name: str,
        plan: Plan,
        model: LocalModel,
        batches: Batches,
        schedule: Schedule,
        *,
        anchored: Iterable[nn.Parameter] = (),
        stage: Stage | None = None,
    ) -> None:
        """FedProx pulls the `anchored` weights towards where each round began. A `stage` replaces the usual losses."""
        self.name, self.plan, self.batches = name, plan, batches
        self.device = pick_device()
        self.model = model.to(self.device)
        self.schedule = schedule
        self.rounds = stage.rounds if stage else plan.rounds
        self._peak_rate = (stage.rate if stage else 1) * plan.training.learning_rate
        self._loss: Loss = stage.loss if stage else model.loss
        self._tuned = model if isinstance(model, Tuned) and not stage else None
        self._anchored = list(anchored) if plan.strategy.name == "fedprox" and plan.strategy.proximal else []
        self._seed = int.from_bytes(hashlib.sha256(f"{plan.seed} {name}".encode()).digest()[:6])
        self.optimiser = torch.optim.AdamW(model.parameter_groups(), betas=(0.9, 0.98), fused=True)

    def run_round(self, number: int) -> float | None:
        """Train for one round, counted from 1, and return the mean loss. A schedule may have no steps."""
        losses = list(self.round_steps(number))
        return self.checked(float(torch.stack(losses).mean()), number) if losses else None

    def checked(self, loss: float, number: int) -> float:
        if not math.isfinite(loss):
            raise FedaimError(f"{self.name}: training diverged in round {number}. Lower training.learning_rate.")
        return loss

    def round_steps(self, number: int) -> Iterator[Tensor]:
        """Take the round's steps one at a time, yielding each value of the main loss."""
        if not self.model.takes_steps:
            return
        torch.manual_seed(self._seed + number)
        yield from self._steps(number, self._loss, self.schedule)
        for loss in self._tuned.side_losses() if self._tuned else ():
            for _ in self._steps(number, loss, self.schedule.side or self.schedule):
                pass

    def _steps(self, number: int, loss_of: Loss, schedule: Schedule) -> Iterator[Tensor]:
        first = (number - 1) * schedule.steps
        batches = self.batches.shuffled(schedule.batch_size, self._seed, first)
        anchors = [(parameter, parameter.detach().clone()) for parameter in self._anchored]
        for step, (features, groups) in enumerate(islice(batches, schedule.steps), first):
            self.model.train()
            self.optimiser.zero_grad()
            if self._tuned and loss_of == self.model.loss:
                loss = data_parallel.backward(self.model, features, self._tuned.passes(groups))
            else:
                with fast_products():
                    with autocast(self.device):
                        loss = loss_of(features.to(self.device), groups)
                    loss.backward()
            for parameter, anchor in anchors:
                if parameter.grad is not None:
                    parameter.grad.add_(parameter.detach() - anchor, alpha=self.plan.strategy.proximal)
            torch.nn.utils.clip_grad_norm_(self.model.parameters(), 1.0, foreach=True)
            for group in self.optimiser.param_groups:
                group["lr"] = group["rate"] * self._learning_rate(step, schedule.steps)
            self.optimiser.step()
            yield loss.detach()

    def _learning_rate(self, step: int, steps: int) -> float:
        """Up and down in straight lines."""
        progress = (step + 0.5) / (steps * self.rounds)
        return self._peak_rate * min(progress / WARM_UP, (1 - progress) / (1 - WARM_UP))

    def _names(self) -> list[str]:
        """Of the parameters, in the order in which the optimiser numbers them."""
        names = {parameter: name for name, parameter in self.model.named_parameters()}
        return [names[parameter] for group in self.optimiser.param_groups for parameter in group["params"]]

    def state(self) -> State:
        names, moments = self._names(), self.optimiser.state_dict()["state"]
        return State({f"{names[i]}.{key}": t.cpu().numpy() for i, named in moments.items() for key, t in named.items()})

    def restore(self, state: State) -> None:
        places = {name: place for place, name in enumerate(self._names())}
        moments: dict[int, dict[str, Tensor]] = {}
        for stored, array in state.arrays.items():
            name, _, key = stored.rpartition(".")
            if name in places:  # an earlier release's may be of a part that is gone
                moments.setdefault(places[name], {})[key] = torch.tensor(array)
        self.optimiser.load_state_dict({**self.optimiser.state_dict(), "state": moments})
