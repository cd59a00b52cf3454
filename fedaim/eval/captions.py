"""BLEU, METEOR, ROUGE-L and CIDEr, as the COCO caption server computes them."""

from collections.abc import Collection, Sequence
from itertools import islice

from pycocoevalcap.bleu.bleu import Bleu
from pycocoevalcap.cider.cider import Cider
from pycocoevalcap.rouge.rouge import Rouge

from fedaim.eval.java import JavaFailure, meteor_score, ptb_tokenize
from fedaim.eval.scores import CAPTION_METRICS, Scores
from fedaim.words import GLUE, space_characters, split_words


def score_captions(
    references: Sequence[Sequence[str]],
    predictions: Sequence[str],
    metrics: Collection[str] = CAPTION_METRICS,
    exact: bool = True,
) -> Scores:
    """Without `exact`, a simple tokenizer stands in for the one that needs Java."""
    scores = Scores()
    texts = [*(text for texts in references for text in texts), *predictions]
    tokenised = iter(_tokenise(texts, exact, scores.notes))
    truth = {i: list(islice(tokenised, len(texts))) for i, texts in enumerate(references)}
    guesses = {i: [text] for i, text in enumerate(tokenised)}
    values: dict[str, float] = {}
    if any(metric.startswith("BLEU") for metric in metrics):
        values |= zip(CAPTION_METRICS[:4], Bleu(4).compute_score(truth, guesses, verbose=0)[0], strict=True)
    if "METEOR" in metrics:
        try:
            values["METEOR"] = meteor_score(list(truth.values()), [guess for (guess,) in guesses.values()])
        except JavaFailure as failure:
            scores.notes.append(f"METEOR is missing: {failure}.")
    if "ROUGE-L" in metrics:
        values["ROUGE-L"] = Rouge().compute_score(truth, guesses)[0]
    if "CIDEr" in metrics and sum(map(any, truth.values())) < 2:
        scores.notes.append("CIDEr is missing: it weighs words by their rarity, so it needs two images or more.")
    elif "CIDEr" in metrics:
        values["CIDEr"], each = Cider().compute_score(truth, guesses)
        scores.each = (100 * each).tolist()
    scores.values = {metric: 100 * float(value) for metric, value in values.items() if metric in metrics}
    return scores


def _tokenise(texts: Sequence[str], exact: bool, notes: list[str]) -> list[str]:
    lines = [" ".join(space_characters(text).replace("|||", " ").split()) for text in texts]
    if exact:
        try:
            return ptb_tokenize(lines)
        except JavaFailure as failure:
            notes.append(
                f"{failure}, so a simpler tokenizer was used: scores are not exactly comparable with published ones."
            )
    return [" ".join(word.removeprefix(GLUE) for word in split_words(line.lower())) for line in lines]
