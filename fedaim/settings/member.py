"""A client: its name, task and decoder."""

import unicodedata
from typing import Annotated, Any, Self

import regex
from pydantic import (
    AfterValidator,
    field_validator,
    model_validator,
)

from fedaim.errors import suggest
from fedaim.settings.base import AnyCase, ModelName, Settings, Task
from fedaim.settings.data import DataSettings

# The first of each task is its default.
DECODERS: dict[Task, tuple[str, ...]] = {"captioning": ("spatial", "nbt", "transformer"), "vqa": ("butd", "ban")}


def is_own_decoder(name: str) -> bool:
    """A user's class, written module:Class."""
    return ":" in name


DecoderName = Annotated[str, AfterValidator(lambda name: (name if is_own_decoder(name) else name.lower()).strip())]


class Member(Settings):
    """A client as the others know it."""

    name: str
    task: Annotated[Task, AnyCase]
    decoder: DecoderName
    language_model: ModelName | None = None
    share_decoder: bool = False

    @classmethod
    def _with_defaults(cls, given: dict[str, Any]) -> dict[str, Any]:
        task: Task = "vqa" if str(given.get("task")).strip().lower() == "vqa" else "captioning"
        return {"decoder": DECODERS[task][0], **given}

    @field_validator("name")
    @classmethod
    def _check_name(cls, name: str) -> str:
        name = unicodedata.normalize("NFC", name)
        if not regex.fullmatch(r"\w([\w .-]{0,62}\w)?", name):
            raise ValueError(f"'{name}' cannot name a folder. Use up to 64 letters, digits, '-' and '_'")
        return name

    @model_validator(mode="after")
    def _check_decoder(self) -> Self:
        if self.language_model and self.decoder != "transformer":
            raise ValueError('language_model starts the "transformer" decoder. Set decoder = "transformer"')
        if self.share_decoder and (self.language_model or is_own_decoder(self.decoder)):
            raise ValueError("only a built-in decoder trained from scratch can be shared. Remove share_decoder")
        if is_own_decoder(self.decoder):
            if not all(part.isidentifier() for part in self.decoder.replace(":", ".", 1).split(".")):
                raise ValueError(f"'{self.decoder}' does not name a class. Write it like \"my_package.module:Class\"")
        elif self.decoder not in DECODERS[self.task]:
            choices = suggest(self.decoder, DECODERS[self.task])
            raise ValueError(f"'{self.decoder}' is not a {self.task} decoder. {choices}")
        return self


class ClientSettings(Member, DataSettings):
    pass
