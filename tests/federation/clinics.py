"""Tiny VQA sites whose files a test changes between runs."""

import json
from html import unescape

import tomli_w

import fedaim
from fedaim.clients.privacy import epsilon
from fedaim.clients.site import Site
from fedaim.data.dataset import load_dataset
from fedaim.federation.protocol import terms
from fedaim.inference.export import export
from fedaim.launch.embedded import identity
from fedaim.launch.going_on import find_origin
from fedaim.models.families import open_features
from fedaim.settings.file import load_federation
from fedaim.settings.schema import PrivacySettings
from fedaim.storage.run_folder import RunFolder
from fedaim.training.handover import Handover
from fedaim.transport.client_app import build_client_app
from fedaim.transport.local_grid import LocalGrid
from fedaim.transport.server_app import build_server_app
from tests.data.sites import png
from tests.support import TINY

BRIEF = {**TINY, "rounds": 1, "training.steps": 1, "features.backbone": "pixels"}
NOISE = {"privacy.clip": 1, "privacy.noise": 5}
ORDER = ("test", "val", "train", "train")


def spent(rounds):
    return epsilon(PrivacySettings(clip=1, noise=5), rounds)


def rows_from(first, count=8):
    return [{"image": n, "split": ORDER[n % 4]} for n in range(first, first + count)]


def write_site(folder, name, rows, file="texts.jsonl"):
    """A row's `image` is the number of a picture, or a list of them."""
    (folder / name).mkdir(exist_ok=True)
    lines = []
    for row in rows:
        numbers = row["image"] if isinstance(row["image"], list) else [row["image"]]
        for number in numbers:
            (folder / name / f"{number}.png").write_bytes(png(number))
        text = {} if "caption" in row else {"question": "what colour", "answer": ["red", "black"][numbers[0] % 2]}
        names = [f"{number}.png" for number in numbers]
        lines.append(json.dumps({**row, **text, "image": names if len(names) > 1 else names[0]}))
    (folder / name / file).write_text("\n".join(lines))


def write_federation(folder, names, **more):
    clients = [{"name": n, "task": "vqa", "images": n, "annotations": f"{n}/texts.jsonl", **more} for n in names]
    (folder / "concepts.txt").write_text("red\nblack\n")
    table = {"topology": "hfl", "features": {"concepts": "concepts.txt"}, "clients": clients}
    (folder / "federation.toml").write_text(tomli_w.dumps(table))
    return folder / "federation.toml"


def run(folder, out, names, old=None, overrides=NOISE, **more):
    file = write_federation(folder, names, **more)
    fedaim.run(file, folder / out, overrides=BRIEF | overrides, start_from=old and folder / old)
    return json.loads((folder / out / "metrics.json").read_text())


def deploy(folder, out, sites, old=None, overrides=NOISE, forget=(), **more):
    """Each party has its own folder and its own `--from`, as over a network. `sites` gives each site's earlier run."""
    federation = load_federation(write_federation(folder, sites, **more), BRIEF | overrides)
    agreement, apps = federation.agreement(), {}

    def stop(error):
        raise error

    for client, member in zip(federation.clients, agreement.clients, strict=True):
        name, own = member.name, RunFolder(folder / out / member.name)
        origin = find_origin(own, sites[name] and folder / sites[name] / name, "site", agreement, [name])
        dataset = load_dataset(client, origin.histories(own).get(name))
        with origin.claim(own, identity("site", agreement, {name: dataset})):
            site = Site(agreement, member, dataset, open_features(agreement, [member])[name], own)
        apps[name] = build_client_app(site, stop)
    server, grid = RunFolder(folder / out / "server"), LocalGrid(apps)
    origin = find_origin(server, old and folder / old, "server", agreement, (), forget)
    with origin.claim(server, {"kind": "server", "settings": terms(agreement)}):
        grid.serve(build_server_app(agreement, grid.nodes, server.server))
    return {name: result_of(folder / out / name, name) for name in sites}


def result_of(out, name):
    return json.loads((out / f"state/{name}.json").read_text())


def images_tested(out, name):
    return {example["image"] for example in result_of(out, name)["examples"]}


def text_of(page):
    return " ".join(unescape(page.read_text()).replace("\\", "").split())


def pages_of(out, name):
    """All that shows a site's scores."""
    pages = [out / "report.html", out / "summary.html"]
    if Handover.load(out / "clients" / name).description:  # or no answer recurs, and there can be no export
        export(out / "clients" / name, card := out.with_name(f"{out.name}-{name}"), None, None)
        pages.append(card / "README.md")
    return [" ".join(json.loads((out / "metrics.json").read_text())["warnings"]), *map(text_of, pages)]
