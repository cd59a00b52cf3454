"""Lets a Flower strategy, one of Flower's own or the user's, combine the sites' updates of one part.

The strategy is shown a federation of that part's sites, whose replies hold their trained weights. It never speaks to a
real site: the server has already asked them, and checked their replies.
"""

import pkgutil
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
from flwr.app import ConfigRecord, Message, MetricRecord, RecordDict
from flwr.serverapp.strategy import FedMedian, FedTrimmedAvg, Strategy

from fedaim.algorithms import algorithm_of
from fedaim.errors import FedaimError
from fedaim.federation.parts import Part, Parts
from fedaim.machine.terminal import log
from fedaim.server.aggregation import Combine, Gathered, plain_mean
from fedaim.settings.schema import SUMMED_GRADIENTS, Agreement, StrategySettings
from fedaim.storage.checkpoints import Arrays
from fedaim.transport.grid import BaseGrid
from fedaim.transport.grid_link import as_record
from fedaim.transport.strategy_state import restore_state, saved_state

_FIRST_NODE = 2  # the server is node 1


def combine_for(agreement: Agreement, part: Part) -> Combine:
    """Only a server calls this, so a site never imports a strategy."""
    settings = agreement.strategy
    if len(part.trainers) == 1:
        return plain_mean
    if settings.name in ("median", "trimmed-mean"):
        strategy = FedMedian() if settings.name == "median" else FedTrimmedAvg(beta=settings.trim)
        return FlowerStrategy(strategy, settings.name, part).of_updates
    if settings.is_flowers and part.algorithm != SUMMED_GRADIENTS:
        return FlowerStrategy(new_strategy(settings), settings.name, part).of_weights
    return plain_mean


def check_strategy(agreement: Agreement) -> None:
    """Raise on a strategy or an algorithm that cannot be used, before any long work."""
    for part in Parts(agreement):
        algorithm_of(agreement, part)
        combine_for(agreement, part)


def new_strategy(settings: StrategySettings) -> Strategy:
    try:
        found = pkgutil.resolve_name(settings.name)
    except (ImportError, AttributeError, SyntaxError) as error:
        raise FedaimError(
            f"strategy '{settings.name}': cannot be imported ({error}). "
            "Install its module, or add its folder to PYTHONPATH."
        ) from None
    if not (isinstance(found, type) and issubclass(found, Strategy)):
        raise FedaimError(
            f"strategy '{settings.name}': is not a subclass of flwr.serverapp.strategy.Strategy. Name one that is; "
            "those of flwr.server.strategy are Flower's older kind."
        )
    try:
        return found(**settings.arguments or {})
    except (TypeError, ValueError) as error:
        raise FedaimError(f"strategy.arguments: {settings.name} refuses them ({error}). Correct them.") from None


class FlowerStrategy:
    def __init__(self, strategy: Strategy, name: str, part: Part) -> None:
        self._strategy, self._name = strategy, name
        self._nodes = {site: node for node, site in enumerate(sorted(part.trainers), _FIRST_NODE)}
        self._has_begun = False
        for key in ("min_train_nodes", "min_available_nodes"):  # it would wait for ever
            if getattr(strategy, key, 0) > len(self._nodes):
                raise FedaimError(f"strategy.arguments: {key} is above the {len(self._nodes)} sites. Lower it.")

    def of_updates(self, number: int, weights: Arrays, gathered: Gathered, memory: Arrays) -> Arrays:
        """For a strategy that neither knows the weights nor keeps a state."""
        return self._aggregate(number, self._configure(number, weights), gathered, gathered.updates, weights)

    def of_weights(self, number: int, weights: Arrays, gathered: Gathered, memory: Arrays) -> Arrays:
        weights = dict(sorted(weights.items()))  # some strategies go by position, and a checkpoint keeps no order
        if memory and not self._has_begun:
            restore_state(self._strategy, memory)
        requests = self._configure(number, weights)
        trained = [{name: array + update[name] for name, array in weights.items()} for update in gathered.updates]
        combined = self._aggregate(number, requests, gathered, trained, weights)
        state, unsaved = saved_state(self._strategy)
        if unsaved and not self._has_begun:
            log.warning("%s: %s cannot be saved, and would start afresh in a resumed run.", self._name, unsaved[0])
        memory.clear()
        memory.update(state)
        self._has_begun = True
        return {name: combined[name] - array for name, array in weights.items()}

    def _configure(self, number: int, weights: Arrays) -> dict[int, Message]:
        arrays, grid = as_record(weights), _Roll(self._nodes.values())
        given = {name: array.data for name, array in arrays.items()}
        messages = list(self._strategy.configure_train(number, arrays, ConfigRecord(), grid))
        requests = {message.metadata.dst_node_id: message for message in messages}
        if requests.keys() != set(self._nodes.values()):
            raise FedaimError(f"{self._name}: samples sites by itself. Let it take all, and set strategy.fraction.")
        for record in (record for message in messages for record in message.content.array_records.values()):
            if {name: array.data for name, array in record.items()} != given:
                raise FedaimError(
                    f"{self._name}: would send a site other arrays than the shared weights, which no site accepts. "
                    "Change the weights in aggregate_train."
                )
        told = {key for message in messages for record in message.content.config_records.values() for key in record}
        if (unheard := sorted(told - {"server-round"})) and number == 1:
            log.warning("%s: %s has no effect, as a site takes no setting from a server.", self._name, unheard[0])
        return requests

    def _aggregate(
        self, number: int, requests: dict[int, Message], gathered: Gathered, sent: Sequence[Arrays], like: Arrays
    ) -> Arrays:
        """A masked sum comes as the reply of one site."""
        replies = []
        losses = [gathered.losses.get(site) for site in gathered.sites]
        for place, site in enumerate(gathered.sites or [next(iter(self._nodes))]):
            numbers: dict[str, Any] = {"num-examples": round(gathered.shares[place] * gathered.images, 6)}
            if losses and None not in losses:
                numbers["train_loss"] = losses[place]
            arrays = as_record({name: sent[place][name] for name in like})
            content = RecordDict({"arrays": arrays, "metrics": MetricRecord(numbers)})
            replies.append(Message(content, reply_to=requests[self._nodes[site]]))
        record, _ = self._strategy.aggregate_train(number, replies)
        if record is None:  # in Flower too, the weights then stay as they are
            return like
        combined = {name: np.asarray(array.numpy(), np.float32) for name, array in record.items()}
        if {name: a.shape for name, a in combined.items()} != {name: a.shape for name, a in like.items()}:
            raise FedaimError(f"{self._name}: returned other arrays than it was given. Keep their names and shapes.")
        if not all(np.isfinite(array).all() for array in combined.values()):
            raise FedaimError(f"{self._name}: returned values that are not finite in round {number}. Lower its rate.")
        return combined


class _Roll(BaseGrid):
    """A Grid that only lists nodes."""

    def __init__(self, nodes: Iterable[int]) -> None:
        self._nodes = list(nodes)

    def get_node_ids(self) -> Iterable[int]:
        return self._nodes

    def push_messages(self, messages: Iterable[Message]) -> Iterable[str]:
        raise FedaimError("strategy.name: this strategy sends messages of its own, which no site would answer.")

    def pull_messages(self, message_ids: Iterable[str]) -> Iterable[Message]:
        return []
