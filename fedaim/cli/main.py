"""The `fedaim` command."""

import io
import logging
import os
import signal
import sys
from collections.abc import Callable
from importlib.metadata import version
from typing import Annotated

import typer

from fedaim.cli import data, deployment, fetching, membership, models, oversight, scoring, training
from fedaim.cli.console import say, tell
from fedaim.errors import FedaimError
from fedaim.launch.processes import site_or_helper
from fedaim.machine.caches import house_libraries
from fedaim.machine.memory import out_of_memory
from fedaim.machine.terminal import log

app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)
PANELS: dict[str, tuple[Callable[..., None], ...]] = {
    "Train": (training.demo, data.init, training.run, training.compare),
    "Use and score": (models.caption, models.ask, models.serve, models.evaluate, scoring.score, scoring.fetch_spice),
    "Oversee and hand over": (oversight.status, oversight.audit, oversight.export),
    "Across machines": (
        deployment.provision,
        deployment.server,
        deployment.client,
        deployment.flower_app,
        fetching.fetch_models,
    ),
    "Membership": (
        membership.keygen,
        membership.invite,
        membership.revoke,
        membership.rekey,
        membership.amend,
        membership.renew,
    ),
}
for panel, commands in PANELS.items():
    for command in commands:
        app.command(rich_help_panel=panel)(command)
app.add_typer(data.app, name="data", rich_help_panel="Train")


def _show_version(asked: bool) -> None:
    if asked:
        say(f"fedaim {version('fedaim')}")
        raise typer.Exit


@app.callback()
def _options(
    _: Annotated[bool, typer.Option("--version", help="Print the version.", callback=_show_version)] = False,
) -> None:
    """Train captioning and VQA models across sites that keep their data at home."""


class _TerminalLog(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        if record.levelno >= logging.WARNING:
            tell(f"Warning: {record.getMessage()}", "yellow")
        else:
            tell(record.getMessage())


def main() -> None:
    log.handlers, log.propagate = [_TerminalLog()], False
    log.setLevel(logging.INFO)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # a terminal may not have every script
    house_libraries()
    # Threads that spin while they wait would burn the time of a busy machine. It must be set before torch loads.
    os.environ.setdefault("OMP_WAIT_POLICY", "passive")
    # Stopped by a service manager, a command winds down as after Ctrl-C: a site signs off, and drafts are removed.
    before = signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    try:
        with site_or_helper() as is_site:
            if is_site:
                app(prog_name="fedaim")
    except Exception as error:
        if (message := _for_the_user(error)) is None:
            raise
        tell(f"Error: {message}", "red")
        sys.exit(1)
    finally:
        signal.signal(signal.SIGTERM, before)


def _for_the_user(error: Exception) -> str | None:
    """None for a fault in fedaim itself, which keeps its traceback."""
    if isinstance(error, FedaimError):
        return str(error)
    if advice := out_of_memory(error):
        return advice
    if isinstance(error, OSError):
        return f"{error.filename or 'fedaim'}: {error.strerror or error}."
    return None
