"""Three ways to average LoRA adapters, on the validation split."""

import argparse
from collections.abc import Sequence
from pathlib import Path

import torch

from benchmarks.losses import mean_loss
from fedaim.data.federation import load_datasets
from fedaim.features.batches import Batches
from fedaim.models.families import new_model, open_features, schedule_of
from fedaim.settings.file import load_federation, parse_overrides
from fedaim.training.curve import Curve
from fedaim.training.trainer import Trainer

WAYS = ("both factors", "A frozen", "the product")
SHORT = ["rounds=4", "training.steps=3", "clients.*.train_limit=48", "clients.*.tuning.bridge=false"]
SHORT += ["clients.*.tuning.batch_size=4", "clients.*.tuning.learning_rate=0.0005"]


@torch.no_grad()
def average(trainers: Sequence[Trainer], way: str) -> None:
    weights = [trainer.model.shareable() for trainer in trainers]
    means = {name: torch.stack([site[name] for site in weights]).mean(0) for name in weights[0]}
    for first in (name for name in means if name.endswith(".A.weight") and way == "the product"):
        second = first.replace(".A.", ".B.")
        # The mean product is (all Bs side by side) x (all As stacked). Its best form of one rank is by SVD.
        left, inner = torch.linalg.qr(torch.cat([site[second] for site in weights], 1) / len(weights))
        U, S, V = torch.linalg.svd(inner @ torch.cat([site[first] for site in weights]), full_matrices=False)
        U, rank = left @ U * S, len(means[first])
        # Of all factors with that product, those nearest the mean A, so that the optimiser's moments still apply.
        turn = means[first] @ V[:rank].T
        means[first], means[second] = turn @ V[:rank], U[:, :rank] @ torch.linalg.inv(turn)
    for site in weights:
        for name, mean in means.items():
            site[name].copy_(mean)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ways", nargs="+", choices=WAYS, default=WAYS)
    parser.add_argument("--set", action="append", default=[])
    options = parser.parse_args()
    plan = load_federation(Path(__file__).with_name("vlm-captions.toml"), parse_overrides([*SHORT, *options.set]))
    datasets, features = load_datasets(plan), open_features(plan, plan.clients)
    for way in options.ways:
        trainers = []
        for member in plan.clients:
            dataset, cache = datasets[member.name], features[member.name].cache
            facts, train = features[member.name].prepare(dataset), Batches.of(dataset, "train", cache)
            model = new_model(plan, member, train, facts)
            for name, parameter in model.named_parameters():
                parameter.requires_grad &= not (way == "A frozen" and name.endswith(".A.weight"))
            trainers.append(Trainer(member.name, plan, model, train, schedule_of(plan, member, len(train))))
        for number in range(1, plan.rounds + 1):
            for trainer in trainers:
                trainer.run_round(number)
            average(trainers, way)
        validation = Batches.of(dataset, "val", cache)
        loss, score = mean_loss(model, validation), Curve(model, member.task, validation, 1, 1).validate()
        print(f"{way:13} loss {loss:.3f}, CIDEr {score:.1f}", flush=True)


if __name__ == "__main__":
    main()
