"""A client: its name, task and decoder."""

import unicodedata
from typing import Annotated, Any, Self

import regex
from pydantic import (
    AfterValidator,
    Field,
    field_validator,
    model_validator,
)

from fedaim.errors import suggest
from fedaim.settings import catalog
from fedaim.settings.base import Earlier, ModelName, Settings, TaskName
from fedaim.settings.catalog import Decoder, OwnPart, is_own_decoder
from fedaim.settings.data import DataSettings

DecoderName = Annotated[str, AfterValidator(lambda name: (name if is_own_decoder(name) else name.lower()).strip())]


class Tuning(Settings):
    """How a site trains a pretrained vision-language model."""

    bridge: bool = True
    rank: int = Field(default=8, ge=1, le=1024)
    learning_rate: float = Field(default=1e-3, gt=0, le=1)
    epochs: float = Field(default=2.0, ge=0, le=10_000)
    batch_size: int = Field(default=2, ge=1, le=4096)
    images_per_pass: int = Field(default=2, ge=1, le=4096)
    gradient_checkpointing: bool = False
    frames: int = Field(default=4, ge=1, le=64)
    validations: int = Field(default=2, ge=1)
    validation_images: int = Field(default=50, ge=1)


class Member(Settings):
    """A client as the others know it."""

    name: str
    task: TaskName
    decoder: DecoderName
    language_model: ModelName | None = None
    share_decoder: bool = False
    share_verdict: Annotated[bool, Earlier(False)] = False
    tuning: Annotated[Tuning | None, Earlier(None)] = None

    @classmethod
    def _with_defaults(cls, given: dict[str, Any]) -> dict[str, Any]:
        task = catalog.TASKS.get(str(given.get("task")).strip().lower())
        entry = catalog.find(str(given.get("decoder")).strip().lower())
        tuning: dict[str, Any] = {"tuning": given.get("tuning") or {}} if entry and entry.is_pretrained else {}
        return {"decoder": task.decoder if task else "", **given, **tuning}

    @field_validator("name")
    @classmethod
    def _check_name(cls, name: str) -> str:
        name = unicodedata.normalize("NFC", name)
        if not regex.fullmatch(r"\w([\w .-]{0,62}\w)?", name):
            raise ValueError(f"'{name}' cannot name a folder. Use up to 64 letters, digits, '-' and '_'")
        return name

    @model_validator(mode="after")
    def _check_decoder(self) -> Self:
        names = catalog.names_for(self.task)
        if is_own_decoder(self.decoder) and self.task in self.entry.tasks:
            if not all(part.isidentifier() for part in self.decoder.replace(":", ".", 1).split(".")):
                raise ValueError(f"'{self.decoder}' does not name a class. Write it like \"my_package.module:Class\"")
        elif self.decoder not in names:
            raise ValueError(f"'{self.decoder}' is not a {self.task} decoder. {suggest(self.decoder, names)}")
        if self.language_model and not self.entry.takes_language_model:
            able = " or ".join(f'"{name}"' for name in names if catalog.DECODERS[name].takes_language_model)
            raise ValueError(f"language_model has no use in the decoder {self.decoder}. Set decoder = {able}")
        if self.tuning and not self.entry.is_pretrained:
            able = " or ".join(f'"{name}"' for name in names if catalog.DECODERS[name].is_pretrained)
            raise ValueError(f"tuning has no use in the decoder {self.decoder}. Remove it, or set decoder = {able}")
        is_started_from_weights = self.language_model and not self.entry.is_pretrained
        if self.share_decoder and not self.entry.has_stages:
            raise ValueError(
                f"the decoder {self.decoder} learns together through the concept map. Remove share_decoder"
            )
        if self.share_decoder and (always := [part.name for part in self.entry.parts if part.across_tasks]):
            raise ValueError(
                f"the decoder {self.decoder} learns together through its {always[0]}. Remove share_decoder"
            )
        if self.share_decoder and (is_started_from_weights or not any(part.opt_in for part in self.entry.parts)):
            raise ValueError("only a built-in decoder trained from scratch can be shared. Remove share_decoder")
        return self

    @property
    def entry(self) -> Decoder:
        """What the catalog says of its decoder."""
        found = catalog.find(self.decoder)
        assert found is not None
        return found

    @property
    def on_aimnet(self) -> bool:
        return self.entry.on_aimnet and (self.tuning is None or self.tuning.bridge)

    @property
    def own_parts(self) -> list[OwnPart]:
        """What it shares besides aimNet."""
        return [part for part in self.entry.parts if self.share_decoder or not part.opt_in]


class ClientSettings(Member, DataSettings):
    pass
