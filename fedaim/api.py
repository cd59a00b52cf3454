"""The Python API. Importing it is quick: torch loads on the first call."""

import json
from collections.abc import Callable, Mapping, Sequence
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, Any

from fedaim.errors import FedaimError
from fedaim.settings.file import federation_from, load_federation
from fedaim.settings.schema import Federation

if TYPE_CHECKING:
    from fedaim.inference.model import Model


def run(
    file: str | PathLike[str] | Mapping[str, Any],
    out: str | PathLike[str],
    *,
    overrides: Mapping[str, Any] | None = None,
    start_from: str | PathLike[str] | None = None,
    forget: Sequence[str] = (),
    on_round: Callable[[int, dict[str, dict[str, float]]], object] | None = None,
) -> dict[str, dict[str, float]]:
    """Train the federation that `file` describes into `out`, or resume it. Returns test scores by client.

    `file` may be a dictionary with the keys of a file. `on_round` is called once a round is saved, with its number and,
    for each site that trained, the loss and any validation score.
    `overrides` takes the keys of `--set`, such as {"rounds": 10, "model.width": 256}. `start_from` is `--from`.
    `forget` lists sites, as `--forget` does. Under torchrun, only the first process returns scores.
    """
    federation = _federation_in(file, overrides)
    from fedaim.launch.embedded import run_federation
    from fedaim.launch.processes import site_or_helper

    with site_or_helper() as is_site:
        old = None if start_from is None else Path(start_from)
        forgotten = [forget] if isinstance(forget, str) else forget
        results = run_federation(federation, Path(out), old, forgotten, on_round) if is_site else []
    return {result.name: result.test for result in results}


def compare(
    file: str | PathLike[str] | Mapping[str, Any],
    out: str | PathLike[str],
    *,
    overrides: Mapping[str, Any] | None = None,
    seeds: int = 3,
    quick: bool = False,
    ablation: bool = False,
    contributions: bool = False,
    jobs: int = 1,
) -> dict[str, dict[str, Any]]:
    """Find out whether joining pays, as `fedaim compare` does. Returns what compare.json holds for each client.

    More than one job starts processes, so a script then needs `if __name__ == "__main__":`.
    """
    federation = _federation_in(file, overrides)
    for name, count in (("seeds", seeds), ("jobs", jobs)):
        if not isinstance(count, int) or count < 1:
            raise FedaimError(f"{name}: must be a whole number from 1, not {count!r}.")
    from fedaim.launch.compare import compare as run_comparison

    run_comparison(federation, Path(out), seeds, quick, ablation, jobs, contributions)
    return json.loads(Path(out, "compare.json").read_bytes())["clients"]


def _federation_in(file: object, overrides: Mapping[str, Any] | None) -> Federation:
    if isinstance(file, Mapping):
        return federation_from(file, overrides)
    if isinstance(file, str | PathLike):
        return load_federation(Path(file), overrides)
    raise FedaimError(f"The settings must be the path of a file or a dictionary, not a {type(file).__name__}.")


def load_model(folder: str | PathLike[str], *, decoder: str | None = None, accuracy: float | None = None) -> "Model":
    """Open a run's clients/NAME folder. A decoder of your own is imported only if `decoder` names it.

    With `accuracy`, in percent, a result is `unsure` unless the model was that accurate on validation when as sure.
    """
    from fedaim.inference.model import Model

    return Model(folder, decoder, accuracy)
