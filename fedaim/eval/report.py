"""Writes report.html and its machine-readable twin. A page needs no other file and runs no script."""

from collections.abc import Sequence
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined
from rich.filesize import decimal

from fedaim.eval.charts import Axis, line_chart
from fedaim.eval.comparison import Comparison
from fedaim.eval.results import ClientResult
from fedaim.federation.overlap import Overlap
from fedaim.settings.schema import Agreement
from fedaim.storage.files import write_atomically, write_json
from fedaim.storage.run_folder import RunFolder

FORMAT = 1


def write_run_report(
    folder: RunFolder,
    agreement: Agreement,
    results: Sequence[ClientResult],
    overlaps: Sequence[Overlap],
    comparisons: Sequence[Comparison] = (),
) -> None:
    clients = {
        result.name: {
            **result.model_dump(include={"task", "decoder", "test", "images", "best_round", "rounds", "notes"}),
            "reliance": result.predictor_weight,
            "bytes_sent": sum(record.sent for record in result.rounds),
            "bytes_received": sum(record.received for record in result.rounds),
        }
        for result in results
    }
    warnings = [str(overlap) for overlap in overlaps if overlap.spoils_scores]
    summary = {"format": FORMAT, "topology": agreement.topology, "clients": clients, "warnings": warnings}
    write_json(folder.metrics, summary)
    write_page(folder, agreement, results, overlaps, comparisons)


def write_comparisons(folder: RunFolder, comparisons: Sequence[Comparison]) -> None:
    clients = {comparison.name: comparison.summary() for comparison in comparisons}
    write_json(folder.root / "compare.json", {"format": FORMAT, "clients": clients})


def write_page(
    folder: RunFolder,
    agreement: Agreement,
    results: Sequence[ClientResult],
    overlaps: Sequence[Overlap],
    comparisons: Sequence[Comparison],
) -> None:
    templates = Environment(
        loader=PackageLoader("fedaim.eval"),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    templates.filters["size"] = lambda count: decimal(int(count))
    page = templates.get_template("report.html").render(
        plan=agreement,
        results=results,
        overlaps=overlaps,
        comparisons=comparisons,
        curves=_curves,
        axis=Axis.covering,
    )
    write_atomically(folder.report, page)


def _curves(result: ClientResult) -> list[Any]:
    charts = (
        line_chart("Training loss", [(record.round, record.loss) for record in result.rounds]),
        line_chart(f"Validation {result.metric}", [(r.round, r.val) for r in result.rounds], result.best_round),
        line_chart("Validation CIDEr, self-critical stage", [(r.round, r.val) for r in result.self_critical]),
    )
    return [chart for chart in charts if chart]
