"""Trains a stage after the federation's rounds, all at home."""

from fedaim.eval.results import RoundRecord
from fedaim.features.batches import Batches
from fedaim.machine.terminal import log
from fedaim.models.families import schedule_of
from fedaim.models.seam import Stage
from fedaim.storage.checkpoints import Checkpoint, Stateful
from fedaim.storage.run_folder import RunFolder
from fedaim.training.learner import Learner
from fedaim.training.trainer import Trainer


def train_stage(learner: Learner, stage: Stage, train: Batches, folder: RunFolder) -> tuple[list[RoundRecord], float]:
    """Undone unless its best round validates better. Returns its rounds if it stays, and the score before it."""
    model, name = learner.model, learner.member.name
    start, before = model.weights(), learner.choice.validate().score
    schedule = schedule_of(learner.plan, learner.member, len(train))
    trainer, choice = Trainer(name, learner.plan, model, train, schedule, stage=stage), learner.new_choice(stage.rounds)
    pieces: dict[str, Stateful] = {"model": model, "optimiser": trainer, "best": choice}
    checkpoint = Checkpoint(folder.stage_checkpoint(name, stage.name), pieces)
    checkpoint.restore()
    for number in range(choice.latest_round + 1, stage.rounds + 1):
        choice.end_round(number, trainer.run_round(number))
        checkpoint.save()
        log.info("%s: %s round %d/%d", name, stage.name, number, stage.rounds)
    checkpoint.drop_spare()
    if choice.load_best() > before:
        return choice.rounds, before
    model.load_weights(start)
    return [], before
