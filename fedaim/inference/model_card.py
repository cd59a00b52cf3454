"""A Hugging Face model card, from model.json and from the run folder around it."""

import json
import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from huggingface_hub import EvalResult, ModelCardData, metadata_load
from yaml import YAMLError

from fedaim.errors import FedaimError
from fedaim.eval.assessment import assessment_of, why_no_interval
from fedaim.eval.glossary import explain
from fedaim.eval.pages import render
from fedaim.eval.report import sent_before
from fedaim.eval.results import ClientResult
from fedaim.eval.task import task_of
from fedaim.features.regions import IMPORTED
from fedaim.settings.catalog import is_own_decoder, main_metric
from fedaim.storage.run_folder import RunFolder
from fedaim.training.calibration import Calibration
from fedaim.training.handover import Tested

# The lists of model.json that can hold a site's own text.
TEXT_LISTS = {
    "question_words": "single words of the training questions, in alphabetical order",
    "answers": "whole answers, as the site spells them",
    "phrases": "whole captions or sentences",
    "names": "labels or findings",
    "words": "single words that it can read or write",
    "concepts": "entries of the concept list that the sites agreed on",
}
UNPRUNED = (
    "This model may hold answers and words that only one patient or image had. Its folder does not say which they "
    "are, as those of fedaim 0.2 and earlier do not. To leave them out, export it from its run folder with --data "
    "and the file that names its training data."
)


@dataclass(frozen=True)
class Frozen:
    name: str
    folder: str
    licence: str | None


@dataclass(frozen=True)
class Pruning:
    whole: Mapping[str, Any]  # model.json before it
    tested: Tested | None  # None if it took nothing out


def model_card(
    source: Path,
    exported: Path,
    stored: Mapping[str, Any],
    copies: Mapping[str, str],
    licence: str | None,
    plain: Mapping[str, Any] | None,
    pruning: Pruning | None,
    calibration: Calibration,
) -> tuple[str, list[str]]:
    """The card, and the warnings on it. `copies` gives each frozen model's place in that."""
    if licence is not None and not re.fullmatch(r"[a-z0-9][a-z0-9.+-]{0,63}", licence):
        raise FedaimError(f"--license: {licence!r:.70} is not a licence's identifier. Write one like cc-by-4.0.")
    run = RunFolder(source.parent.parent)
    path = run.result(source.name)
    result = ClientResult.load(path) if source == run.model(source.name) and path.exists() else None
    unpruned_score = None
    if result and pruning and pruning.tested:
        unpruned_score, result = result.test.get(result.metric), result.model_copy(update=dict(pruning.tested))
    described = (run.description() or {}) if result else {}
    settings, is_pooled = described.get("settings"), described.get("kind") == "pooled"
    has_partners = bool(settings and len(settings["clients"]) > 1) and not is_pooled
    frozen = [Frozen(_public_name(name), copy, _licence(exported / copy)) for name, copy in copies.items()]
    pipeline = task_of(stored["task"]).pipeline
    header = ModelCardData(
        library_name="transformers" if plain else "fedaim",
        license=licence,
        pipeline_tag="image-text-to-text" if plain else pipeline,
        tags=["federated-learning"] if has_partners and result and not result.kept_alone else None,
        base_model=[model.name for model in frozen if "/" in model.name] or None,
        model_name=source.name,
        eval_results=[
            EvalResult(pipeline, "private", "The site's own test split", metric, round(score, 2))
            for metric, score in (result.test if result else {}).items()
        ]
        or None,
    )
    needs = _needs(stored)
    if plain and plain["validated"]:
        needs.append(
            "Under plain transformers the model lacks aimNet's bridge. Its validation {} is {:.1f} with the bridge "
            "and {:.1f} without it. fedaim loads it whole.".format(main_metric(stored["task"]), *plain["validated"])
        )
    privacy = (settings or {}).get("privacy", {})
    if privacy.get("epsilon"):
        needs.append("The run's epsilon does not cover this model: the site trained its own part without noise.")
    if pruning is None:
        needs.append(UNPRUNED)
    lists, before = _entries(stored), _entries(pruning.whole if pruning else stored)
    card = render(
        "model_card.md",
        header=header.to_yaml(),
        name=source.name,
        model=stored,
        task=task_of(stored["task"]),
        result=result,
        settings=settings,
        is_noised=privacy.get("noise") or privacy.get("epsilon"),
        warnings=_warnings(run, result) if result else [],
        sent_before=sent_before,
        is_pooled=is_pooled,
        no_interval=result and why_no_interval(result),
        assessment_of=assessment_of,
        frozen=frozen,
        licence=licence,
        needs=needs,
        plain=plain,
        texts={key: (lists[key], before[key] - lists[key], what) for key, what in TEXT_LISTS.items() if before[key]},
        is_pruned=pruning is not None,
        unpruned_score=unpruned_score,
        calibration=calibration,
        explain=explain,
    )
    return card, needs


def _entries(stored: Mapping[str, Any]) -> dict[str, int]:
    """Of each list, in a second task's model and a bridge too. Those repeat the concepts, and a bridge the answers."""
    also, bridge = (stored.get(key) or {} for key in ("also", "bridge"))
    own = {key: len(stored.get(key) or bridge.get(key, ())) for key in TEXT_LISTS}
    return {key: count + len(also.get(key, ())) * (key != "concepts") for key, count in own.items()}


def _warnings(run: RunFolder, result: ClientResult) -> list[str]:
    """Earlier releases kept the images that sites have in common only in metrics.json, and named a file there."""
    try:
        of_all = json.loads(run.metrics.read_bytes()).get("warnings", ()) if run.metrics.exists() else ()
    except ValueError:
        raise FedaimError(f"{run.metrics}: is damaged. Give the run's command again to write it anew.") from None
    own = (warning for warning in of_all if re.match(rf"[\d,]+ of {re.escape(result.name)}'s ", warning))
    return list(dict.fromkeys([*result.warnings, *(re.sub(r"(?s), such as .*(?=\. Its )", "", text) for text in own)]))


def _public_name(name: str) -> str:
    """Without this machine's paths."""
    return Path(name).name if Path(name).is_absolute() else name.partition("@")[0]


def _licence(folder: Path) -> str | None:
    """As the frozen model's own card states it."""
    try:
        stated = (metadata_load(folder / "README.md") or {}).get("license")
    except (OSError, ValueError, YAMLError):
        return None
    return ", ".join(map(str, stated)) if isinstance(stated, list) else stated and str(stated)


def _needs(stored: Mapping[str, Any]) -> list[str]:
    needs = []
    if is_own_decoder(stored["decoder"]):
        needs.append(
            f"The code of the decoder {stored['decoder']} is not included. Install it, and name it in --decoder."
        )
    if stored["features"]["backbone"].startswith(IMPORTED):
        needs.append(
            "The model reads regions that another program computed. It can use only images whose regions have "
            "been imported with: fedaim data import-regions"
        )
    return needs
