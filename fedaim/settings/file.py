"""Reads a federation file and applies `--set` overrides."""

import os
import tomllib
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, TypeVar

from pydantic import ValidationError

from fedaim.errors import FedaimError, suggest
from fedaim.machine.terminal import log
from fedaim.settings.base import Settings
from fedaim.settings.idle import idle_settings
from fedaim.settings.member import ClientSettings, Member
from fedaim.settings.retired import take_retired
from fedaim.settings.schema import Agreement, Federation, PartitionSettings

MAX_BYTES = 1_000_000
S = TypeVar("S", bound=Settings)
A = TypeVar("A", bound=Agreement)


def load_federation(path: Path, overrides: Mapping[str, Any] | None = None) -> Federation:
    return _load(Federation, with_overrides(read_toml(path), overrides), str(path), path.absolute().parent)


def federation_from(settings: Mapping[str, Any], overrides: Mapping[str, Any] | None = None) -> Federation:
    """`settings` has the keys of a file. Its paths are relative to the working folder."""
    return _load(Federation, with_overrides(_as_toml(settings), _as_toml(overrides)), "The settings", Path.cwd())


def _as_toml(value: Any) -> Any:
    """A copy, in the types that a file would have given."""
    if isinstance(value, Mapping):
        return {str(key): _as_toml(inner) for key, inner in value.items()}
    if isinstance(value, list | tuple):
        return [_as_toml(inner) for inner in value]
    return os.fspath(value) if isinstance(value, os.PathLike) else value


def load_agreement(path: Path, overrides: Mapping[str, Any] | None = None) -> Agreement:
    """The same file without the clients' data, which whoever organises a federation need not know."""
    table = with_overrides(read_toml(path), overrides)
    private = ClientSettings.model_fields.keys() - Member.model_fields.keys()
    for clients in (value for key, value in table.items() if key.lower() == "clients" and isinstance(value, list)):
        for client in (client for client in clients if isinstance(client, dict)):
            for key in [key for key in client if key.lower().replace("-", "_") in private]:
                del client[key]
    return _load(Agreement, table, str(path), path.absolute().parent)


def _load(kind: type[A], table: dict[str, Any], source: str, folder: Path) -> A:
    for key in take_retired(table, from_file=True):
        log.warning("%s: %s has no effect since fedaim 0.3. Remove it.", source, key)
    if key := _written("partition", table):
        _name_the_parts(table, source)
        if kind is Agreement:
            log.warning("%s: here [partition] only names the sites. A deployed site brings its own data.", source)
            del table[key]
    agreement = check_settings(kind, table, source, folder)
    for sentence in idle_settings(agreement):
        log.warning("%s: %s", source, sentence)
    return agreement


def _written(key: str, table: Mapping[str, Any]) -> str:
    """As the table spells it; empty if it has no value for it."""
    return next((written for written, value in table.items() if written.lower() == key and value is not None), "")


def _name_the_parts(table: dict[str, Any], source: str) -> None:
    """The one client becomes NAME-01, NAME-02 and so on."""
    try:
        sites = PartitionSettings.model_validate(table[_written("partition", table)]).sites
    except ValidationError as error:
        first = error.errors()[0]
        raise FedaimError(f"{source}: {_describe({**first, 'loc': ('partition', *first['loc'])}, table)}") from None
    clients = table.get(key := _written("clients", table))
    if not (isinstance(clients, list) and len(clients) == 1 and isinstance(clients[0], dict)):
        raise FedaimError(f"{source}: [partition] divides one client's data. Write exactly one [[clients]] table.")
    own = dict(clients[0])
    name = own.pop(_written("name", own), "site")
    table[key] = [{"name": f"{name}-{number:0{len(str(sites))}}", **own} for number in range(1, sites + 1)]


def with_overrides(table: dict[str, Any], overrides: Mapping[str, Any] | None) -> dict[str, Any]:
    for key, value in (overrides or {}).items():
        _override(table, key.split("."), value, key)
    return table


def check_settings(kind: type[S], table: dict[str, Any], source: str, folder: Path | None = None) -> S:
    try:
        return kind.model_validate(table, context={"folder": folder or Path.cwd()})
    except ValidationError as error:
        raise FedaimError(f"{source}: {_describe(error.errors()[0], table)}") from None


def parse_overrides(assignments: Sequence[str] | None) -> dict[str, Any]:
    """A value is TOML where it parses as TOML, and text otherwise."""
    overrides = {}
    for assignment in assignments or ():
        key, equals, text = assignment.partition("=")
        if not equals or not key.strip():
            raise FedaimError(f"--set {assignment}: write KEY=VALUE, such as --set rounds=10.")
        try:
            overrides[key.strip()] = tomllib.loads(f"value = {text}")["value"]
        except (tomllib.TOMLDecodeError, RecursionError):
            overrides[key.strip()] = text.strip()
    return overrides


def read_toml(path: Path) -> dict[str, Any]:
    try:
        with path.open("rb") as file:
            content = file.read(MAX_BYTES + 1)
        if len(content) > MAX_BYTES:
            raise FedaimError(f"{path}: is over 1 MB. Is this the settings file?")
        return tomllib.loads(content.decode("utf-8-sig"))
    except OSError as error:
        raise FedaimError(f"{path}: cannot be read ({error.strerror}). Check the path.") from None
    except UnicodeDecodeError:
        raise FedaimError(f"{path}: is not UTF-8 text. Save it as UTF-8.") from None
    except RecursionError:
        raise FedaimError(f"{path}: is nested too deeply. Is this the settings file?") from None
    except tomllib.TOMLDecodeError as error:
        raise FedaimError(
            f"{path}: is not valid TOML: {error}. Put text in straight quotes, "
            "and paths with backslashes in single ones."
        ) from None


def _override(table: Any, parts: list[str], value: Any, key: str) -> None:
    """Follow `parts` into the table. In a list of clients, a part is a name, or * for all."""
    head, *rest = parts
    if isinstance(table, list) and rest:
        named = {str(client.get("name")): client for client in table if isinstance(client, dict)}
        for dots in range(1, len(parts) - 1):  # a name may hold dots; the longest that fits counts
            if (name := ".".join(parts[: dots + 1])) in named:
                head, rest = name, parts[dots + 1 :]
        if head != "*" and head not in named:
            raise FedaimError(f"--set {key}: no client is named '{head}'. {suggest(head, named)}")
        for client in named.values() if head == "*" else [named[head]]:
            _override(client, rest, value, key)
    elif not isinstance(table, dict):
        raise FedaimError(f"--set {key}: no such setting. A client's are written clients.NAME.KEY.")
    else:
        head = next((written for written in table if written.lower() == head.lower()), head)
        if not rest:
            table[head] = value
            return
        if head.lower() == "strategy" and isinstance(table.get(head), str):
            table[head] = {"name": table[head]}
        _override(table.setdefault(head, {}), rest, value, key)


def _describe(error: Mapping[str, Any], table: dict[str, Any]) -> str:
    parts = list(error["loc"])
    if parts[:1] == ["clients"] and len(parts) > 1:
        client = table["clients"][parts[1]] if "clients" in table else None
        parts[1] = client.get("name", parts[1] + 1) if isinstance(client, dict) else parts[1] + 1
    place = ".".join(map(str, parts))
    if error["type"] == "missing":
        return f"{place} is missing. Add it."
    if parts == ["clients"] and error["type"] != "value_error":
        return "clients: start each client's settings with a line [[clients]]."
    if error["type"] == "value_error":
        message = str(error["ctx"]["error"])
    else:
        message = f"{error['msg']}, not {error['input']!r:.60}"
    return (f"{place}: " if place else "") + message + ("" if message.endswith((".", "?")) else ".")
