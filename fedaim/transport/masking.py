"""A site's side of secure aggregation: Flower's SecAgg+, with our masks and checks of what the server asks."""

import sys
from typing import Any

import numpy as np
from flwr.app import Context, Message, RecordDict
from flwr.client.mod import secaggplus_mod
from flwr.clientapp.typing import ClientAppCallable
from flwr.common import Code, FitRes, Status, ndarrays_to_parameters
from flwr.common.secure_aggregation.secaggplus_constants import RECORD_KEY_CONFIGS, Key, Stage
from flwr.compat.common.recorddict_compat import fitres_to_recorddict

from fedaim.federation.masks import CLIPPING_RANGE, LEVELS, MODULUS, expand_mask
from fedaim.federation.protocol import DISAGREES, Refusal, Reply
from fedaim.settings.schema import MIN_HIDDEN

MAX_GROUPS = 16  # bounds the vector that a server may ask a site to fill
_LEVELS_IN_ONE = np.float32(LEVELS / (2 * CLIPPING_RANGE))
_ENCODING = {Key.CLIPPING_RANGE: CLIPPING_RANGE, Key.TARGET_RANGE: LEVELS, Key.MOD_RANGE: MODULUS, Key.MAX_WEIGHT: 1.0}

# Flower has no setting for this.
vars(sys.modules[secaggplus_mod.__module__])["pseudo_rand_gen"] = expand_mask


def asks_for_masks(message: Message) -> bool:
    return RECORD_KEY_CONFIGS in message.content.config_records


def masking_mod(message: Message, context: Context, call_next: ClientAppCallable) -> Message:
    config: Any = message.content.config_records.get(RECORD_KEY_CONFIGS)
    if config is None or not _hides_this_site(config):
        raise Refusal(DISAGREES, f"The server asked for an update that {MIN_HIDDEN} sites would not hide.")
    return secaggplus_mod(message, context, call_next)


def _hides_this_site(config: Any) -> bool:
    if config.get(Key.STAGE) == Stage.SETUP:
        is_majority = 2 * config.get(Key.THRESHOLD, 0) > config.get(Key.SHARE_NUMBER, 0)
        is_as_agreed = all(config.get(key) == value for key, value in _ENCODING.items())
        return is_majority and is_as_agreed and config.get(Key.THRESHOLD, 0) >= MIN_HIDDEN
    # Named twice, a site would count for two. Named as both present and gone, it would lose both of its masks.
    lists = (Key.SOURCE_LIST, Key.ACTIVE_NODE_ID_LIST, Key.DEAD_NODE_ID_LIST)
    named = [node for key in lists for node in config.get(key, ())]
    return len(named) == len(set(named))


def to_be_masked(reply: Reply, config: Any) -> RecordDict:
    """The vector that `server.secure` describes, in the legacy form that Flower's SecAgg+ masks."""
    if config["size"] > MAX_GROUPS * sum(array.size for array in reply.arrays.values()):
        raise Refusal(DISAGREES, "The server asked for a vector far larger than the agreed model.")
    if not all(0 < share <= 1 for share in config["shares"]):
        raise Refusal(DISAGREES, "The server gave this site a share of the mean that is not between 0 and 1.")
    vector = np.zeros(config["size"], dtype=np.float32)
    for name, slot, share in zip(sorted(reply.arrays), config["slots"], config["shares"], strict=True):
        vector[slot : slot + reply.arrays[name].size] = share * reply.arrays[name].ravel()
    # Flower rounds at random whatever lies between two levels, and a run could then not be repeated.
    vector = np.rint(vector * _LEVELS_IN_ONE) / _LEVELS_IN_ONE
    result = FitRes(Status(Code.OK, ""), ndarrays_to_parameters([vector]), 1, dict(reply.numbers))
    return fitres_to_recorddict(result, keep_input=False)
