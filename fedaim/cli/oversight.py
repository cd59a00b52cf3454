"""status, audit and export."""

import time
from contextlib import ExitStack, closing
from dataclasses import asdict, replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer
from rich.filesize import decimal

from fedaim.cli.console import print_json, print_table, say, tell
from fedaim.cli.models import Accuracy, Decoder, ModelFolder
from fedaim.cli.options import JsonFlag, Out
from fedaim.errors import FedaimError
from fedaim.storage.files import write_atomically

if TYPE_CHECKING:
    from fedaim.oversight.status import SiteStatus, Status

FOLLOW_SECONDS = 3


def status(
    out: Annotated[Path, typer.Argument(metavar="OUT", help="The --out folder of run, compare, server or client.")],
    follow: Annotated[bool, typer.Option("--follow", help="Show each change, until the run ends.")] = False,
    tensorboard: Annotated[Path | None, typer.Option(metavar="DIR", help="Write the curves for TensorBoard.")] = None,
    as_json: JsonFlag = False,
) -> None:
    """Show a run's round, who is connected, who is awaited and why, and the time left."""
    from fedaim.oversight.curves import CurveWriter
    from fedaim.oversight.status import status as read_status

    with ExitStack() as stack:
        curves = stack.enter_context(closing(CurveWriter(out, tensorboard))) if tensorboard else None
        shown = None
        while True:
            found = read_status(out)
            if curves:
                curves.write()
            if shown != _untimed(found):
                shown = _untimed(found)
                _print_status(found, as_json)
            if not follow or found.state != "running":
                break
            time.sleep(FOLLOW_SECONDS)
    if tensorboard:
        tell(f"Curves: tensorboard --logdir {tensorboard}")


def _untimed(found: "Status") -> "Status":
    return replace(found, seconds_left=None, runs={name: _untimed(run) for name, run in found.runs.items()})


def _print_status(found: "Status", as_json: bool) -> None:
    if as_json:
        return print_json({"format": 1, **asdict(found)})
    if found.kind == "comparison":
        finished = sum(run.state == "finished" for run in found.runs.values())
        say(f"{found.state.capitalize()}: a comparison, with {finished} runs done of the {len(found.runs)} begun.")
    else:
        say(f"{found.state.capitalize()}: {found.round} of {found.rounds} rounds are done.")
    if found.doing:
        say(f"Now {found.doing}.")
    if found.seconds_left is not None:
        say(f"The last round should end in {_roughly(found.seconds_left)}.")
    if found.state == "stopped":
        say("Nothing is running in this folder. The command that began it resumes it.")
    if found.sites:
        rows = [
            (name, s.round, *("" if x is None else x for x in (s.loss, s.val)), _now(s, found))
            for name, s in found.sites.items()
        ]
        print_table(["site", "round", "loss", "validation", "now"], rows)
    if unfinished := {name: run for name, run in found.runs.items() if run.state != "finished"}:
        print_table(
            ["run", "round", "state", "time left"],
            [
                (name, f"{run.round}/{run.rounds}", run.state, _roughly(run.seconds_left) if run.seconds_left else "")
                for name, run in unfinished.items()
            ],
        )


def _now(site: "SiteStatus", found: "Status") -> str:
    if site.awaited:
        return f"awaited: {site.awaited}"
    if site.finished or found.state != "running":
        return "finished" if site.finished else ""
    return "connected" if site.connected else "not connected" if found.kind in ("server", "site") else ""


def _roughly(seconds: float) -> str:
    for unit, size in (("days", 86_400), ("hours", 3_600), ("minutes", 60)):
        if seconds >= 2 * size:
            return f"about {seconds / size:.0f} {unit}"
    return f"about {seconds:.0f} seconds" if seconds >= 10 else "a few seconds"


def audit(
    folder: Annotated[Path, typer.Argument(metavar="OUT", help="A run's folder, or a kit to see what would leave.")],
    site: Annotated[str | None, typer.Option(metavar="NAME", help="Only this site.")] = None,
    out: Annotated[Path | None, typer.Option(metavar="FILE", help="The page, if not OUT/audit.html.")] = None,
    signed: Annotated[str | None, typer.Option(metavar="SEAL", help="Check the log against a signed page.")] = None,
    as_json: JsonFlag = False,
) -> None:
    """Write a page for a privacy officer: what left each site, to whom, and what it could reveal."""
    from fedaim.clients.privacy import WEAK, Spent, described
    from fedaim.oversight.audit import audit as read_audit
    from fedaim.oversight.audit_page import audit_json, audit_page

    if out and out.suffix.lower() not in (".html", ".htm"):
        raise FedaimError(f"--out: {out} must name a page. End it in .html.")
    found = read_audit(folder, site, signed)
    if as_json:
        print_json(audit_json(found))
    else:
        scope = "this run" if found.ancestors else "all"
        for name, sent in found.sites.items():
            if sent.bytes is not None:
                say(f"{name} sent {sent.messages:,} messages, {decimal(sent.bytes)} in {scope}.")
            if sent.epsilon is not None:
                spent = described(Spent(sent.epsilon, None, sent.own_message_epsilon), found.agreement.privacy)
                say(f"{name} {'may spend' if sent.bytes is None else 'has spent'} epsilon {spent}")
            elif sent.no_epsilon_because:
                say(f"For {name}'s data no epsilon holds. {sent.no_epsilon_because}.")
    if weak := [name for name, sent in found.sites.items() if (sent.epsilon or 0) > WEAK]:
        tell(f"Warning: epsilon is above {WEAK} for {', '.join(weak)}.", "yellow")
    if out or not as_json:
        page = out or folder / (f"audit-{site}.html" if site else "audit.html")
        write_atomically(page, audit_page(found))
        (tell if as_json else say)(f"Audit: {page}")
    if found.problems:
        raise FedaimError(" ".join(found.problems[:5]))


def export(
    model: ModelFolder,
    out: Out,
    licence: Annotated[
        str | None, typer.Option("--license", metavar="ID", help="The trained weights' licence, such as cc-by-4.0.")
    ] = None,
    decoder: Decoder = None,
    data: Annotated[
        Path | None,
        typer.Option(metavar="FILE", help="For a model of 0.2 or earlier: its federation's or site's file."),
    ] = None,
    accuracy: Accuracy = None,
) -> None:
    """Write a folder that works offline: the model, its frozen models and a model card."""
    from fedaim.inference.export import CARD
    from fedaim.inference.export import export as export_model

    for need in export_model(model, out, decoder, licence, data, accuracy):
        tell(f"Warning: {need}", "yellow")
    say(f"Model: {out}")
    say(f"Before you pass it on, read which training text it holds: {out / CARD}")
