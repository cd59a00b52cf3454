"""Splits text of any script into words, and joins them again."""

import unicodedata
from collections.abc import Iterable

import regex

# Marks a token that followed the one before it with no space between them.
GLUE = "##"
_UNSPACED = r"\p{Han}\p{Hiragana}\p{Katakana}\u30fc\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}"
_LETTER = rf"[[\p{{L}}\p{{M}}\p{{N}}\u200c\u200d]--[{_UNSPACED}]]"
_CHARACTER = rf"(?=[{_UNSPACED}\p{{So}}])\X"
_TOKEN = regex.compile(rf"{_CHARACTER}|{_LETTER}+(?:(?:['\u2019-]|(?<=\d)[.,:](?=\d)){_LETTER}+)*", regex.V1)
_TOKEN_OR_SIGN = regex.compile(rf"{_TOKEN.pattern}|\S", regex.V1)
_UNSPACED_CHARACTER = regex.compile(rf"(?=[{_UNSPACED}])\X\p{{M}}*")  # \X leaves out some vowel signs


def split_words(text: str, with_signs: bool = False) -> list[str]:
    """Scripts without spaces give a token a character. Punctuation is dropped, unless each sign is to be a token."""
    words, end = [], -1
    for match in (_TOKEN_OR_SIGN if with_signs else _TOKEN).finditer(unicodedata.normalize("NFC", text)):
        words.append(GLUE + match[0] if match.start() == end else match[0])
        end = match.end()
    return words


def join_words(words: Iterable[str]) -> str:
    return "".join(word.removeprefix(GLUE) if word.startswith(GLUE) else f" {word}" for word in words).strip()


def space_characters(text: str) -> str:
    """Put spaces around the characters of unspaced scripts, so that n-gram metrics can count them."""
    return text if text.isascii() else _UNSPACED_CHARACTER.sub(r" \g<0> ", text)


def plural(word: str) -> str:
    """By the regular English rules."""
    if regex.search("[^aeiou]y$", word):
        return word[:-1] + "ies"
    return word + ("es" if word.endswith(("s", "x", "ch", "sh")) else "s")
