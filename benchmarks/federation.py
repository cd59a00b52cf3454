"""What federating costs: `python -m benchmarks.federation overhead FILE | deployed | memory | clients`."""

import logging
import os
import signal
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np

import fedaim.transport
from benchmarks.measuring import in_fresh_process, resident_mb
from fedaim.clients.site import Site
from fedaim.data.demo import write_demo
from fedaim.data.federation import load_datasets
from fedaim.features.extraction import Features
from fedaim.federation import protocol
from fedaim.launch.deploy.kits import open_kit
from fedaim.launch.deploy.provisioning import provision
from fedaim.settings.file import load_agreement, load_federation
from fedaim.settings.schema import Agreement
from fedaim.storage.run_folder import RunFolder
from fedaim.training.trainer import Trainer

# The default model, with next to no training, so that what is left is the cost of federating.
IDLE = {"meteor": False, "model.width": 192, "model.ffn": 192, "training.steps": 1, "training.batch_size": 1}
STOCK_APP = """
import time
import numpy as np
from flwr.app import ArrayRecord, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp
from flwr.serverapp import ServerApp
from flwr.serverapp.strategy import FedAvg

server, client = ServerApp(), ClientApp()

@client.train()
def train(message, context):
    received = message.content["arrays"].to_numpy_ndarrays()
    arrays = [array + np.random.rand(*array.shape).astype("f4") for array in received]
    content = RecordDict({{"arrays": ArrayRecord(arrays), "metrics": MetricRecord({{"num-examples": 1}})}})
    return Message(content, reply_to=message)

@server.main()
def main(grid, context):
    def stamp(number, arrays):
        with open({stamps!r}, "a") as file:
            print(time.time(), file=file)

    weights = ArrayRecord([np.random.rand(*shape).astype("f4") for shape in {shapes!r}])
    FedAvg(fraction_evaluate=0).start(grid, weights, num_rounds={rounds}, evaluate_fn=stamp)
"""


@contextmanager
def after_each_round(call: Callable[[], object]) -> Iterator[None]:
    handler = logging.Handler()
    handler.emit = lambda record: record.getMessage().startswith("Round") and call()
    logging.getLogger("fedaim").addHandler(handler)
    logging.getLogger("fedaim").setLevel(logging.INFO)
    yield
    logging.getLogger("fedaim").removeHandler(handler)


def overhead(folder: Path, file: str) -> None:
    """Federated rounds take turns with the same steps in a plain loop, so both meet the same machine."""
    overrides = {"rounds": 5, "training.validate_every": 99, "meteor": False}
    federation = load_federation(Path(file), overrides)
    datasets, features = load_datasets(federation), Features(federation.features)
    sites = [Site(federation, m, datasets[m.name], features, RunFolder(folder / "plain")) for m in federation.clients]
    trainers: list[Trainer] = [site.trainer for site in sites]
    stamps: list[tuple[float, float]] = []

    def plain_round() -> None:
        started = time.perf_counter()
        if len(stamps) == overrides["rounds"] - 2:  # the last round would validate
            stamps.append((started, started))
            raise KeyboardInterrupt
        for trainer in trainers:
            trainer.run_round(len(stamps) + 2)
        stamps.append((started, time.perf_counter()))

    with after_each_round(plain_round), suppress(KeyboardInterrupt):
        fedaim.run(file, folder / "run", overrides=overrides)
    plain = statistics.mean(end - start for start, end in stamps[:-1])
    federated = statistics.mean(after[0] - before[1] for before, after in pairwise(stamps))
    print(f"a round: plain loop {plain:.2f} s, federated {federated:.2f} s, {federated / plain - 1:+.1%}")


def memory(folder: Path) -> None:
    readings: list[float] = []
    with after_each_round(lambda: readings.append(resident_mb())):
        fedaim.run(write_demo(folder, scene_count=30), folder / "run", overrides={**IDLE, "rounds": 200})
    for start in range(0, 200, 50):
        part = readings[start : start + 50]
        print(f"rounds {start + 1}-{start + 50}: median {statistics.median(part):.0f} MB, most {max(part):.0f} MB")


def serve_echoes(folder: str, count: int) -> tuple[float, float, float]:
    """The real ServerApp, with stand-in sites that answer at once; each reply is a fresh copy of the bytes."""
    from flwr.app import Array, ArrayRecord, Message, MetricRecord, RecordDict

    from fedaim.transport.local_grid import LocalGrid
    from fedaim.transport.server_app import build_server_app

    hello = {"feature_width": 768, "grid": 6, "concepts": 894, "zero_shot": 1, "backbone": 0, "images": 100}

    def site(message: Message, context: Any) -> Message:
        arrays = {name: Array(np.zeros(array.shape, "f4")) for name, array in message.content["arrays"].items()}
        numbers = hello if message.metadata.message_type == protocol.HELLO else {}
        return Message(RecordDict({"arrays": ArrayRecord(arrays), "numbers": MetricRecord(numbers)}), reply_to=message)

    members = [{"name": f"s{i}", "task": "vqa"} for i in range(count)]
    plan = Agreement(topology="hfl", rounds=6, privacy={"secure_aggregation": False}, clients=members)
    grid, stamps, before = LocalGrid({member.name: site for member in plan.clients}), [], resident_mb()
    with after_each_round(lambda: stamps.append(time.perf_counter())):
        grid.serve(build_server_app(plan, grid.nodes, Path(folder, "server")))
    return statistics.median(np.diff(stamps)), before, resident_mb(peak=True)


def clients(folder: Path) -> None:
    for count in (10, 100):
        seconds, before, peak = in_fresh_process("benchmarks.federation", "serve_echoes", f"{folder}/{count}", count)
        print(f"{count} clients: {seconds:.2f} s a round, {peak:.0f} MB at the peak, {before:.0f} MB before the run")


@contextmanager
def started(command: list[Any], **options: Any) -> Iterator[subprocess.Popen]:
    options = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL, **options}
    with subprocess.Popen(list(map(str, command)), process_group=0, text=True, **options) as process:
        try:
            yield process
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)


def deployed(folder: Path) -> None:
    """Two sites over TLS on loopback; the stock app sends tensors of the same shapes, and trains nothing."""
    from safetensors.numpy import load_file

    from benchmarks import stock_flower

    rounds, file = 5, write_demo(folder, dict.fromkeys("ab", "vqa"), scene_count=30)
    agreement = load_agreement(file, {**IDLE, "rounds": rounds, "topology": "hfl"})
    server_kit, *site_kits = provision(agreement, f"127.0.0.1:{stock_flower.free_port()}", folder / "kits")
    with ExitStack() as stack:
        fedaim_command = [sys.executable, "-m", "fedaim"]
        server = started([*fedaim_command, "server", server_kit, "--out", folder / "out"], stderr=subprocess.PIPE)
        log = stack.enter_context(server).stderr
        for kit in site_kits:
            places = "--data", folder / kit.name / "site.toml", "--out", folder / "sites" / kit.name
            stack.enter_context(started([*fedaim_command, "client", kit, *places]))
        ours = np.diff([time.perf_counter() for line in log if line.startswith("Round")])
    weights = load_file(folder / "out/server/aimnet.safetensors").values()

    kit, stamps = open_kit(server_kit, for_server=True), folder / "stamps"
    environment = stock_flower.environment(folder / "flwr")
    with ExitStack() as stack:
        stack.enter_context(started(stock_flower.superlink_command(kit), env=environment))
        source = STOCK_APP.format(stamps=str(stamps), shapes=[array.shape for array in weights], rounds=rounds)
        stock_flower.start_app(kit, source)
        for site in site_kits:
            stack.enter_context(started(stock_flower.supernode_command(open_kit(site, False)), env=environment))
        deadline = time.monotonic() + 600
        while not (stamps.exists() and stamps.read_text().count("\n") > rounds):
            if time.monotonic() > deadline:
                raise TimeoutError("The stock Flower app did not finish.")
            time.sleep(0.5)
    theirs = np.diff(np.loadtxt(stamps)[1:])
    size = sum(array.nbytes for array in weights) / 1e6
    print(f"a round, {size:.1f} MB each way: fedaim {np.median(ours):.1f} s, stock Flower {np.median(theirs):.1f} s")


if __name__ == "__main__":
    benchmarks = {function.__name__: function for function in (overhead, deployed, memory, clients)}
    if sys.argv[1:2] not in [[name] for name in benchmarks]:
        sys.exit(__doc__)
    with tempfile.TemporaryDirectory() as scratch:
        benchmarks[sys.argv[1]](Path(scratch), *sys.argv[2:])
