"""Who helped whom: the concept map is learnt again without each site, and every other site validates with it.

A site's own weights do not depend on the map, so nothing else is trained again.
"""

from collections.abc import Iterator, Mapping, Sequence
from itertools import islice

import numpy as np
import torch

from fedaim.aimnet.map_learning import MapTeacher, map_step
from fedaim.data.samples import Dataset
from fedaim.errors import FedaimError
from fedaim.eval.assessment import group_numbers
from fedaim.eval.comparison import Contribution
from fedaim.eval.predictions import validation_scores
from fedaim.federation.parts import CONCEPT_MAP, Parts
from fedaim.machine.devices import pick_device
from fedaim.machine.terminal import log
from fedaim.models.abilities import UsesMap
from fedaim.models.families import open_features
from fedaim.models.folder import read_model
from fedaim.server.aggregation import shares, weighted_mean
from fedaim.settings.member import Member
from fedaim.settings.schema import Agreement
from fedaim.storage.checkpoints import Arrays
from fedaim.storage.run_folder import RunFolder
from fedaim.training.learner import Learner


def teachers_in(plan: Agreement) -> list[Member]:
    """The sites that learn the map together. Raises if there are none."""
    names = {name for part in Parts(plan) if CONCEPT_MAP in part.prefixes for name in part.trainers}
    if len(names) < 2:
        raise FedaimError(
            "--contributions: measures what partners add through the concept map, and no two sites share one here. "
            "Add a site, or turn model.concept_map on."
        )
    return [member for member in plan.clients if member.name in names]


def contributions(
    plan: Agreement, datasets: Mapping[str, Dataset], runs: Sequence[RunFolder]
) -> dict[str, dict[str, Contribution]]:
    """By site, then by partner. `runs` are the finished federated ones, one for each seed."""
    members = teachers_in(plan)
    features = open_features(plan, members)

    def learner_of(member: Member, run: RunFolder) -> Learner:
        model = read_model(run.model(member.name), member.decoder)[0].to(pick_device())
        return Learner(plan, member, model, datasets[member.name], features[member.name])

    teachers = {}
    for member in members:
        features[member.name].prepare(datasets[member.name])
        learner = learner_of(member, runs[0])
        assert isinstance(learner.model, UsesMap)
        teacher = learner.model.map_teacher(learner.batches("train"))
        assert teacher is not None
        teachers[member] = teacher
    whole, without = _learnt(plan, teachers), {}
    for absent in members:
        log.info("Learning the concept map without %s", absent.name)
        without[absent.name] = _learnt(plan, {member: t for member, t in teachers.items() if member != absent})
    found = {}
    for member in members:
        partners, by_seed = [name for name in without if name != member.name], []
        for run in runs:
            learner = learner_of(member, run)
            by_seed.append(list(_validated(learner, [whole, *(without[name] for name in partners)])))
        with_all, *others = np.mean(by_seed, axis=0)
        groups = group_numbers(learner.curve.validation.samples)
        found[member.name] = {
            name: Contribution.of(with_all, scores, groups) for name, scores in zip(partners, others, strict=True)
        }
    return found


def _learnt(plan: Agreement, teachers: Mapping[Member, MapTeacher]) -> Arrays:
    """As these sites would learn it from nothing, without noise."""
    tensors = next(iter(teachers.values())).concept_map.named_parameters()
    weights, moments = (
        {CONCEPT_MAP + name: np.zeros(t.shape, np.float32) for name, t in tensors},
        dict[str, np.ndarray](),
    )
    portions = shares(list(teachers), {m.name: t.images for m, t in teachers.items()}, plan.strategy.weighting)
    for _ in range(plan.rounds):
        for teacher in teachers.values():
            teacher.load(weights)
        mean = weighted_mean([teacher.terms() for teacher in teachers.values()], portions, list(weights))
        weights = map_step(weights, mean, moments)
    return weights


def _validated(learner: Learner, maps: Sequence[Arrays]) -> Iterator[list[tuple[float, int]]]:
    """With each map, at the weight that the site would give it: each image's summed score and number of samples."""
    model, validation = learner.model, learner.curve.validation
    assert isinstance(model, UsesMap)
    for weights in maps:
        with torch.no_grad():
            for name, array in weights.items():
                model.shareable()[name].copy_(torch.tensor(array))
        model.calibrate(learner.batches("train"), learner.curve)
        each = iter(
            validation_scores(learner.member.task, validation.samples, model.predict_all(validation, True)).each
        )
        yield [(sum(islice(each, len(group))), len(group)) for group in validation.groups]
