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
from fedaim.models import catalog
from fedaim.models.catalog import Decoder, OwnPart, is_own_decoder
from fedaim.settings.base import AnyCase, Earlier, ModelName, Settings, Task
from fedaim.settings.data import DataSettings

DecoderName = Annotated[str, AfterValidator(lambda name: (name if is_own_decoder(name) else name.lower()).strip())]


class Member(Settings):
    """A client as the others know it."""

    name: str
    task: Annotated[Task, AnyCase]
    decoder: DecoderName
    language_model: ModelName | None = None
    share_decoder: bool = False
    share_verdict: Annotated[bool, Earlier(False)] = False

    @classmethod
    def _with_defaults(cls, given: dict[str, Any]) -> dict[str, Any]:
        task: Task = "vqa" if str(given.get("task")).strip().lower() == "vqa" else "captioning"
        return {"decoder": catalog.DEFAULTS[task], **given}

    @field_validator("name")
    @classmethod
    def _check_name(cls, name: str) -> str:
        name = unicodedata.normalize("NFC", name)
        if not regex.fullmatch(r"\w([\w .-]{0,62}\w)?", name):
            raise ValueError(f"'{name}' cannot name a folder. Use up to 64 letters, digits, '-' and '_'")
        return name

    @model_validator(mode="after")
    def _check_decoder(self) -> Self:
        if is_own_decoder(self.decoder):
            if not all(part.isidentifier() for part in self.decoder.replace(":", ".", 1).split(".")):
                raise ValueError(f"'{self.decoder}' does not name a class. Write it like \"my_package.module:Class\"")
        elif self.decoder not in (names := catalog.names_for(self.task)):
            raise ValueError(f"'{self.decoder}' is not a {self.task} decoder. {suggest(self.decoder, names)}")
        if self.language_model and not self.entry.takes_language_model:
            able = next(name for name, decoder in catalog.DECODERS.items() if decoder.takes_language_model)
            raise ValueError(f'language_model starts the "{able}" decoder. Set decoder = "{able}"')
        if self.share_decoder and (self.language_model or not any(part.opt_in for part in self.entry.parts)):
            raise ValueError("only a built-in decoder trained from scratch can be shared. Remove share_decoder")
        return self

    @property
    def entry(self) -> Decoder:
        """What the catalog says of its decoder."""
        found = catalog.find(self.decoder)
        assert found is not None
        return found

    @property
    def own_parts(self) -> list[OwnPart]:
        """What it shares besides aimNet."""
        return [part for part in self.entry.parts if self.share_decoder or not part.opt_in]


class ClientSettings(Member, DataSettings):
    pass
