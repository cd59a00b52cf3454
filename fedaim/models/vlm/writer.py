"""Captions and answers for a batch of images, worded as the site words them."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import chain
from math import exp
from typing import Any

from fedaim.data.samples import Sample
from fedaim.features.batches import Groups
from fedaim.machine.terminal import log
from fedaim.models.vlm.chat import Spellings, prompt_for
from fedaim.models.vlm.language import Language
from fedaim.models.vlm.route import Asked, Shown
from fedaim.models.vlm.search import Beams, Reply
from fedaim.settings.base import Task


@dataclass
class Writer:
    network: Any
    language: Language
    spellings: Spellings
    longest: Mapping[Task, int]  # tokens of a reply
    has_cut: bool = False

    def replies(self, shown: Sequence[Shown], groups: Groups, beams: Mapping[str, Beams]) -> list[dict[str, float]]:
        """For each sample, its likeliest texts and their chances. `beams` is by task."""
        asked = [[self._asked(sample, beams) for sample in group] for group in groups]
        found = self.language.route.replies(self.network, shown, asked)
        for one, replies in zip(chain(*asked), found, strict=True):
            if not self.has_cut and len(replies[0][1]) >= (most := one.longest):
                self.has_cut = True
                log.warning("Some replies ran on past the longest training text, and were cut at %d tokens.", most)
        return list(map(self._worded, chain(*groups), found))

    def _asked(self, sample: Sample, beams: Mapping[str, Beams]) -> Asked:
        task: Task = "vqa" if sample.question else "captioning"
        return Asked(prompt_for(sample.question), self.longest[task], beams[task])

    def _worded(self, sample: Sample, replies: Sequence[Reply]) -> dict[str, float]:
        chances: dict[str, float] = {}
        for score, reply in replies if sample.question else replies[:1]:
            text = " ".join(self.language.chat.text(reply).split())
            text = self.spellings.of(text) if sample.question else text
            chances[text] = chances.get(text, 0) + exp(score)
        return chances
