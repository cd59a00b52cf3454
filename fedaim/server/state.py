"""All that the server knows. It is saved whole after each round, so a round counts once or not at all."""

from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any

from fedaim.aimnet.shared import InputShape, initial_encoder
from fedaim.federation.protocol import TEACHING_TASK, group_of, groups_of, is_lent
from fedaim.settings.member import Member
from fedaim.settings.schema import Agreement
from fedaim.storage.checkpoints import Arrays, load_checkpoint, save_checkpoint

_ARRAY_FIELDS = ("weights", "moments")


@dataclass
class ServerState:
    round: int = 0
    weights: dict[str, Arrays] = field(default_factory=dict)  # by group: everyone, a task, a shared decoder
    moments: dict[str, Arrays] = field(default_factory=dict)
    extractor: dict[str, int] = field(default_factory=dict)  # as the first site described it
    images: dict[str, int] = field(default_factory=dict)  # training images of each site that has joined
    overlaps: list[dict[str, Any]] | None = None
    rounds: dict[str, list[dict[str, Any]]] = field(default_factory=dict)  # by site
    results: dict[str, dict[str, float]] = field(default_factory=dict)

    def start_weights(self, agreement: Agreement) -> None:
        given = self.extractor
        shape = InputShape(given["feature_width"], given["grid"], given["concepts"], bool(given["zero_shot"]))
        for name, parameter in initial_encoder(agreement.model, shape, agreement.seed).named_parameters():
            for group in {group_of(name, member) for member in agreement.clients if not is_lent(name, member.task)}:
                self.weights.setdefault(group, {})[name] = parameter.detach().numpy().copy()

    def trained_by(self, member: Member) -> Arrays:
        return {name: a for group in groups_of(member) for name, a in self.weights.get(group, {}).items()}

    def weights_for(self, member: Member) -> Arrays:
        lent = {name: a for name, a in self.weights.get(TEACHING_TASK, {}).items() if is_lent(name, member.task)}
        return self.trained_by(member) | lent

    def save(self, path: Path) -> None:
        parts = {f"{kind}/{g}": arrays for kind in _ARRAY_FIELDS for g, arrays in getattr(self, kind).items()}
        record = {f.name: getattr(self, f.name) for f in fields(self) if f.name not in _ARRAY_FIELDS}
        save_checkpoint(path, parts, record)

    @classmethod
    def load(cls, path: Path) -> "ServerState":
        if not path.exists():
            return cls()
        parts, record = load_checkpoint(path)
        state = cls(**{key: value for key, value in record.items() if key != "format"})
        for part, arrays in parts.items():
            kind, group = part.split("/")
            getattr(state, kind)[group] = arrays
        return state
