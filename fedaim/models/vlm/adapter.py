"""LoRA on the language model, through PEFT."""

from typing import Any

import torch
from torch import nn

ADAPTED = ("q_proj", "v_proj", "o_proj", "down_proj")


def add_adapter(network: Any, rank: int) -> nn.ModuleList:
    """Changes `network`, and returns each adapted layer's two factors, in float32."""
    from peft import LoraConfig, inject_adapter_in_model

    inside = set(network.get_decoder().modules())
    linear = [name for name, layer in network.named_modules() if layer in inside and isinstance(layer, nn.Linear)]
    names = [name for name in linear if name.endswith(ADAPTED)] or linear
    inject_adapter_in_model(LoraConfig(r=rank, lora_alpha=2 * rank, target_modules=names), network)
    layers = map(network.get_submodule, names)
    factors = nn.ModuleList(nn.ModuleDict({"A": one.lora_A.default, "B": one.lora_B.default}) for one in layers)
    factors.float().requires_grad_()
    for pair in factors.children():  # drawn again on the CPU, so that the start is the same on any device
        first = pair.get_parameter("A.weight")
        first.data.copy_(nn.init.kaiming_uniform_(torch.empty(first.shape), a=5**0.5))
    return factors


def merged(network: Any) -> Any:
    """Folds the adapter into float32 weights of the network's own, and leaves no trace of PEFT."""
    from peft.tuners.lora import LoraLayer

    for name, layer in list(network.named_modules()):
        if isinstance(layer, LoraLayer):
            plain: Any = layer.get_base_layer()
            change = layer.get_delta_weight("default")
            plain.weight = nn.Parameter(plain.weight + change.detach().to(plain.weight))
            network.set_submodule(name, plain)
    vars(network).pop("peft_config", None)
    return network
