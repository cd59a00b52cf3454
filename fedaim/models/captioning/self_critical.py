"""Self-critical training on CIDEr (Rennie et al., CVPR 2017): a captioner's last stage, all at home.

The captions come from beam search and their mean reward is the baseline (Cornia et al., CVPR 2020). Sampled
captions need many more steps than a small site has.
"""

from pathlib import Path

import torch
from torch import Tensor, nn

from fedaim.data.words import split_words
from fedaim.eval.cider_reward import CiderReward, Text
from fedaim.features.batches import Batches
from fedaim.machine.terminal import log
from fedaim.models.captioning.captioner import Captioner
from fedaim.models.on_aimnet import Groups
from fedaim.models.vocabulary import END, PAD, SPECIALS
from fedaim.settings.schema import Plan
from fedaim.storage.checkpoints import load_checkpoint, save_checkpoint
from fedaim.training.learner import Learner, load_weights_into, weights_of
from fedaim.training.trainer import Trainer

BEAMS = 5
RATE = 0.15  # of training.learning_rate
RARITY_IMAGES = 20_000


class SelfCriticalTrainer(Trainer):
    model: Captioner

    def __init__(self, name: str, plan: Plan, model: Captioner, batches: Batches) -> None:
        training = plan.training.model_copy(update={"learning_rate": RATE * plan.training.learning_rate})
        stage = plan.model_copy(update={"rounds": training.self_critical_rounds, "training": training})
        super().__init__(name, stage, model, batches)
        self.proximal, self.teaches_predictor = 0, False
        self.reward = CiderReward([_texts(s.references) for s in batches.spread(RARITY_IMAGES).samples])

    def loss(self, features: Tensor, groups: Groups) -> Tensor:
        model, words = self.model, self.model.vocabulary.words
        for module in model.modules():
            if isinstance(module, nn.Dropout):  # the captions must be those that the model would really write
                module.eval()
        encoded = model.encode(features)
        with torch.no_grad():
            ids = model.search(encoded, BEAMS)
        torch.clear_autocast_cache()  # it holds weights that were cast without a gradient
        written = [[tuple(words[i].lower() for i in row if i != PAD) for row in rows] for rows in ids[..., 1:].tolist()]
        pairs = zip(written, groups, strict=True)
        rewards = torch.tensor([self.reward(texts, _texts(group[0].references)) for texts, group in pairs])
        advantages = (rewards - rewards.mean(1, keepdim=True)).to(ids.device)
        targets = ids[..., 1:]
        chosen = model.log_probs(model.follow(ids, encoded), encoded).gather(-1, targets.flatten(1)[..., None])
        return -(advantages[..., None] * chosen.view_as(targets).masked_fill(targets == PAD, 0)).sum(-1).mean() / 10


def _texts(captions: tuple[str, ...]) -> list[Text]:
    """With their end, or a caption that stops at "with a" would earn as much as a whole one."""
    return [(*split_words(caption.lower()), SPECIALS[END]) for caption in captions]


def train_self_critically(learner: Learner, batches: Batches, checkpoint: Path) -> list[str]:
    """Go on from the learner's best model, and replace it if validation says so. Returns notes for the report."""
    model, name, rounds = learner.model, learner.member.name, learner.plan.training.self_critical_rounds
    if not rounds or not isinstance(model, Captioner):
        return []
    before = learner.load_best()
    trainer = SelfCriticalTrainer(name, learner.plan, model, batches)
    stage = Learner(trainer.plan, learner.member, model, learner.dataset, learner.cache)
    if checkpoint.exists():
        parts, record = load_checkpoint(checkpoint)
        load_weights_into(model, parts["model"])
        trainer.load_state(parts["optimiser"])
        stage.restore(record["rounds"], parts.get("best", {}))
    for number in range(len(stage.rounds) + 1, rounds + 1):
        stage.end_round(number, trainer.run_round(number))
        parts = {"model": weights_of(model), "optimiser": trainer.state(), "best": stage.best}
        save_checkpoint(checkpoint, parts, {"rounds": stage.record()})
        log.info("%s: self-critical round %d/%d", name, number, rounds)
    after = stage.load_best()
    if after <= before:
        return [f"{name}: self-critical training did not raise validation CIDEr ({before:.1f}), and was undone."]
    learner.best, learner.self_critical = stage.best, stage.rounds
    return []
