"""score and fetch-spice."""

from enum import StrEnum
from pathlib import Path
from typing import Annotated

import typer

from fedaim.cli.console import print_scores, say, tell
from fedaim.cli.options import ColumnNames, Encoding, Findings, JsonFlag, Rule, column_names
from fedaim.errors import FedaimError, suggest
from fedaim.eval.vqa import VqaRule
from fedaim.machine.terminal import log
from fedaim.settings.catalog import CAPTION_METRICS, VQA_METRICS
from fedaim.settings.data import Columns, DataSettings
from fedaim.settings.file import check_settings


class Kind(StrEnum):
    captions = "captions"
    vqa = "vqa"


def score(
    kind: Annotated[Kind, typer.Argument(case_sensitive=False)],
    references: Annotated[Path, typer.Option(metavar="FILE", help="People's captions or answers.")],
    results: Annotated[Path, typer.Option(metavar="FILE", help="One prediction an image or question.")],
    metrics: Annotated[str | None, typer.Option(metavar="A,B", help="Only these metrics.")] = None,
    encoding: Encoding = "utf-8",
    columns: ColumnNames = None,
    results_columns: Annotated[
        list[str] | None,
        typer.Option("--results-column", metavar="FIELD=HEADER", help="Like --column, for --results alone."),
    ] = None,
    findings: Findings = None,
    rule: Rule = VqaRule.official,
    as_json: JsonFlag = False,
) -> None:
    """Score a file of predictions against references."""
    from fedaim.data.annotations.results_file import read_pairs
    from fedaim.data.findings import with_reports
    from fedaim.eval.predictions import score as score_samples
    from fedaim.eval.task import Scoring

    task, known = ("vqa", VQA_METRICS) if kind is Kind.vqa else ("captioning", CAPTION_METRICS)
    wanted = _choose_metrics(metrics, known)
    given = {"task": task, "images": ".", "encoding": encoding, "columns": column_names(columns)}
    data = check_settings(DataSettings, given | {"findings": findings}, "options")
    own = check_settings(Columns, column_names(results_columns), "--results-column")
    samples, predictions = zip(*read_pairs(data, references, results, own), strict=True)
    read = with_reports([list(samples)], data)[0] if findings else samples
    scores = score_samples(data.task, read, predictions, Scoring(wanted, vqa_rule=rule))
    values = {metric: value for metric, value in scores.values.items() if not wanted or metric in wanted}
    if "WER" in wanted and "WER" not in values:
        scores.notes.append("WER is missing: it needs exactly one reference for each image, as a transcript is.")
    if not values:
        raise FedaimError(" ".join(scores.notes) or f"{references}: has no question of that type.")
    for note in scores.notes:
        log.warning("%s", note)
    print_scores(values, as_json)


def _choose_metrics(listed: str | None, known: tuple[str, ...]) -> list[str]:
    by_name = {metric.lower(): metric for metric in known}
    names = [name.strip().lower().replace("_", "-") for name in (listed or "").split(",") if name.strip()]
    for name in names:
        if name not in by_name:
            raise FedaimError(f"--metrics: '{name}' is not a metric that fedaim computes. {suggest(name, known)}")
    return [by_name[name] for name in names]


def fetch_spice(
    source: Annotated[
        str | None, typer.Option("--from", metavar="ZIP", help="CoreNLP 3.6's archive, on disk or at a mirror.")
    ] = None,
) -> None:
    """Download the CoreNLP jars that SPICE needs (400 MB, GPL). Captions are then scored with SPICE too."""
    from fedaim.eval.spice import ARCHIVE, fetch_jars

    tell(f"Reading {source or ARCHIVE}")
    say(f"SPICE's jars are in {fetch_jars(source or ARCHIVE)}")
