"""Memory readings (Linux), and a fresh process for each measurement."""

import json
import re
import subprocess
import sys
from pathlib import Path
from typing import Any


def resident_mb(peak: bool = False) -> float:
    kilobytes = re.findall(rf"{'VmHWM' if peak else 'VmRSS'}:\s*(\d+)", Path("/proc/self/status").read_text())
    return int(kilobytes[0]) * 1024 / 1e6


def reset_peak() -> None:
    Path("/proc/self/clear_refs").write_text("5")


def in_fresh_process(module: str, function: str, *arguments: Any, timeout: float | None = None) -> Any:
    """Arguments and the result pass as JSON."""
    call = f"import json, sys, {module} as m; print(json.dumps(m.{function}(*json.loads(sys.argv[1]))))"
    output = subprocess.check_output([sys.executable, "-c", call, json.dumps(arguments)], timeout=timeout)
    return json.loads(output.splitlines()[-1])
