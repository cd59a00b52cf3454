"""The base of every table of settings, and the types that several use."""

from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    ModelWrapValidatorHandler,
    ValidationError,
    ValidationInfo,
    model_validator,
)

from fedaim.errors import FedaimError, suggest
from fedaim.settings.catalog import TASKS

Task = str  # a key of `catalog.TASKS`
Split = Literal["train", "val", "test"]
OTHER_TASK: dict[Task, Task] = {"captioning": "vqa", "vqa": "captioning"}
SPLITS: tuple[Split, ...] = ("train", "val", "test")
# Those of `schema.Plan` that are no table. TOML puts a key that follows a [table] inside it.
TOP_LEVEL_KEYS = ("topology", "seed", "rounds", "meteor", "strategy")


@dataclass(frozen=True)
class Earlier:
    """Marks a setting that is newer than the first release, with the value that behaves as fedaim did without it.

    A stored run, kit or model that lacks the setting gets this value, whatever the default is.
    """

    value: Any


def _locate(path: Path, info: ValidationInfo) -> Path:
    folder = (info.context or {}).get("folder", Path.cwd())
    return (folder / Path(str(path).replace("\\", "/")).expanduser()).resolve()


def _locate_model(name: str, info: ValidationInfo) -> str:
    folder = _locate(Path(name), info)
    is_model = any((folder / config).exists() for config in ("config.json", "open_clip_config.json"))
    return str(folder) if name.startswith((".", "/", "~")) or is_model else name


# A path in a settings file is relative to that file.
Location = Annotated[Path, AfterValidator(_locate)]
Files = Annotated[
    tuple[Location, ...], BeforeValidator(lambda value: [value] if isinstance(value, str | Path) else value)
]
ModelName = Annotated[str, AfterValidator(_locate_model)]  # a hub name, or a folder
AnyCase = BeforeValidator(lambda value: value.strip().lower() if isinstance(value, str) else value)


def _check_task(name: str) -> str:
    if name not in TASKS:
        raise ValueError(f"'{name}' is not a task. {suggest(name, TASKS)}")
    return name


TaskName = Annotated[Task, AfterValidator(_check_task), AnyCase]


class Settings(BaseModel):
    """Keys in any letter case; an unknown key is an error that suggests the nearest known one."""

    model_config = ConfigDict(frozen=True, allow_inf_nan=False)

    @model_validator(mode="wrap")
    @classmethod
    def _check_keys(cls, given: Any, validate: ModelWrapValidatorHandler[Self]) -> Self:
        if not isinstance(given, dict):
            return validate(given)
        known: dict[str, Any] = {}
        for written, value in given.items():
            key = written.lower().replace("-", "_")
            if key not in cls.model_fields and key in TOP_LEVEL_KEYS:
                raise ValueError(f"'{written}' belongs at the top of the file, above the first [table]")
            if key not in cls.model_fields:
                raise ValueError(f"unknown key '{written}'. {suggest(key, cls.model_fields)}")
            if key in known:
                raise ValueError(f"'{key}' is set twice. Remove one")
            known[key] = value
        settings = validate(cls._with_defaults(dict(known)))
        settings.model_fields_set.intersection_update(known)  # a default that depends on other keys is still one
        return settings

    def replace(self, **changes: Any) -> Self:
        """A copy with other values, checked like a file's."""
        try:
            return self.model_validate({**dict(self), **changes})
        except ValidationError as error:
            first = error.errors()[0]
            place, reason = ".".join(map(str, first["loc"])), str(first.get("ctx", {}).get("error", first["msg"]))
            raise FedaimError(f"{place}: " * bool(place) + reason.removesuffix(".") + ".") from None

    @classmethod
    def _with_defaults(cls, given: dict[str, Any]) -> dict[str, Any]:
        """Fill in the defaults that depend on other keys."""
        return given
