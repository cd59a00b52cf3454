"""Writes a run's two pages and their machine-readable twins.

report.html holds everything. summary.html holds no image and no text from a site's files, so it can be passed on.
"""

from collections.abc import Sequence
from dataclasses import asdict, replace
from statistics import fmean

from fedaim.eval import glossary
from fedaim.eval.assessment import assessment_of, why_no_interval
from fedaim.eval.charts import Axis, LineChart, line_chart
from fedaim.eval.comparison import Comparison, arms_of, by_metric, headline, mean_over_sites, measured
from fedaim.eval.heading import run_heading
from fedaim.eval.intervals import FEWEST_GROUPS
from fedaim.eval.pages import counted, render
from fedaim.eval.results import ClientResult
from fedaim.eval.spread import Spread, merged, spread_of_arms, spread_of_scores
from fedaim.eval.task import task_of
from fedaim.eval.vqa import is_among
from fedaim.federation.overlap import Overlap
from fedaim.federation.parts import Parts, masking_of
from fedaim.settings.schema import MANY_SITES, Agreement
from fedaim.storage.files import write_atomically, write_json
from fedaim.storage.run_folder import RunFolder

FORMAT = 1


def leaks(results: Sequence[ClientResult], overlaps: Sequence[Overlap], name_files: bool = False) -> list[str]:
    """Each warning, once, that a score was measured on something that had been trained on."""
    found = {warning: warning for result in results for warning in result.warnings}
    for overlap in (overlap for overlap in overlaps if overlap.spoils_scores):
        unnamed = str(replace(overlap, example=""))
        found[unnamed] = str(overlap) if name_files else unnamed
    return list(found.values())


def write_run_report(
    folder: RunFolder,
    agreement: Agreement,
    results: Sequence[ClientResult],
    overlaps: Sequence[Overlap],
    comparisons: Sequence[Comparison] = (),
) -> None:
    kept = {"task", "decoder", "test", "images", "best_round", "rounds", "epsilon", "ancestors", "kept_alone"}
    kept |= {"earlier_runs", "forgotten_ancestors", "map_weight", "reliability"}
    clients = {
        result.name: {
            **result.model_dump(include=kept),
            "assessment": assessment_of(result).model_dump(),
            "ci95": result.interval,
            "notes": [*result.notes, *result.cautions],
            "reliance": result.predictor_weight,
            "second_opinion": result.second_opinion,
            "bytes_sent": sum(record.sent for record in result.rounds),
            "bytes_received": sum(record.received for record in result.rounds),
        }
        for result in results
    }
    warnings = leaks(results, overlaps)
    summary = {metric: asdict(spread) for metric, spread in spread_of_scores(results).items()}
    head = {"format": FORMAT, "topology": agreement.topology, "summary": summary}
    write_json(folder.metrics, head | {"clients": clients, "warnings": warnings})
    write_page(folder, agreement, results, overlaps, comparisons)


def sent_before(result: ClientResult) -> str:
    updates, runs = sum(run.updates for run in result.earlier_runs), len(result.earlier_runs)
    return f"{result.name} had sent {counted(updates, 'update')} in {counted(runs, 'earlier run')}."


def write_comparisons(folder: RunFolder, comparisons: Sequence[Comparison]) -> None:
    clients = {comparison.name: comparison.summary() for comparison in comparisons}
    spreads = spread_of_arms(comparisons).items()
    summary = {metric: {arm: asdict(spread) for arm, spread in by_arm.items()} for metric, by_arm in spreads}
    write_json(folder.root / "compare.json", {"format": FORMAT, "summary": summary, "clients": clients})


def write_page(
    folder: RunFolder,
    agreement: Agreement,
    results: Sequence[ClientResult],
    overlaps: Sequence[Overlap],
    comparisons: Sequence[Comparison],
) -> None:
    sites: list[ClientResult | Comparison] = [*results, *comparisons]
    tested = by_metric(measured(comparisons))
    facts = {
        "heading": run_heading(folder.root),
        "kind": (folder.description() or {}).get("kind"),
        "plan": agreement,
        "masking": masking_of(agreement),
        "is_masked": any(part.is_masked for part in Parts(agreement)),
        "results": [result.model_copy(update={"assessment": assessment_of(result)}) for result in results],
        "kept_alone": list(dict.fromkeys(site.name for site in sites if site.kept_alone)),
        "no_interval": list(filter(None, map(why_no_interval, results))),
        "ancestors": list(dict.fromkeys(text for result in results for text in result.ancestors)),
        "remembered": {text for result in results for text in result.ancestors[result.forgotten_ancestors :]},
        "comparisons": {comparison.name: comparison for comparison in comparisons},
        "groups": by_metric(comparisons),
        "tested": tested,
        "headline": headline(comparisons) if comparisons else None,
        "averages": {metric: mean_over_sites(group) for metric, group in tested.items()},
        "elsewhere": {metric: _elsewhere(group) for metric, group in tested.items() if _differs(group)},
        "common": [overlap for overlap in overlaps if not overlap.spoils_scores],
        "spreads": _spreads(results, comparisons) if len(results) > MANY_SITES else {},
        "cautions": merged((result.name, caution) for result in results for caution in result.cautions),
        "sent_before": sent_before,
        "fewest": FEWEST_GROUPS,
        "arms_of": arms_of,
        "task_of": task_of,
        "is_among": is_among,
        "arms": glossary.ARMS,
        "explain": glossary.explain,
        "curves": _curves,
        "axis": Axis.covering,
    }
    for path, whole in ((folder.report, True), (folder.summary, False)):
        write_atomically(path, render("report.html", **facts, leaks=leaks(results, overlaps, whole), whole=whole))


def _spreads(results: Sequence[ClientResult], comparisons: Sequence[Comparison]) -> dict[str, Spread]:
    if len(comparisons) < len(results):
        return spread_of_scores(results)
    by_arm = spread_of_arms(comparisons).items()
    return {f"{metric}, {arm}": spread for metric, spreads in by_arm for arm, spread in spreads.items()}


def _differs(group: Sequence[Comparison]) -> bool:
    """Where all share one test set, a table of models by test sets would say nothing new."""
    return any(len(set(scores.values())) > 1 for comparison in group for scores in comparison.on_test_sets.values())


def _elsewhere(group: Sequence[Comparison]) -> dict[str, float]:
    """By arm, the mean score of clients' models on the other clients' test sets."""
    return {
        arm: fmean(score for c in group for site, score in c.on_test_sets[arm].items() if site != c.name)
        for arm in group[0].on_test_sets
    }


def _curves(result: ClientResult) -> list[LineChart]:
    metric, scores = result.metric, {record.round: record.val for record in result.rounds}
    note = "On the validation images" + (", before the concept map is added." if result.map_weight else ".")
    if result.kept_alone:
        note += " This is the federated model, which the site did not keep."
    elif (ringed := scores.get(result.best_round or 0)) is not None:
        note += f" The ring marks round {result.best_round}, with {ringed:.1f}."
    if metric in result.test:
        note += f" The {result.test[metric]:.1f} above is on other images, the test split, and is the finished model's."
    charts = (
        line_chart("Error on the training data (loss)", [(record.round, record.loss) for record in result.rounds]),
        line_chart(f"Validation {metric}", list(scores.items()), result.best_round, note),
        line_chart("Validation CIDEr, self-critical stage", [(r.round, r.val) for r in result.self_critical]),
    )
    return [chart for chart in charts if chart]
