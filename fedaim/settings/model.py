"""The features, the model and its training."""

from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import (
    BeforeValidator,
    Field,
    field_validator,
    model_validator,
)

from fedaim.settings.base import AnyCase, Earlier, Location, ModelName, Settings
from fedaim.settings.scan_orders import Layer, parse_order

REGION_GRID = 6
REGIONS = REGION_GRID**2  # what aimNet makes of an image: so many regions, and as many concepts
SPELLING, USUAL_TEXT_ENCODER = "spelling", "sentence-transformers/all-MiniLM-L6-v2"
PRESETS: dict[str, dict[str, int]] = {"laptop": {}, "paper": {"width": 512, "heads": 8, "ffn": 2048}}
CONCEPT_LISTS = {
    name: Path(__file__).parents[1] / "data" / "concept_lists" / f"{name}.txt"
    for name in ("medicine", "remote-sensing", "chest")
}


def _built_in_list(given: Any) -> Any:
    return CONCEPT_LISTS.get(given.strip().lower(), given) if isinstance(given, str) else given


class FeatureSettings(Settings):
    backbone: ModelName = "google/siglip-base-patch16-224"
    weights: Location | None = None
    grid: int = Field(default=6, ge=6, le=32)
    frames: Annotated[int, Earlier(16)] = Field(default=16, ge=1, le=1024)
    side: int = Field(default=800, ge=64, le=2048)
    concepts: Annotated[Location | None, BeforeValidator(_built_in_list)] = None
    specialist_words: Annotated[bool, Earlier(False)] = True
    phrases: Annotated[bool, Earlier(False)] = True
    detector: Annotated[Literal["auto", "zero-shot", "mil"], AnyCase] = "auto"
    text_encoder: Annotated[ModelName | None, Earlier(None)] = None
    own_pooling: Annotated[bool, Earlier(False)] = True

    @property
    def text_encoder_name(self) -> str:
        """The backbone that needs no download gets the text encoder that needs none."""
        return self.text_encoder or (SPELLING if self.backbone == "pixels" else USUAL_TEXT_ENCODER)


class ModelSettings(Settings):
    preset: Annotated[Literal["laptop", "paper"], AnyCase] = "laptop"
    width: int = Field(default=192, ge=8, le=4096)
    heads: int = Field(default=4, ge=1)
    ffn: int = Field(default=192, ge=8, le=16384)
    dropout: float = Field(default=0.1, ge=0, lt=1)
    aligning: bool = True
    integrating: bool = True
    mapping: bool = True
    concept_map: Annotated[bool, Earlier(False)] = True
    average_stages: Annotated[bool | None, Earlier(True)] = None
    encoder: Annotated[Literal["none", "mamba-nd"], AnyCase] = "none"
    encoder_depth: int = Field(default=6, ge=1, le=64)
    encoder_order: str = "W+W-H+H-T+T-"
    encoder_layer: Annotated[Layer, AnyCase, Earlier("standard")] = "standard"

    @classmethod
    def _with_defaults(cls, given: dict[str, Any]) -> dict[str, Any]:
        return {**PRESETS.get(str(given.get("preset")).strip().lower(), {}), **given}

    @field_validator("encoder_order")
    @classmethod
    def _check_order(cls, order: str) -> str:
        parse_order(order, dimensions=3)
        return order

    @model_validator(mode="after")
    def _check_heads(self) -> Self:
        if self.width % self.heads:
            raise ValueError(f"width {self.width} must be a multiple of heads ({self.heads})")
        if self.encoder_layer == "multi-head" and self.width % 3:
            raise ValueError(f"width {self.width} must be a multiple of 3, to be split among six directions")
        return self

    @property
    def uses_concepts(self) -> bool:
        return self.aligning or self.integrating


class TrainingSettings(Settings):
    batch_size: int = Field(default=16, ge=1, le=4096)
    learning_rate: float = Field(default=2e-3, gt=0, le=1)
    steps: int | None = Field(default=None, ge=1)
    validate_every: int = Field(default=4, ge=1)
    beam_size: int = Field(default=3, ge=1, le=32)
    self_critical_rounds: int = Field(default=0, ge=0, le=100_000)
