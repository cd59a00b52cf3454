"""Every format that fedaim stores, each with the chain of upgrades that brings an older file up to date.

To change a format, append an upgrade to its chain. Never edit one that has been released.
"""

import json
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

from pydantic import BaseModel, ValidationError

from fedaim.errors import FedaimError
from fedaim.storage import upgrades
from fedaim.storage.files import write_json

Stored = dict[str, Any]
M = TypeVar("M", bound=BaseModel)


class NewerFormat(FedaimError):
    """The file is sound, but this release is too old for it."""


@dataclass(frozen=True)
class Format:
    upgrades: tuple[Callable[[Stored], Stored], ...] = ()  # the first takes version 1 to version 2

    @property
    def version(self) -> int:
        return 1 + len(self.upgrades)

    def stamp(self, content: Mapping[str, Any]) -> Stored:
        return {"format": self.version, **content}

    def upgrade(self, stored: Stored, path: Path) -> Stored:
        """`stored` as today's version would hold it. The file is left as it is."""
        version = stored.get("format")
        if type(version) is not int or version < 1:
            raise FedaimError(f"{path}: is damaged (it names no format). Restore it from a copy.")
        if version > self.version:
            raise NewerFormat(
                f"{path}: has format {version}, which a newer fedaim wrote; this one reads up to format "
                f"{self.version}. To open it, upgrade fedaim."
            )
        try:
            for step in self.upgrades[version - 1 :]:
                stored = step(stored)
        except (KeyError, TypeError, AttributeError) as error:
            raise FedaimError(f"{path}: is damaged ({error!r}). Restore it from a copy.") from None
        return stored | {"format": self.version}

    def write(self, path: Path, content: Mapping[str, Any]) -> None:
        write_json(path, self.stamp(content))

    def read(self, path: Path) -> Stored:
        try:
            stored = dict(json.loads(path.read_bytes()))
        except OSError as error:
            raise FedaimError(f"{path}: cannot be read ({error.strerror}). Check the path.") from error
        except (ValueError, TypeError, RecursionError) as error:
            raise FedaimError(f"{path}: is damaged ({error}). Restore it from a copy.") from error
        return self.upgrade(stored, path)

    def read_as(self, kind: type[M], path: Path) -> M:
        try:
            return kind.model_validate(self.read(path))
        except ValidationError as error:
            first = error.errors()[0]
            place = ".".join(map(str, first["loc"]))
            raise FedaimError(f"{path}: is damaged ({place}: {first['msg']}). Restore it from a copy.") from None


RUN = Format((upgrades.note_which_settings_were_defaults,))  # run.json
CHECKPOINT = Format((upgrades.file_values_by_piece, dict))  # state/, server/ and origin/. Version 3 may lean on a model
MODEL = Format((upgrades.admit_no_checksum, upgrades.note_exact_features))  # model.json
CALIBRATION = Format()  # calibration.json, beside it
HANDOVER = Format()  # export.json, likewise
SAMPLES = Format()  # state/NAME+samples.json
RESULT = Format((upgrades.warn_of_patients_in_two_splits,))  # state/NAME.json
ELSEWHERE = Format()  # state/NAME+elsewhere.json
ASSESSMENT = Format()  # assessment.json, from `fedaim evaluate`
OVERLAPS = Format()  # overlaps.json
SHARED_WEIGHTS = Format()  # server/aimnet.safetensors
AUDIT_LINE = Format((upgrades.admit_no_chain_or_values,))  # each line of audit/NAME.jsonl
AUDIT_SEAL = Format()  # audit/NAME.seal
TRAFFIC = Format()  # server/traffic.json
ACTIVITY = Format()  # .activity.json, only while a run is going
KIT = Format((upgrades.list_no_revoked_keys,))  # kit.json
KIT_UNDO = Format()  # what a change of kits overwrites, only while it is being made
ACCEPTED_TERMS = Format()  # accepted.json
SITE_RECORD = Format((upgrades.admit_no_groups,))  # NAME+record.json, in state and in origin
LINEAGE = Format()  # server/lineage.json
FEATURE_CACHE = Format()  # the version is in its folder's name
CHECKED_FILES = Format()  # the cache of images that were found readable; likewise
