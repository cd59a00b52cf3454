"""What a specialist asks of a test score: the no-image floor, and the score for each kind of sample."""

from collections import defaultdict
from collections.abc import Sequence
from statistics import fmean

from fedaim.data.samples import LIST_MARK, Sample
from fedaim.eval.floor import guess_from_each_other, guess_without_images
from fedaim.eval.intervals import FEWEST_GROUPS, interval_of, too_few
from fedaim.eval.results import Assessment, ClientResult, Slice
from fedaim.eval.vqa import accuracy, normalise
from fedaim.settings.base import Task

MAX_VALUES = 50  # a column with more, such as a patient's number, names samples rather than kinds of them
BLANK = "(blank)"


def assess(task: Task, test: Sequence[Sample], each: Sequence[float], train: Sequence[Sample] = ()) -> Assessment:
    """`each` is the main metric of every test sample, or empty if they have no references."""
    if not each:
        return Assessment()
    floors = []
    if task == "vqa":
        guesses = guess_without_images(train, [s.question for s in test]) if train else guess_from_each_other(test)
        floors = [100 * accuracy(sample.references, guess) for sample, guess in zip(test, guesses, strict=True)]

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
    return Assessment(
        floor=fmean(floors) if floors else None,
        questions=slices([_closed_or_open(sample) for sample in test]) if task == "vqa" else {},
        columns={name: slices(labels) for name, labels in columns.items() if len(kinds[name]) <= most},
        too_varied=[name for name in columns if len(kinds[name]) > most],
    )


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


def _closed_or_open(sample: Sample) -> str:
    """As the file says, if it does. Otherwise a question is closed if its answer is yes or no."""
    given = sample.answer_type.strip().lower()
    if given in ("closed", "open"):
        return given
    commonest = normalise(max(sample.references, key=sample.references.count))
    return "closed" if given == "yes/no" or commonest in ("yes", "no") else "open"
