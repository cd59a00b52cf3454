"""A batch's passes, taken by one process or divided among those that torchrun or Accelerate started for one site.

The first process is the site: it alone reads data, talks to the server and writes. The others wait for work. At each
step they get the weights and their passes, and give back gradients. Nothing that they exchange is pickled.
"""

import json
import os
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import asdict, replace
from datetime import timedelta
from typing import Any

import torch
from safetensors.torch import load, save
from torch import Tensor, distributed

from fedaim.data.samples import Sample
from fedaim.features.seen import Seen
from fedaim.machine.devices import autocast, pick_device
from fedaim.machine.terminal import log
from fedaim.models.abilities import Pass
from fedaim.models.families import family_of
from fedaim.models.seam import LocalModel
from fedaim.settings import catalog

PATIENCE = timedelta(days=365)  # the first process may wait that long for the server


class _Processes:
    size = 1
    model: LocalModel | None = None  # the one that every process holds


@contextmanager
def assembled() -> Iterator[bool]:
    """Gives whether this process is the site. In the others, the block starts once all work is done."""
    if _Processes.size > 1:  # a command has called the Python API
        yield True
        return
    if torch.cuda.device_count() and os.environ.get("FEDAIM_DEVICE", "auto").strip().lower() in ("", "auto", "cuda"):
        os.environ["FEDAIM_DEVICE"] = f"cuda:{os.environ['LOCAL_RANK']}"
    if os.environ.get("LOCAL_WORLD_SIZE") == os.environ["WORLD_SIZE"] and sys.platform == "linux":
        os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
    distributed.init_process_group("cpu:gloo,cuda:nccl" if pick_device().type == "cuda" else "gloo", timeout=PATIENCE)
    _Processes.size, is_site = distributed.get_world_size(), distributed.get_rank() == 0
    try:
        if not is_site:
            _help()
        yield is_site
    finally:
        if is_site:
            if _Processes.model is None:
                log.warning("The other processes had no work: only the training of a pretrained model is divided.")
            with suppress(RuntimeError):  # they may have been stopped already
                _send({"do": "stop"})
        _Processes.size, _Processes.model = 1, None
        distributed.destroy_process_group()


def backward(model: LocalModel, seen: Seen, passes: Sequence[Pass]) -> Tensor:
    """Leaves the batch's gradients in the model, and returns its loss."""
    seeds = torch.randint(2**62, (len(passes),)).tolist()
    if _Processes.size == 1:
        return _take(model, seen, passes, seeds)
    if _Processes.model is not model:
        weights = {name: torch.from_numpy(array) for name, array in model.weights().items()}
        _send({"do": "build", "description": model.description()}, weights)
        _Processes.model = model
    listed = [
        [one.images, [[asdict(replace(s, report=None)) for s in group] for group in one.groups], one.share]
        for one in passes
    ]
    _send({"do": "step", "passes": listed, "seeds": seeds}, seen.tensors())
    return _together(model, seen, passes, seeds)


def _take(model: LocalModel, seen: Seen, passes: Sequence[Pass], seeds: Sequence[int]) -> Tensor:
    """Each pass has its own seed, so that its dropout is the same in whichever process it runs."""
    device = model.device
    total = torch.zeros((), device=device)
    for one, seed in zip(passes, seeds, strict=True):
        with torch.random.fork_rng([device] if device.type == "cuda" else []):
            torch.manual_seed(seed)
            with autocast(device):
                loss = one.share * model.loss(seen[list(one.images)].to(device), one.groups)
            loss.backward()
        total += loss.detach()
    return total


def _together(model: LocalModel, seen: Seen, passes: Sequence[Pass], seeds: Sequence[int]) -> Tensor:
    parameters = list(model.trainable().values())
    sizes, own = [parameter.numel() for parameter in parameters], slice(distributed.get_rank(), None, _Processes.size)
    with torch.no_grad():
        weights = torch.cat([parameter.flatten() for parameter in parameters])
        distributed.broadcast(weights, 0)
        for parameter, values in zip(parameters, weights.split(sizes), strict=True):
            parameter.copy_(values.view_as(parameter))
    model.train().zero_grad()
    loss = _take(model, seen, passes[own], seeds[own])
    gradients = [(torch.zeros_like(p) if p.grad is None else p.grad).flatten() for p in parameters]
    sums = torch.cat([*gradients, loss.new_tensor([p.grad is not None for p in parameters]), loss[None]])
    distributed.all_reduce(sums)
    *gradients, users, loss = sums.split([*sizes, len(parameters), 1])
    # The optimiser leaves a weight without a gradient alone, and would decay one whose gradient is zero.
    for parameter, gradient, is_used in zip(parameters, gradients, users.tolist(), strict=True):
        parameter.grad = gradient.view_as(parameter) if is_used else None
    return loss[0].clone()


def _help() -> None:
    while (message := _receive())[0]["do"] != "stop":
        order, tensors = message
        if order["do"] == "build":
            family = family_of(catalog.DECODERS[order["description"]["decoder"]])
            model = family.rebuild(order["description"], "the site's first process").to(pick_device())
            model.load_weights({name: tensor.numpy() for name, tensor in tensors.items()})
        else:
            passes = [
                Pass(images, [[Sample(**sample) for sample in group] for group in groups], share)
                for images, groups, share in order["passes"]
            ]
            _together(model, Seen.from_tensors(tensors), passes, order["seeds"])


def _send(order: dict[str, Any], tensors: dict[str, Tensor] | None = None) -> None:
    for content in (json.dumps(order).encode(), save(tensors or {})):
        distributed.broadcast(torch.tensor([len(content)]), 0)
        distributed.broadcast(torch.frombuffer(bytearray(content), dtype=torch.uint8), 0)


def _receive() -> tuple[dict[str, Any], dict[str, Tensor]]:
    def content() -> bytes:
        distributed.broadcast(size := torch.zeros(1, dtype=torch.long), 0)
        distributed.broadcast(data := torch.empty(int(size), dtype=torch.uint8), 0)
        return data.numpy().tobytes()

    return json.loads(content()), load(content())
