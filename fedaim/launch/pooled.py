"""What sharing the raw data would give: one process, everyone's batches, all that can be shared shared."""

from collections.abc import Mapping
from itertools import zip_longest
from statistics import fmean

from fedaim.data.samples import Dataset
from fedaim.eval.results import ClientResult
from fedaim.features.batches import Batches
from fedaim.features.extraction import Features
from fedaim.federation.protocol import PREDICTOR_PREFIX, TASK_PREFIXES
from fedaim.machine.terminal import log
from fedaim.models.building import new_model
from fedaim.models.captioning.self_critical import train_self_critically
from fedaim.models.on_aimnet import SiteModel
from fedaim.settings.member import Member
from fedaim.settings.schema import Agreement
from fedaim.storage.checkpoints import load_checkpoint, save_checkpoint
from fedaim.storage.run_folder import RunFolder
from fedaim.training.learner import Learner, load_weights_into, weights_of
from fedaim.training.trainer import Trainer, steps_per_round


def train_pooled(plan: Agreement, datasets: Mapping[str, Dataset], folder: RunFolder) -> list[ClientResult]:
    """Clients with one task and decoder train one model. Each still keeps the round that suits it best."""
    trainers, learners = _build(plan, datasets)
    path = folder.checkpoint("pooled")
    if path.exists():
        parts, record = load_checkpoint(path)
        for key, trainer in trainers.items():
            load_weights_into(trainer.model, parts[f"model/{key}"])
            trainer.load_state(parts[f"optimiser/{key}"])
        for name, learner in learners.items():
            learner.restore(record["rounds"][name], parts.get(f"best/{name}", {}))
    for number in range(len(learners[plan.clients[0].name].rounds) + 1, plan.rounds + 1):
        turns = list(zip_longest(*(trainer.round_steps(number) for trainer in trainers.values())))
        for trainer, losses in zip(trainers.values(), zip(*turns, strict=True), strict=True):
            for learner in learners.values():
                if learner.model is trainer.model:
                    learner.end_round(number, fmean(float(loss) for loss in losses if loss is not None))
        parts = {f"best/{name}": learner.best for name, learner in learners.items()}
        for key, trainer in trainers.items():
            parts |= {f"model/{key}": weights_of(trainer.model), f"optimiser/{key}": trainer.state()}
        save_checkpoint(path, parts, {"rounds": {name: learner.record() for name, learner in learners.items()}})
        log.info("Round %d/%d", number, plan.rounds)
    results = []
    for name, learner in learners.items():
        (batches,) = (trainer.batches for trainer in trainers.values() if trainer.model is learner.model)
        notes = train_self_critically(learner, batches, folder.self_critical_checkpoint(name))
        results.append(learner.finish(folder, notes))
    return results


def _build(plan: Agreement, datasets: Mapping[str, Dataset]) -> tuple[dict[str, Trainer], dict[str, Learner]]:
    features = Features(plan.features, plan.clients)
    teams: dict[str, list[Member]] = {}
    for member in plan.clients:
        team = f"{member.task}-{member.decoder}" + (f"-{member.language_model}" if member.language_model else "")
        teams.setdefault(team, []).append(member)
        facts = features.prepare(datasets[member.name])
    trainers: dict[str, Trainer] = {}
    learners: dict[str, Learner] = {}
    for key, members in teams.items():
        parts = [Batches.of(datasets[member.name], "train", features.cache) for member in members]
        digests, groups = [d for part in parts for d in part.digests], [g for part in parts for g in part.groups]
        train = Batches(features.cache, digests, groups)
        # With the text pooled there is no need for the public vocabulary.
        model = new_model(plan, members[0].model_copy(update={"share_decoder": False}), train, facts)
        for earlier in trainers.values():
            _tie(model, earlier.model)
        trainers[key] = Trainer(key, plan, model, train)
        trainers[key].steps = sum(steps_per_round(plan, len(part)) for part in parts)
        learners |= {m.name: Learner(plan, m, model, datasets[m.name], features.cache) for m in members}
    return trainers, {member.name: learners[member.name] for member in plan.clients}


def _tie(model: SiteModel, other: SiteModel) -> None:
    """Make both use one aimNet, detector and predictor, and one mapping and adapter if they have one task."""
    for name, parameter in other.shared.named_parameters():
        if (
            model.spec.task == other.spec.task
            or name.startswith(PREDICTOR_PREFIX)
            or not name.startswith(TASK_PREFIXES)
        ):
            owner, _, attribute = name.rpartition(".")
            setattr(model.shared.get_submodule(owner), attribute, parameter)
