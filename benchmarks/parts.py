"""What each part adds, on validation splits. Usage: python -m benchmarks.parts OUT FEDERATION.toml [KEY=VALUE...]

The scores are means over sites, with the decoding that a test uses. OUT keeps the runs, so it resumes.
"""

import sys
from collections.abc import Callable
from pathlib import Path
from statistics import fmean
from typing import Any

import fedaim
from fedaim.data.federation import load_datasets
from fedaim.features.batches import Batches
from fedaim.features.extraction import Features
from fedaim.models.folder import read_model
from fedaim.settings.file import load_federation, parse_overrides
from fedaim.training.curve import Curve

QUICK = {"meteor": False, "training.validate_every": 99}


def no_map(model: Any) -> None:
    model.map_weight.zero_()


def no_phrasebook(model: Any) -> None:
    model.phrasebook = None


def main(out: str, file: str, *settings: str) -> None:
    given = QUICK | parse_overrides(settings)
    plan = load_federation(Path(file), given)
    datasets, cache = load_datasets(plan), Features(plan.features).cache

    def validated(run: str, changes: dict[str, Any], then: Callable[[Any], None] = lambda _: None) -> float:
        fedaim.run(file, Path(out, run), overrides=given | changes)
        scores = []
        for member in plan.clients:
            model = read_model(Path(out, run, "clients", member.name))[0]
            then(model)
            curve = Curve(model, member.task, Batches.of(datasets[member.name], "val", cache), 1, 1)
            scores.append(curve.validate(quick=False))
        return fmean(scores)

    print(f"All: {validated('all', {}):.1f}", flush=True)
    print(f"No concept map: {validated('all', {}, no_map):.1f}", flush=True)
    print(f"No phrasebook: {validated('all', {}, no_phrasebook):.1f}", flush=True)
    no_stages = {f"model.{stage}": False for stage in ("aligning", "integrating", "mapping")}
    print(f"No stages or concept scores: {validated('no-stages', no_stages):.1f}", flush=True)
    print(f"Stages averaged too: {validated('averaged', {'model.average_stages': True}):.1f}", flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
