"""Changes to who takes part, and on what terms. Each rewrites the server's kit, and no other site's."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from fedaim.errors import FedaimError, suggest
from fedaim.launch.deploy import certificates
from fedaim.launch.deploy.changing import Files, changing
from fedaim.launch.deploy.kits import AUTHORITY, PRIVATE_KEY, Kit, key_id, kit_files
from fedaim.launch.deploy.provisioning import changing_kits
from fedaim.settings.file import check_settings, with_overrides
from fedaim.settings.schema import Agreement

PUBLIC_KEY = "public.pem"


def make_own_key(folder: Path) -> str:
    """For a site. Returns the key's id, by which the organiser can confirm that it got this key."""
    with changing(folder) as files:
        if (folder / PRIVATE_KEY).exists():
            raise FedaimError(f"{folder / PRIVATE_KEY}: exists already, and would be lost. Choose another --out.")
        private_key, public_key = certificates.site_keys()
        files |= {folder / PUBLIC_KEY: public_key, folder / PRIVATE_KEY: private_key}
    return key_id(public_key)


def next_agreement(kit: Kit, overrides: Mapping[str, Any] | None = None, newcomer: Any = None) -> Agreement:
    """That of the server's next run: without the revoked sites."""
    table = kit.agreement.model_dump(mode="json")
    table["clients"] = [client for client in table["clients"] if client["name"] in kit.sites]
    if len({client["task"] for client in table["clients"]}) == 1 and not newcomer:
        table["topology"] = "hfl"  # the last site of another task has gone
    table["clients"] += [newcomer] if newcomer else []
    return check_settings(Agreement, with_overrides(table, overrides), f"{kit.folder}, for its next run")


def amend(kits: Path, overrides: Mapping[str, Any]) -> tuple[Agreement, Agreement]:
    """Returns the terms before and after."""
    with changing_kits(kits) as (kit, files):
        amended = _with_terms(kit, next_agreement(kit, overrides), set(kit.sites))
        files |= kit_files(amended, {})
    return kit.agreement, amended.agreement


def invite(kits: Path, client: Mapping[str, Any], public_key: Path | None, overrides: Mapping[str, Any]) -> Kit:
    with changing_kits(kits) as (kit, files):
        peers = (member for member in kit.agreement.clients if member.task == client["task"].strip().lower())
        like_its_peers = next(({"decoder": peer.decoder} for peer in peers), {})
        agreement = next_agreement(kit, overrides, {**like_its_peers, **client})
        name = agreement.clients[-1].name
        return _give_key(_with_terms(kit, agreement, {*kit.sites, name}), name, public_key, files)


def replace_key(kits: Path, name: str, public_key: Path | None) -> Kit:
    with changing_kits(kits) as (kit, files):
        return _give_key(_without_key(kit, name), name, public_key, files)


def revoke(kits: Path, name: str) -> Kit:
    """The site stays in the terms of a run that is under way, so that the others go on as they are."""
    with changing_kits(kits) as (kit, files):
        kit = _without_key(kit, name)
        files |= kit_files(kit, {})
    return kit


def _without_key(kit: Kit, name: str) -> Kit:
    if name not in kit.sites:
        raise FedaimError(f"{kit.folder}: no site named '{name}' has a key. {suggest(name, kit.sites)}")
    sites = {other: key for other, key in kit.sites.items() if other != name}
    return replace(kit, sites=sites, revoked=kit.revoked | {key_id(kit.sites[name].encode()): name})


def _give_key(server: Kit, name: str, own_key: Path | None, files: Files) -> Kit:
    """Adds the site's kit to `files`, and then the server's, which it returns."""
    site = Kit(server.folder.parent / "sites" / name, server.address, server.agreement, name, {})
    private_key = None
    if own_key:
        public_key = certificates.read_public_key(own_key)
        if key_id(public_key) in server.revoked or public_key.decode() in server.sites.values():
            raise FedaimError(f"{own_key}: is in use, or was withdrawn. Ask for a new one from `fedaim keygen`.")
    else:
        private_key, public_key = certificates.site_keys()
    path = site.folder / PRIVATE_KEY
    if not path.exists() or (held := _id_of_key_in(site)) in server.revoked:
        files[path] = private_key
    elif held != key_id(public_key):
        raise FedaimError(f"{path}: is not a key that was withdrawn, and would be lost. Move it away.")
    server = replace(server, sites=server.sites | {name: public_key.decode()})
    files |= kit_files(site, {AUTHORITY: (server.folder / AUTHORITY).read_bytes()}) | kit_files(server, {})
    return server


def _id_of_key_in(site: Kit) -> str | None:
    try:
        return key_id(certificates.public_bytes(site.private_key()))
    except FedaimError:
        return None


def _with_terms(kit: Kit, agreement: Agreement, names: set[str]) -> Kit:
    if agreement.features != kit.agreement.features:
        raise FedaimError("The settings in [features] cannot change in a federation. Provision a new one for that.")
    if {member.name for member in agreement.clients} != names:
        raise FedaimError("--set cannot rename, add or remove a site. Use `fedaim invite` and `fedaim revoke`.")
    return replace(kit, agreement=agreement)
