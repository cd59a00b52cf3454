"""The scan and a 3-D Mamba-ND, forward plus backward, in turns with an earlier commit of this repository."""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tarfile
import tempfile
from pathlib import Path

ROOT = Path(__file__).parents[1]
AVX2 = {
    "NUMBA_CPU_NAME": "haswell",
    "NUMBA_CPU_FEATURES": "+avx,+avx2,+fma,+f16c,+bmi2,+sse4.2",
    "ATEN_CPU_CAPABILITY": "avx2",
}


class Worker:
    """One version of fedaim, in a process that waits while the other has its turn."""

    def __init__(self, code: Path, variables: dict[str, str]) -> None:
        command = [sys.executable, str(Path(__file__).with_name("turns.py"))]
        environment = {**os.environ, **variables, "PYTHONPATH": str(code), "OMP_WAIT_POLICY": "passive"}
        self.process = subprocess.Popen(command, -1, None, subprocess.PIPE, subprocess.PIPE, env=environment, text=True)

    def ask(self, what: str, *arguments: object) -> float:
        assert self.process.stdin and self.process.stdout
        print(json.dumps([what, arguments]), file=self.process.stdin, flush=True)
        return json.loads(self.process.stdout.readline())


def compare(title: str, workers: list[Worker], turns: int, *case: object) -> tuple[float, float]:
    """Returns this version's time and memory."""
    memory = [worker.ask("prepare", *case) for worker in workers]
    times = [[worker.ask("time") for worker in workers] for _ in range(turns)]
    (then, now), ratio = map(statistics.median, zip(*times, strict=True)), statistics.median(a / b for a, b in times)
    print(
        f"{title}: {then:.1f} > {now:.1f} ms, {ratio:.2f} x as fast; {memory[0]:.0f} > {memory[1]:.0f} MB", flush=True
    )
    return now, memory[1]


def unpack(commit: str, folder: str) -> None:
    archive = subprocess.Popen(["git", "-C", ROOT, "archive", commit, "fedaim"], stdout=subprocess.PIPE)
    with archive, tarfile.open(fileobj=archive.stdout, mode="r|") as files:
        files.extractall(folder, filter="data")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("commit")
    parser.add_argument("--avx2", action="store_true", help="use no wider vectors, even if the processor has them")
    parser.add_argument("--turns", type=int, default=31)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        unpack(options.commit, scratch)
        workers = [Worker(code, AVX2 if options.avx2 else {}) for code in (Path(scratch), ROOT)]
        now, _ = compare("Scan (8, 768, 784)", workers, options.turns, "scan", False)
        limit = workers[1].ask("limit")
        print(f"  arithmetic limit: {limit:.1f} ms, {limit / now:.0%} of this version's time")
        print("  error against float64: {:.2e} > {:.2e}".format(*(worker.ask("error") for worker in workers)))
        compare("The same, channels last", workers, options.turns, "scan", True)
        short = compare("MambaND (8, 8, 6, 6, 192)", workers, options.turns // 2, "encoder", 8)
        long = compare("Ten times the frames", workers, 3, "encoder", 80)
        print(f"  {long[0] / short[0]:.1f} times the time, {long[1] / short[1]:.1f} times the memory")
        for worker in workers:
            worker.process.communicate()


if __name__ == "__main__":
    main()
