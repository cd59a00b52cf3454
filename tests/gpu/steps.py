"""Runs commands in turn, each under its own time limit, and writes every result as it comes."""

import os
import signal
import subprocess
import time
from contextlib import suppress
from typing import NamedTuple

from fedaim.storage.files import write_json


class Step(NamedTuple):
    name: str
    command: list[str]
    seconds: float


def run_steps(steps, out, about):
    """A step that fails or overruns does not stop the next. True if all passed."""
    results = {step.name: {"result": "not run"} for step in steps}
    write_json(out / "results.json", {**about, "steps": results})
    for step in steps:
        started, log = time.monotonic(), out / f"{step.name}.log"
        result = _run(step, log)
        results[step.name] = {"result": result, "seconds": round(time.monotonic() - started)}
        write_json(out / "results.json", {**about, "steps": results})
        print(f"{step.name}: {result} after {results[step.name]['seconds']} s ({log})", flush=True)
    return all(entry["result"] == "passed" for entry in results.values())


def _run(step, log):
    with log.open("wb") as output:
        environment = {**os.environ, "PYTHONUNBUFFERED": "1"}
        process = subprocess.Popen(step.command, stdout=output, stderr=output, env=environment, process_group=0)
    try:
        return "passed" if process.wait(step.seconds) == 0 else "failed"
    except subprocess.TimeoutExpired:
        return "out of time"
    finally:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()
