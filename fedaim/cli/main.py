"""The `fedaim` command."""

import io
import logging
import sys
from collections.abc import Callable
from importlib.metadata import version
from typing import Annotated

import typer

from fedaim.cli import data, deployment, models, scoring, training
from fedaim.cli.console import say, tell
from fedaim.errors import FedaimError
from fedaim.machine.terminal import log

app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)
PANELS: dict[str, tuple[Callable[..., None], ...]] = {
    "Train": (training.demo, data.init, training.run, training.compare),
    "Use and score": (models.caption, models.ask, models.evaluate, scoring.score, scoring.fetch_spice),
    "Across machines": (deployment.provision, deployment.server, deployment.client),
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
    try:
        app(prog_name="fedaim")
    except FedaimError as error:
        tell(f"Error: {error}", "red")
        sys.exit(1)
    except OSError as error:
        tell(f"Error: {error.filename or 'fedaim'}: {error.strerror or error}.", "red")
        sys.exit(1)
    except MemoryError:
        tell("Error: out of memory. Lower training.batch_size, or use `limit` or smaller files.", "red")
        sys.exit(1)
