"""All that the server knows. It is saved whole after each round, so a round counts once or not at all."""

from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any

from fedaim.aimnet.shared import InputShape, initial_encoder
from fedaim.federation.parts import Parts
from fedaim.settings.schema import Agreement
from fedaim.storage.checkpoints import Arrays, Checkpoint, State

CHECKPOINT = "checkpoint.safetensors"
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

    def start_aimnet(self, agreement: Agreement, parts: Parts) -> None:
        given = self.extractor
        shape = InputShape(given["feature_width"], given["grid"], given["concepts"], bool(given["zero_shot"]))
        for name, parameter in initial_encoder(agreement.model, shape, agreement.seed).named_parameters():
            found = (parts.of(member.name, name) for member in agreement.clients)
            for group in dict.fromkeys(part.group for part in found if part and not part.starts_at_site):
                self.weights.setdefault(group, {}).setdefault(name, parameter.detach().numpy().copy())

    def weights_for(self, site: str, parts: Parts) -> Arrays:
        return {
            name: array
            for group, arrays in self.weights.items()
            for name, array in arrays.items()
            if (part := parts.of(site, name)) and part.group == group
        }

    def progress_of(self, site: str) -> dict[str, int]:
        """Goes with each request, so that a site and a server notice when either has lost rounds."""
        return {"completed": self.round, "counted": self.rounds[site][-1]["round"] if site in self.rounds else 0}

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
