"""Federated averaging: a site sends the change that its training made, and the server adds the mean change."""

import numpy as np

from fedaim.algorithms.base import Algorithm, SiteRound
from fedaim.settings.schema import StrategySettings
from fedaim.storage.checkpoints import Arrays


class AveragedWeights(Algorithm):
    def contribution(self, local: SiteRound) -> Arrays:
        return {name: array - local.received[name] for name, array in local.trained.items()}

    def step(self, weights: Arrays, mean: Arrays, memory: Arrays) -> Arrays:
        if len(self.part.trainers) > 1:  # weights that one site trains by itself go on exactly as it trained them
            mean = outer_step(mean, memory, self.agreement.strategy)
        return {name: array + mean[name] for name, array in weights.items()}


def outer_step(update: Arrays, moments: Arrays, strategy: StrategySettings) -> Arrays:
    """The server's optimiser: what to add to the weights. It keeps its state in `moments`."""
    step, rate, beta = {}, strategy.learning_rate, strategy.momentum
    for name, change in update.items():
        if strategy.name == "fedavgm":  # Nesterov's form
            moments[name] = beta * moments.get(name, 0.0) + change
            change = change + beta * moments[name]
        elif strategy.name == "fedadam":  # Reddi et al., ICLR 2021
            moments[name] = beta * moments.get(name, 0.0) + (1 - beta) * change
            square = moments[f"{name}:square"] = 0.99 * moments.get(f"{name}:square", 0.0) + 0.01 * change**2
            change = moments[name] / (np.sqrt(square) + 1e-3)
        step[name] = rate * change
    return step
