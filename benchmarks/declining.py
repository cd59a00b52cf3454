"""How well an answerer knows what it does not know. Usage: python -m benchmarks.declining FILE RUN OTHER.toml...

FILE's test split gives the calibration. The other federations give photographs, and questions if they have any.
"""

import sys
from collections import defaultdict
from dataclasses import replace
from pathlib import Path
from statistics import fmean

from fedaim.data.dataset import load_dataset
from fedaim.eval.task import task_of
from fedaim.features.batches import Batches
from fedaim.features.extraction import Features
from fedaim.models.folder import read_model
from fedaim.settings.file import load_federation
from fedaim.training.calibration import Calibration, reliability

STRANGE_IMAGES, STRANGE_QUESTIONS, NEEDED_ACCURACY = 200, 100, 85


def asked(batches: Batches, questions: list[str]) -> Batches:
    pairs = zip(batches.groups, questions, strict=True)
    return replace(batches, groups=[[replace(group[0], question=question)] for group, question in pairs])


def main(file: Path, run: Path, *others: Path) -> None:
    plan = load_federation(file)
    cache, found = Features(plan.features).cache, defaultdict(list)
    test, strange = Batches.of(load_dataset(plan.clients[0]), "test", cache), {}
    for other in others:
        member = load_federation(other).clients[-1]
        dataset = load_dataset(member)
        some = Batches.of(dataset, "test", cache).spread(STRANGE_IMAGES)
        cache.fill(replace(dataset, digests={sample.image: dataset.digests[sample.image] for sample in some.samples}))
        strange[f"images of {other.name}"] = asked(some, [s.question for s in test.samples[: len(some)]])
        if member.task == "vqa":
            own, texts = test.spread(STRANGE_QUESTIONS), dict.fromkeys(s.question for s in some.samples)
            strange[f"questions of {other.name}"] = asked(own, list(texts)[: len(own)])
    for folder in sorted(run.glob("clients/*")):
        model, calibration = read_model(folder)[0], Calibration.load(folder)
        said = calibration.of_all(model, test)
        right = [task_of("vqa").rightness(sample, one.text) for sample, one in zip(test.samples, said, strict=True)]
        ranked = sorted(zip((one.confidence for one in said), right, strict=True), key=lambda pair: -pair[0])
        level = calibration.confidence["vqa"].level_for(NEEDED_ACCURACY).confidence
        answered = [is_right for confidence, is_right in ranked if confidence >= level]
        found["calibration error"].append(reliability("vqa", test.samples, said).calibration_error / 100)
        found["right, of the surer half"].append(fmean(is_right for _, is_right in ranked[: len(ranked) // 2]))
        found[f"right, if asked for {NEEDED_ACCURACY}"].append(fmean(answered))
        found["answered then"].append(len(answered) / len(ranked))
        for name, batches in {"its own test samples": test, **strange}.items():
            found[f"declined, of {name}"].append(fmean(bool(one.unlike) for one in calibration.of_all(model, batches)))
    for name, shares in found.items():
        print(f"{name}: {fmean(shares):.1%} ({min(shares):.1%} to {max(shares):.1%})")


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
