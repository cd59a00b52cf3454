"""What images that sites have in common mean for a federation."""

from collections.abc import Sequence
from dataclasses import dataclass

from fedaim.errors import FedaimError
from fedaim.settings.base import Split
from fedaim.settings.schema import Agreement


@dataclass(frozen=True)
class Overlap:
    """Some of `holder`'s images of one split are among `trainer`'s training images."""

    trainer: str
    holder: str
    split: Split
    images: int
    split_size: int
    example: str = ""

    @property
    def spoils_scores(self) -> bool:
        return self.split != "train"

    def __str__(self) -> str:
        sentence = (
            f"{self.images:,} of {self.holder}'s {self.split_size:,} {self.split} images "
            f"({self.images / self.split_size:.0%}) are among {self.trainer}'s training images"
        )
        if not self.spoils_scores:
            return f"{sentence}."
        example = f", such as {self.example}" if self.example else ""
        return f"{sentence}{example}. Its {self.split} scores may be too high."


def check_topology(agreement: Agreement, overlaps: Sequence[Overlap]) -> None:
    tasks = {client.name: client.task for client in agreement.clients}
    across_tasks = any(o.split == "train" and tasks[o.trainer] != tasks[o.holder] for o in overlaps)
    if agreement.topology == "vfl" and not across_tasks:
        raise FedaimError(
            'topology "vfl" is for the same images under different tasks, and no training image '
            'is common to the tasks. Use "ftl", or check the clients\' images and splits.'
        )
