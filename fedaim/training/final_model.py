"""Settles which weights a site keeps. A small validation split ranks models by luck, so it must speak clearly."""

from dataclasses import dataclass, field

import torch

from fedaim.eval.results import RoundRecord
from fedaim.eval.scores import MAIN_METRIC
from fedaim.features.batches import Batches
from fedaim.models.families import family_of
from fedaim.models.seam import Stage
from fedaim.storage.run_folder import RunFolder
from fedaim.training.last_stage import train_stage
from fedaim.training.learner import Learner
from fedaim.training.validation import validation_loss

HOME_RATE = 0.3  # of training.learning_rate


@dataclass
class Settled:
    round: int | None  # whose weights it started from
    last_stage: list[RoundRecord] = field(default_factory=list)  # the family's, if its model was kept
    fine_tuned: bool = False
    notes: list[str] = field(default_factory=list)


def settle(learner: Learner, train: Batches, folder: RunFolder, has_partners: bool) -> Settled:
    """Leaves the weights in the learner's model."""
    model, training, name = learner.model, learner.plan.training, learner.member.name
    if training.keep == "best":
        learner.choice.load_best()
        settled = Settled(learner.choice.best_round)
    else:
        settled = _last_unless_beaten(learner)
    if has_partners and training.home_rounds:
        settled.fine_tuned = _fine_tune(learner, train, folder)
    if own_stage := family_of(learner.member.entry).last_stage(learner.plan, model, train):
        settled.last_stage, before = train_stage(learner, own_stage, train, folder)
        if not settled.last_stage:
            metric = MAIN_METRIC[learner.member.task]
            settled.notes.append(
                f"{name}: {own_stage.name} training did not raise validation {metric} ({before:.1f}), and was undone."
            )
    return settled


def _fine_tune(learner: Learner, train: Batches, folder: RunFolder) -> bool:
    """It stays if the validation score and loss both improve. A score alone would half the time rise by luck."""
    model, validation = learner.model, learner.choice.validation
    start, loss_before = model.weights(), validation_loss(model, validation)
    stage = Stage("fine-tuning", learner.plan.training.home_rounds, HOME_RATE, model.loss)
    if train_stage(learner, stage, train, folder)[0] and validation_loss(model, validation) < loss_before:
        return True
    model.load_weights(start)
    return False


def _last_unless_beaten(learner: Learner) -> Settled:
    """The last weights, with the federation's final average in place of the site's own copy."""
    model, choice = learner.model, learner.choice
    with torch.no_grad():
        for name, parameter in model.shareable().items():
            if name in learner.final_average:
                parameter.copy_(torch.tensor(learner.final_average[name]))
    weights, last = model.weights(), choice.validate()
    if choice.best_round is not None and last.score < choice.best_score:
        model.load_best(choice.best)
        if choice.validate().clearly_beats(last):
            return Settled(choice.best_round)
        model.load_weights(weights)
    return Settled(choice.latest_round)
