"""fetch-models."""

from pathlib import Path
from typing import Annotated

import typer

from fedaim.cli.console import say
from fedaim.cli.options import Out, Overrides
from fedaim.errors import FedaimError
from fedaim.settings.file import load_agreement, parse_overrides


def fetch_models(
    source: Annotated[Path, typer.Argument(metavar="FILE|KIT", help="A federation file, or a site's kit.")],
    out: Out,
    overrides: Overrides = None,
) -> None:
    """Put the pretrained models that a federation needs in a folder, for a machine with no internet."""
    if not source.is_dir():
        agreement = load_agreement(source, parse_overrides(overrides))
        members = agreement.clients
    elif overrides:
        raise FedaimError(f"{source}: is a kit, whose settings are agreed. Remove --set.")
    else:
        from fedaim.launch.deploy.kits import open_kit

        kit = open_kit(source, for_server=False)
        agreement, members = kit.agreement, (kit.member,)
    from fedaim.models.families import pretrained_models

    if not (models := pretrained_models(agreement, members)):
        say("This federation needs no pretrained model.")
        return
    for model in models:
        say(f"Wrote {model.copy_to(out)}")
    say(f"Copy {out} to the other machine, and set FEDAIM_MODELS there to the copy.")
    if any(model.key.startswith("local-") for model in models):
        say("A model that the settings name by its folder must be named there by the folder of its copy.")
