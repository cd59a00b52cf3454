import os

import pytest
import torch

from fedaim.ssm_kernels import operators

# An architecture, such as 90. Triton's kernels are then compiled for it and emulated, not interpreted.
EMULATED = os.environ.get("EMULATE_SM")
if not torch.cuda.is_available() and not EMULATED:
    os.environ["TRITON_INTERPRET"] = "1"


@pytest.fixture(params=["cpu", "triton"])
def device(request, monkeypatch):
    """Where to put tensors to reach each fast back end. Without a GPU, Triton is given CPU tensors."""
    if request.param == "cpu":
        return "cpu"
    pytest.importorskip("triton")
    if EMULATED:
        from tests.kernels.emulated_gpu import emulate

        emulate(int(EMULATED))
    elif torch.cuda.is_available():
        return "cuda"
    monkeypatch.setitem(operators.BACK_ENDS, "cpu", operators.BACK_ENDS["cuda"])
    return "cpu"
