"""What sharing the raw data would give: one process, everyone's batches, all that can be shared shared."""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, replace
from itertools import zip_longest
from statistics import fmean

import torch
from torch import nn

from fedaim.algorithms import SiteRound, algorithm_of
from fedaim.data.samples import Dataset
from fedaim.eval.results import ClientResult
from fedaim.features.batches import Batches
from fedaim.federation.parts import Part, Parts
from fedaim.launch.kept_backbone import with_kept_backbone
from fedaim.machine.terminal import log
from fedaim.models.families import new_model, open_features, schedule_of
from fedaim.models.seam import LocalModel, Schedule
from fedaim.server.aggregation import shares, weighted_mean
from fedaim.settings.member import Member
from fedaim.settings.schema import Agreement
from fedaim.storage.checkpoints import Checkpoint, State, Stateful
from fedaim.storage.run_folder import RunFolder
from fedaim.storage.upgrades import RESPELT_DECODERS
from fedaim.training.finishing import finish
from fedaim.training.learner import Learner
from fedaim.training.trainer import Trainer


@dataclass
class Team:
    """Clients with one task and decoder train one model."""

    trainer: Trainer
    learners: list[Learner]


class SteppedPart:
    """A part that no optimiser trains. Its algorithm runs as in a federation, with each team for a site."""

    def __init__(self, plan: Agreement, part: Part, teams: list[Team]) -> None:
        self.part, self.memory = part, State()
        teams = [team for team in teams if team.learners[0].member.name in part.trainers]
        members = [team.learners[0].member for team in teams]
        images = {member.name: len(team.trainer.batches) for member, team in zip(members, teams, strict=True)}
        self._shares = shares(members, images, plan.strategy.weighting)
        self._tied = {
            name: p for name, p in teams[0].trainer.model.shareable().items() if name.startswith(part.prefixes)
        }
        self._algorithms = [algorithm_of(plan, part) for _ in teams]
        for algorithm, team in zip(self._algorithms, teams, strict=True):
            algorithm.prepare(team.trainer.model, team.trainer.batches)

    def step(self, number: int) -> None:
        weights = {name: parameter.cpu().numpy() for name, parameter in self._tied.items()}
        sent = [algorithm.contribution(SiteRound(number, weights, weights)) for algorithm in self._algorithms]
        mean = weighted_mean(sent, self._shares, list(weights))
        for name, array in self._algorithms[0].step(weights, mean, self.memory.arrays).items():
            self._tied[name].copy_(torch.from_numpy(array))


def train_pooled(plan: Agreement, datasets: Mapping[str, Dataset], folder: RunFolder) -> list[ClientResult]:
    teams = _teams(with_kept_backbone(plan, folder), datasets)
    stepped = [SteppedPart(plan, part, teams) for part in Parts(plan) if not algorithm_of(plan, part).follows_training]
    memories = {f"memory/{one.part.group}": one.memory for one in stepped}
    is_stale = folder.retired and any(member.decoder in RESPELT_DECODERS for member in plan.clients)
    if is_stale:
        log.warning("%s: was begun by an earlier release, and trains again from its start.", folder.root)
    checkpoint = Checkpoint(folder.checkpoint("pooled" + "-again" * bool(is_stale)), _pieces(teams) | memories)
    checkpoint.restore()
    for number in range(teams[0].learners[0].curve.latest_round + 1, plan.rounds + 1):
        turns = list(zip_longest(*(team.trainer.round_steps(number) for team in teams)))
        for one in stepped:
            one.step(number)
        for place, team in enumerate(teams):
            losses = [float(turn[place]) for turn in turns if turn[place] is not None]
            loss = team.trainer.checked(fmean(losses), number) if losses else None
            for learner in team.learners:
                learner.curve.end_round(number, loss)
        checkpoint.save()
        log.info("Round %d/%d", number, plan.rounds)
    found = {learner.member.name: (learner, team.trainer.batches) for team in teams for learner in team.learners}
    results = [finish(*found[member.name], folder) for member in plan.clients]
    checkpoint.drop_spare()
    checkpoint.path.unlink(missing_ok=True)  # no run goes on from a pooled one
    return results


def _pieces(teams: list[Team]) -> dict[str, Stateful]:
    pieces: dict[str, Stateful] = {}
    for team in teams:
        pieces |= {f"model/{team.trainer.name}": team.trainer.model, f"optimiser/{team.trainer.name}": team.trainer}
        for learner in team.learners:
            pieces |= {f"features/{learner.member.name}": learner, f"best/{learner.member.name}": learner.curve}
    return pieces


def _teams(plan: Agreement, datasets: Mapping[str, Dataset]) -> list[Team]:
    features, parts = open_features(plan, plan.clients), Parts(plan)
    facts = {member.name: features[member.name].prepare(datasets[member.name]) for member in plan.clients}
    alike: dict[str, list[Member]] = defaultdict(list)
    for member in plan.clients:
        shape = f"{member.tuning.rank}-{member.tuning.bridge}" if member.tuning else None
        alike["-".join(filter(None, (member.task, member.decoder, member.language_model, shape)))].append(member)
    teams: list[Team] = []
    in_use: dict[tuple[Part, str], nn.Parameter] = {}
    for key, members in alike.items():
        each = [Batches.of(datasets[member.name], "train", features[member.name].cache) for member in members]
        train = Batches.joined(each)
        model = new_model(plan, members[0], train, facts[members[0].name])
        _tie(model, members[0].name, parts, in_use)
        schedules = [schedule_of(plan, member, len(one)) for member, one in zip(members, each, strict=True)]
        trainer = Trainer(key, plan, model, train, _together(schedules))
        teams.append(Team(trainer, [Learner(plan, m, model, datasets[m.name], features[m.name]) for m in members]))
    return teams


def _together(schedules: list[Schedule]) -> Schedule:
    sides = [schedule.side for schedule in schedules if schedule.side]
    return replace(schedules[0], steps=sum(one.steps for one in schedules), side=_together(sides) if sides else None)


def _tie(model: LocalModel, site: str, parts: Parts, in_use: dict[tuple[Part, str], nn.Parameter]) -> None:
    """Where a federation would average weights with another team's, use the very same ones."""
    same = {
        own: in_use.setdefault((part, name), own)
        for name, own in model.shareable().items()
        if (part := parts.of(site, name))
    }
    for module in model.modules():
        for attribute, own in list(module.named_parameters(recurse=False)):
            setattr(module, attribute, same.get(own, own))
