"""Self-critical training on CIDEr (Rennie et al., CVPR 2017): a captioner's last stage, all at home.

The captions come from beam search and their mean reward is the baseline (Cornia et al., CVPR 2020). Sampled
captions need many more steps than a small site has.
"""

from functools import partial

import torch
from torch import Tensor, nn

from fedaim.data.words import split_words
from fedaim.eval.cider_reward import CiderReward, Text
from fedaim.features.batches import Batches, Groups
from fedaim.features.seen import Seen
from fedaim.models.captioning.captioner import Captioner
from fedaim.models.seam import Stage
from fedaim.models.vocabulary import END, SPECIALS, Vocabulary

BEAMS = 5
RATE = 0.15  # of training.learning_rate
RARITY_IMAGES = 20_000


def self_critical_stage(model: Captioner, train: Batches, rounds: int) -> Stage:
    reward = CiderReward([_texts(sample.references) for sample in train.spread(RARITY_IMAGES).samples])
    return Stage("self-critical", rounds, RATE, partial(_loss, model, reward))


def _loss(model: Captioner, reward: CiderReward, seen: Seen, groups: Groups) -> Tensor:
    for module in model.modules():
        if isinstance(module, nn.Dropout):  # the captions must be those that the model would really write
            module.eval()
    encoded = model.encode(seen)
    with torch.no_grad():
        ids = model.search(encoded, BEAMS)
    torch.clear_autocast_cache()  # it holds weights that were cast without a gradient
    written = [[_written(model.vocabulary, row) for row in rows] for rows in ids[..., 1:].tolist()]
    pairs = zip(written, groups, strict=True)
    rewards = torch.tensor([reward(texts, _texts(group[0].references)) for texts, group in pairs])
    advantages = (rewards - rewards.mean(1, keepdim=True)).to(ids.device)
    return -(advantages * model.log_probs_of(ids, encoded).sum(-1)).mean() / 10


def _written(vocabulary: Vocabulary, ids: list[int]) -> Text:
    """In whole words, as the references are, even if the vocabulary spells them in parts."""
    words = split_words(vocabulary.decode(ids).lower())
    return (*words, SPECIALS[END]) if END in ids else tuple(words)


def _texts(captions: tuple[str, ...]) -> list[Text]:
    """With their end, or a caption that stops at "with a" would earn as much as a whole one."""
    return [(*split_words(caption.lower()), SPECIALS[END]) for caption in captions]
