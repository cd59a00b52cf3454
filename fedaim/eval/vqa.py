"""VQA accuracy (Antol et al., ICCV 2015), overall and by answer type, by either of the two rules in use."""

import re
from collections import defaultdict
from collections.abc import Sequence
from enum import StrEnum
from functools import lru_cache
from statistics import fmean

from fedaim.eval.scores import Scores
from fedaim.eval.spelling import plain, signs_as_words
from fedaim.settings.catalog import VQA_METRICS

# With fewer human answers than this, no prediction could reach full marks by the official rule.
ENOUGH_ANSWERS = 4
_PUNCTUATION = ';/[]"{}()=+\\_-><@`,?!'
_NUMBERS = {"none": "0"} | {
    word: str(value) for value, word in enumerate("zero one two three four five six seven eight nine ten".split())
}
_GRADE_A = re.compile(r"\ba(?= +[＋－])|^a(?=\W*$)")  # in "A+", or by itself, it is no article
_CONTRACTIONS = """
    ain't aren't can't could've couldn't couldn't've didn't doesn't don't hadn't hadn't've hasn't haven't he'd
    he'd've he's how'd how'll how's isn't it'd it'd've it'll ma'am mightn't mightn't've might've mustn't must've
    needn't not've o'clock oughtn't 'ow's'at shan't she'd've should've shouldn't shouldn't've somebody'd've
    somebody'll somebody's someone'd someone'd've someone'll someone's something'd something'd've something'll
    that's there'd there'd've there're there's they'd they'd've they'll they're they've 'twas wasn't we'd've
    we've weren't what'll what're what's what've when's where'd where's where've who'd who'd've who'll who's
    who've why'll why're why's won't would've wouldn't wouldn't've y'all y'all'll y'all'd've you'd you'd've
    you'll you're you've
"""
# The official scorer restores one missing apostrophe, and has this one entry the other way round.
_SPELLINGS = {"somebody'd": "somebodyd"} | {
    word[:i] + word[i + 1 :]: word for word in _CONTRACTIONS.split() for i, c in enumerate(word) if c == "'"
}


class VqaRule(StrEnum):
    official = "official"  # the VQA authors' script, which takes unanimous answers to the letter
    evalai = "evalai"  # the challenge server's and TextVQA's, which always normalises


@lru_cache(maxsize=100_000)
def normalise(answer: str) -> str:
    has_thousands = re.search(r"\d,\d", answer)
    table = {
        ord(mark): "" if has_thousands or f"{mark} " in answer or f" {mark}" in answer else " " for mark in _PUNCTUATION
    }
    words = re.sub(r"\.(?!\d)", "", answer.translate(table)).lower().split()
    return " ".join(_SPELLINGS.get(w) or _NUMBERS.get(w, w) for w in words if w not in ("a", "an", "the"))


@lru_cache(maxsize=100_000)
def _normalise_as_evalai(answer: str) -> str:
    return normalise(re.sub("[,?]", "", answer.lower()).replace("'s", " 's").strip())


@lru_cache(maxsize=100_000)
def exact_form(answer: str) -> str:
    """The same for two answers that mean the same. Unlike the official rule, it tells "ER+" from "ER-"."""
    return normalise(_GRADE_A.sub("ａ", signs_as_words(answer))) or plain(answer).lower()


def is_among(references: Sequence[str], prediction: str) -> bool:
    """Whether any person gave this answer."""
    return any(accuracy([answer], prediction) for answer in references)


def accuracy(references: Sequence[str], prediction: str, rule: VqaRule = VqaRule.official) -> float:
    """The mean, over the ways to leave one human out, of min(1, agreeing humans / 3)."""
    *answers, guess = (re.sub("[\n\t]", " ", text).strip() for text in (*references, prediction))
    if len(answers) < ENOUGH_ANSWERS:
        return float(exact_form(guess) in map(exact_form, answers))
    if rule is VqaRule.evalai:
        answers, guess = [_normalise_as_evalai(answer) for answer in answers], _normalise_as_evalai(guess)
    elif len(set(answers)) > 1:
        answers, guess = [normalise(answer) for answer in answers], normalise(guess)
    agreeing = answers.count(guess)
    return fmean(min(1, (agreeing - (left_out == guess)) / 3) for left_out in answers)


def score_answers(
    references: Sequence[Sequence[str]],
    predictions: Sequence[str],
    answer_types: Sequence[str],
    rule: VqaRule = VqaRule.official,
) -> Scores:
    pairs = list(zip(references, predictions, strict=True))
    each = [100 * accuracy(*pair, rule) for pair in pairs]
    by_type = defaultdict(list, accuracy=each)
    for answers, given, value in zip(references, answer_types, each, strict=True):
        by_type[given if given in VQA_METRICS[1:] else _guess_type(answers)].append(value)
    scores = Scores({metric: fmean(by_type[metric]) for metric in VQA_METRICS if by_type[metric]}, each)
    if any(len(answers) < ENOUGH_ANSWERS for answers in references):
        scores.notes.append(
            "Questions with fewer than four human answers are scored by exact match, "
            "which is stricter than the official VQA accuracy."
        )
    if rule is VqaRule.official:
        failed = [pair for pair, value in zip(pairs, each, strict=True) if not value and len(set(pair[0])) == 1]
        if near := sum(accuracy(*pair, VqaRule.evalai) > 0 for pair in failed):
            lenient = fmean(100 * accuracy(*pair, VqaRule.evalai) for pair in pairs)
            scores.notes.append(
                f"{near:,} of {len(pairs):,} predictions score 0 by the official rule, though they differ from a "
                "unanimous answer only in case, punctuation, articles or the spelling of a number. The challenge "
                f"server and TextVQA normalise those too, and would give an accuracy of {lenient:.2f} (--rule evalai)."
            )
    return scores


def _guess_type(answers: Sequence[str]) -> str:
    commonest = normalise(max(answers, key=answers.count))
    return "yes/no" if commonest in ("yes", "no") else "number" if commonest.isdigit() else "other"
