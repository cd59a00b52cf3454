"""Runs independent trainings side by side, each in a process of its own."""

import logging
import multiprocessing
import os
import signal
import threading
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ProcessPoolExecutor, as_completed
from concurrent.futures.process import BrokenProcessPool
from logging.handlers import QueueHandler, QueueListener
from multiprocessing.connection import Connection, wait
from typing import Any

import torch

from fedaim.algorithms import ALGORITHMS, Algorithm
from fedaim.errors import FedaimError
from fedaim.machine.devices import pick_device
from fedaim.machine.terminal import log
from fedaim.settings import catalog

USUAL_WORKERS = 4  # small models gain more from a process of their own than from more threads


def side_by_side(jobs: Sequence[Callable[[], object]], workers: int | None) -> None:
    """Sums depend on the number of threads, so a job gets as many however many `workers` there are."""
    cores = torch.get_num_threads()
    threads = max(1, cores // USUAL_WORKERS)
    workers = min(len(jobs), workers or (cores // threads if pick_device().type == "cpu" else 1))
    if workers > 1:
        return _in_processes(jobs, workers, threads)
    torch.set_num_threads(threads)
    try:
        for job in jobs:
            log.info("%s", job)
            job()
    finally:
        torch.set_num_threads(cores)


def _in_processes(jobs: Sequence[Callable[[], object]], workers: int, threads: int) -> None:
    context = multiprocessing.get_context("spawn")
    warnings = context.Queue()
    listener = QueueListener(warnings, log)  # type: ignore[arg-type]  # a logger handles records as a handler does
    # The workers end when this pipe closes: after a failure, or if this process is killed.
    lifeline, held = context.Pipe(duplex=False)
    setup = threads, warnings, lifeline, catalog.DECODERS, ALGORITHMS
    listener.start()
    with ProcessPoolExecutor(workers, context, _start_worker, setup) as pool:
        try:
            running = {pool.submit(_run, job): job for job in jobs}
            for count, future in enumerate(as_completed(running), 1):
                future.result()
                log.info("%s is done (%d of %d).", running[future], count, len(jobs))
        except BaseException as error:
            held.close()
            if isinstance(error, BrokenProcessPool):
                raise FedaimError(
                    "A training process was killed, most likely for lack of memory. Run again with a lower --jobs."
                ) from None
            raise
    listener.stop()


def _start_worker(
    threads: int,
    warnings: Any,
    lifeline: Connection,
    decoders: Mapping[str, catalog.Decoder],
    algorithms: Mapping[str, type[Algorithm]],
) -> None:
    def end_with_parent() -> None:
        wait([lifeline])
        os._exit(1)

    threading.Thread(target=end_with_parent, daemon=True).start()
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    torch.set_num_threads(threads)
    catalog.DECODERS.update(decoders)
    ALGORITHMS.update(algorithms)
    log.handlers, log.propagate = [QueueHandler(warnings)], False
    log.setLevel(logging.WARNING)


def _run(job: Callable[[], object]) -> None:
    try:
        job()
    except FedaimError as error:
        raise FedaimError(f"{job}: {error}") from None
