"""data check, data import-regions and init."""

import os
import re
from collections.abc import Mapping
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import tomli_w
import typer
from rich.filesize import decimal

from fedaim.cli.console import print_json, print_table, say, tell, tell_epsilon
from fedaim.cli.options import FederationFile, FollowLinks, JsonFlag, Overrides
from fedaim.errors import FedaimError
from fedaim.machine.terminal import log
from fedaim.settings.base import OTHER_TASK, SPLITS
from fedaim.settings.file import load_federation, parse_overrides
from fedaim.settings.model import FeatureSettings
from fedaim.settings.schema import Federation, Plan
from fedaim.storage.files import write_atomically

if TYPE_CHECKING:
    from fedaim.data.discovery import FoundClient
    from fedaim.data.samples import Dataset

MOTION_ADVICE = (
    "The backbone sees a few frames of a clip, each alone, and so cannot see motion. If the texts depend on it, give "
    'each client decoder = "motion", and set model.encoder = "mamba-nd".'
)
app = typer.Typer(no_args_is_help=True, help="Check or prepare a federation's data without training.")


@app.command()
def check(
    file: FederationFile,
    overrides: Overrides = None,
    preview: Annotated[
        Path | None, typer.Option(metavar="FILE.html", help="Write a sheet of samples as decoded, with their texts.")
    ] = None,
    backbones: Annotated[
        str | None, typer.Option(metavar="A,B", help="Instead, score a linear model on each of these, and time them.")
    ] = None,
    as_json: JsonFlag = False,
) -> None:
    """Read all the data and load the models. Show counts, skipped items, overlaps and an estimate of time and disk."""
    from fedaim.data.federation import load_datasets
    from fedaim.data.overlap import find_overlaps
    from fedaim.data.summary import summarise

    if preview and preview.suffix.lower() not in (".html", ".htm"):  # or a slip would overwrite the data
        raise FedaimError(f"--preview {preview}: is not the name of a page. End it with .html.")
    federation = load_federation(file, parse_overrides(overrides))
    datasets = load_datasets(federation)
    if preview:
        from fedaim.eval.preview import preview as sheet

        write_atomically(preview, sheet(datasets, federation.features.frames), mode=0o600)
        tell(f"Wrote {preview}")
    if backbones is not None:
        return _compare_backbones(federation, datasets, backbones, as_json)
    from fedaim.features.extraction import sampling_notes
    from fedaim.launch.clips import suited_to_clips, with_motion
    from fedaim.models.families import check_encoder, family_of, try_loading
    from fedaim.training.estimate import estimate

    federation = suited_to_clips(federation, datasets)
    check_encoder(federation, federation.clients)
    try_loading(federation, federation.clients)
    clients = {client.name: summarise(client.task, datasets[client.name]) for client in federation.clients}
    for client in (client for client in federation.clients if client.also):
        clients[client.name]["also"] = summarise(OTHER_TASK[client.task], datasets[client.name].other_task())
    for client in federation.clients:
        for note in sampling_notes(datasets[client.name], family_of(client.entry).extractor(federation, client).frames):
            log.warning("%s: %s", client.name, note)
    if moving := with_motion(federation, datasets):
        log.warning(
            "%s Training would then take roughly %s.",
            MOTION_ADVICE,
            _duration(estimate(moving, datasets)["training_seconds"]),
        )
    tell_epsilon(federation)
    overlaps, forecast = find_overlaps(datasets), estimate(federation, datasets)
    if as_json:
        print_json({"clients": clients, "overlaps": [asdict(o) for o in overlaps], "estimate": forecast})
        return
    for name, summary in clients.items():
        _print_client(name, summary)
        if also := summary.get("also"):
            _print_client(name, {**also, "skipped": [], "unnamed_images": []})
    say("\n".join(map(str, overlaps)) or "No training image is in another split or at another client.")
    say(
        f"Roughly {_duration(forecast['extraction_seconds'])} to extract features for "
        f"{forecast['images_to_extract']:,} images ({decimal(forecast['cache_bytes'])} of cache), "
        f"{_duration(forecast['training_seconds'])} of training, {_duration(forecast['other_seconds'])} to start and "
        f"to score, and {decimal(forecast['run_bytes'])} for the run."
    )


def _compare_backbones(federation: Federation, datasets: Mapping[str, "Dataset"], listed: str, as_json: bool) -> None:
    from fedaim.features.backbones import open_backbone
    from fedaim.training.probing import probe

    if not (names := list(dict.fromkeys(filter(None, map(str.strip, listed.split(",")))))):
        raise FedaimError("--backbones: names none. Write them like A,B.")
    settings = {name: federation.features.replace(backbone=name) for name in names}
    for one in settings.values():
        open_backbone(one)  # a wrong name stops it before the long work
    found = {
        client.name: {name: asdict(probe(one, client.task, datasets[client.name])) for name, one in settings.items()}
        for client in federation.clients
    }
    if as_json:
        return print_json({"backbones": found})
    rows = [(client, name, *one.values()) for client, by_name in found.items() for name, one in by_name.items()]
    print_table(["client", "backbone", "metric", "a linear model, on validation", "seconds an image"], rows)


@app.command()
def import_regions(
    files: Annotated[list[Path], typer.Argument(metavar="FILE...", help="Bottom-up attention TSV files.")],
    images: Annotated[Path, typer.Option(metavar="DIR", help="The folder of the images that they describe.")],
    name: Annotated[str, typer.Option(help="What to call these features.")] = "bottom-up",
    follow_links: FollowLinks = False,
) -> None:
    """Put precomputed region features into the feature cache."""
    from fedaim.data.images.folder import ImageFolder
    from fedaim.features import bottom_up
    from fedaim.features.cache import FeatureStore
    from fedaim.features.regions import IMPORTED, imported_key

    store = FeatureStore(imported_key(name))
    stored, absent = bottom_up.import_regions(files, ImageFolder(images, follow_links), store)
    if not stored:
        raise FedaimError(f"{files[0]}: has no row for any image in {images}. Check --images.")
    say(f"Imported {stored:,} images' regions, and left out {absent:,} rows of images that are not in {images}.")
    say(f'To use them, set features.backbone = "{IMPORTED}{name}"')


def _duration(seconds: int) -> str:
    if seconds < 90:
        return f"{max(1, seconds)} s"
    return f"{seconds / 3600:.1f} h" if seconds > 5400 else f"{round(seconds / 60)} min"


def _print_client(name: str, summary: dict[str, Any]) -> None:
    from fedaim.data.reading import reading_of
    from fedaim.data.samples import examples

    text = reading_of(summary["task"]).text
    rows = [(split, f"{n['images']:,}", f"{n['texts']:,}") for split, n in summary["splits"].items()]
    print_table(["split", "images", f"{text}s"], rows, f"{name} ({summary['task']})")
    say("Words in a {}: {shortest} to {longest}, {mean:.1f} on average.".format(text, **summary["words"]))
    for key in (key for key in summary if key.startswith("commonest_")):
        listed = ", ".join(f"{reference} ({count:,})" for reference, count in summary[key].items())
        say(f"{key.replace('_', ' ').capitalize()}: {listed}")
    say(f"Skipped: {len(summary['skipped'])}")
    for skip in summary["skipped"]:
        say(f"  {skip['item']} {skip['reason']}")
    if unnamed := summary["unnamed_images"]:
        say(f"Images that no annotation names: {len(unnamed):,} ({examples(unnamed)}). --json lists them all.")
    say("")


def init(
    folders: Annotated[list[Path], typer.Argument(metavar="FOLDER...", help="A folder of data for each site.")],
    out: Annotated[Path, typer.Option(metavar="FILE", help="The file to write.")] = Path("federation.toml"),
) -> None:
    """Write a commented federation file from folders of images and annotations."""
    from fedaim.data.discovery import discover

    if out.exists():
        raise FedaimError(f"{out}: exists already. Choose another --out.")
    clients: dict[str, FoundClient] = {}
    for folder in map(Path.resolve, folders):
        found = discover(folder)
        for client in found:
            name = re.sub(r"\W+", "-", folder.name)[:40].strip("-") or "site"
            name += f"-{client.task}" if len(found) > 1 else ""
            clients[f"{name}-{len(clients) + 1}" if name.casefold() in map(str.casefold, clients) else name] = client
    write_atomically(out, _federation_text(clients, out.resolve().parent))
    for name, client in clients.items():
        _print_choice(name, client)
    if any(_holds_videos(client.images) for client in clients.values()):
        say(MOTION_ADVICE)
    say(f"Wrote {out}, with {', '.join(clients)}. Read it, then: fedaim data check {out}")


def _holds_videos(folder: Path) -> bool:
    from fedaim.data.images.files import VIDEO_SUFFIXES, list_files

    return folder.is_dir() and any(name.lower().endswith(VIDEO_SUFFIXES) for name in list_files(folder))


def _print_choice(name: str, client: "FoundClient") -> None:
    say(f"{name}: {client.task}, with the images in {client.images}")
    for role, paths in client.files.items():
        rest = f" and {len(paths) - 1} more shards" if len(paths) > 5 else "".join(f", {path}" for path in paths[1:])
        say(f"  {role}: {paths[0]}{rest}")
    if client.files and not client.can_train:
        log.warning("%s: has only files that call themselves test or validation. Set `train` before a run.", name)
    elif missing := [split for split in SPLITS if split not in client.files]:
        source = "the training data" if "train" in client.files else "the annotations"
        say(f"  {', '.join(missing)}: taken from {source}, by their own splits or else by a hash of image names")
    for path in client.others:
        say(f"  not used: {path}")


def _federation_text(clients: dict[str, "FoundClient"], home: Path) -> str:
    def line(key: str, *values: Path | str) -> str:
        texts = [v if isinstance(v, str) else Path(os.path.relpath(v, home)).as_posix() for v in values]
        return tomli_w.dumps({key: texts if len(texts) > 1 else texts[0]})

    tasks = {client.task for client in clients.values()}
    pairs = {(client.task, client.images) for client in clients.values()}
    topology = "hfl" if len(tasks) == 1 else "vfl" if len(pairs) > len({images for _, images in pairs}) else "ftl"
    text = (
        "# Paths are relative to this file.\n"
        '# "hfl": one task. "vfl": different tasks on the same images. "ftl": different tasks and images.\n'
        f'topology = "{topology}"\nseed = 0\n# rounds = {Plan.model_fields["rounds"].default}\n\n'
        f'# [features]\n# backbone = "{FeatureSettings().backbone}"\n'
    )
    for name, client in clients.items():
        text += "\n[[clients]]\n" + line("name", name)
        text += line("task", client.task) + line("images", client.images)
        text += "".join(line(key, *client.files[key]) for key in ("annotations", *SPLITS) if key in client.files)
        if missing := [split for split in SPLITS if split not in client.files]:
            text += f"# {', '.join(missing)}: from the annotations' split field, else by a hash of image names\n"
        text += "".join("# " + line("also_found", path) for path in client.others)
        text += "# limit = 200  # for a quick trial: the first images of each split\n"
    return text
