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
    assert len(sizes) == 2 and all(int(size) > 0 for size in sizes)
