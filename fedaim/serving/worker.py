"""The one thread that runs the model. Requests that arrive while it is busy go through together."""

import asyncio
import base64
import io
from collections import deque
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field
from itertools import count
from typing import Any

from fedaim.data.containers.stored import Stored
from fedaim.data.images.checks import warnings_for
from fedaim.data.images.pictures import as_source
from fedaim.errors import FedaimError
from fedaim.inference.model import Model, results
from fedaim.inference.result import Result
from fedaim.models.families import forget_questions

LOOK_SIDE = 768  # pixels
REMEMBERED_BATCHES = 100  # for so long, a question that comes again is not encoded again
Row = dict[str, Any]


@dataclass
class Job:
    sample: Stored
    question: str  # empty for a caption
    top: int = 3
    wants_look: bool = False
    outcome: Future[Row] = field(default_factory=Future)


class Worker:
    def __init__(self, model: Model) -> None:
        self.model = model
        self._waiting: deque[Job] = deque()
        self._batches = count(1)
        self._thread = ThreadPoolExecutor(1, "fedaim-model")

    async def do(self, job: Job) -> Row:
        self._waiting.append(job)
        self._thread.submit(self._next_batch)
        return await asyncio.wrap_future(job.outcome)

    def _next_batch(self) -> None:
        """It runs once for each job, and finds nothing to do if an earlier batch took that job along."""
        jobs: list[Job] = []
        while self._waiting and len(jobs) < self.model._backbone.batch_size:
            # A language model's search is as wide as `top`, so another job's could change its answer.
            if jobs and self._waiting[0].top != jobs[0].top:
                break
            if (job := self._waiting.popleft()).outcome.set_running_or_notify_cancel():
                jobs.append(job)
        if jobs:
            self._finish(jobs)
            if next(self._batches) % REMEMBERED_BATCHES == 0:
                forget_questions()

    def _finish(self, jobs: Sequence[Job]) -> None:
        try:
            rows = self._rows(jobs)
        except Exception as error:
            if len(jobs) == 1:
                # Without its traceback, which would keep the upload in memory.
                return jobs[0].outcome.set_exception(
                    FedaimError(str(error)) if isinstance(error, FedaimError) else error
                )
            for job in jobs:  # one caller's broken file must not fail the others
                self._finish([job])
            return
        for job, row in zip(jobs, rows, strict=True):
            job.outcome.set_result(row)

    def _rows(self, jobs: Sequence[Job]) -> list[Row]:
        sources = [as_source(job.sample, self.model._view) for job in jobs]
        found, rows = results(self.model, sources, [[job.question] for job in jobs], jobs[0].top), []
        for job, source, result in zip(jobs, sources, found, strict=True):
            row = result.as_json() | {"warnings": warnings_for([(source.name, source.remarks)])}
            try:
                row["look"] = _look(result) if job.wants_look else None
            except FedaimError as error:
                row["warnings"].append(str(error))
            rows.append(row)
        return rows


def _look(result: Result) -> str:
    picture, content = result.look(), io.BytesIO()
    picture.thumbnail((LOOK_SIDE, LOOK_SIDE))
    picture.save(content, "JPEG", quality=90)
    return "data:image/jpeg;base64," + base64.b64encode(content.getvalue()).decode()
