"""Runs pycocoevalcap's Java programs.

Its own wrappers write inside the installed package, wait for ever, follow the machine's locale and let a
line break in one caption shift all the others, so we start the same jars ourselves.
"""

import shutil
import subprocess
import tempfile
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

import regex
from pycocoevalcap.meteor import meteor
from pycocoevalcap.tokenizer import ptbtokenizer

START_SECONDS, SECONDS_PER_TEXT = 300, 0.05
# The tokenizer deletes the letters and vowel signs that it does not know. So each that is not basic Latin, Greek or
# Cyrillic passes through it as two Yi syllables, which it knows as letters.
_AT_RISK = regex.compile(
    r"[[\p{L}\p{M}\p{N}]--[\x00-\u017f\u0391-\u03c9\u0400-\u045f\p{Common}\p{Inherited}]]"
    r"|(?<=\p{L}\p{M}{0,8})[\p{Inherited}--\p{Variation_Selector}]",
    regex.V1,
)
_YI, _YI_LETTERS = 0xA000, 1165
_YI_PAIR = regex.compile("[\ua000-\ua48c]{2}")


class JavaFailure(Exception):
    """Says why, in words for the user."""


@contextmanager
def run_java(arguments: Sequence[str], seconds: float) -> Iterator[subprocess.Popen[str]]:
    """It gets `seconds` for its work. Raise ValueError inside the block for output that cannot be read."""
    if not (java := shutil.which("java")):
        raise JavaFailure("Java is not installed")
    fixed = ["-Duser.language=en", "-Duser.country=US", "-Dfile.encoding=UTF-8", "-Dstdout.encoding=UTF-8"]
    limit = START_SECONDS + seconds
    with tempfile.TemporaryDirectory() as scratch, tempfile.TemporaryFile("w+", errors="replace") as errors:
        process = subprocess.Popen(
            [java, *fixed, "-XX:+UseSerialGC", *arguments],
            cwd=scratch,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=errors,
            encoding="utf-8",
            errors="replace",
        )
        timer = threading.Timer(limit, process.kill)
        timer.start()
        try:
            yield process
        except (OSError, ValueError):
            errors.seek(0)
            lines = errors.read(1_000_000).strip().splitlines() or [""]
            blamed = next((line for line in lines if "Exception" in line or "Error" in line), lines[0])
            cause = blamed.strip() if timer.is_alive() else f"no answer in {limit:.0f} s"
            raise JavaFailure(f"Java failed ({cause or 'unexpected output'})") from None
        finally:
            timer.cancel()
            process.kill()
            with suppress(OSError, ValueError):
                process.communicate()


def ptb_tokenize(texts: Sequence[str]) -> list[str]:
    """`texts` hold no line breaks."""
    jar = Path(ptbtokenizer.__file__).with_name(ptbtokenizer.STANFORD_CORENLP_3_4_1_JAR)
    arguments = ["-cp", str(jar), "edu.stanford.nlp.process.PTBTokenizer", "-preserveLines", "-lowerCase"]
    with run_java(arguments, SECONDS_PER_TEXT * len(texts)) as process:
        lines = process.communicate("".join(f"{_disguised(text)}\n" for text in texts))[0].split("\n")[:-1]
        if len(lines) != len(texts):
            raise ValueError
    dropped = set(ptbtokenizer.PUNCTUATIONS)
    return [_undisguised(" ".join(word for word in line.rstrip().split(" ") if word not in dropped)) for line in lines]


def _disguised(text: str) -> str:
    def pair(character: str) -> str:
        return "".join(chr(_YI + digit) for digit in divmod(ord(character), _YI_LETTERS))

    return _AT_RISK.sub(lambda match: "".join(map(pair, match[0].lower())), text)


def _undisguised(text: str) -> str:
    return _YI_PAIR.sub(lambda match: chr((ord(match[0][0]) - _YI) * _YI_LETTERS + ord(match[0][1]) - _YI), text)


def meteor_score(references: Sequence[Sequence[str]], predictions: Sequence[str]) -> float:
    """Texts are tokenised and hold no '|||', which separates them on the way to the jar."""
    jar = Path(meteor.__file__).with_name(meteor.METEOR_JAR)
    arguments = ["-Xmx2G", "-jar", str(jar), "-", "-", "-stdio", "-l", "en", "-norm"]
    with run_java(arguments, SECONDS_PER_TEXT * len(predictions)) as process:
        assert process.stdin and process.stdout
        statistics = []
        for texts, prediction in zip(references, predictions, strict=True):
            print("SCORE", *texts, prediction, sep=" ||| ", file=process.stdin, flush=True)
            statistics.append(process.stdout.readline().strip())
        print("EVAL", *statistics, sep=" ||| ", file=process.stdin, flush=True)
        # One line an image, then the corpus.
        return [float(process.stdout.readline()) for _ in range(len(predictions) + 1)][-1]
