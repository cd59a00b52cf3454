"""Tells the differences between two texts that are only spelling from those that are meaning, in any script."""

import re
import unicodedata

import regex

_OTHER_WIDTH = regex.compile(r"[\u3000\uff01-\uffee]+")
_OTHER_DIGIT = regex.compile(r"[\p{Nd}--[0-9]]", regex.V1)
# That of other scripts. English has its own in Latin-1 and in U+2000 to U+206F.
_FOREIGN_PUNCTUATION = regex.compile(r"[¡¿[\p{P}--[\x00-\xff\u2000-\u206f]]]", regex.V1)
_FOREIGN = str.maketrans("、،٫٬٪〜", ",,.,%-")
_TYPOGRAPHIC = str.maketrans(
    dict.fromkeys("−‐‑‒–—", "-")
    | dict.fromkeys("‘’", "'")
    | dict.fromkeys("“”„«»‹›", '"')
    | {"≤": "<=", "≥": ">=", "⁄": "/", "…": " "}
)
_THOUSANDS = re.compile(r"(?<![\d.,])[1-9]\d{0,2}(?:,\d\d)*(?:,\d{3})+(?!\d|,\d)")
_SIGN = regex.compile(
    r"""
    [+<=>]
    | (?<=\d\ ?) [-/] (?=\ ?\d)                         # a range or a fraction
    | (?<=\d) , (?=\d)                                  # a decimal comma
    | (?<![\w-]) - (?=\p{Sc}?\.?\d)                     # a minus
    | (?<=\w) - (?=\ )                                  # "ER- PR+"
    | (?<!-) - (?=\ ?(?:$|[.,;/)\]]))                   # "ER-" or "ER(-)"
    """,
    regex.VERBOSE,
)
_TO_FULL_WIDTH = 0xFEE0


def plain(text: str) -> str:
    """Full-width forms and other scripts' digits become ASCII's, and those scripts' punctuation a space."""
    if text.isascii():
        return text
    text = _OTHER_WIDTH.sub(lambda match: unicodedata.normalize("NFKC", match[0]), text)
    text = _OTHER_DIGIT.sub(lambda match: str(unicodedata.digit(match[0], 0)), text)
    return _FOREIGN_PUNCTUATION.sub(" ", unicodedata.normalize("NFC", text).translate(_FOREIGN))


def signs_as_words(answer: str) -> str:
    """Each sign that carries meaning becomes a word, in its full-width form, which no later step takes out."""
    text = _THOUSANDS.sub(lambda match: match[0].replace(",", ""), plain(answer).translate(_TYPOGRAPHIC))
    return _SIGN.sub(lambda match: f" {chr(ord(match[0]) + _TO_FULL_WIDTH)} ", " ".join(text.lower().split()))
