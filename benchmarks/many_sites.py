"""Time and memory as more sites train in a round. Usage: python -m benchmarks.many_sites FILE

FILE has a `[partition]` table, and its features are cached.
"""

import sys
import tempfile
import time

import numpy as np

import fedaim
from benchmarks.measuring import in_fresh_process, resident_mb

ROUNDS = 3


def measure(file: str, sites: int, fraction: float) -> tuple[float, float]:
    overrides, stamps = {"partition.sites": sites, "strategy.fraction": fraction}, []

    def stamp(number: int, _: object) -> None:
        stamps.append(time.process_time())
        if number > ROUNDS:
            raise InterruptedError

    with tempfile.TemporaryDirectory() as out:
        try:
            fedaim.run(file, out, overrides=overrides, on_round=stamp)
        except InterruptedError:
            return float(np.median(np.diff(stamps))), resident_mb(peak=True)
    raise ValueError(f"{file}: give it more than {ROUNDS} rounds.")


if __name__ == "__main__":
    for sites, fraction in ((100, 0.05), (100, 0.1), (100, 0.2), (200, 0.05)):
        seconds, peak = in_fresh_process("benchmarks.many_sites", "measure", sys.argv[1], sites, fraction)
        print(f"{sites * fraction:.0f} of {sites} sites: {seconds:.1f} CPU-seconds a round, {peak:.0f} MB", flush=True)
