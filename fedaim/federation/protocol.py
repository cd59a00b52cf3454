"""What the server and the sites say to each other, without Flower's types."""

import hashlib
import json
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from fedaim.errors import FedaimError
from fedaim.settings.base import SPLITS
from fedaim.settings.member import Member
from fedaim.settings.schema import Agreement
from fedaim.storage.checkpoints import Arrays

VERSION = 2  # parties work together if they have the same one, whatever their releases
Shapes = dict[str, tuple[int, ...]]

# Flower message types.
HELLO, TRAIN, FINISH = "query.hello", "train", "evaluate"
OVERLAP_ASK, OVERLAP_ANSWER, OVERLAP_COUNT = "query.overlap_ask", "query.overlap_answer", "query.overlap_count"
# The records of a message.
ARRAYS, NUMBERS, CONFIG = "arrays", "numbers", "config"

HELLO_NUMBERS = ("feature_width", "grid", "concepts", "zero_shot", "backbone", "images")
TRAIN_NUMBERS = ("loss", "val")
MAX_UPDATE_BYTES = 1_000_000_000

# The only reasons for a failure that a site gives; the details stay in its own log.
FAILED, DISAGREES, OUT_OF_TURN, BAD_WEIGHTS = 1000, 1001, 1002, 1005
TOO_LARGE, UNREADABLE = 1003, 1004  # found by the server
REASONS = {
    FAILED: "failed; its own log says why",
    DISAGREES: "refuses settings that differ from those in its kit",
    OUT_OF_TURN: "refuses a request that is out of turn",
    BAD_WEIGHTS: "refuses weights that are not finite, or absurdly large",
    TOO_LARGE: f"sent more than {MAX_UPDATE_BYTES // 10**6:,} MB",
    UNREADABLE: "sent a message that cannot be read",
}

EVERYONE = "all"
DECODER_PREFIX = "decoder."
# The sites of one task train the concept predictor. The others receive it and send nothing back for it.
PREDICTOR_PREFIX, TEACHING_TASK = "predictor.", "captioning"
TASK_PREFIXES = ("aimnet.mapping.", "adapter.", PREDICTOR_PREFIX)  # averaged only among the sites of one task


class Refusal(FedaimError):
    """A site declines a request."""

    def __init__(self, code: int, message: str) -> None:
        super().__init__(message)
        self.code = code


@dataclass
class Reply:
    arrays: Arrays = field(default_factory=dict)
    numbers: dict[str, float] = field(default_factory=dict)


def is_lent(name: str, task: str) -> bool:
    """Whether the sites of `task` use the weight `name` without training it."""
    return name.startswith(PREDICTOR_PREFIX) and task != TEACHING_TASK


def group_of(name: str, member: Member) -> str:
    """Who averages the weight `name` with `member`."""
    if name.startswith(DECODER_PREFIX):
        return f"{member.task}-{member.decoder}"
    return member.task if name.startswith(TASK_PREFIXES) else EVERYONE


def groups_of(member: Member) -> list[str]:
    return [EVERYONE, member.task, *([group_of(DECODER_PREFIX, member)] if member.share_decoder else [])]


def terms(agreement: Agreement) -> dict[str, Any]:
    """The settings that shape training, free of any one machine's paths."""
    agreed = agreement.agreement().model_dump(mode="json", exclude={"faults", "meteor"})
    features = agreed["features"]
    for table, key in [(features, "backbone"), *((client, "language_model") for client in agreed["clients"])]:
        if Path(table[key] or "").is_absolute():
            table[key] = "a local folder"
    for key in ("concepts", "weights"):
        if features[key]:
            try:
                with Path(features[key]).open("rb") as file:
                    features[key] = hashlib.file_digest(file, "sha256").hexdigest()
            except OSError as error:
                raise FedaimError(
                    f"{features[key]}: cannot be read ({error.strerror}). Check features.{key}."
                ) from None
    return agreed


def fingerprint(agreement: Agreement) -> str:
    return hashlib.sha256(json.dumps([VERSION, terms(agreement)], sort_keys=True).encode()).hexdigest()


def overlap_numbers(clients: int) -> list[str]:
    """The size of each split, and how much of it each other site trains on."""
    return [*SPLITS, *(f"{i}.{split}" for i in range(clients) for split in SPLITS)]
