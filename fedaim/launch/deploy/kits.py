"""Kits: the folder of keys, address and agreed settings that each party gets."""

import hashlib
import ipaddress
import re
import ssl
from collections.abc import Mapping
from dataclasses import dataclass, field
from datetime import datetime
from importlib.metadata import version
from pathlib import Path

from cryptography.exceptions import UnsupportedAlgorithm
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.hazmat.primitives.serialization import load_ssh_private_key

from fedaim.errors import FedaimError
from fedaim.federation.protocol import VERSION, fingerprint
from fedaim.launch.deploy.certificates import read_certificate
from fedaim.machine.terminal import log
from fedaim.settings.file import check_settings
from fedaim.settings.member import Member
from fedaim.settings.schema import Agreement
from fedaim.settings.stored import with_earlier_values
from fedaim.storage.files import as_json
from fedaim.storage.formats import KIT
from fedaim.storage.private import is_open_to_others

DEFAULT_PORT = 9443
MANIFEST, AUTHORITY, CERTIFICATE, PRIVATE_KEY = "kit.json", "ca.pem", "server.pem", "private.key"
UNDO = ".undo.json"  # beside the kits, while they are being changed


@dataclass(frozen=True)
class Kit:
    folder: Path
    address: str
    agreement: Agreement
    site: str | None  # None in the server's kit
    sites: dict[str, str]  # each site's public key, in the server's kit; a revoked site has none
    revoked: dict[str, str] = field(default_factory=dict)  # whose each withdrawn key was, by its id

    @property
    def member(self) -> Member:
        return next(member for member in self.agreement.clients if member.name == self.site)

    def expires(self) -> datetime:
        """When the first of its certificates does."""
        names = [AUTHORITY] if self.site else [AUTHORITY, CERTIFICATE]
        return min(read_certificate(self.folder / name).not_valid_after_utc for name in names)

    def trust(self) -> ssl.SSLContext:
        """Trusts this federation's authority and no other."""
        try:
            return ssl.create_default_context(cafile=self.folder / AUTHORITY)
        except OSError:
            raise FedaimError(f"{self.folder / AUTHORITY}: is missing or damaged. Copy the kit again.") from None

    def private_key(self) -> ec.EllipticCurvePrivateKey:
        if not (path := self.folder / PRIVATE_KEY).exists():
            raise FedaimError(f"{path}: is missing. If this site made its own key, copy it there.")
        try:
            key = load_ssh_private_key(path.read_bytes(), None)
        except (OSError, ValueError, UnsupportedAlgorithm):
            key = None
        if not isinstance(key, ec.EllipticCurvePrivateKey):
            raise FedaimError(f"{path}: cannot be read as this site's key. Check its owner, or copy the kit again.")
        return key


def open_kit(folder: Path, for_server: bool) -> Kit:
    path = folder / MANIFEST
    if for_server and (folder.absolute().parent / UNDO).exists():
        raise FedaimError(f"{folder}: a change to the kits is under way, or was cut short. Give that command again.")
    stored = KIT.read(path)
    # No default ever fills a gap: a site does only what its kit says.
    settings = with_earlier_values(Agreement, stored.get("agreement", {}), str(path))
    agreement = check_settings(Agreement, settings, str(path), folder.absolute())
    kit = Kit(
        folder,
        str(stored.get("address")),
        agreement,
        stored.get("site"),
        stored.get("sites", {}),
        stored.get("revoked", {}),
    )
    if for_server != (kit.site is None):
        raise FedaimError(f"{folder}: is a kit for `fedaim {'client' if for_server else 'server'}`. Name the other.")
    names = {member.name for member in agreement.clients}
    if not (kit.sites.keys() <= names <= {*kit.sites, *kit.revoked.values()} if for_server else kit.site in names):
        raise FedaimError(f"{path}: is damaged: its keys and its clients differ. Copy the kit again.")
    return kit


def split_address(address: str) -> tuple[str, int]:
    match = re.fullmatch(r"(?:\[([0-9a-fA-F:]+)\]|([A-Za-z0-9][A-Za-z0-9.-]*))(?::(\d{1,5}))?", address.strip())
    if not match or not 0 < int(match[3] or DEFAULT_PORT) < 2**16:
        raise FedaimError(f"'{address}' is not an address. Write HOST:PORT, such as fl.example.org:{DEFAULT_PORT}.")
    return match[1] or match[2], int(match[3] or DEFAULT_PORT)


def default_interface(host: str) -> str:
    """Where a server that sites reach at `host` listens: that address if it is local-only, else everywhere."""
    try:
        address = ipaddress.ip_address("127.0.0.1" if host == "localhost" else host)
    except ValueError:
        return "0.0.0.0"
    return str(address) if address.is_loopback else "0.0.0.0" if address.version == 4 else "::"


def key_id(public_key: bytes) -> str:
    return hashlib.sha256(public_key).hexdigest()


def about_this_party(kit: Kit) -> dict[str, str]:
    """What the server and a site must have in common, but for the release: it only names a difference."""
    flower = ".".join(version("flwr").split(".")[:2])
    return {
        "fedaim": version("fedaim"),
        "protocol": str(VERSION),
        "flwr": flower,
        "agreement": fingerprint(kit.agreement),
    }


def exposure(key: Path) -> str | None:
    """What is wrong with a private key that the machine's other users can read."""
    if key.exists() and is_open_to_others(key):
        return f"{key}: others can read it. Set its mode to 600 with chmod, and replace the key if they may have."
    return None


def warn_if_exposed(key: Path) -> None:
    if warning := exposure(key):
        log.warning("%s", warning)


def kit_files(kit: Kit, files: Mapping[str, bytes]) -> dict[Path, bytes]:
    """`files` first, then the files that the settings name, and last the manifest, which marks the kit as whole."""
    settings, contents = kit.agreement.model_dump(mode="json"), dict(files)
    for key in ("concepts", "weights"):
        if source := getattr(kit.agreement.features, key):
            settings["features"][key] = key + source.suffix
            contents[key + source.suffix] = source.read_bytes()
    identity = {"site": kit.site} if kit.site else {"sites": kit.sites, "revoked": kit.revoked}
    contents[MANIFEST] = as_json(KIT.stamp({"address": kit.address, **identity, "agreement": settings})).encode()
    return {kit.folder / name: content for name, content in contents.items()}
