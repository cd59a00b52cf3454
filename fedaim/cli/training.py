"""demo, run and compare."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated

import typer

from fedaim import api
from fedaim.cli.console import beside_floor, print_scores, print_table, say, tell
from fedaim.cli.options import FederationFile, Forget, From, Out, Overrides
from fedaim.errors import FedaimError
from fedaim.settings.file import load_federation, parse_overrides
from fedaim.settings.schema import MANY_SITES
from fedaim.storage.run_folder import RunFolder


def demo(
    out: Out = Path("fedaim-demo"),
    for_deployment: Annotated[
        bool, typer.Option("--for-deployment", help="Only write three sites' data, to try `provision` with.")
    ] = False,
    clips: Annotated[bool, typer.Option("--clips", help="Train Mamba-ND on clips of moving shapes instead.")] = False,
    overrides: Overrides = None,
) -> None:
    """Draw small scenes, and train a captioning and a VQA client on them. Needs no download."""
    from fedaim.data.demo import DEPLOYED_SITES, write_clip_demo, write_demo

    if clips and for_deployment:
        raise FedaimError("--clips and --for-deployment write different demos. Choose one.")
    tell(f"Drawing {'clips' if clips else 'scenes'} in {out}")
    file = write_clip_demo(out) if clips else write_demo(out, DEPLOYED_SITES) if for_deployment else write_demo(out)
    if not for_deployment:
        run(file, out, overrides)
    say(f"A federation file to copy from: {file}")


def run(file: FederationFile, out: Out, overrides: Overrides = None, old: From = None, forget: Forget = None) -> None:
    """Train a federation on this machine. The same command again resumes it."""
    print_results(api.run(file, out, overrides=parse_overrides(overrides), start_from=old, forget=forget or ()), out)
    say(f"Models: {out / 'clients'}")


def print_results(scores: Mapping[str, Mapping[str, float]], out: Path) -> None:
    metrics = json.loads(RunFolder(out).metrics.read_bytes())
    if len(scores) > MANY_SITES:
        _print_spreads(metrics["summary"])
    else:
        for name, values in scores.items():
            client = metrics["clients"][name]
            print_scores(
                beside_floor(client["task"], values, client["assessment"]["floor"]), title=f"{name}, on its test split"
            )
    _print_reports(out)


def _print_spreads(spreads: Mapping[str, Mapping[str, float]]) -> None:
    columns = ("sites", "mean", "worst_tenth", "std", "lowest", "highest")
    rows = [(title, *(spread[key] for key in columns)) for title, spread in spreads.items()]
    print_table(["", *(key.replace("_", " ") for key in columns)], rows, "Over all sites, on their test splits")


def _print_reports(out: Path) -> None:
    say(f"Report: {RunFolder(out).report}")
    say(f"To pass on, without images or example text: {RunFolder(out).summary}")


def compare(
    file: FederationFile,
    out: Out,
    seeds: Annotated[int, typer.Option(min=1, help="How many seeds, counted up from the file's.")] = 3,
    ablation: Annotated[bool, typer.Option("--ablation", help="Add aligning only and integrating only.")] = False,
    quick: Annotated[bool, typer.Option("--quick", help="Train only the alone and federated arms.")] = False,
    contributions: Annotated[
        bool, typer.Option("--contributions", help="Also find what each partner adds to each site's score.")
    ] = False,
    jobs: Annotated[
        int | None, typer.Option(min=1, help="How many runs train at once. Left out, it suits the cores.")
    ] = None,
    overrides: Overrides = None,
) -> None:
    """Find out whether joining pays: train the baseline, alone, federated and pooled, and compare."""
    federation = load_federation(file, parse_overrides(overrides))
    from fedaim.eval.comparison import headline
    from fedaim.launch.compare import compare as run_comparison

    comparisons = run_comparison(federation, out, seeds, quick, ablation, jobs, contributions)
    if len(comparisons) > MANY_SITES:
        summary = json.loads((out / "compare.json").read_bytes())["summary"]
        _print_spreads({f"{metric}, {arm}": one for metric, arms in summary.items() for arm, one in arms.items()})
        say(headline(comparisons))
        return _print_reports(out)
    scores = [one.means if one.floor is None else {"no image": one.floor, **one.means} for one in comparisons]
    arms = list(dict.fromkeys(arm for means in sorted(scores, key=len, reverse=True) for arm in means))
    rows = [
        (c.name, c.metric, *(means.get(arm, "") for arm in arms)) for c, means in zip(comparisons, scores, strict=True)
    ]
    print_table(["client", "metric", *arms], rows)
    for comparison in comparisons:
        say(comparison.sentence)
    if contributions:
        rows = [
            (c.name, partner, f"{one.change:+.1f}", "{:+.1f} to {:+.1f}".format(*one.ci95) if one.ci95 else "none")
            for c in comparisons
            for partner, one in c.contributions.items()
        ]
        print_table(["client", "partner", "adds on validation, through the concept map", "95% interval"], rows)
    _print_reports(out)
