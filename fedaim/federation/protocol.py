"""What the server and the sites say to each other, without Flower's types."""

import hashlib
import json
from codecs import BOM_UTF8
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

from fedaim.errors import FedaimError
from fedaim.settings.base import SPLITS
from fedaim.settings.schema import Agreement
from fedaim.settings.stored import without_earlier_values
from fedaim.storage.checkpoints import Arrays

VERSION = 3  # parties work together if they have the same one, whatever their releases
Shapes = dict[str, tuple[int, ...]]

# Flower message types.
HELLO, NOTICE, TRAIN, FINISH = "query.hello", "query.notice", "train", "evaluate"
OVERLAP_ASK, OVERLAP_ANSWER, OVERLAP_COUNT = "query.overlap_ask", "query.overlap_answer", "query.overlap_count"
WHO, PLACE = "query.who", "place"  # after `flwr run`: asks a node for its place in the list of clients
# The records of a message.
ARRAYS, NUMBERS, CONFIG = "arrays", "numbers", "config"

EXTRACTOR_NUMBERS = ("feature_width", "grid", "concepts", "zero_shot", "backbone")
HELLO_NUMBERS = (*EXTRACTOR_NUMBERS, "images", "overlaps_checked")  # without the last, a site cannot check them
AFRESH = "afresh"  # in a greeting, from a site that needs the earlier runs' weights given up
TRAIN_NUMBERS = ("loss", "val")
VERDICT_NUMBERS = ("alone", "gain_low", "gain_high", "floor")  # from a site that sets share_verdict
MAX_UPDATE_BYTES = 1_000_000_000

# The only reasons for a failure that a site gives; the details stay in its own log.
FAILED, DISAGREES, OUT_OF_TURN, BAD_WEIGHTS, BEHIND, AHEAD = 1000, 1001, 1002, 1005, 1006, 1007
MUST_FORGET = 1008
TOO_LARGE, UNREADABLE = 1003, 1004  # found by the server
REASONS = {
    FAILED: "failed; its own log says why",
    DISAGREES: "refuses settings that differ from those in its kit, or runs fedaim 0.1",
    OUT_OF_TURN: "refuses a request that is out of turn",
    BAD_WEIGHTS: "refuses weights that are not finite, or absurdly large",
    BEHIND: "has lost rounds that it trained, and has stopped",
    AHEAD: "has trained rounds that this server knows nothing of, and has stopped",
    MUST_FORGET: "needs a run that starts afresh at every site (see --forget), and has stopped",
    TOO_LARGE: f"sent more than {MAX_UPDATE_BYTES // 10**6:,} MB",
    UNREADABLE: "sent a message that cannot be read",
}

# The only things that a server can tell a site. It sends the number, never a text.
OTHER_FEATURES, REPLY_UNUSABLE = 1, 2
NOTICES = {
    OTHER_FEATURES: "The server refuses this site: its backbone weights or concept words differ from those of the "
    "other sites. Get the same backbone as they have, and start again with a new --out.",
    REPLY_UNUSABLE: "The server could not use this site's last reply, and left it out. Its log says why.",
}


class Refusal(FedaimError):
    """A site declines a request."""

    def __init__(self, code: int, message: str) -> None:
        super().__init__(message)
        self.code = code


@dataclass
class Reply:
    arrays: Arrays = field(default_factory=dict)
    numbers: dict[str, float] = field(default_factory=dict)


class _TextDigest(str):
    """Of a text, whatever its line ends. It also equals that of the bytes as saved, which earlier releases stored."""

    _as_saved: set[str]

    def __new__(cls, content: bytes) -> Self:
        plain = content.removeprefix(BOM_UTF8).replace(b"\r\n", b"\n")
        digest = super().__new__(cls, hashlib.sha256(plain).hexdigest())
        forms = [mark + text for mark in (b"", BOM_UTF8) for text in (plain, plain.replace(b"\n", b"\r\n"))]
        digest._as_saved = {hashlib.sha256(form).hexdigest() for form in (content, *forms)}
        return digest

    def __eq__(self, other: object) -> bool:
        return isinstance(other, str) and str(other) in self._as_saved

    def __ne__(self, other: object) -> bool:
        return not self == other


def terms(agreement: Agreement) -> dict[str, Any]:
    """The settings that shape training, free of any one machine's paths and the same in every release."""
    every = agreement.agreement().model_dump(mode="json", exclude={"faults", "meteor"})
    agreed = without_earlier_values(Agreement, every)
    features = agreed["features"]
    models = [(features, "backbone"), (features, "text_encoder")]
    for table, key in [*models, *((client, "language_model") for client in agreed["clients"])]:
        if Path(table.get(key) or "").is_absolute():
            table[key] = "a local folder"
    for key in ("concepts", "weights"):
        if features[key]:
            try:
                with Path(features[key]).open("rb") as file:
                    is_text = key == "concepts"
                    features[key] = (
                        _TextDigest(file.read()) if is_text else hashlib.file_digest(file, "sha256").hexdigest()
                    )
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


def blinded_tensors(clients: int) -> list[str]:
    return [f"{i}.{part}" for i in range(clients) for part in ("setup", *SPLITS)]


def as_bytes(value: object) -> bytes:
    """A value of secure aggregation's messages, as both ends measure it."""
    items = value if isinstance(value, list) else [value]
    return b"".join(item if isinstance(item, bytes) else str(item).encode() for item in items)
