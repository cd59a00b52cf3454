import os

import pytest
import torch

from fedaim.ssm_kernels import operators

if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"


@pytest.fixture(params=["cpu", "triton"])
def device(request, monkeypatch):
    """Where to put tensors to reach each fast back end. Without a GPU, Triton interprets CPU tensors."""
    if request.param == "cpu":
        return "cpu"
    pytest.importorskip("triton")
    if torch.cuda.is_available():
        return "cuda"
    monkeypatch.setitem(operators.BACK_ENDS, "cpu", operators.BACK_ENDS["cuda"])
    return "cpu"
