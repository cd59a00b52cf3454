"""What follows the last round: the last stage, the final model and its test result."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import islice
from pathlib import Path

from fedaim.eval.assessment import assess, group_numbers
from fedaim.eval.captions import usual_metrics
from fedaim.eval.predictions import score
from fedaim.eval.results import ClientResult
from fedaim.eval.scores import SLOW_METRICS, Scores
from fedaim.eval.task import Scoring, task_of
from fedaim.features.batches import Batches
from fedaim.features.extraction import sampling_notes
from fedaim.models.abilities import UsesMap
from fedaim.models.folder import save_model
from fedaim.models.seam import LocalModel
from fedaim.settings.base import OTHER_TASK, SPLITS
from fedaim.settings.catalog import main_metric
from fedaim.storage.run_folder import RunFolder
from fedaim.storage.site_record import Sent, forgotten_runs
from fedaim.training.calibration import Calibration, SiteData, reliability
from fedaim.training.examples import examples
from fedaim.training.handover import Handover
from fedaim.training.last_stage import train_last_stage
from fedaim.training.learner import Learner


@dataclass
class FromRecord:
    """What a site's record adds to its result."""

    epsilon: float | None = None
    earlier_runs: list[Sent] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)


def finish(
    learner: Learner,
    train: Batches,
    folder: RunFolder,
    notes: Sequence[str] = (),
    recorded: FromRecord | None = None,
) -> ClientResult:
    """Save the final model, then its test predictions, and only then score them."""
    member, model, dataset, curve = learner.member, learner.model, learner.dataset, learner.curve
    last_weights = model.weights()
    learner.take_final_average()
    last_stage, stage_notes = train_last_stage(learner, train, folder)
    map_weight = model.calibrate(train, curve) if isinstance(model, UsesMap) else None
    if folder.retired:
        stage_notes.append(
            f"{member.name}'s run began in an earlier release. It went on from its weights, without the parts that "
            f"fedaim no longer has ({', '.join(folder.retired)}), so it ends otherwise than it would have."
        )
    out = folder.model(member.name)
    save_model(out, model, member, learner.features.settings, learner.features.cache.extractor, dataset.view)
    data = SiteData(dataset, learner.features.cache, train, learner.schedule.validation_images)
    calibration, test = Calibration.fitted(model, data), learner.batches("test")
    calibration.save(out)
    said = calibration.of_all(model, test)
    predictions = [one.text for one in said]
    task_of(member.task).write(out / "predictions.json", test.samples, predictions)
    metrics = [metric for metric in usual_metrics() if learner.plan.meteor or metric not in SLOW_METRICS]
    scores = score(member.task, test.samples, predictions, Scoring(metrics, floor_from=dataset.splits["train"]))
    sampling = sampling_notes(dataset, learner.features.settings.frames)
    other = _score_other_task(model, learner, out, metrics) if dataset.also else Scores()
    Handover.of(model, member.decoder, data, calibration, {member.task: (predictions, scores)}).save(out)
    each = iter(scores.each)
    result = ClientResult(
        name=member.name,
        task=member.task,
        decoder=member.decoder,
        images={split: len(dataset.images(split)) for split in SPLITS},
        test=scores.values | other.values,
        rounds=curve.rounds,
        self_critical=last_stage,
        best_round=curve.latest_round,
        ancestors=folder.ancestors,
        forgotten_ancestors=forgotten_runs(folder, member.name),
        **vars(recorded or FromRecord()),
        map_weight=map_weight,
        notes=[*scores.notes, *other.notes, *learner.model.notes, *sampling, *stage_notes, *notes],
        skipped=[f"{skip.item} {skip.reason}" for skip in dataset.skipped],
        examples=examples(model, dataset, test),
        holdings=dataset.holdings,
        data_notes=dataset.notes,
        groups=group_numbers(test.samples),
        assessment=assess(member.task, test.samples, scores),
        reliability=reliability(member.task, test.samples, said),
        by_image=[(sum(islice(each, len(group))), len(group)) for group in test.groups] if scores.each else [],
    )
    result.save(folder.result(member.name))
    learner.model.load_weights(last_weights)  # it may finish again, or for another client
    return result


def _score_other_task(model: LocalModel, learner: Learner, out: Path, metrics: Sequence[str]) -> Scores:
    task, dataset = OTHER_TASK[learner.member.task], learner.dataset.other_task()
    test = Batches.of(dataset, "test", learner.features.cache)
    predictions = model.predict_all(test)
    task_of(task).write(out / f"predictions-{task}.json", test.samples, predictions)
    scores = score(task, test.samples, predictions, Scoring(metrics, floor_from=dataset.splits["train"]))
    if scores.floor and (floor := scores.floor.values.get(metric := main_metric(task))) is not None:
        scores.notes.append(f"{learner.member.name}: without the images, its {metric} would be {floor:.1f}.")
    return scores
