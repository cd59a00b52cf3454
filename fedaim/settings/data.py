"""Where a site's data is, and how to read it."""

import re
from typing import Annotated

from pydantic import (
    Field,
    field_validator,
)

from fedaim.settings.base import AnyCase, Files, Location, Settings, Task


class Columns(Settings):
    """Headers to read, for tables that do not use the usual ones."""

    image: str | None = None
    caption: str | None = None
    question: str | None = None
    answer: str | None = None
    split: str | None = None


class DataSettings(Settings):
    """Where one site's photographs and text are. These never leave the site."""

    task: Annotated[Task, AnyCase]
    images: Location
    annotations: Files = ()
    train: Files = ()
    val: Files = ()
    test: Files = ()
    boxes: Files = ()
    columns: Columns = Columns()
    encoding: str = "utf-8"
    follow_links: bool = False
    limit: int | None = Field(default=None, ge=1)
    train_limit: int | None = Field(default=None, ge=1)
    shard: str | None = None

    @field_validator("encoding")
    @classmethod
    def _check_encoding(cls, encoding: str) -> str:
        try:
            "".encode(encoding)
        except LookupError:
            raise ValueError(f"'{encoding}' is not a text encoding. Try cp1252 or utf-16") from None
        return encoding

    @field_validator("shard")
    @classmethod
    def _check_shard(cls, shard: str | None) -> str | None:
        if shard is None:
            return None
        match = re.fullmatch(r"\s*(\d{1,6})\s*/\s*(\d{1,6})\s*", shard)
        if not match or not 1 <= int(match[1]) <= int(match[2]):
            raise ValueError(f"'{shard}' is not a part of a whole. Write it like \"2/4\"")
        return f"{int(match[1])}/{int(match[2])}"
