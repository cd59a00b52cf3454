"""Captions and answers for a batch of images, each image going through the language model once."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from math import exp
from typing import Any

import torch
from torch import Tensor

from fedaim.data.samples import Sample
from fedaim.features.batches import Groups
from fedaim.machine.terminal import log
from fedaim.models.vlm.chat import Spellings, prompt_for
from fedaim.models.vlm.language import Language
from fedaim.models.vlm.search import Beams, Prompt, search
from fedaim.models.vlm.trees import Tree
from fedaim.settings.base import Task

PROMPTS_PER_TREE = 16
TOKENS_AT_ONCE = 4_096  # of the trees that are searched together, with a guess at their replies


@dataclass
class Writer:
    network: Any
    language: Language
    spellings: Spellings
    longest: Mapping[Task, int]  # tokens of a reply
    has_cut: bool = False

    def replies(self, tokens: Sequence[Tensor], groups: Groups, beams: Mapping[str, Beams]) -> list[dict[str, float]]:
        """For each sample, its likeliest texts and their chances. `beams` is by task."""
        step, every = PROMPTS_PER_TREE, list[Prompt]()
        rows = [(tokens[i], group[n : n + step]) for i, group in enumerate(groups) for n in range(0, len(group), step)]
        while rows:
            shown, trees, prompts = list[Tensor](), list[Tree](), list[Prompt]()
            while rows and sum(map(len, trees)) + sum(p.longest * p.beams.width // 2 for p in prompts) < TOKENS_AT_ONCE:
                images, samples = rows.pop(0)
                shown.append(images)
                trees.append(Tree(self.language.trunk(len(images))))
                prompts += [self._prompt(sample, trees, beams) for sample in samples]
            search(self.network, trees, torch.cat(shown), prompts, self.language.chat.ends)
            every += prompts
        if not self.has_cut and (cut := next((p for p in every if len(p.finished[0][1]) >= p.longest), None)):
            self.has_cut = True
            log.warning("Some replies ran on past the longest training text, and were cut at %d tokens.", cut.longest)
        return list(map(self._worded, (sample for group in groups for sample in group), every))

    def _prompt(self, sample: Sample, trees: Sequence[Tree], beams: Mapping[str, Beams]) -> Prompt:
        """A new branch on the last tree."""
        task: Task = "vqa" if sample.question else "captioning"
        trunk = trees[-1].trunk
        given = self.language.chat.tokens(prompt_for(sample.question), images=trunk.images)
        return Prompt(len(trees) - 1, trees[-1].add(given[trunk.replaces :])[-1], self.longest[task], beams[task])

    def _worded(self, sample: Sample, prompt: Prompt) -> dict[str, float]:
        chances: dict[str, float] = {}
        for score, reply in prompt.finished if sample.question else prompt.finished[:1]:
            text = " ".join(self.language.chat.text(reply).split())
            text = self.spellings.of(text) if sample.question else text
            chances[text] = chances.get(text, 0) + exp(score)
        return chances
