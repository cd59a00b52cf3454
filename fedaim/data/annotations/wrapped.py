"""Tells text files that hold one report from those that hold a caption a line."""

import re
from collections.abc import Collection
from itertools import pairwise

_NARROWEST = 30  # columns
_LONGEST_WORD = 20
_SENTENCE_END = re.compile(r"[.!?。！？:][\"')\]”]*$")
_HEADING = re.compile(r"(?im)^\s*(findings|impressions?)\s*(:|$)")


def are_reports(texts: Collection[str]) -> bool:
    """They have a report's headings, or their sentences run on where, and only where, a line is full."""
    several = [lines for text in texts if len(lines := [line.rstrip() for line in text.strip().splitlines()]) > 1]
    if not several:
        return False
    if 2 * sum(bool(_HEADING.search(text)) for text in texts) > len(several):
        return True
    widths = sorted(max(map(len, lines)) for lines in several)
    width = widths[len(widths) // 2]
    cut = [
        len(line) + 1 + min(_LONGEST_WORD, len(following.split()[0])) > 0.9 * width
        for lines in several
        for line, following in pairwise(lines)
        if line and following and not _SENTENCE_END.search(line) and not line.isupper()
    ]
    finished = sum(bool(_SENTENCE_END.search(lines[-1])) for lines in several)
    return width >= _NARROWEST and min(finished, sum(cut)) > 0.5 * len(several) and sum(cut) >= 0.9 * len(cut)
