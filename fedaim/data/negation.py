"""Whether a sentence denies or doubts what it mentions: NegEx (Chapman et al. 2001), through negspacy."""

from collections.abc import Sequence
from functools import cache
from typing import Any, Literal

from fedaim.errors import FedaimError

Stance = Literal["stated", "doubted", "denied"]

# Radiologists use some of NegEx's words otherwise than the discharge summaries that it was made for.
_NO_DENIALS = {"preceding_negations": ["versus", "cannot"], "following_negations": ["free"]}
_DENIALS = {
    "preceding_negations": ["clear of", "resolution of", "resolved", "removal of", "nor", "neither"],
    "following_negations": [
        *("not seen", "not identified", "not visualized", "not present", "not evident", "no longer"),
        *("resolved", "removed", "absent", "? no", ": no", ": none"),
    ],
    "pseudo_negations": ["not be excluded", "not excluded", "not exclude", "not significantly changed", "not changed"],
    "termination": [";", "there is", "there are", "otherwise"],
}
_DOUBTS = {
    "preceding_negations": [
        *("cannot exclude", "can not exclude", "difficult to exclude", "questionable", "question", "evaluation for"),
        *("may", "might", "could", "possible", "possibly"),
    ],
    "following_negations": ["cannot be excluded", "not be excluded", "not excluded", "not entirely excluded"],
    "pseudo_negations": [],
    "termination": [";", "but", "however"],
}


def stances(sentence: str, places: Sequence[tuple[int, int]]) -> list[Stance]:
    """For each stretch of characters."""
    language, denial, doubt = _readers()
    text = language.make_doc(sentence)
    for token in text:
        token.is_sent_start = token.i == 0
    text.spans["found"] = [text.char_span(*place, alignment_mode="expand") for place in places]
    doubt(denial(text))
    return ["denied" if span._.denied else "doubted" if span._.doubted else "stated" for span in text.spans["found"]]


@cache
def _readers() -> tuple[Any, Any, Any]:
    try:
        import spacy
        from negspacy.negation import Negex
        from negspacy.termsets import termset
    except ImportError:
        raise FedaimError(
            "These texts are reports, and reading their findings needs an extra: pip install 'fedaim[reports]'. "
            "To take them as plain captions, set findings = false."
        ) from None
    language, usual = spacy.blank("en"), termset("en_clinical").get_patterns()
    denials = {
        kind: [phrase for phrase in phrases if phrase not in _NO_DENIALS.get(kind, ())] + _DENIALS[kind]
        for kind, phrases in usual.items()
    }
    denial, doubt = (
        Negex(language, name, phrases, extension_name=name, span_keys=["found"])
        for name, phrases in (("denied", denials), ("doubted", _DOUBTS))
    )
    return language, denial, doubt
