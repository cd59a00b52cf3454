"""The one exception that users are meant to see."""

from collections.abc import Iterable
from difflib import get_close_matches


class FedaimError(Exception):
    """A fault the user can fix. The message names the file, the place and the fix."""


def suggest(word: str, choices: Iterable[str]) -> str:
    """A sentence that points from a misspelt name to the right one."""
    names = list(choices)
    folded = {name.lower(): name for name in names}
    if close := get_close_matches(word.lower(), folded, n=1):
        return f"Did you mean '{folded[close[0]]}'?"
    return f"Choose from: {', '.join(names)}."
