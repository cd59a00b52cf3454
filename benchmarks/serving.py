"""Throughput of `fedaim serve` beside `fedaim ask` on a folder, and what overload does to it (Linux).

python -m benchmarks.serving MODEL IMAGES [--count 48] [--turns 2] [--waves 4]
"""

import argparse
import base64
import json
import os
import re
import shutil
import subprocess
import sys
import time
from collections import Counter
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

import httpx
import psutil

QUESTION, CALLERS, MEGABYTES = "What modality is shown?", 8, 32
# The command's own function, in a process that has started and loaded its libraries, as a server has.
ASKER = """
import contextlib, io, sys
from pathlib import Path
from fedaim.cli import models
loaded = models.load_model(sys.argv[1])
models.load_model = lambda *_, **__: loaded
for folder in sys.stdin:
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        models.ask(Path(sys.argv[1]), Path(folder.strip()), [sys.argv[2]], as_json=True)
    print(printed.getvalue(), end="", flush=True)
"""


@contextmanager
def started(*arguments: str) -> Iterator[subprocess.Popen[str]]:
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "env": os.environ | {"FEDAIM_TOKEN": ""}}
    with subprocess.Popen([sys.executable, *arguments], text=True, **pipes) as process:
        try:
            yield process
        finally:
            process.terminate()


def timed(process: subprocess.Popen[str], work: Callable[[], list[str]], totals: Counter[str]) -> list[str]:
    watched = psutil.Process(process.pid)
    cpu, wall = sum(watched.cpu_times()[:2]), time.perf_counter()
    answers = work()
    totals.update(cpu=sum(watched.cpu_times()[:2]) - cpu, wall=time.perf_counter() - wall, images=len(answers))
    return answers


def chat(web: httpx.Client, content: bytes, question: str = QUESTION) -> httpx.Response:
    image = {"type": "image_url", "image_url": {"url": f"data:image/jpeg;base64,{base64.b64encode(content).decode()}"}}
    message = {"role": "user", "content": [{"type": "text", "text": question}, image]}
    return web.post("/v1/chat/completions", json={"messages": [message]})


def overload(web: httpx.Client, server: psutil.Process, images: list[bytes], waves: int) -> None:
    """In a wave each caller sends one request. One in ten is cut short, one is noise, and one is too large."""
    too_large, noise = bytes((MEGABYTES + 1) * 10**6), os.urandom(2 * 10**6)

    def call(number: int) -> str:
        image = images[number % len(images)]
        kind, content = {0: ("cut", image[:300]), 3: ("noise", noise), 6: ("large", too_large)}.get(
            number % 10, ("sound", image)
        )
        question = f"What is shown in scan {number}?"
        try:
            if number % 4 == 1:
                reply = chat(web, content, question)
            else:
                reply = web.post("/ask", files={"image": content}, data={"question": question})
        except httpx.HTTPError as error:
            return f"{kind}: no reply ({error!r})"
        assert reply.is_success or reply.json()["error"]["message"]
        return f"{kind} {reply.status_code}"

    callers = 10 * CALLERS
    with ThreadPoolExecutor(callers) as pool:
        for wave in range(waves):
            seen = Counter(pool.map(call, range(wave * callers, (wave + 1) * callers)))
            peak = int(re.findall(r"VmHWM:\s*(\d+)", Path(f"/proc/{server.pid}/status").read_text())[0]) * 1024
            memory = f"{server.memory_info().rss / 1e6:.0f} MB, peak {peak / 1e6:.0f} MB"
            print(f"wave {wave + 1}: {memory}; {dict(sorted(seen.items()))}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("images", type=Path)
    for name, default in (("count", 48), ("turns", 2), ("waves", 4)):
        parser.add_argument(f"--{name}", type=int, default=default)
    options = parser.parse_args()
    files = sorted(options.images.iterdir())[: options.count]
    images = [file.read_bytes() for file in files]
    with (
        TemporaryDirectory() as scratch,
        started("-c", ASKER, options.model, QUESTION) as asker,
        started("-m", "fedaim", "serve", options.model, "--port", "0", "--max-mb", str(MEGABYTES)) as server,
        ThreadPoolExecutor(CALLERS) as callers,
    ):
        address, fresh = server.stdout.readline().split()[2], httpx.Limits(max_keepalive_connections=0)
        web = httpx.Client(base_url=address, timeout=600, trust_env=False, limits=fresh)

        def ask(folder: Path) -> list[str]:
            print(folder, file=asker.stdin, flush=True)
            return [row["answer"] for row in json.loads(asker.stdout.readline())]

        def serve(contents: list[bytes]) -> list[str]:
            return list(callers.map(lambda content: chat(web, content).json()["fedaim"]["answer"], contents))

        few, every = Path(scratch, "few"), Path(scratch, "all")
        for folder, some in ((few, files[:4]), (every, files)):
            folder.mkdir()
            for file in some:
                shutil.copy(file, folder)
        ask(few), serve(images[:4])
        of_ask, of_serve = Counter[str](), Counter[str]()
        for _ in range(options.turns):
            expected = timed(asker, lambda: ask(every), of_ask)
            assert timed(server, lambda: serve(images), of_serve) == expected
        for clock, unit in (("wall", "second"), ("cpu", "CPU-second")):
            asked, served = (totals["images"] / totals[clock] for totals in (of_ask, of_serve))
            print(f"images a {unit}: ask {asked:.2f}, serve {served:.2f} ({served / asked:.0%})", flush=True)
        overload(web, psutil.Process(server.pid), images, options.waves)


if __name__ == "__main__":
    main()
