"""How a task's samples are read. `fedaim.eval.task` adds how they are scored and shown."""

from typing import Any, ClassVar

from fedaim.data.annotations.cells import as_texts
from fedaim.data.samples import Sample
from fedaim.settings.base import Task
from fedaim.settings.catalog import definition_of


class Reading:
    asks: ClassVar[bool] = False  # a sample is a question about an image, and not all that is said of it
    column: ClassVar[str] = "caption"  # the key of `columns` that names its references
    headers: ClassVar[tuple[str, ...]] = ()  # that column's usual headers, if they are not those of captions
    text: ClassVar[str] = "caption"  # what `data check` counts

    def references(self, cell: Any) -> list[str]:
        """Of a row that has the column."""
        return as_texts(cell)

    def tidied(self, samples: list[Sample]) -> list[Sample]:
        """Once all the rows of some files are read."""
        return samples


def reading_of(task: Task) -> Reading:
    found: Reading = definition_of(task)
    return found
