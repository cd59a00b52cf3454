"""The Python API. Importing it is quick: torch loads on the first call."""

from collections.abc import Mapping, Sequence
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, Any

from fedaim.settings.file import load_federation

if TYPE_CHECKING:
    from fedaim.inference.model import Model


def run(
    file: str | PathLike[str],
    out: str | PathLike[str],
    *,
    overrides: Mapping[str, Any] | None = None,
    start_from: str | PathLike[str] | None = None,
    forget: Sequence[str] = (),
) -> dict[str, dict[str, float]]:
    """Train the federation that `file` describes into `out`, or resume it. Returns test scores by client.

    `overrides` takes the keys of `--set`, such as {"rounds": 10, "model.width": 256}. `start_from` is `--from`.
    `forget` lists sites, as `--forget` does. Under torchrun, only the first process returns scores.
    """
    federation = load_federation(Path(file), overrides)
    from fedaim.launch.embedded import run_federation
    from fedaim.launch.processes import site_or_helper

    with site_or_helper() as is_site:
        old = None if start_from is None else Path(start_from)
        results = (
            run_federation(federation, Path(out), old, [forget] if isinstance(forget, str) else forget)
            if is_site
            else []
        )
    return {result.name: result.test for result in results}


def load_model(folder: str | PathLike[str], *, decoder: str | None = None) -> "Model":
    """Open a run's clients/NAME folder. A decoder of your own is imported only if `decoder` names it."""
    from fedaim.inference.model import Model

    return Model(folder, decoder)
