"""From a text's token states to one vector, in the ways that sentence-transformers names.

Each takes states (B, L, width) and `is_real` (B, L, 1). The vector is normalised afterwards, so a sum serves as a mean.
"""

from collections.abc import Callable

import torch
from torch import Tensor

from fedaim.errors import FedaimError
from fedaim.features.pretrained import Pretrained

Pool = Callable[[Tensor, Tensor], Tensor]
FILE = "?_Pooling/config.json"


def mean(states: Tensor, is_real: Tensor) -> Tensor:
    return (states * is_real).sum(1)


_POOLS: dict[str, Pool] = {
    "cls": lambda states, is_real: states[:, 0],
    "lasttoken": lambda states, is_real: states[range(len(states)), is_real.sum((1, 2)) - 1],
    "max": lambda states, is_real: states.masked_fill(is_real == 0, -torch.inf).amax(1),
    "mean": mean,
    "mean_sqrt_len": mean,
    "weightedmean": lambda states, is_real: mean(states, is_real * is_real.cumsum(1)),
}


def stated_by(source: Pretrained) -> Pool:
    """The mean, for a model that states none."""
    if (config := source.side_file(FILE)) is None:
        return mean
    # Earlier releases of the library have a flag for each way, such as pooling_mode_cls_token.
    flags = [key.removeprefix("pooling_mode_") for key, on in config.items() if key.startswith("pooling_mode_") and on]
    stated = config.get("pooling_mode") or flags
    ways = [str(way) for way in (stated if isinstance(stated, list) else [stated])]
    way = "+".join(way.removesuffix("_tokens").removesuffix("_token") for way in ways)
    if way not in _POOLS:
        raise FedaimError(
            f"{source.setting}: '{source.name}' pools its tokens by '{way}', which fedaim cannot. "
            f"Name a model that uses one of: {', '.join(_POOLS)}."
        )
    return _POOLS[way]
