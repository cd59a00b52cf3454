"""Trains a family's last stage, from the best model so far and all at home."""

from fedaim.eval.results import RoundRecord
from fedaim.eval.scores import MAIN_METRIC
from fedaim.features.batches import Batches
from fedaim.machine.terminal import log
from fedaim.models.families import family_of
from fedaim.storage.checkpoints import Checkpoint, Stateful
from fedaim.storage.run_folder import RunFolder
from fedaim.training.learner import Learner
from fedaim.training.trainer import Trainer


def train_last_stage(learner: Learner, train: Batches, folder: RunFolder) -> tuple[list[RoundRecord], list[str]]:
    """Its model becomes the learner's best if it validates better. Returns its rounds if so, and notes."""
    model, name = learner.model, learner.member.name
    if (stage := family_of(learner.member.entry).last_stage(learner.plan, model, train)) is None:
        return [], []
    before = learner.choice.load_best()
    trainer, choice = Trainer(name, learner.plan, model, train, stage=stage), learner.new_choice(stage.rounds)
    pieces: dict[str, Stateful] = {"model": model, "optimiser": trainer, "best": choice}
    checkpoint = Checkpoint(folder.stage_checkpoint(name, stage.name), pieces)
    checkpoint.restore()
    for number in range(choice.latest_round + 1, stage.rounds + 1):
        choice.end_round(number, trainer.run_round(number))
        checkpoint.save()
        log.info("%s: %s round %d/%d", name, stage.name, number, stage.rounds)
    checkpoint.drop_spare()
    if choice.load_best() <= before:
        metric = MAIN_METRIC[learner.member.task]
        return [], [f"{name}: {stage.name} training did not raise validation {metric} ({before:.1f}), and was undone."]
    learner.choice.best = choice.best
    return choice.rounds, []
