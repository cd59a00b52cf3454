"""All that the server knows. It is saved whole after each round, so a round counts once or not at all."""

from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any

import numpy as np

from fedaim.aimnet.shared import InputShape, initial_encoder
from fedaim.errors import FedaimError
from fedaim.federation.parts import Parts
from fedaim.settings.schema import Agreement
from fedaim.storage.checkpoints import Arrays, Checkpoint, State
from fedaim.storage.lineage import Lineage
from fedaim.storage.origin import SharedOrigin

CHECKPOINT, ORIGIN = "checkpoint.safetensors", "origin.safetensors"
_ARRAY_FIELDS = ("weights", "moments")


@dataclass
class ServerState:
    round: int = 0
    weights: dict[str, Arrays] = field(default_factory=dict)  # by the group of their part
    moments: dict[str, Arrays] = field(default_factory=dict)
    extractor: dict[str, int] = field(default_factory=dict)  # as most sites described it before round 1
    images: dict[str, int] = field(default_factory=dict)  # training images of each site that has joined
    overlaps: list[dict[str, Any]] | None = None
    rounds: dict[str, list[dict[str, Any]]] = field(default_factory=dict)  # by site
    results: dict[str, dict[str, float]] = field(default_factory=dict)
    earlier_sites: list[str] | None = None  # those of the runs that this one goes on from

    def __post_init__(self) -> None:
        self._inherited: Arrays = {}
        self._lineage = Lineage()
        self._origin: tuple[SharedOrigin, Path] | None = None

    def go_on_from(self, origin: SharedOrigin, path: Path, agreement: Agreement, parts: Parts) -> None:
        self._origin = origin, path
        if origin.lineage.is_afresh:
            origin.forget(path)
        self._inherited, self._lineage, self.earlier_sites = origin.weights, origin.lineage, origin.sites
        if origin.extractor and not self.extractor:
            self.extractor = origin.extractor
            self.start_aimnet(agreement, parts)

    def start_afresh(self, agreement: Agreement, parts: Parts) -> bool:
        """Gives up the earlier runs' weights. False if it has none, or if a round has built on them."""
        if self.round or not self._origin or self._lineage.is_afresh:
            return False
        self._origin[0].forget(self._origin[1])
        self.weights, self.extractor = {}, {}
        self.go_on_from(*self._origin, agreement, parts)
        return True

    def start_group(self, group: str, untrained: Arrays) -> None:
        """With the earlier run's weights, where it had them."""
        weights = {name: self._inherited.get(f"{group}/{name}", array) for name, array in untrained.items()}
        for name, array in weights.items():
            if (array.shape, array.dtype) != (untrained[name].shape, np.float32) or not np.isfinite(array).all():
                raise FedaimError(
                    f"--from: its weight {name} is damaged or does not fit this model. "
                    "Keep [features] and [model] as they were."
                )
        self.weights[group] = weights

    def flat_weights(self) -> Arrays:
        return {f"{group}/{name}": array for group, arrays in self.weights.items() for name, array in arrays.items()}

    def start_aimnet(self, agreement: Agreement, parts: Parts) -> None:
        given = self.extractor
        shape = InputShape(given["feature_width"], given["grid"], given["concepts"], bool(given["zero_shot"]))
        groups: dict[str, Arrays] = {}
        for name, parameter in initial_encoder(agreement.model, shape, agreement.seed).named_parameters():
            found = (parts.of(member.name, name) for member in agreement.clients)
            for group in dict.fromkeys(part.group for part in found if part and not part.starts_at_site):
                groups.setdefault(group, {})[name] = parameter.detach().numpy().copy()
        for group, untrained in groups.items():
            self.start_group(group, untrained)

    def weights_for(self, site: str, parts: Parts) -> Arrays:
        return {
            name: array
            for group, arrays in self.weights.items()
            for name, array in arrays.items()
            if (part := parts.of(site, name)) and part.group == group
        }

    def progress_of(self, site: str) -> dict[str, int]:
        """Goes with each request, so that a site and a server notice when either has lost rounds."""
        progress = {"completed": self.round, "counted": self.rounds[site][-1]["round"] if site in self.rounds else 0}
        if self.earlier_sites is None:
            return progress
        past = {f"past_{key}": int(value) for key, value in vars(self._lineage.past_of(site)).items()}
        return progress | past | {"was_member": int(site in self.earlier_sites)}

    def state(self) -> State:
        arrays = {
            f"{kind}/{group}/{name}": array
            for kind in _ARRAY_FIELDS
            for group, named in getattr(self, kind).items()
            for name, array in named.items()
        }
        return State(arrays, {f.name: getattr(self, f.name) for f in fields(self) if f.name not in _ARRAY_FIELDS})

    def restore(self, state: State) -> None:
        vars(self).update(state.values)
        for key, array in state.arrays.items():
            kind, group, name = key.split("/")
            getattr(self, kind).setdefault(group, {})[name] = array

    def checkpoint(self, folder: Path) -> Checkpoint:
        return Checkpoint(folder / CHECKPOINT, {"server": self})

    @classmethod
    def load(cls, folder: Path) -> "ServerState":
        state = cls()
        state.checkpoint(folder).restore()
        return state
