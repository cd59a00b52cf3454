"""The device, the memory, the home folder and the compiler that a machine may lack."""

import os
import subprocess
import sys
import warnings

import pytest
import torch

from fedaim import FedaimError
from fedaim.machine import devices, recurrent
from fedaim.machine.caches import house_libraries
from fedaim.ssm_kernels import interface
from fedaim.ssm_kernels.triton_scan.requirements import what_triton_lacks
from tests.support import TINY, as_flags

LIBRARIES = ("HF_HOME", "TORCH_HOME", "NUMBA_CACHE_DIR", "TRITON_HOME")


@pytest.fixture
def pick(monkeypatch):
    def with_gpus(name, count, fault=None):
        def compute(device):
            if fault:
                raise RuntimeError(fault)

        monkeypatch.setenv("FEDAIM_DEVICE", name)
        monkeypatch.setattr(torch.cuda, "device_count", lambda: count)
        monkeypatch.setattr(devices, "_compute_on", compute)
        devices._device_named.cache_clear()
        return str(devices.pick_device())

    yield with_gpus
    devices._device_named.cache_clear()


@pytest.mark.parametrize(
    ("name", "gpus", "device"), [("", 0, "cpu"), ("auto", 1, "cuda"), ("CPU", 1, "cpu"), ("cuda:1", 2, "cuda:1")]
)
def test_the_variable_chooses_the_device(pick, name, gpus, device):
    assert pick(name, gpus) == device


@pytest.mark.parametrize(("name", "words"), [("gpu", "not a device"), ("cuda:1", "finds 1 GPU")])
def test_a_device_that_is_not_there_is_refused(pick, name, words):
    with pytest.raises(FedaimError, match=f"FEDAIM_DEVICE.*{words}"):
        pick(name, 1)


def test_a_gpu_that_torch_has_no_code_for_is_noticed(pick, caplog):
    fault = "CUDA error: no kernel image is available for execution on the device\nSearch for..."
    assert pick("auto", 1, fault) == "cpu" and "no kernel image" in caplog.text
    with pytest.raises(FedaimError, match="no kernel image"):
        pick("cuda", 1, fault)


@pytest.mark.parametrize("layer", [recurrent.GRU, recurrent.LSTM])
def test_recurrent_layers_stay_in_float32_under_autocast(layer):
    device = devices.pick_device()
    network, words = layer(8, 8).to(device), torch.randn(5, 2, 8, device=device).bfloat16()
    expected, state = network(words.float())
    with torch.autocast(device.type, torch.bfloat16):
        assert torch.equal(network(words)[0], expected)
        assert network(words, state)[0].dtype == torch.float32


def no_gpu_memory():
    raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB.")


@pytest.mark.parametrize(
    ("allocate", "words"),
    [
        (lambda: torch.empty(2**60, dtype=torch.uint8), "out of memory. Lower training.batch_size"),
        (lambda: bytearray(2**60), "out of memory. Lower training.batch_size"),
        (no_gpu_memory, "the GPU is out of memory"),
    ],
)
def test_running_out_of_memory_in_training_is_one_line(cli, federation, tmp_path, monkeypatch, allocate, words):
    monkeypatch.setattr(torch.Tensor, "backward", lambda *_, **__: allocate())
    error = cli("run", federation, "--out", tmp_path, *as_flags(TINY)).error
    assert error.startswith(words) and error.count("\n") == 1


@pytest.fixture
def homeless(tmp_path, monkeypatch):
    """A file stands where the home folder should be: not even root can write into that."""
    (tmp_path / "home").touch()
    unset = ("FEDAIM_CACHE", "XDG_CACHE_HOME", *LIBRARIES)
    environment = {name: value for name, value in os.environ.items() if name not in unset}
    monkeypatch.setattr(os, "environ", {**environment, "HOME": str(tmp_path / "home")})


def test_an_unwritable_home_folder_names_the_variable(cli, federation, tmp_path, homeless):
    error = cli("run", federation, "--out", tmp_path / "run", *as_flags(TINY)).error
    assert str(tmp_path / "home") in error and "Set FEDAIM_CACHE" in error and error.count("\n") == 1


def test_that_one_variable_also_houses_the_libraries_caches(tmp_path, homeless):
    os.environ |= {"FEDAIM_CACHE": str(tmp_path / "cache"), "TORCH_HOME": "chosen"}
    code = (
        "import sys; from fedaim.cli.main import house_libraries; house_libraries()\n"
        "import huggingface_hub.constants as hub, numba; print(hub.HF_HUB_CACHE, numba.config.CACHE_DIR)"
    )
    folders = subprocess.check_output([sys.executable, "-c", code], env=os.environ, text=True).split()
    assert folders == [str(tmp_path / "cache/huggingface/hub"), str(tmp_path / "cache/numba")]
    house_libraries()
    assert os.environ["TORCH_HOME"] == "chosen"


def test_a_home_folder_that_can_be_written_keeps_the_libraries_caches(tmp_path, homeless):
    os.environ["HOME"] = str(tmp_path)
    house_libraries()
    assert not os.environ.keys() & set(LIBRARIES)


def test_without_a_c_compiler_the_scan_says_so_and_takes_the_plain_loop(tmp_path, monkeypatch):
    pytest.importorskip("triton")
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.delenv("CC", raising=False)
    monkeypatch.setattr(interface, "_TRITON_LACKS", what_triton_lacks())
    with pytest.warns(UserWarning, match="Install a C compiler"):
        assert not interface.has_kernel(torch.device("cuda"))
    with warnings.catch_warnings(action="error"):
        assert interface.has_kernel(torch.device("cpu"))
