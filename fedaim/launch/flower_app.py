"""`fedaim flower-app`: writes a Flower App, and is what that app runs at the server and at each site."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from importlib.metadata import version
from pathlib import Path
from typing import Any

import tomli_w

from fedaim.clients.site import Site
from fedaim.data.dataset import load_dataset
from fedaim.data.overlap import find_overlaps
from fedaim.data.skips import log_skipped
from fedaim.errors import FedaimError, suggest
from fedaim.eval.comparison import Comparison
from fedaim.eval.report import write_run_report
from fedaim.eval.results import ClientResult
from fedaim.federation.protocol import terms
from fedaim.launch.compare import check_comparable
from fedaim.launch.deploy.kits import MANIFEST, Kit, open_kit
from fedaim.launch.deploy.server import report_on
from fedaim.launch.deploy.site import train_alone
from fedaim.launch.deploy.site_file import load_site
from fedaim.launch.embedded import identity, log_notes
from fedaim.launch.going_on import find_origin
from fedaim.launch.kept_backbone import with_kept_backbone
from fedaim.launch.resuming import keep_samples
from fedaim.launch.withdrawal import clear_withdrawn
from fedaim.machine.terminal import log
from fedaim.models.families import open_features
from fedaim.settings import derived
from fedaim.settings.file import read_toml
from fedaim.settings.schema import Agreement
from fedaim.storage.files import write_atomically
from fedaim.storage.formats import KIT
from fedaim.storage.run_folder import RunFolder
from fedaim.transport.stock import Config, Train, stock_client_app, stock_server_app
from fedaim.transport.strategies import check_strategy

MODULE, CONCEPTS = "fedaim_app", "concepts.md"  # Flower leaves a .txt file out of the bundle
SOURCE = '''"""Written by `fedaim flower-app`. The agreed settings are in kit.json."""

from pathlib import Path

from fedaim.launch.flower_app import client_app, server_app

server = server_app(Path(__file__).parent)
client = client_app(Path(__file__).parent)
'''


def write_app(agreement: Agreement, out: Path) -> None:
    """It lists no dependency: every party runs the fedaim that it has installed."""
    if agreement.features.weights:
        raise FedaimError("features.weights: a Flower App cannot carry a file of weights. Use `fedaim provision`.")
    if out.is_dir() and any(out.iterdir()) and not (out / MODULE / MANIFEST).exists():
        raise FedaimError(f"{out}: holds files that are not those of an earlier app. Choose another --out.")
    terms(agreement)  # raises on a list of concepts that cannot be read
    settings = agreement.model_dump(mode="json")
    settings["features"]["concepts"] = agreement.features.concepts and CONCEPTS
    sites = dict.fromkeys((member.name for member in agreement.clients), "")
    KIT.write(out / MODULE / MANIFEST, {"address": "a Flower SuperLink", "sites": sites, "agreement": settings})
    if agreement.features.concepts:
        write_atomically(out / MODULE / CONCEPTS, agreement.features.concepts.read_bytes())
    write_atomically(out / MODULE / "__init__.py", SOURCE)
    project = {"name": "fedaim-app", "version": version("fedaim"), "description": "A fedaim federation"}
    app = {
        "publisher": "fedaim",
        "components": {"serverapp": f"{MODULE}:server", "clientapp": f"{MODULE}:client"},
        "config": {"out": "fedaim-server", "from": ""},
    }
    table = {"project": project | {"license": "Apache-2.0", "dependencies": []}, "tool": {"flwr": {"app": app}}}
    write_atomically(out / "pyproject.toml", tomli_w.dumps(table))


def server_app(folder: Path) -> Any:
    return stock_server_app(partial(_serve, folder))


def client_app(folder: Path) -> Any:
    return stock_client_app(partial(_open_site, folder))


def _serve(app: Path, config: Config, train: Train) -> None:
    _show_log()
    kit, folder = open_kit(app, for_server=True), RunFolder(Path(str(config["out"])).absolute())
    check_strategy(kit.agreement)
    origin = find_origin(folder, _path(config, "from"), "server", kit.agreement, ())
    with origin.claim(folder, {"kind": "server", "settings": terms(kit.agreement)}):
        train(kit.agreement, folder)
        results = report_on(kit, folder)
    log_notes(results)
    for result in (result for result in results if result.metric in result.test):
        log.info("%s: %s %.2f on its test split", result.name, result.metric, result.test[result.metric])
    log.info("Report: %s", folder.report)


@contextmanager
def _open_site(app: Path, config: Config) -> Iterator[Site]:
    """For one message. All that a site remembers is in its folder."""
    _show_log()
    if (file := _path(config, "site")) is None:
        raise FedaimError("""--node-config: names no site file. Add --node-config 'site="/path/to/site.toml"'.""")
    agreement, member, settings = load_site(_kit_of_site(app, file, config), file)
    folder, old = RunFolder(_path(config, "out") or file.parent / "fedaim-site"), _path(config, "from")
    origin = find_origin(folder, old, "site", agreement, [member.name])
    dataset = load_dataset(settings, origin.histories(folder).get(member.name))
    clear_withdrawn({member.name: dataset})
    if folder.description() is None:
        log_skipped(member.name, dataset.skipped)
        if member.share_verdict:
            check_comparable(member.name, dataset)

    def against_alone(result: ClientResult) -> Comparison:
        alone = train_alone(derived.alone(agreement, member), dataset, folder, old)
        return Comparison.of({"alone": [alone], "federated": [result]})

    own = member.model_dump(include={"decoder", "language_model"})
    with origin.claim(folder, identity("site", agreement, {member.name: dataset}) | own):
        keep_samples(folder, {member.name: dataset})
        features = open_features(with_kept_backbone(agreement, folder, origin), [member])
        site = Site(agreement, member, dataset, features[member.name], folder)
        if member.share_verdict:
            site.verdict = lambda result: against_alone(result).to_share()
        yield site
        if site.is_finished:
            log_notes([result := ClientResult.load(folder.result(member.name))])
            comparisons = [against_alone(result)] if member.share_verdict else []
            write_run_report(folder, agreement, [result], find_overlaps({member.name: dataset}), comparisons)


def _kit_of_site(app: Path, file: Path, config: Config) -> Kit:
    kit = open_kit(app, for_server=True)
    in_file = next((value for key, value in read_toml(file).items() if key.lower() == "name"), None)
    if (name := config.get("name", in_file)) is None:
        raise FedaimError(f"{file}: does not say which site this is. Add `name` to it, or to --node-config.")
    if str(name) not in kit.sites:
        raise FedaimError(f"{file}: this app has no site named '{name}'. {suggest(str(name), kit.sites)}")
    return replace(kit, site=str(name), sites={})


def _path(config: Config, key: str) -> Path | None:
    return Path(str(config[key])).expanduser() if config.get(key) else None


def _show_log() -> None:
    """Flower passes on what an app prints: a server's to `flwr log`, and a site's to its SuperNode's terminal."""
    if not log.hasHandlers():
        log.addHandler(logging.StreamHandler())
        log.setLevel(logging.INFO)
