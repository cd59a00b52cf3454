"""Linear layers that multiply in 8-bit integers, through oneDNN.

A transformer has a few channels with huge values, which would leave no levels for the rest. So inputs and weights are
first turned by the same Hadamard matrices, which spreads those values and leaves the product as it was (Ashkboos et
al., "QuaRot", 2024). Each token then gets a scale of its own, so no image affects another.
"""

import torch
from scipy.linalg import hadamard
from torch import Tensor, nn

BLOCK = 32  # channels that are turned together
NARROWEST = 256  # below this many inputs, rounding takes longer than it saves
# Without VNNI a processor adds pairs of products in 16 bits. Weights of 7 bits cannot overflow those.
WEIGHT_LEVELS, INPUT_LEVELS, INPUT_ZERO = 63, 127, 128


class Int8Linear(nn.Module):
    def __init__(self, exact: nn.Linear) -> None:
        super().__init__()
        self._turn = torch.tensor(hadamard(BLOCK), dtype=torch.float32) / BLOCK**0.5
        weights, scales = self._turned(exact.weight.detach(), WEIGHT_LEVELS)
        packed = torch.ops.onednn.qlinear_prepack(weights.round_().to(torch.int8), None)
        self._weights = packed, scales[:, 0], torch.zeros(len(scales), dtype=torch.long)
        self._bias = torch.zeros(len(scales)) if exact.bias is None else exact.bias.detach().clone()

    def _turned(self, rows: Tensor, levels: int) -> tuple[Tensor, Tensor]:
        """(..., width) > (N, width) within +-levels, and the scale of each row, (N, 1)"""
        turned = (rows.reshape(-1, BLOCK) @ self._turn).view(-1, rows.shape[-1])
        largest = torch.maximum(turned.amax(1, keepdim=True), -turned.amin(1, keepdim=True))
        scales = largest.clamp_(min=1e-20) / levels
        return turned.div_(scales), scales

    def forward(self, inputs: Tensor) -> Tensor:
        rows, scales = self._turned(inputs, INPUT_LEVELS)
        rounded = rows.add_(INPUT_ZERO + 0.5).to(torch.uint8)
        product = torch.ops.onednn.qlinear_pointwise(
            rounded, 1.0, INPUT_ZERO, *self._weights, None, 1.0, 0, torch.float32, "none", [], ""
        )
        return torch.addcmul(self._bias, product, scales, out=product).view(*inputs.shape[:-1], -1)


def round_to_int8(network: nn.Module) -> None:
    """Replaces its wide linear layers. It can then no longer be trained, saved or moved to a GPU."""
    for module in list(network.modules()):
        for name, layer in module.named_children():
            if type(layer) is nn.Linear and layer.in_features >= NARROWEST and not layer.in_features % BLOCK:
                setattr(module, name, Int8Linear(layer))
