"""The CPU time of `fedaim run`, beside that of an earlier commit. Features and word vectors must be cached for both."""

import argparse
import os
import resource
import subprocess
import sys
import tempfile
from pathlib import Path

from benchmarks.against_commit import ROOT, unpack


def cpu_seconds(code: Path, file: Path, out: Path) -> float:
    before = resource.getrusage(resource.RUSAGE_CHILDREN)
    command = [sys.executable, "-m", "fedaim", "run", str(file), "--out", str(out)]
    environment = {**os.environ, "PYTHONPATH": str(code), "OMP_NUM_THREADS": "1"}
    subprocess.run(command, cwd=code, env=environment, check=True, capture_output=True)
    after = resource.getrusage(resource.RUSAGE_CHILDREN)
    return after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("commit")
    parser.add_argument("file", type=Path)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        unpack(options.commit, scratch)
        then, now = (
            cpu_seconds(code, options.file.resolve(), Path(scratch, name))
            for name, code in (("then", Path(scratch)), ("now", ROOT))
        )
    print(f"{options.commit}: {then:.0f} s, this checkout: {now:.0f} s, {now / then:.0%} of it")


if __name__ == "__main__":
    main()
