"""Starts the real commands as processes on loopback, and ends only those."""

import json
import os
import signal
import subprocess
import sys
import time
from contextlib import suppress

from benchmarks.stock_flower import free_port
from fedaim.launch.deploy.provisioning import provision
from fedaim.settings.file import load_agreement
from tests.support import TINY

SITES = ("site-a", "site-b", "site-c")


def wait_until(condition, what, seconds=240):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, f"gave up waiting for {what() if callable(what) else what}"
        time.sleep(0.05)


class Processes:
    def __init__(self, folder):
        self.folder, self.running = folder, {}
        folder.mkdir()

    def start(self, name, *command, **options):
        # A shell that runs the tests in the background would leave Ctrl-C ignored.
        options["preexec_fn"] = lambda: signal.signal(signal.SIGINT, signal.SIG_DFL)
        with (self.folder / f"{name}.log").open("ab") as log:
            self.running[name] = subprocess.Popen(
                list(map(str, command)), stdout=log, stderr=log, process_group=0, **options
            )

    def log(self, name):
        return (self.folder / f"{name}.log").read_text()

    def all_logs(self):
        return "".join(f"\n--- {name}\n{self.log(name)}" for name in self.running)

    def wait_for(self, name, text, times=1):
        def is_there():
            has_ended = self.running[name].poll() is not None
            assert self.log(name).count(text) >= times or not has_ended, self.all_logs()
            return self.log(name).count(text) >= times

        wait_until(is_there, lambda: f"'{text}' from {name}{self.all_logs()}")

    def exit_code(self, name):
        wait_until(lambda: self.running[name].poll() is not None, lambda: f"the end of {name}{self.all_logs()}")
        return self.running[name].returncode

    def all_succeed(self):
        for name in self.running:
            assert self.exit_code(name) == 0, self.all_logs()
        assert "Traceback" not in self.all_logs()

    def kill(self, name):
        with suppress(ProcessLookupError):
            os.killpg(self.running[name].pid, signal.SIGKILL)
        self.running[name].wait()

    def stop_all(self):
        for name in self.running:
            self.kill(name)


class Deployment:
    def __init__(self, processes, file, folder, overrides=None, address=None):
        self.processes, self.file, self.folder = processes, file, folder
        self.address = address or f"127.0.0.1:{free_port()}"
        provision(load_agreement(file, {**TINY, **(overrides or {})}), self.address, folder / "kits")

    def kit(self, name):
        return self.folder / "kits" / ("server" if name == "server" else f"sites/{name}")

    def arguments(self, name):
        role = ["server"] if name == "server" else ["client", "--data", self.file.parent / name / "site.toml"]
        return [*role, self.kit(name), "--out", self.folder / name]

    def start(self, *names, flags=(), prefix=()):
        for name in names:
            self.processes.start(name, *prefix, sys.executable, "-m", "fedaim", *self.arguments(name), *flags)

    def metrics(self, name):
        return json.loads((self.folder / name / "metrics.json").read_text())["clients"]


def deploy_pair(file, folder, overrides, module="fedaim"):
    """Runs the server and the sites a and b to their end, and returns the server's run folder."""
    processes = Processes(folder / "logs")
    deployment = Deployment(processes, file, folder, overrides)
    try:
        for name in ("server", "a", "b"):
            processes.start(name, sys.executable, "-m", module, *deployment.arguments(name))
        processes.all_succeed()
    finally:
        processes.stop_all()
    return folder / "server"
