"""What a scorer returns."""

from dataclasses import dataclass, field

CAPTION_METRICS = ("BLEU-1", "BLEU-2", "BLEU-3", "BLEU-4", "METEOR", "ROUGE-L", "CIDEr", "SPICE")
SLOW_METRICS = ("METEOR", "SPICE")  # each starts a large Java program
VQA_METRICS = ("accuracy", "yes/no", "number", "other", "unanswerable")
FINAL_NUMBERS = (*CAPTION_METRICS, *VQA_METRICS, "best_round")  # all that a site reports when it finishes
MAIN_METRIC = {"captioning": "CIDEr", "vqa": "accuracy"}


@dataclass
class Scores:
    values: dict[str, float] = field(default_factory=dict)  # points: x 100
    each: list[float] = field(default_factory=list)  # the main metric of every sample; its mean is the score
    notes: list[str] = field(default_factory=list)  # what is missing, or not exactly comparable
