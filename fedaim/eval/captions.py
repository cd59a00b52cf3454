"""BLEU, METEOR, ROUGE-L, CIDEr and SPICE, as the COCO caption server computes them, and the word error rate."""

from collections.abc import Collection, Sequence
from itertools import islice

from pycocoevalcap.bleu.bleu import Bleu
from pycocoevalcap.cider.cider import Cider
from pycocoevalcap.rouge.rouge import Rouge
from rapidfuzz.distance import Levenshtein

from fedaim.data.words import GLUE, space_characters, split_words
from fedaim.eval import spice
from fedaim.eval.java import JavaFailure, meteor_score, ptb_tokenize
from fedaim.eval.scores import SLOW_METRICS, Scores
from fedaim.eval.spelling import plain
from fedaim.settings.catalog import CAPTION_METRICS


def usual_metrics() -> list[str]:
    """All of them, but SPICE only where the user has set it up."""
    return [metric for metric in CAPTION_METRICS if metric != "SPICE" or spice.is_set_up()]


def score_captions(
    references: Sequence[Sequence[str]],
    predictions: Sequence[str],
    metrics: Collection[str] | None = None,
    exact: bool = True,
    constant: str | None = None,
) -> Scores:
    """Without `exact`, a simple tokenizer stands in for the one that needs Java. A `constant` text gives the floor."""
    notes, metrics = list[str](), metrics or usual_metrics()
    texts = [*(text for texts in references for text in texts), *predictions, constant or "none"]
    *tokenised, same = _tokenise(texts, exact, notes)
    rest = iter(tokenised)
    truth = {i: list(islice(rest, len(texts))) for i, texts in enumerate(references)}
    scores = _scored(truth, {i: [text] for i, text in enumerate(rest)}, metrics)
    scores.notes = notes + scores.notes
    if constant:
        scores.floor = _scored(truth, {i: [same] for i in truth}, set(metrics) - set(SLOW_METRICS))
    return scores


def _scored(truth: dict[int, list[str]], guesses: dict[int, list[str]], metrics: Collection[str]) -> Scores:
    scores = Scores()
    values: dict[str, float] = {}
    if any(metric.startswith("BLEU") for metric in metrics):
        values |= zip(CAPTION_METRICS[:4], Bleu(4).compute_score(truth, guesses, verbose=0)[0], strict=True)
    for metric, scorer in (("METEOR", meteor_score), ("SPICE", spice.spice_score)):
        try:
            if metric in metrics:
                values[metric] = scorer(list(truth.values()), [guess for (guess,) in guesses.values()])
        except JavaFailure as failure:
            scores.notes.append(f"{metric} is missing: {failure}.")
    if "ROUGE-L" in metrics:
        values["ROUGE-L"] = Rouge().compute_score(truth, guesses)[0]
    if "WER" in metrics and all(len(texts) == 1 for texts in truth.values()):  # as a transcript has
        pairs = [(truth[i][0].split(), guesses[i][0].split()) for i in truth]
        values["WER"] = sum(Levenshtein.distance(*pair) for pair in pairs) / max(1, sum(len(said) for said, _ in pairs))
    if "CIDEr" in metrics and sum(map(any, truth.values())) < 2:
        scores.notes.append("CIDEr is missing: it weighs words by their rarity, so it needs two images or more.")
    elif "CIDEr" in metrics:
        values["CIDEr"], each = Cider().compute_score(truth, guesses)
        scores.each = (100 * each).tolist()
    scores.values = {name: 100 * float(values[name]) for name in CAPTION_METRICS if name in values and name in metrics}
    return scores


def cider_of_each(references: Sequence[Sequence[str]], several: Sequence[Sequence[str]]) -> list[float]:
    """For several models' predictions, with one start of the tokenizer."""
    tokenised = iter(_tokenise([text for texts in (*references, *several) for text in texts], True, []))
    truth = {i: list(islice(tokenised, len(texts))) for i, texts in enumerate(references)}
    every = [{i: [next(tokenised)] for i in truth} for _ in several]
    return [100 * float(Cider().compute_score(truth, guesses)[0]) for guesses in every]


def _tokenise(texts: Sequence[str], exact: bool, notes: list[str]) -> list[str]:
    lines = [" ".join(space_characters(plain(text)).replace("|||", " ").split()) for text in texts]
    if exact:
        try:
            return ptb_tokenize(lines)
        except JavaFailure as failure:
            notes.append(
                f"{failure}, so a simpler tokenizer was used: scores are not exactly comparable with published ones."
            )
    return [" ".join(word.removeprefix(GLUE) for word in split_words(line.lower())) for line in lines]
