"""`fedaim client --check`: everything that could stop a site, found before it starts."""

import os
import shutil
from collections.abc import Callable
from functools import cache
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from rich.filesize import decimal

from fedaim.data.dataset import load_dataset
from fedaim.data.samples import Dataset
from fedaim.errors import FedaimError
from fedaim.launch.deploy import contact
from fedaim.launch.deploy.kits import PRIVATE_KEY, Kit, exposure
from fedaim.launch.deploy.site_file import load_site
from fedaim.machine.caches import cache_folder
from fedaim.machine.devices import pick_device
from fedaim.models.families import try_loading
from fedaim.settings import derived
from fedaim.training.estimate import estimate
from fedaim.transport.route import route_to


def preflight(kit: Kit, site_file: Path, out: Path) -> list[tuple[str, str, str]]:
    """(check, "ok" or "FAILED" or "skipped", what was found or how to fix it)"""
    rows = []

    def check(name: str, test: Callable[[], str | None], possible: bool = True) -> bool:
        try:
            rows.append((name, "ok", test() or "") if possible else (name, "skipped", "mend the failure above"))
        except FedaimError as error:
            rows.append((name, "FAILED", str(error)))
        return rows[-1][1] == "ok"

    @cache
    def dataset() -> Dataset:
        return load_dataset(load_site(kit, site_file).data)

    @cache
    def about() -> dict[str, Any]:
        return contact.ask_about(kit)

    has_key = check("private key", lambda: _check_private_key(kit))
    has_data = check("data", lambda: _describe(dataset()))
    has_device = check("device", lambda: str(pick_device()))
    has_models = check("models", lambda: _check_models(kit, site_file), has_data and has_device)
    check("disk", lambda: _check_disk(kit, site_file, dataset(), out), has_models)
    check("packages", lambda: _check_packages(kit))
    has_route = check("route", lambda: route_to(kit.address).description)
    can_ask = has_key and has_route
    is_there = check("server and certificate", lambda: contact.expiry_note(kit, about()) or kit.address, can_ask)
    check("versions", lambda: contact.check_versions(kit, about()), is_there)
    check("registration", lambda: contact.check_key(kit, about()), is_there)
    check("settings", lambda: contact.check_settings(kit, about()), is_there)
    check("clock", lambda: contact.check_clock(kit, about()), is_there)
    return rows


def _check_private_key(kit: Kit) -> None:
    kit.private_key()
    if fault := exposure(kit.folder / PRIVATE_KEY):
        raise FedaimError(fault)


def _describe(dataset: Dataset) -> str:
    counts = ", ".join(f"{len(dataset.images(split)):,} {split}" for split in dataset.splits)
    return f"{counts} images; {len(dataset.skipped)} items skipped"


def _check_models(kit: Kit, site_file: Path) -> str:
    site = load_site(kit, site_file)
    return ", ".join(try_loading(site.agreement, [site.member]))


def _check_disk(kit: Kit, site_file: Path, dataset: Dataset, out: Path) -> str:
    alone = derived.alone(load_site(kit, site_file).agreement, kit.member)
    forecast = estimate(alone, {kit.member.name: dataset})
    needed: dict[int, int] = {}
    for folder, size, setting in (
        (cache_folder(), forecast["cache_bytes"], "FEDAIM_CACHE"),
        (out, 3 * forecast["run_bytes"], "--out"),  # a checkpoint, its spare, and for a moment a new one
    ):
        existing = next(path for path in (folder.absolute(), *folder.absolute().parents) if path.exists())
        if not existing.is_dir() or not os.access(existing, os.W_OK):
            raise FedaimError(f"{existing}: cannot be written. Point {setting} at a folder that can.")
        disk, free = existing.stat().st_dev, shutil.disk_usage(existing).free
        needed[disk] = needed.get(disk, 0) + size
        if needed[disk] > free:
            raise FedaimError(
                f"{existing}: has {decimal(free)} free and needs {decimal(needed[disk])}. "
                f"Free some, or point {setting} at another disk."
            )
    return f"needs about {decimal(sum(needed.values()))}"


def _check_packages(kit: Kit) -> str:
    lacks = []
    if not find_spec("private_set_intersection") and not kit.agreement.privacy.adds_noise:
        lacks.append("no openmined-psi (the `overlap` extra), so this site skips the overlap check")
    if kit.member.task == "captioning" and not shutil.which("java"):
        lacks.append("no Java, so no METEOR")
    return "; ".join(lacks)
