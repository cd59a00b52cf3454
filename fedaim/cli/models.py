"""caption, ask, serve and evaluate."""

import io
import os
from collections.abc import Callable
from dataclasses import asdict
from importlib.util import find_spec
from itertools import count, product
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer
from PIL.Image import Image

from fedaim.api import load_model
from fedaim.cli.console import beside_floor, print_json, print_scores, print_slices, say, tell
from fedaim.cli.options import ColumnNames, Encoding, Findings, FollowLinks, JsonFlag, Out, Rule, column_names
from fedaim.errors import FedaimError
from fedaim.eval.vqa import VqaRule
from fedaim.settings.data import DataSettings
from fedaim.settings.file import check_settings
from fedaim.storage.files import write_atomically

if TYPE_CHECKING:
    from fedaim.inference.model import Model
    from fedaim.inference.result import Result

NOT_CALIBRATED = "This model is not calibrated: an earlier release trained it, or its validation split is too small."
ModelFolder = Annotated[Path, typer.Argument(metavar="MODEL", help="A run's clients/NAME folder.")]
Decoder = Annotated[
    str | None,
    typer.Option(metavar="MODULE:CLASS", help="Allow importing this class, if the model has its own decoder."),
]
Look = Annotated[Path | None, typer.Option(metavar="DIR", help="Save pictures of where the model looked.")]
Accuracy = Annotated[
    float | None, typer.Option(metavar="PERCENT", help='Say "I cannot say" unless sure enough to be this accurate.')
]
Similar = Annotated[
    Path | None,
    typer.Option(metavar="FILE", help="Show the most similar training cases, from this federation's or site's file."),
]


def caption(
    model: ModelFolder,
    images: Annotated[
        list[Path],
        typer.Argument(metavar="IMAGE...", help="Images, volumes, videos or folders. a.png,b.png is one sample."),
    ],
    look: Look = None,
    accuracy: Accuracy = None,
    similar: Similar = None,
    decoder: Decoder = None,
    as_json: JsonFlag = False,
) -> None:
    """Describe images, or label them."""
    from fedaim.data.images.loose import usable_images

    files = usable_images(images)
    is_one = len(images) == 1 and list(files) == images
    from fedaim.inference.model import captions

    loaded, rows = load_model(model, decoder=decoder, accuracy=accuracy), []
    for file, result in zip(files, captions(loaded, [*files.values()]), strict=True):
        rows.append(_row(loaded, file, result, look, similar))
        if not as_json:
            _show("" if is_one else f"{file}: ", result.text, rows[-1], len(rows) == 1)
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
    accuracy: Accuracy = None,
    similar: Similar = None,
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

    loaded, rows = load_model(model, decoder=decoder, accuracy=accuracy), []
    results = answers(loaded, [*files.values()], questions, top)
    for (file, question), result in zip(product(files, questions), results, strict=True):
        rows.append(_row(loaded, file, result, look, similar))
        if not as_json:
            listed = ", ".join(f"{answer} ({chance:.0%})" for answer, chance in result.likeliest.items())
            _show("" if is_one else f"{file}: {question} ", listed, rows[-1], len(rows) == 1)
    if as_json:
        print_json(rows[0] if is_one else rows)


def _row(model: "Model", file: Path, result: "Result", look: Path | None, data: Path | None) -> dict[str, Any]:
    similar = {"similar": [asdict(case) for case in model.similar(result, data)]} if data else {}
    return {"image": str(file), **result.as_json(), **similar, **_save_look(look, file, result.look)}


def _show(subject: str, text: str, row: dict[str, Any], is_first: bool) -> None:
    """One line on standard output. The evidence goes to standard error."""
    from fedaim.inference.result import worded

    if is_first and not row["calibrated"]:
        tell(NOT_CALIBRATED, "dim")
    say(subject + worded(text, row["unsure"]))
    if "caption" in row and row["calibrated"]:
        tell(f"  Confidence: {row['confidence']:.0%} of it is expected to be right", "dim")
    if labels := list(row.get("labels", {}).items())[:5]:
        tell(f"  Likeliest: {', '.join(f'{name} ({chance:.0%})' for name, chance in labels)}", "dim")
    if row["concepts"]:
        tell(f"  Concepts: {', '.join(row['concepts'])}", "dim")
    for case in row.get("similar", ()):
        tell(f"  Like {case['image']} ({case['likeness']:.2f}): {' | '.join(case['texts'])}", "dim")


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
    accuracy: Accuracy = None,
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

        loaded = load_model(model, decoder=decoder, accuracy=accuracy)
        warm_up(loaded)
        if not is_loopback(host):
            tell("Warning: images and the token travel unencrypted. Put a proxy with TLS in front.", "yellow")
        if not loaded.calibrated:
            tell(NOT_CALIBRATED, "yellow")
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
    findings: Findings = None,
    rule: Rule = VqaRule.official,
    task: Annotated[str | None, typer.Option(help="captioning or vqa, for a model that does both.")] = None,
    decoder: Decoder = None,
    as_json: JsonFlag = False,
) -> None:
    """Predict for a test set, save a submission file, and score it if the set has references."""
    from fedaim.inference.evaluation import evaluate as evaluate_model

    loaded = load_model(model, decoder=decoder)
    given = {"images": images, "test": test, "encoding": encoding, "follow_links": follow_links, "findings": findings}
    data = check_settings(
        DataSettings, {**given, "task": task or loaded.task, "columns": column_names(columns)}, "options"
    )
    if data.task not in loaded.tasks:
        raise FedaimError(f"--task: {model} was trained for {loaded.task} alone. Leave --task out.")
    scores, assessment = evaluate_model(loaded, data, out, shuffle_images, rule)
    print_scores(scores if as_json else beside_floor(data.task, scores, assessment.floor), as_json)
    if not as_json:
        print_slices(assessment)
    tell(f"Predictions: {out / 'predictions.json'}")
