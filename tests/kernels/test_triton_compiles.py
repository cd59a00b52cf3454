import os
import subprocess
import sys
from pathlib import Path

import pytest


@pytest.mark.parametrize("target", [("80", "fp16", "in-order"), ("90", "bf16", "along-an-axis")])
def test_both_kernels_compile_for_real_gpus(target):
    pytest.importorskip("triton")
    environment = {**os.environ, "TRITON_INTERPRET": "0"}
    script = Path(__file__).with_name("compile_triton.py")
    sizes = subprocess.check_output([sys.executable, script, *target], env=environment).split()
    assert len(sizes) == 4 and all(int(size) > 0 for size in sizes)


@pytest.mark.faults
def test_the_compiled_kernels_are_right_on_an_emulated_gpu():
    """A few of the scan's tests. `EMULATE_SM=90 pytest tests/kernels -k triton` runs them all."""
    pytest.importorskip("triton")
    environment = {**os.environ, "TRITON_INTERPRET": "0", "EMULATE_SM": "90"}
    chosen = "triton and (by_hand or shape3 or many_sequences or strided)"
    command = [sys.executable, "-m", "pytest", "-q", Path(__file__).with_name("test_scan.py"), "-k", chosen]
    run = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert run.returncode == 0 and "4 passed" in run.stdout, run.stdout
