"""Settings as runs, kits and models store them, and how they are read when fedaim has gained settings since."""

from collections.abc import Iterator, Mapping
from typing import Any, get_args

from pydantic.fields import FieldInfo

from fedaim.errors import FedaimError
from fedaim.settings.base import Earlier, Settings
from fedaim.settings.retired import retired_from


def earlier_of(field: FieldInfo) -> Earlier | None:
    return next((mark for mark in field.metadata if isinstance(mark, Earlier)), None)


def _table_in(field: FieldInfo) -> type[Settings] | None:
    """The kind of table that a field holds, one or several of."""
    kinds = (field.annotation, *get_args(field.annotation))
    return next((kind for kind in kinds if isinstance(kind, type) and issubclass(kind, Settings)), None)


def with_earlier_values(kind: type[Settings], stored: Any, source: str, *, whole: bool = True) -> Any:
    """`stored`, with the settings that are newer than it. If it should be `whole`, no default fills a gap."""
    if isinstance(stored, list):
        return [with_earlier_values(kind, table, source, whole=whole) for table in stored]
    if not isinstance(stored, dict):
        return stored  # validation will name it
    stored = {key: value for key, value in stored.items() if key not in retired_from(kind)}
    if unknown := [key for key in stored if key not in kind.model_fields]:
        raise FedaimError(
            f"{source}: has the setting {unknown[0]!r:.60}, which this fedaim does not know. "
            "If a newer fedaim wrote it, upgrade."
        )
    filled = dict(stored)
    for key, field in kind.model_fields.items():
        if key not in stored and (earlier := earlier_of(field)):
            filled[key] = earlier.value
        elif inner := _table_in(field):
            filled[key] = with_earlier_values(inner, stored.get(key, {}), source, whole=whole)
        elif key not in stored and whole:
            raise FedaimError(f"{source}: is damaged: the setting '{key}' is missing. Restore it from a copy.")
    return filled


def without_earlier_values(kind: type[Settings], table: Any) -> Any:
    """The reverse, so that settings which mean the same look the same in every release."""
    if isinstance(table, list):
        return [without_earlier_values(kind, one) for one in table]
    kept = {}
    for key, value in table.items():
        field = kind.model_fields[key]
        if (earlier := earlier_of(field)) and value == earlier.value:
            continue
        inner = _table_in(field)
        kept[key] = without_earlier_values(inner, value) if inner and value is not None else value
    return kept


def flattened(table: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """By keys such as "model.width" and "clients.0.decoder"."""
    flat: dict[str, Any] = {}
    for key, value in table.items():
        if key == "clients":
            value = {str(place): client for place, client in enumerate(value)}
        flat |= flattened(value, f"{prefix}{key}.") if isinstance(value, dict) else {prefix + key: value}
    return flat


def left_out(settings: Settings, prefix: str = "") -> Iterator[tuple[str, FieldInfo, Any]]:
    """Each setting that has its default because the file does not name it: its key, its field and that value."""
    for key, value in settings:
        if key == "clients":
            for place, client in enumerate(value):
                yield from left_out(client, f"{prefix}{key}.{place}.")
        elif isinstance(value, Settings):
            yield from left_out(value, f"{prefix}{key}.")
        elif key not in settings.model_fields_set:
            yield prefix + key, type(settings).model_fields[key], value
