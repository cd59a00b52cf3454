"""caption, ask, serve and evaluate."""

import io
import os
from collections.abc import Callable
from importlib.util import find_spec
from itertools import count, product
from pathlib import Path
from typing import Annotated

import typer
from PIL.Image import Image

from fedaim.api import load_model
from fedaim.cli.console import beside_floor, print_json, print_scores, print_slices, say, tell
from fedaim.cli.options import ColumnNames, Encoding, FollowLinks, JsonFlag, Out, Rule, column_names
from fedaim.errors import FedaimError
from fedaim.eval.vqa import VqaRule
from fedaim.settings.data import DataSettings
from fedaim.settings.file import check_settings
from fedaim.storage.files import write_atomically

ModelFolder = Annotated[Path, typer.Argument(metavar="MODEL", help="A run's clients/NAME folder.")]
Decoder = Annotated[
    str | None,
    typer.Option(metavar="MODULE:CLASS", help="Allow importing this class, if the model has its own decoder."),
]
Look = Annotated[Path | None, typer.Option(metavar="DIR", help="Save pictures of where the model looked.")]


def caption(
    model: ModelFolder,
    images: Annotated[
        list[Path],
        typer.Argument(metavar="IMAGE...", help="Images, volumes, videos or folders. a.png,b.png is one sample."),
    ],
    look: Look = None,
    decoder: Decoder = None,
    as_json: JsonFlag = False,
) -> None:
    """Describe images."""
    from fedaim.data.images.loose import usable_images

    files = usable_images(images)
    is_one = len(images) == 1 and list(files) == images
    from fedaim.inference.model import captions

    rows = []
    for file, output in zip(files, captions(load_model(model, decoder=decoder), [*files.values()]), strict=True):
        rows.append({"image": str(file), **output.as_json(), **_save_look(look, file, output.look)})
        if not as_json:
            say(output.text if is_one else f"{file}: {output.text}")
    if as_json:
        print_json(rows)


def ask(
    model: ModelFolder,
    image: Annotated[
        Path, typer.Argument(metavar="IMAGE", help="An image, volume, video or folder. a.png,b.png is one sample.")
    ],
    questions: Annotated[list[str], typer.Argument(metavar="QUESTION...", help="Each in quotes.")],
    top: Annotated[int, typer.Option(min=1, metavar="N", help="How many of the likeliest answers to give.")] = 3,
    look: Look = None,
    decoder: Decoder = None,
    as_json: JsonFlag = False,
) -> None:
    """Answer questions about images."""
    from fedaim.data.images.loose import usable_images

    files = usable_images([image])
    is_one = len(questions) == 1 and list(files) == [image]
    are_words = all(question.isascii() and " " not in question for question in questions)
    if len(questions) > 1 and are_words and not questions[0].endswith("?"):
        raise FedaimError(f'The question came as separate words. Put it in quotes: "{" ".join(questions)}"')
    from fedaim.inference.model import answers

    outputs, rows = answers(load_model(model, decoder=decoder), [*files.values()], questions, top), []
    for (file, question), output in zip(product(files, questions), outputs, strict=True):
        rows.append({"image": str(file), **output.as_json(), **_save_look(look, file, output.look)})
        if not as_json:
            listed = ", ".join(f"{answer} ({chance:.0%})" for answer, chance in output.likeliest.items())
            say(listed if is_one else f"{file}: {question} {listed}")
    if as_json:
        print_json(rows[0] if is_one else rows)


def _save_look(folder: Path | None, image: Path, draw: Callable[[], Image]) -> dict[str, str]:
    """Under a name that no file has yet."""
    if folder is None:
        return {}
    names = (folder / f"{image.stem[:100]}-look{f'-{n}' if n > 1 else ''}.png" for n in count(1))
    path, content = next(name for name in names if not name.exists()), io.BytesIO()
    draw().save(content, "PNG")
    write_atomically(path, content.getvalue())
    tell(f"Wrote {path}")
    return {"look": str(path)}


def serve(
    model: ModelFolder,
    port: Annotated[int, typer.Option(min=0, max=65535, metavar="N", help="0 takes any free one.")] = 8000,
    host: Annotated[
        str, typer.Option(metavar="ADDRESS", help="Any but loopback needs a token in FEDAIM_TOKEN.")
    ] = "127.0.0.1",
    max_mb: Annotated[int, typer.Option(min=1, max=500, metavar="N", help="The size of one request.")] = 32,
    queue: Annotated[int, typer.Option(min=1, metavar="N", help="Requests in hand. More are turned away.")] = 32,
    decoder: Decoder = None,
) -> None:
    """Serve a model over HTTP: OpenAI's chat completions, routes for uploads, and a page."""
    if not (find_spec("fastapi") and find_spec("python_multipart")):
        raise FedaimError("serve needs an extra: pip install 'fedaim[serve]'")
    from fedaim.serving.gate import Limits, is_loopback
    from fedaim.serving.listening import address_of, check_token, listen, web_server

    token = os.environ.get("FEDAIM_TOKEN", "").strip() or None
    check_token(host, token)
    with listen(host, port) as listener:
        from fedaim.inference.model import warm_up
        from fedaim.serving.app import make_app

        loaded = load_model(model, decoder=decoder)
        warm_up(loaded)
        if not is_loopback(host):
            tell("Warning: images and the token travel unencrypted. Put a proxy with TLS in front.", "yellow")
        if not loaded.calibrated:
            tell(f"Warning: {model} is not calibrated, and its replies say so.", "yellow")
        server = web_server(make_app(loaded, model.resolve().name, Limits(max_mb, queue), token))
        say(f"Serving at {address_of(listener)}/ until Ctrl-C.")
        server.run([listener])


def evaluate(
    model: ModelFolder,
    images: Annotated[Path, typer.Option(metavar="DIR", help="The folder, archive or Parquet file of images.")],
    test: Annotated[list[Path], typer.Option(metavar="FILE", help="The annotation file; may be repeated.")],
    out: Out,
    shuffle_images: Annotated[
        bool, typer.Option("--shuffle-images", help="Give every sample another one's image, as a control.")
    ] = False,
    follow_links: FollowLinks = False,
    encoding: Encoding = "utf-8",
    columns: ColumnNames = None,
    rule: Rule = VqaRule.official,
    task: Annotated[str | None, typer.Option(help="captioning or vqa, for a model that does both.")] = None,
    decoder: Decoder = None,
    as_json: JsonFlag = False,
) -> None:
    """Predict for a test set, save a submission file, and score it if the set has references."""
    from fedaim.inference.evaluation import evaluate as evaluate_model

    loaded = load_model(model, decoder=decoder)
    given = {"images": images, "test": test, "encoding": encoding, "follow_links": follow_links}
    data = check_settings(
        DataSettings, {**given, "task": task or loaded.task, "columns": column_names(columns)}, "options"
    )
    if data.task not in loaded.tasks:
        raise FedaimError(f"--task: {model} was trained for {loaded.task} alone. Leave --task out.")
    scores, assessment = evaluate_model(loaded, data, out, shuffle_images, rule)
    print_scores(scores if as_json else beside_floor(scores, assessment.floor), as_json)
    if not as_json:
        print_slices(assessment)
    tell(f"Predictions: {out / 'predictions.json'}")
