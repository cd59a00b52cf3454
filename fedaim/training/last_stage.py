"""Trains a family's own stage after the federation's rounds, all at home."""

from fedaim.eval.results import RoundRecord
from fedaim.features.batches import Batches
from fedaim.machine.terminal import log
from fedaim.models.families import family_of, schedule_of
from fedaim.settings.catalog import main_metric
from fedaim.storage.checkpoints import Checkpoint, Stateful
from fedaim.storage.run_folder import RunFolder
from fedaim.training.learner import Learner
from fedaim.training.trainer import Trainer


def train_last_stage(learner: Learner, train: Batches, folder: RunFolder) -> tuple[list[RoundRecord], list[str]]:
    """It is undone unless it validates better. Returns its rounds if it stays, and a note if not."""
    model, member, name = learner.model, learner.member, learner.member.name
    if (stage := family_of(member.entry).last_stage(learner.plan, model, train)) is None:
        return [], []
    start, before = model.weights(), learner.curve.validate()
    schedule = schedule_of(learner.plan, member, len(train))
    trainer, curve = Trainer(name, learner.plan, model, train, schedule, stage=stage), learner.new_curve(stage.rounds)
    pieces: dict[str, Stateful] = {"model": model, "optimiser": trainer, "best": curve}
    checkpoint = Checkpoint(folder.stage_checkpoint(name, stage.name), pieces)
    checkpoint.restore()
    for number in range(curve.latest_round + 1, stage.rounds + 1):
        curve.end_round(number, trainer.run_round(number))
        checkpoint.save()
        log.info("%s: %s round %d/%d", name, stage.name, number, stage.rounds)
    checkpoint.drop_spare()
    if (curve.rounds[-1].val or 0) > before:
        return curve.rounds, []
    model.load_weights(start)
    metric = main_metric(member.task)
    return [], [f"{name}: {stage.name} training did not raise validation {metric} ({before:.1f}), and was undone."]
