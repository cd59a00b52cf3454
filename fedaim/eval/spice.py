"""SPICE (Anderson et al., ECCV 2016), and the two CoreNLP 3.6 jars that pycocoevalcap does not ship."""

import json
import os
import re
import tempfile
import zipfile
import zlib
from collections.abc import Sequence
from pathlib import Path

import httpx
import pycocoevalcap.spice

from fedaim.errors import FedaimError
from fedaim.eval.java import JavaFailure, run_java
from fedaim.machine.caches import cache_folder
from fedaim.storage.files import write_atomically

JARS = ("stanford-corenlp-3.6.0.jar", "stanford-corenlp-3.6.0-models.jar")
ARCHIVE = "https://nlp.stanford.edu/software/stanford-corenlp-full-2015-12-09.zip"
MAX_BYTES = 1_000_000_000  # of the archive or a jar; the archive has about 400 MB
SECONDS_PER_TEXT = 1.0
# SPICE's libraries reach into these, which Java 16 closed. Java 8 ignores the options.
_OPENED = ("java.lang", "java.math", "java.net", "java.text", "java.util", "java.util.concurrent")


def jars_folder() -> Path:
    return Path(os.environ.get("FEDAIM_CORENLP") or cache_folder() / "corenlp-3.6.0").absolute()


def is_set_up() -> bool:
    return bool(os.environ.get("FEDAIM_CORENLP")) or (jars_folder() / JARS[-1]).is_file()


def spice_score(references: Sequence[Sequence[str]], predictions: Sequence[str]) -> float:
    """To three decimals, from the summary that SPICE prints: its JSON writer needs JavaScript, which Java 15 lost."""
    if missing := [jar for jar in JARS if not (jars_folder() / jar).is_file()]:
        raise JavaFailure(f"{jars_folder()} has no {missing[0]}. Run fedaim fetch-spice, or set FEDAIM_CORENLP")
    home = Path(pycocoevalcap.spice.__path__[0])
    class_path = [*(jars_folder() / jar for jar in JARS), home / "spice-1.0.jar"]
    options = ["-XX:+IgnoreUnrecognizedVMOptions", *(f"--add-opens=java.base/{name}=ALL-UNNAMED" for name in _OPENED)]
    pairs = enumerate(zip(references, predictions, strict=True))
    with tempfile.TemporaryDirectory() as scratch:
        given = Path(scratch, "captions.json")
        given.write_text(json.dumps([{"image_id": i, "refs": refs, "test": test} for i, (refs, test) in pairs]))
        program = ["-Xmx8G", "-cp", os.pathsep.join(map(str, class_path)), "edu.anu.spice.SpiceScorer", str(given)]
        texts = len(predictions) + sum(map(len, references))
        with run_java([*options, *program], SECONDS_PER_TEXT * texts) as process:
            return read_summary(process.communicate()[0])


def read_summary(output: str) -> float:
    found = re.search(r"All tuples\s+f-score:\s+(\d\.\d+)", output)
    if not found:
        raise ValueError
    return float(found[1])


def fetch_jars(source: str = ARCHIVE) -> Path:
    """From CoreNLP's archive, at a web address or on disk."""
    with tempfile.TemporaryDirectory() as scratch:
        path = _download(source, Path(scratch, "archive.zip")) if re.match("https?://", source) else Path(source)
        try:
            with zipfile.ZipFile(path) as archive:
                members = {Path(member.filename).name: member for member in archive.infolist()}
                if not all(jar in members and members[jar].file_size <= MAX_BYTES for jar in JARS):
                    raise FedaimError(f"{source}: does not hold {' and '.join(JARS)}. Use {ARCHIVE}")
                for jar in JARS:
                    write_atomically(jars_folder() / jar, archive.read(members[jar]))
        except (zipfile.BadZipFile, zlib.error, IsADirectoryError):
            raise FedaimError(
                f"{source}: is not a whole zip archive. Get it again; for a folder of the jars, set FEDAIM_CORENLP."
            ) from None
    return jars_folder()


def _download(address: str, target: Path) -> Path:
    try:
        with httpx.stream("GET", address, follow_redirects=True, timeout=60) as response, target.open("wb") as file:
            for part in response.raise_for_status().iter_bytes():
                if file.write(part) and file.tell() > MAX_BYTES:
                    raise FedaimError(f"{address}: is over {MAX_BYTES // 10**6:,} MB, so it is not CoreNLP 3.6.")
    except (httpx.HTTPError, httpx.InvalidURL) as error:
        cause = str(error).partition("\n")[0]
        raise FedaimError(f"{address}: could not be fetched ({cause}). Download it, and name it with --from.") from None
    return target
