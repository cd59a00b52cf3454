"""Parts that releases 0.1 and 0.2 shared. An audit of their runs must still explain what left."""

from collections.abc import Collection, Iterator

from fedaim.federation.parts import Part, Parts
from fedaim.settings.schema import Agreement


def parts_of_run(agreement: Agreement, retired: Collection[str]) -> Parts:
    """`retired` is as `RunFolder.retired` gives it."""
    return Parts(agreement, _retired_parts(agreement, retired), "privacy.send_lone_parts" in retired)


def _retired_parts(agreement: Agreement, retired: Collection[str]) -> Iterator[Part]:
    members = [member for member in agreement.clients if member.on_aimnet]
    everyone = frozenset(member.name for member in members)
    for task in dict.fromkeys(member.task for member in members):
        team = frozenset(member.name for member in members if member.task == task)
        if "model.adapter" in retired:
            reveals = "Which words of the public concept list the site's texts use, and roughly how much."
            yield Part("concept adapter", task, ("adapter.",), team, team, reveals)
        if "model.predictor" in retired and agreement.model.uses_concepts and task == "captioning":
            reveals = "Which listed concepts occur together in the site's captions, and for what kinds of image."
            yield Part("concept predictor", task, ("predictor.",), team, everyone, reveals)
