"""The server's side of secure aggregation: Flower's SecAgg+, fed with our messages."""

import sys
from collections.abc import Callable, Iterable, Mapping
from typing import Any, cast

import numpy as np
from flwr.app import ArrayRecord, ConfigRecord, Context, Message, RecordDict
from flwr.common import FitIns, FitRes, Parameters, parameters_to_ndarrays
from flwr.server import LegacyContext
from flwr.server.compat.grid_client_proxy import GridClientProxy
from flwr.server.strategy import FedAvg
from flwr.server.workflow import SecAggPlusWorkflow
from flwr.server.workflow.constant import MAIN_CONFIGS_RECORD, MAIN_PARAMS_RECORD, Key
from flwr.serverapp import Grid

from fedaim.errors import FedaimError
from fedaim.federation.masks import CLIPPING_RANGE, LEVELS, MODULUS, expand_mask
from fedaim.federation.protocol import REASONS, TRAIN_NUMBERS
from fedaim.machine.terminal import log
from fedaim.server.outcome import RoundFailed
from fedaim.server.replies import check_numbers
from fedaim.settings.schema import MIN_HIDDEN

# So many sites hold shares of one site's secrets. If all did, a round's work would grow with the square of the sites.
MAX_HOLDERS = 21

# Flower has no setting for this.
vars(sys.modules[SecAggPlusWorkflow.__module__])["pseudo_rand_gen"] = expand_mask


def masked_sum(
    flower: Grid,
    nodes: Mapping[str, int],
    requests: Mapping[str, RecordDict],
    timeout: float,
    check: Callable[[set[str]], None],
) -> tuple[np.ndarray, dict[str, dict[str, float]]]:
    """See `Link.masked_sum`."""
    names = {nodes[name]: name for name in requests}
    grid, by_node = _DropoutGrid(flower, names), {node: requests[name] for node, name in names.items()}
    workflow = _Workflow(by_node, timeout, lambda stayed: check({names[node] for node in stayed}))
    try:
        results = workflow.collect(cast(Grid, grid))
        numbers = {node: check_numbers(dict(result.metrics), TRAIN_NUMBERS) for node, result in results.items()}
        if not results:
            among = f" among each site's {MAX_HOLDERS} neighbours" * (len(requests) > MAX_HOLDERS)
            raise RoundFailed(f"secure aggregation needs {workflow.needed} sites{among} to stay to its end")
    except RoundFailed as reason:
        raise RoundFailed("; ".join([str(reason), *grid.dropped])) from None
    except FedaimError:
        raise
    except Exception as error:  # a masked reply cannot be checked, so a malformed one spoils the whole sum
        if grid.is_asking:  # then it came from the transport, or from a site in this process
            raise
        raise RoundFailed(f"a site's masked reply was malformed ({type(error).__name__})") from None
    for sentence in grid.dropped:
        log.warning("%s.", sentence)
    total = parameters_to_ndarrays(next(iter(results.values())).parameters)[0] * len(results)
    return total, {name: numbers[node] for node, name in names.items() if node in numbers}


class _DropoutGrid:
    """Notes who dropped out and why, which Flower's workflow does not keep."""

    def __init__(self, grid: Grid, names: Mapping[int, str]) -> None:
        self._grid, self._names = grid, names
        self.dropped: list[str] = []
        self.is_asking = False

    def send_and_receive(self, messages: Iterable[Message], *, timeout: float | None = None) -> list[Message]:
        messages, self.is_asking = list(messages), True
        replies = {r.metadata.src_node_id: r for r in self._grid.send_and_receive(messages, timeout=timeout)}
        self.is_asking = False
        for node in (message.metadata.dst_node_id for message in messages):
            if node not in replies:
                self.dropped.append(f"{self._names[node]} did not answer")
            elif replies[node].has_error():
                self.dropped.append(f"{self._names[node]} {REASONS.get(replies[node].error.code, 'went away')}")
        return list(replies.values())

    def __getattr__(self, name: str) -> Any:
        return getattr(self._grid, name)


class _Workflow(SecAggPlusWorkflow):
    """Flower's workflow speaks only to its legacy strategies; this feeds it our messages."""

    def __init__(self, requests: dict[int, RecordDict], timeout: float, check: Callable[[set[int]], None]) -> None:
        holders = min(len(requests), MAX_HOLDERS)
        self.needed = max(MIN_HIDDEN, holders // 2 + 1)
        # Each site counts as one example.
        super().__init__(
            holders,
            self.needed / holders,
            max_weight=1.0,
            clipping_range=CLIPPING_RANGE,
            quantization_range=LEVELS,
            modulus_range=MODULUS,
            timeout=timeout,
        )
        self.requests, self.check_before_unmasking = requests, check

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
        self.check_before_unmasking(state.active_node_ids)
        return super().unmask_stage(grid, context, state)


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
