"""torch's recurrent layers, kept in float32 under autocast.

On CUDA, autocast can run cuDNN's layers in float16 even when bf16 was asked for. Nothing here scales the loss, so
small gradients would become zero.
"""

from typing import Any

import torch
from torch import Tensor, nn


class GRU(nn.GRU):
    def forward(self, inputs: Tensor, state: Tensor | None = None) -> Any:  # type: ignore[override]
        with torch.autocast(inputs.device.type, enabled=False):
            return super().forward(inputs.float(), None if state is None else state.float())


class LSTM(nn.LSTM):
    def forward(self, inputs: Tensor, state: Any = None) -> Any:  # type: ignore[override]
        with torch.autocast(inputs.device.type, enabled=False):
            return super().forward(inputs.float(), state and (state[0].float(), state[1].float()))
