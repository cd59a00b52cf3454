"""Where a site's data is, and how to read it."""

import re
from typing import Annotated, Literal, Self

from pydantic import BeforeValidator, Field, field_validator, model_validator

from fedaim.settings.base import OTHER_TASK, Earlier, Files, Location, Settings, TaskName
from fedaim.settings.view import Bands, View, Window


def _check_header(value: object) -> object:
    if isinstance(value, list | tuple) and value and all(isinstance(one, str) for one in value):
        return " + ".join(value)
    is_position = type(value) is int and 1 <= value <= 1000
    if not (value is None or is_position or isinstance(value, str)):
        raise ValueError('write a header such as "photo id", or the position of a column from 1 to 1000')
    return value


# A header, a path to a nested field such as "report.findings", or a position from 1. "" reads no column.
# The texts under "findings + impression" are joined.
Header = Annotated[str | int | None, BeforeValidator(_check_header)]


# A list of findings to read reports by. Left out, the built-in one reads texts that look like chest reports.
Findings = Annotated[Literal["chest", False] | Location | None, Field(union_mode="left_to_right")]


class Columns(Settings):
    """Headers to read, for tables that do not use the usual ones."""

    image: Header = None
    caption: Header = None
    question: Header = None
    answer: Header = None
    split: Header = None
    group: Annotated[Header, Earlier(None)] = None
    labels: Annotated[Header, Earlier(None)] = None  # a list
    question_id: Annotated[Header, Earlier(None)] = None
    answer_type: Annotated[Header, Earlier(None)] = None
    choices: Annotated[Header, Earlier(None)] = None  # a list, in which the answer is a position or a letter
    key: Annotated[Header, Earlier(None)] = None  # that several tables share
    folder: Annotated[Header, Earlier(None)] = None  # in which the row's image lies
    keep: Annotated[Header, Earlier(None)] = None  # false where a row is to be left out
    context: Annotated[Header, Earlier(None)] = None  # the rest of the question
    history: Annotated[Header, Earlier(None)] = None  # pairs of earlier questions and answers
    start: Annotated[Header, Earlier(None)] = None  # of a part of a video
    end: Annotated[Header, Earlier(None)] = None


class OtherTask(Settings):
    """Texts for the other task, about images in the same folder."""

    annotations: Files = ()
    train: Files = ()
    val: Files = ()
    test: Files = ()
    columns: Columns = Columns()


class DataSettings(Settings):
    """Where one site's photographs and text are. These never leave the site."""

    task: TaskName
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
    also: Annotated[OtherTask | None, Earlier(None)] = None
    exclude: Annotated[Location | None, Earlier(None)] = None  # a file or a group on each line
    findings: Annotated[Findings, Earlier(None)] = None
    window: Annotated[Window, Earlier(None)] = None
    bands: Annotated[Bands, Earlier(None)] = None
    join_lines: Annotated[bool | None, Earlier(None)] = None  # of a text file for each image; None if they look wrapped

    @property
    def view(self) -> View:
        return View(window=self.window, bands=self.bands)

    @model_validator(mode="after")
    def _check_other_task(self) -> Self:
        if self.also and self.task not in OTHER_TASK:
            raise ValueError(f"`also` joins captions and questions, and this client does {self.task}. Remove it")
        return self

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
