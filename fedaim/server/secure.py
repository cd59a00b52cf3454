"""One round through Flower's SecAgg+: the server learns each group's mean and no single update.

SecAgg+ sums one vector of the same length from every site. Each group of weights has a slot in it; a site
puts its update, times its share, in the slots of its groups and zeros elsewhere.
"""

import sys
from collections.abc import Mapping
from typing import Any

import numpy as np
from flwr.app import ArrayRecord, ConfigRecord, Context, RecordDict
from flwr.common import FitIns, FitRes, Parameters, parameters_to_ndarrays
from flwr.server import LegacyContext
from flwr.server.compat.grid_client_proxy import GridClientProxy
from flwr.server.strategy import FedAvg
from flwr.server.workflow import SecAggPlusWorkflow
from flwr.server.workflow.constant import MAIN_CONFIGS_RECORD, MAIN_PARAMS_RECORD, Key
from flwr.serverapp import Grid

from fedaim.errors import FedaimError
from fedaim.federation.masks import CLIPPING_RANGE, LEVELS, MODULUS, expand_mask
from fedaim.federation.protocol import CONFIG, TRAIN_NUMBERS, groups_of
from fedaim.machine.terminal import log
from fedaim.server.aggregation import shares
from fedaim.server.link import Link
from fedaim.server.replies import check_numbers
from fedaim.server.state import ServerState
from fedaim.settings.schema import MIN_HIDDEN, Agreement
from fedaim.storage.checkpoints import Arrays

# Flower has no setting for this.
vars(sys.modules[SecAggPlusWorkflow.__module__])["pseudo_rand_gen"] = expand_mask


def secure_mean(
    link: Link, agreement: Agreement, state: ServerState, requests: Mapping[str, RecordDict]
) -> tuple[dict[str, Arrays], dict[str, dict[str, float]]]:
    """Each group's mean update and each site's numbers; nothing, if too few sites stay to hide each other."""
    members = [member for member in agreement.clients if member.name in requests]
    slots, size = {}, 0
    parts: dict[str, dict[int, float]] = {}  # by group and node
    for group, weights in state.weights.items():
        inside = [member for member in members if group in groups_of(member)]
        nodes = [link.nodes[member.name] for member in inside]
        parts[group] = dict(zip(nodes, shares(inside, state.images, agreement.strategy.weighting), strict=True))
        for name, array in weights.items():
            slots[group, name], size = size, size + array.size
    if not _hides_everyone(parts, {link.nodes[name] for name in requests}):
        return {}, {}
    for member in members:
        own = sorted((name, group) for group, name in slots if group in groups_of(member))
        requests[member.name].config_records[CONFIG].update(
            size=size,
            slots=[slots[group, name] for name, group in own],
            shares=[parts[group][link.nodes[member.name]] for _, group in own],
        )
    workflow = _Workflow({link.nodes[name]: request for name, request in requests.items()}, parts, link)
    try:
        results = workflow.collect(link.grid)
        numbers = {node: check_numbers(dict(result.metrics), TRAIN_NUMBERS) for node, result in results.items()}
    except FedaimError:
        raise
    except Exception as error:  # a masked reply cannot be checked, so a malformed one spoils the whole sum
        log.warning("Secure aggregation failed (%s); the round starts again.", type(error).__name__)
        return {}, {}
    if not results:
        return {}, {}
    total = parameters_to_ndarrays(next(iter(results.values())).parameters)[0] * len(results)
    means: dict[str, Arrays] = {}
    for (group, name), start in slots.items():
        if present := sum(part for node, part in parts[group].items() if node in results):
            like = state.weights[group][name]
            mean = total[start : start + like.size].reshape(like.shape) / present
            means.setdefault(group, {})[name] = mean.astype(np.float32)
    return means, {name: numbers[node] for name, node in link.nodes.items() if node in numbers}


def _hides_everyone(parts: Mapping[str, Mapping[int, float]], nodes: set[int]) -> bool:
    return all(not 0 < len(nodes & group.keys()) < MIN_HIDDEN for group in parts.values())


class _Workflow(SecAggPlusWorkflow):
    """Flower's workflow speaks only to its legacy strategies; this feeds it our messages."""

    def __init__(self, requests: dict[int, RecordDict], parts: Mapping[str, Mapping[int, float]], link: Link) -> None:
        needed = max(MIN_HIDDEN, len(requests) // 2 + 1)
        # Every site holds a share of every other's secrets, and counts as one example.
        super().__init__(
            1.0,
            needed / len(requests),
            max_weight=1.0,
            clipping_range=CLIPPING_RANGE,
            quantization_range=LEVELS,
            modulus_range=MODULUS,
            timeout=link.timeout,
        )
        self.requests, self.parts, self.quorum = requests, parts, link.quorum

    def collect(self, grid: Grid) -> dict[int, FitRes]:
        strategy = _Collector([GridClientProxy(node, grid, 0) for node in self.requests])
        records: dict[str, Any] = {
            MAIN_CONFIGS_RECORD: ConfigRecord({Key.CURRENT_ROUND: 1}),
            MAIN_PARAMS_RECORD: ArrayRecord(),
        }
        self(grid, LegacyContext(Context(0, 0, {}, RecordDict(records), {}), strategy=strategy))
        return strategy.results

    def setup_stage(self, grid: Grid, context: LegacyContext, state: Any) -> bool:
        succeeded = super().setup_stage(grid, context, state)
        state.nid_to_fitins = self.requests
        return succeeded

    def unmask_stage(self, grid: Grid, context: LegacyContext, state: Any) -> bool:
        is_safe = len(state.active_node_ids) >= self.quorum and _hides_everyone(self.parts, state.active_node_ids)
        return is_safe and super().unmask_stage(grid, context, state)


class _Collector(FedAvg):
    def __init__(self, proxies: list[GridClientProxy]) -> None:
        super().__init__()
        self.proxies = proxies
        self.results: dict[int, FitRes] = {}

    def configure_fit(self, server_round: int, parameters: Parameters, client_manager: Any) -> list[Any]:
        return [(proxy, FitIns(parameters, {})) for proxy in self.proxies]

    def aggregate_fit(self, server_round: int, results: list[Any], failures: list[Any]) -> tuple[None, dict]:
        self.results = {proxy.node_id: result for proxy, result in results}
        return None, {}
