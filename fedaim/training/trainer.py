"""Local training: the optimiser, its schedule and one round's steps."""

import hashlib
import math
from collections import defaultdict
from collections.abc import Callable, Iterator
from functools import partial
from itertools import islice

import torch
from torch import Tensor

from fedaim.errors import FedaimError
from fedaim.features.batches import Batches
from fedaim.federation.protocol import TEACHING_TASK
from fedaim.machine.devices import autocast, pick_device
from fedaim.models.captioning.teaching import predictor_loss
from fedaim.models.on_aimnet import Groups, SiteModel
from fedaim.settings.schema import Plan
from fedaim.storage.checkpoints import Arrays

MIN_STEPS = 8
ROUNDS_PER_EPOCH = 4
WEIGHT_DECAY = 0.1
WARM_UP = 0.05  # share of all steps


def steps_per_round(plan: Plan, images: int) -> int:
    return plan.training.steps or max(MIN_STEPS, round(images / plan.training.batch_size / ROUNDS_PER_EPOCH))


class Trainer:
    def __init__(self, name: str, plan: Plan, model: SiteModel, batches: Batches) -> None:
        self.name, self.plan, self.batches = name, plan, batches
        self.device = pick_device()
        self.model = model.to(self.device)
        self.steps = steps_per_round(plan, len(batches))
        self.proximal = plan.strategy.proximal if plan.strategy.name == "fedprox" else 0
        self.teaches_predictor = model.shared.predictor is not None and model.spec.task == TEACHING_TASK
        self._seed = int.from_bytes(hashlib.sha256(f"{plan.seed} {name}".encode()).digest()[:6])
        # Mamba's A_log is a table of decay rates, not a weight matrix.
        alike = defaultdict(list)
        for key, parameter in model.named_parameters():
            decay = WEIGHT_DECAY if parameter.ndim > 1 and not key.endswith("A_log") else 0.0
            alike[decay, model.rate_of(key)].append(parameter)
        groups = [{"params": members, "weight_decay": decay, "rate": rate} for (decay, rate), members in alike.items()]
        self.optimiser = torch.optim.AdamW(groups, betas=(0.9, 0.98), fused=True)

    def loss(self, features: Tensor, groups: Groups) -> Tensor:
        return self.model.loss(features, groups)

    def run_round(self, number: int) -> float:
        """Train for one round, counted from 1, and return the mean loss."""
        loss = float(torch.stack(list(self.round_steps(number))).mean())
        if not math.isfinite(loss):
            raise FedaimError(f"{self.name}: training diverged in round {number}. Lower training.learning_rate.")
        return loss

    def round_steps(self, number: int) -> Iterator[Tensor]:
        """Take the round's steps one at a time, yielding each of the decoder's losses."""
        torch.manual_seed(self._seed + number)
        yield from self._steps(number, self.loss)
        # In steps of its own, so that the rest of the model trains the same with it and without.
        if self.teaches_predictor:
            for _ in self._steps(number, partial(predictor_loss, self.model)):
                pass

    def _steps(self, number: int, loss_of: Callable[[Tensor, Groups], Tensor]) -> Iterator[Tensor]:
        first = (number - 1) * self.steps
        batches = self.batches.shuffled(self.plan.training.batch_size, self._seed, first)
        anchors = [(p, p.detach().clone()) for p in self.model.shared.parameters()] if self.proximal else []
        for step, (features, groups) in enumerate(islice(batches, self.steps), first):
            self.model.train()
            self.optimiser.zero_grad()
            with autocast(self.device):
                loss = loss_of(features.to(self.device), groups)
            loss.backward()
            for parameter, anchor in anchors:
                if parameter.grad is not None:
                    parameter.grad.add_(parameter.detach() - anchor, alpha=self.proximal)
            torch.nn.utils.clip_grad_norm_(self.model.parameters(), 1.0, foreach=True)
            for group in self.optimiser.param_groups:
                group["lr"] = group["rate"] * self._learning_rate(step)
            self.optimiser.step()
            yield loss.detach()

    def _learning_rate(self, step: int) -> float:
        """Up and down in straight lines."""
        progress = (step + 0.5) / (self.steps * self.plan.rounds)
        return self.plan.training.learning_rate * min(progress / WARM_UP, (1 - progress) / (1 - WARM_UP))

    def state(self) -> Arrays:
        moments = self.optimiser.state_dict()["state"]
        return {f"{i}.{key}": t.cpu().numpy() for i, named in moments.items() for key, t in named.items()}

    def load_state(self, arrays: Arrays) -> None:
        moments: dict[int, dict[str, Tensor]] = {}
        for name, array in arrays.items():
            index, key = name.split(".")
            moments.setdefault(int(index), {})[key] = torch.tensor(array)
        self.optimiser.load_state_dict({**self.optimiser.state_dict(), "state": moments})
