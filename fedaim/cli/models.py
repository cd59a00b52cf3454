"""caption, ask and evaluate."""

from pathlib import Path
from typing import Annotated

import typer

from fedaim.api import load_model
from fedaim.cli.console import print_json, print_scores, say, tell
from fedaim.cli.options import ColumnNames, Encoding, JsonFlag, Out, column_names
from fedaim.config import DataSettings
from fedaim.config_file import check_settings
from fedaim.data.image_folder import list_images
from fedaim.errors import FedaimError

ModelFolder = Annotated[Path, typer.Argument(metavar="MODEL", help="A run's clients/NAME folder.")]


def caption(
    model: ModelFolder,
    images: Annotated[list[Path], typer.Argument(metavar="IMAGE...", help="Images, or folders of them.")],
    as_json: JsonFlag = False,
) -> None:
    """Describe images."""
    files = [file for path in images for file in _image_files(path)]
    captions = load_model(model).caption_all(files)
    if as_json:
        print_json([{"image": str(file), "caption": text} for file, text in zip(files, captions, strict=True)])
        return
    for file, text in zip(files, captions, strict=True):
        say(f"{file}: {text}" if len(files) > 1 else text)


def _image_files(path: Path) -> list[Path]:
    files = [path / name for name in list_images(path)] if path.is_dir() else [path]
    if not files or not files[0].exists():
        raise FedaimError(f"{path}: is neither an image nor a folder of images. Check the path.")
    return files


def ask(model: ModelFolder, image: Path, question: str, as_json: JsonFlag = False) -> None:
    """Answer a question about an image."""
    answer = load_model(model).ask(image, question)
    if as_json:
        print_json({"image": str(image), "question": question, "answer": answer})
    else:
        say(answer)


def evaluate(
    model: ModelFolder,
    images: Annotated[Path, typer.Option(metavar="DIR", help="The folder of images.")],
    test: Annotated[list[Path], typer.Option(metavar="FILE", help="The annotation file; may be repeated.")],
    out: Out,
    shuffle_images: Annotated[
        bool, typer.Option("--shuffle-images", help="Give every sample another one's image, as a control.")
    ] = False,
    follow_links: Annotated[bool, typer.Option("--follow-links", help="Allow links out of --images.")] = False,
    encoding: Encoding = "utf-8",
    columns: ColumnNames = None,
    as_json: JsonFlag = False,
) -> None:
    """Predict for a test set, save a submission file, and score it if the set has references."""
    from fedaim.clients.trained_model import evaluate as evaluate_model

    loaded = load_model(model)
    given = {"images": images, "test": test, "encoding": encoding, "follow_links": follow_links}
    data = check_settings(DataSettings, {**given, "task": loaded.task, "columns": column_names(columns)}, "options")
    print_scores(evaluate_model(loaded, data, out, shuffle_images), as_json)
    tell(f"Predictions: {out / 'predictions.json'}")
