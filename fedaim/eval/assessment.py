"""What a specialist asks of a test score: the no-image floor, and the score for each kind of sample."""

from collections import defaultdict
from collections.abc import Sequence
from statistics import fmean

from fedaim.data.samples import LIST_MARK, Sample
from fedaim.eval.intervals import FEWEST_GROUPS, interval_of, too_few
from fedaim.eval.results import Assessment, ClientResult, Slice
from fedaim.eval.scores import Scores
from fedaim.eval.task import task_of
from fedaim.settings.base import Task

MAX_VALUES = 50  # a column with more, such as a patient's number, names samples rather than kinds of them
BLANK = "(blank)"


def assess(task: Task, test: Sequence[Sample], scores: Scores) -> Assessment:
    """Empty if the test samples have no references."""
    kind, each, floors = task_of(task), scores.each, scores.floor.each if scores.floor else []
    if not each:
        return Assessment()
    whole = Assessment(
        floor=fmean(floors) if floors else None,
        floors=scores.floor.values if scores.floor else {},
        labels=scores.labels,
        different_texts=scores.different_texts,
    )
    if not kind.has_slices:
        return whole

    def slices(labels: Sequence[str]) -> dict[str, Slice]:
        rows = defaultdict(list)
        for row, label in enumerate(labels):
            for item in dict.fromkeys(label.split(LIST_MARK)):  # a sample counts under each item of a list
                rows[item].append(row)
        return {label: _slice(rows[label], test, each, floors) for label in sorted(rows)}

    names = dict.fromkeys(name for sample in test for name, value in sample.columns.items() if value)
    columns = {name: [sample.columns.get(name) or BLANK for sample in test] for name in names}
    # A column with a new value for nearly every sample, such as a link or a date, sorts nothing.
    most = min(MAX_VALUES, max(2, len(test) // 2))
    kinds = {
        name: {item for label in set(labels) for item in label.split(LIST_MARK)} for name, labels in columns.items()
    }
    own = [kind.kind_of(sample) or "" for sample in test]
    whole.questions = slices(own) if all(own) else {}
    whole.columns = {name: slices(labels) for name, labels in columns.items() if len(kinds[name]) <= most}
    whole.too_varied = [name for name in columns if len(kinds[name]) > most]
    return whole


def assessment_of(result: ClientResult) -> Assessment:
    """Without the intervals that earlier releases stored for too few images or groups."""
    found, is_small = result.assessment.model_copy(deep=True), too_few(len(result.by_image), result.groups)
    for kinds in (found.questions, *found.columns.values()):
        for part in kinds.values():
            if is_small or part.images < FEWEST_GROUPS:
                part.ci95 = None
    return found


def why_no_interval(result: ClientResult) -> str | None:
    if not result.by_image or result.interval:
        return None
    reason = too_few(len(result.by_image), result.groups) or "every test image or group has the same score"
    return f"{result.name}'s {result.metric} has no interval: {reason}."


def group_numbers(samples: Sequence[Sample]) -> list[int]:
    """For each image in turn. An image with no group is a group of its own. Empty if none has one."""
    named = {sample.image: sample.group for sample in samples if sample.group}
    keys = [named.get(image, (image,)) for image in dict.fromkeys(sample.image for sample in samples)]
    numbers = {key: number for number, key in enumerate(dict.fromkeys(keys))}
    return [numbers[key] for key in keys] if named else []


def _slice(rows: Sequence[int], test: Sequence[Sample], each: Sequence[float], floors: Sequence[float]) -> Slice:
    by_image = defaultdict(list)
    for row in rows:
        by_image[test[row].image].append(each[row])
    sums = [(sum(scores), len(scores)) for scores in by_image.values()]
    return Slice(
        samples=len(rows),
        images=len(by_image),
        score=fmean(each[row] for row in rows),
        ci95=interval_of(sums, group_numbers([test[row] for row in rows])),
        floor=fmean(floors[row] for row in rows) if floors else None,
    )
