"""`make test-gpu`: all that needs a GPU, in under eight minutes, with no network and no Flower."""

import argparse
import os
import sys
import tempfile
from importlib.util import find_spec
from pathlib import Path

from tests.gpu.steps import Step, run_steps

REHEARSAL_PATIENCE = 10


def plan(scratch, rehearse):
    """The limits add up to 460 seconds. Compiling Triton's kernels takes most of the first."""
    pytest = [sys.executable, "-m", "pytest", "-v", "-p", "no:cacheprovider", "-m", ""]
    workers = ["-n", str(min(8, os.cpu_count() // 2))] if find_spec("xdist") and not rehearse else []
    module = [sys.executable, "-m"]
    scan = ["--peers", "plain loop", *["mambapy"] * bool(find_spec("mambapy")), "mamba-ssm"]
    scan += ["--shape", "1", "8", "16"] * rehearse
    kernels = ["--confcutdir=tests/kernels", "tests/kernels/test_scan.py", "tests/kernels/test_convolution.py"]
    kernels += ["-k", "triton or same_bits"]
    steps = [
        Step("kernels", [*pytest, *workers, *kernels], 150),
        Step("training", [*pytest, *workers, "-rP", "--confcutdir=tests/gpu", "tests/gpu/against_cpu.py"], 120),
        Step("bench-scan", [*module, "benchmarks.scan", *scan], 70),
        Step("bench-data", [*module, "tests.gpu.generated", scratch, *(["--tiny"] * rehearse)], 30),
        Step("bench-captioner", [*module, "benchmarks.captioner", f"{scratch}/federation.toml"], 45),
        Step("bench-extraction", [*module, "benchmarks.extraction", f"{scratch}/site/images", f"{scratch}/siglip"], 45),
    ]
    return [step._replace(seconds=step.seconds * REHEARSAL_PATIENCE) if rehearse else step for step in steps]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=Path("gpu-results"))
    parser.add_argument("--rehearse", action="store_true", help="take the same steps on the CPU, to test them")
    options = parser.parse_args()
    os.environ |= {"FEDAIM_DEVICE": "cpu" if options.rehearse else "cuda", "HF_HUB_OFFLINE": "1"}
    import torch

    from fedaim.errors import FedaimError
    from fedaim.machine.devices import pick_device

    try:
        device = torch.cuda.get_device_name() if pick_device().type == "cuda" else "none: a rehearsal on the CPU"
    except FedaimError as error:
        sys.exit(f"Error: {error} To try the steps without a GPU: make test-gpu GPU_OPTIONS=--rehearse")
    with tempfile.TemporaryDirectory() as scratch:
        # An import of Flower then fails, here as on a machine that lacks it.
        Path(scratch, "flwr.py").write_text("raise ImportError('these steps must run without Flower')")
        paths = [scratch, *filter(None, [os.environ.get("PYTHONPATH")])]
        os.environ |= {"FEDAIM_CACHE": f"{scratch}/cache", "PYTHONPATH": os.pathsep.join(paths)}
        about = {"gpu": device, "torch": torch.__version__}
        sys.exit(0 if run_steps(plan(scratch, options.rehearse), options.out, about) else 1)


if __name__ == "__main__":
    main()
