"""Every task and decoder that settings may name, each with the class that defines it.

Settings and the server read this, so it imports no model and no torch.
"""

import pkgutil
from dataclasses import dataclass
from functools import cache
from typing import Any


@dataclass(frozen=True)
class OwnPart:
    """Weights, besides aimNet's, that the sites with one task and decoder average."""

    name: str
    prefix: str  # of its tensors' names in `LocalModel.shareable`
    reveals: str  # one sentence for a privacy officer
    opt_in: bool = True  # shared only by the sites that set share_decoder
    across_tasks: bool = False  # then sites with that decoder average it whatever their task

    def group_for(self, task: str, decoder: str) -> str:
        """What the server keeps it under."""
        if self.across_tasks:
            return decoder
        return f"{task}-{decoder}" + ("" if self.name == "decoder" else f"-{self.name}")


@dataclass(frozen=True)
class Decoder:
    name: str
    tasks: tuple[str, ...]
    family: str  # module:Class, imported when a model is needed
    on_aimnet: bool = True
    has_stages: bool = True  # without aimNet's stages, it has only the concept map
    averages_stages: bool = True  # unless the settings say otherwise
    parts: tuple[OwnPart, ...] = ()
    takes_language_model: bool = False
    is_pretrained: bool = False  # a frozen model with an adapter, trained as the client's `tuning` says
    step_cost: float = 1.0  # of a training step, beside one of the paper's decoders; for forecasts


@dataclass(frozen=True)
class TaskEntry:
    definition: str  # module:Class, a `fedaim.eval.task.TaskKind`
    decoder: str  # its default
    metrics: tuple[str, ...]  # all that a site may report, the main one first


CAPTION_METRICS = ("BLEU-1", "BLEU-2", "BLEU-3", "BLEU-4", "METEOR", "ROUGE-L", "CIDEr", "SPICE", "WER")
FINDING_METRICS = ("findings F1", "findings precision", "findings recall")
VQA_METRICS = ("accuracy", "yes/no", "number", "other", "unanswerable")
_PAPER, _PUBLIC = "fedaim.models.paper:PaperFamily", "fedaim.models.default_families"
_WHOLE_DECODER = OwnPart(
    "decoder",
    "decoder.",
    "Which words and answers of the public list the site's texts use, roughly how often, and in what phrases. "
    "Other words have no row in it, but a reader can test a guess at one.",
)
_SUBWORD_DECODER = OwnPart(
    "decoder",
    "decoder.",
    "It has no row for any word, but it learns to write the site's captions: a reader can test which words and "
    "phrases they use, and may get whole sentences back.",
)
_MATCHING_DECODER = OwnPart(
    "decoder",
    "decoder.",
    "It has no row for any answer, but it learns to give the site's answers: a reader can test whether a question "
    "or an answer that they guess is used there, and for what kind of image.",
)
_ADAPTER = OwnPart(
    "decoder",
    "decoder.",
    "The adapter and the bridge of a pretrained model. They learn to write the site's captions or answers: a reader "
    "with the public model can test which words and phrases those use, and may get whole sentences back.",
)
_MOTION_ENCODER = OwnPart(
    "motion encoder",
    "motion.",
    "What the site's clips look like and how they move. It has no row for any word, but it learns from pixels: a "
    "reader who holds a clip could test whether it was trained on, and may recover coarse patches of frames.",
    opt_in=False,
    across_tasks=True,
)
DECODERS: dict[str, Decoder] = {}
TASKS = {
    "captioning": TaskEntry(
        "fedaim.tasks.captioning:Captioning", "subword", ("CIDEr", *CAPTION_METRICS, *FINDING_METRICS)
    ),
    "vqa": TaskEntry("fedaim.tasks.vqa:Vqa", "matching", VQA_METRICS),
}


def register(decoder: Decoder) -> None:
    DECODERS[decoder.name] = decoder


def register_task(name: str, definition: str, metrics: tuple[str, ...], decoder: str, family: str) -> None:
    """With its default decoder, which draws on the concept map and on none of aimNet's stages."""
    TASKS[name] = TaskEntry(definition, decoder, metrics)
    register(Decoder(decoder, (name,), family, has_stages=False, step_cost=0))


@cache
def definition_of(task: str) -> Any:
    return pkgutil.resolve_name(TASKS[task].definition)()


def main_metric(task: str) -> str:
    return TASKS[task].metrics[0]


def final_numbers() -> list[str]:
    """All that a site reports when it finishes."""
    return list(dict.fromkeys([*(metric for task in TASKS.values() for metric in task.metrics), "best_round"]))


def is_own_decoder(name: str) -> bool:
    """A user's class, written module:Class."""
    return ":" in name


def find(name: str) -> Decoder | None:
    return Decoder(name, ("captioning", "vqa"), _PAPER) if is_own_decoder(name) else DECODERS.get(name)


def names_for(task: str) -> list[str]:
    return [name for name, decoder in DECODERS.items() if task in decoder.tasks]


_DEFAULT: dict[str, Any] = {"averages_stages": False, "step_cost": 0.3}
register(Decoder("subword", ("captioning",), f"{_PUBLIC}:SubwordFamily", parts=(_SUBWORD_DECODER,), **_DEFAULT))
register(Decoder("matching", ("vqa",), f"{_PUBLIC}:MatchingFamily", parts=(_MATCHING_DECODER,), **_DEFAULT))
register(Decoder("spatial", ("captioning",), _PAPER, parts=(_WHOLE_DECODER,)))
register(Decoder("nbt", ("captioning",), _PAPER, parts=(_WHOLE_DECODER,)))
register(Decoder("transformer", ("captioning",), _PAPER, parts=(_WHOLE_DECODER,), takes_language_model=True))
register(Decoder("butd", ("vqa",), _PAPER, parts=(_WHOLE_DECODER,)))
register(Decoder("ban", ("vqa",), _PAPER, parts=(_WHOLE_DECODER,)))
register(
    Decoder(
        "vlm",
        ("captioning", "vqa"),
        "fedaim.models.vlm.family:VlmFamily",
        parts=(_ADAPTER,),
        takes_language_model=True,
        is_pretrained=True,
    )
)
FOR_CLIPS, _MOTION = "motion", "fedaim.models.motion.family:MotionFamily"
register(Decoder(FOR_CLIPS, ("captioning", "vqa"), _MOTION, on_aimnet=False, parts=(_MOTION_ENCODER,)))
register_task("labels", "fedaim.tasks.labels:Labels", ("AUROC", "F1"), "linear", "fedaim.tasks.labels:LabelFamily")
