"""data check, data import-regions and init."""

import os
import re
from dataclasses import asdict
from pathlib import Path
from typing import Annotated, Any

import tomli_w
import typer
from rich.filesize import decimal

from fedaim.cli.console import print_json, print_table, say
from fedaim.cli.options import FederationFile, FollowLinks, JsonFlag, Overrides
from fedaim.errors import FedaimError
from fedaim.settings.base import SPLITS
from fedaim.settings.file import load_federation, parse_overrides
from fedaim.settings.model import FeatureSettings
from fedaim.settings.schema import Plan
from fedaim.storage.files import write_atomically

app = typer.Typer(no_args_is_help=True, help="Check or prepare a federation's data without training.")


@app.command()
def check(file: FederationFile, overrides: Overrides = None, as_json: JsonFlag = False) -> None:
    """Read all the data, and show counts, skipped items, overlaps and an estimate of time and disk."""
    from fedaim.data.federation import load_datasets
    from fedaim.data.overlap import find_overlaps
    from fedaim.data.summary import summarise

    federation = load_federation(file, parse_overrides(overrides))
    datasets = load_datasets(federation)
    from fedaim.training.estimate import estimate

    clients = {client.name: summarise(client.task, datasets[client.name]) for client in federation.clients}
    overlaps, forecast = find_overlaps(datasets), estimate(federation, datasets)
    if as_json:
        print_json({"clients": clients, "overlaps": [asdict(o) for o in overlaps], "estimate": forecast})
        return
    for name, summary in clients.items():
        _print_client(name, summary)
    say("\n".join(map(str, overlaps)) or "No training image is in another split or at another client.")
    say(
        f"Roughly {_minutes(forecast['extraction_seconds'])} to extract features for "
        f"{forecast['images_to_extract']:,} images ({decimal(forecast['cache_bytes'])} of cache), "
        f"{_minutes(forecast['training_seconds'])} of training and {decimal(forecast['run_bytes'])} for the run."
    )


@app.command()
def import_regions(
    files: Annotated[list[Path], typer.Argument(metavar="FILE...", help="Bottom-up attention TSV files.")],
    images: Annotated[Path, typer.Option(metavar="DIR", help="The folder of the images that they describe.")],
    name: Annotated[str, typer.Option(help="What to call these features.")] = "bottom-up",
    follow_links: FollowLinks = False,
) -> None:
    """Put precomputed region features into the feature cache."""
    from fedaim.data.image_folder import ImageFolder
    from fedaim.features import bottom_up
    from fedaim.features.cache import FeatureStore
    from fedaim.features.regions import IMPORTED, imported_key

    store = FeatureStore(imported_key(name))
    stored, absent = bottom_up.import_regions(files, ImageFolder(images, follow_links), store)
    if not stored:
        raise FedaimError(f"{files[0]}: has no row for any image in {images}. Check --images.")
    say(f"Imported {stored:,} images' regions, and left out {absent:,} rows of images that are not in {images}.")
    say(f'To use them, set features.backbone = "{IMPORTED}{name}"')


def _minutes(seconds: int) -> str:
    return f"{seconds / 3600:.1f} h" if seconds > 5400 else f"{round(seconds / 60)} min"


def _print_client(name: str, summary: dict[str, Any]) -> None:
    text = "question" if summary["task"] == "vqa" else "caption"
    rows = [(split, f"{n['images']:,}", f"{n['texts']:,}") for split, n in summary["splits"].items()]
    print_table(["split", "images", f"{text}s"], rows, f"{name} ({summary['task']})")
    say("Words in a {}: {shortest} to {longest}, {mean:.1f} on average.".format(text, **summary["words"]))
    if answers := summary.get("commonest_answers"):
        say("Commonest answers: " + ", ".join(f"{answer} ({count:,})" for answer, count in answers.items()))
    say(f"Skipped: {len(summary['skipped'])}")
    for skip in summary["skipped"]:
        say(f"  {skip['item']} {skip['reason']}")
    say("")


def init(
    folders: Annotated[list[Path], typer.Argument(metavar="FOLDER...", help="A folder of data for each site.")],
    out: Annotated[Path, typer.Option(metavar="FILE", help="The file to write.")] = Path("federation.toml"),
) -> None:
    """Write a commented federation file from folders of images and annotations."""
    from fedaim.data.discovery import discover

    if out.exists():
        raise FedaimError(f"{out}: exists already. Choose another --out.")
    clients: dict[str, dict[str, Any]] = {}
    for folder in map(Path.resolve, folders):
        found = discover(folder)
        for client in found:
            name = re.sub(r"\W+", "-", folder.name)[:40].strip("-") or "site"
            name += f"-{client['task']}" if len(found) > 1 else ""
            clients[f"{name}-{len(clients) + 1}" if name.casefold() in map(str.casefold, clients) else name] = client
    write_atomically(out, _federation_text(clients, out.resolve().parent))
    say(f"Wrote {out}, with {', '.join(clients)}. Read it, then: fedaim data check {out}")


def _federation_text(clients: dict[str, dict[str, Any]], home: Path) -> str:
    def line(key: str, value: Path | str) -> str:
        return tomli_w.dumps({key: value if isinstance(value, str) else Path(os.path.relpath(value, home)).as_posix()})

    tasks = {client["task"] for client in clients.values()}
    pairs = {(client["task"], client["images"]) for client in clients.values()}
    topology = "hfl" if len(tasks) == 1 else "vfl" if len(pairs) > len({images for _, images in pairs}) else "ftl"
    text = (
        "# Paths are relative to this file.\n"
        '# "hfl": one task. "vfl": different tasks on the same images. "ftl": different tasks and images.\n'
        f'topology = "{topology}"\nseed = 0\n# rounds = {Plan.model_fields["rounds"].default}\n\n'
        f'# [features]\n# backbone = "{FeatureSettings().backbone}"\n'
    )
    for name, client in clients.items():
        text += "\n[[clients]]\n" + line("name", name)
        text += "".join(line(key, client[key]) for key in ("task", "images", "annotations", *SPLITS) if key in client)
        if missing := [split for split in SPLITS if split not in client]:
            text += f"# {', '.join(missing)}: from the annotations' split field, else by a hash of image names\n"
        text += "".join("# " + line("also_found", path) for path in client.get("others", ()))
        text += "# limit = 200  # for a quick trial: the first images of each split\n"
    return text
