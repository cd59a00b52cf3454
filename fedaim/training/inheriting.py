"""Starts a site's model from its model in an earlier run, whose words and answers may have been other ones."""

import torch

from fedaim.errors import FedaimError
from fedaim.federation.parts import CONCEPT_MAP, Part, Parts
from fedaim.models.families import family_of
from fedaim.models.seam import LocalModel
from fedaim.storage.origin import SiteOrigin
from fedaim.training.learner import Learner


def kept_in_first_round(learner: Learner, origin: SiteOrigin, parts: Parts) -> set[str]:
    """Weights that the site has trained and the server lacks. They reach the server within its first update."""
    site = learner.member.name
    new = [part for part in _newly_shared(site, origin, parts) if not _gives_way(part)]
    is_inherited = origin.decoder == learner.member.decoder
    return {name for name in learner.model.shareable() if is_inherited and parts.of(site, name) in new}


def _newly_shared(site: str, origin: SiteOrigin, parts: Parts) -> list[Part]:
    return [part for part in parts if site in part.trainers and part.name not in origin.shared_parts]


def _gives_way(part: Part) -> bool:
    """Decoders that were trained apart cannot be averaged."""
    return part.starts_at_site and len(part.trainers) > 1


def inherit(learner: Learner, origin: SiteOrigin, parts: Parts) -> list[str]:
    """Returns notes for the report."""
    member, model = learner.member, learner.model
    if origin.backbone not in (None, learner.features.cache.extractor.key):
        raise FedaimError(
            f"{member.name}: the weights of {learner.features.settings.backbone} have changed since the run in "
            "--from. Put the earlier ones back."
        )
    if origin.decoder != member.decoder:
        return [f"{member.name} had the decoder {origin.decoder}, so its {member.decoder} starts untrained."]
    replaced = filter(_gives_way, _newly_shared(member.name, origin, parts))
    notes = [f"{member.name}'s own {part.name} gives way to the shared one." for part in replaced]
    if origin.description is None:
        return notes + _without_its_words(learner, origin)
    earlier = family_of(member.entry).rebuild(origin.description, f"{member.name}'s earlier model")
    earlier.load_weights(origin.weights)
    if afresh := _copy_weights(earlier, model):
        notes.append(f"{member.name}: {', '.join(afresh)} had another shape in the earlier run, and start untrained.")
    return notes


def _without_its_words(learner: Learner, origin: SiteOrigin) -> list[str]:
    """An unfinished run of release 0.1 stored none. Its rows for words are of use only if the data is the same."""
    model, untrained = learner.model, learner.model.weights()
    fitting = {name for name, a in origin.weights.items() if name in untrained and a.shape == untrained[name].shape}
    rows = {name for name in model.row_names().keys() & untrained.keys() if not name.startswith("home_")}
    if origin.data == learner.dataset.content_id() and rows <= fitting:
        model.load_weights(untrained | origin.weights)
        return []
    model.load_weights(untrained | {name: origin.weights[name] for name in fitting - rows})
    return [f"{learner.member.name}: the earlier run did not store its words, so their weights start untrained."]


@torch.no_grad()
def _copy_weights(earlier: LocalModel, model: LocalModel) -> list[str]:
    """Rows go by what they stand for; new ones keep their start. Returns what could not be copied."""
    old, old_rows, rows = {**earlier.trainable(), **earlier.statistics()}, earlier.row_names(), model.row_names()
    afresh = []
    for name, tensor in {**model.trainable(), **model.statistics()}.items():
        if name in rows and name in old_rows and old[name].shape[1:] == tensor.shape[1:]:
            same = {word: place for place, word in enumerate(old_rows[name])}
            alike = {word.casefold(): place for word, place in same.items()}
            found = (same.get(word, alike.get(word.casefold())) for word in rows[name])
            kept = {row: place for row, place in enumerate(found) if place is not None}
            tensor[list(kept)] = old[name][list(kept.values())].to(tensor.device)
        elif name in old and old[name].shape == tensor.shape:
            tensor.copy_(old[name])
        elif name in old or not (name in rows or CONCEPT_MAP in name or "home_" in name):  # else it is all new
            afresh.append(name)
    return afresh
