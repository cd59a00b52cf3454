"""The organiser's folder of kits: its first making, and the renewal of its certificate."""

from pathlib import Path

from fedaim.errors import FedaimError
from fedaim.federation.protocol import fingerprint
from fedaim.launch.deploy import certificates
from fedaim.launch.deploy.kits import (
    AUTHORITY,
    CERTIFICATE,
    MANIFEST,
    PRIVATE_KEY,
    Kit,
    open_kit,
    split_address,
    write_kit,
)
from fedaim.settings.schema import Agreement
from fedaim.storage.files import write_atomically

AUTHORITY_KEY = Path("authority", PRIVATE_KEY)


def provision(agreement: Agreement, address: str, out: Path) -> list[Path]:
    """Write out/server and out/sites/NAME. Kits that exist already for the same terms are left as they are."""
    host, port = split_address(address)
    address = f"[{host}]:{port}" if ":" in host else f"{host}:{port}"
    server, sites = out / "server", {member.name: out / "sites" / member.name for member in agreement.clients}
    agreed = fingerprint(agreement)
    if (server / MANIFEST).exists():
        old = open_kit(server, for_server=True)
        is_same = (old.agreement.faults, old.agreement.meteor) == (agreement.faults, agreement.meteor)
        if not is_same or (old.address, fingerprint(old.agreement)) != (address, agreed):
            raise FedaimError(
                f"{out}: holds kits for another address or other settings. Choose another --out, or change them "
                "with `fedaim amend`."
            )
        return [server, *sites.values()]
    authority = _write_authority(out)
    public_keys = {}
    for name, folder in sites.items():
        private_key, public_key = certificates.site_keys()
        public_keys[name] = public_key.decode()
        write_kit(Kit(folder, address, agreement, name, {}), {PRIVATE_KEY: private_key, AUTHORITY: authority})
    # Last: its manifest marks the whole set as complete.
    write_kit(Kit(server, address, agreement, None, public_keys), {AUTHORITY: authority, **_server_files(host, out)})
    return [server, *sites.values()]


def open_server_kit(kits: Path) -> Kit:
    if not (kits / "server" / MANIFEST).exists():
        raise FedaimError(f"{kits}: holds no server/{MANIFEST}. Name the folder that `fedaim provision` wrote.")
    return open_kit(kits / "server", for_server=True)


def renew(kits: Path, new_authority: bool) -> Kit:
    """A new certificate and key for the server. Only a `new_authority` changes anything for the sites."""
    kit, key_path = open_server_kit(kits), kits / AUTHORITY_KEY
    if new_authority:
        write_atomically(kit.folder / AUTHORITY, _write_authority(kits))
    elif not key_path.exists():
        raise FedaimError(
            f"{key_path}: is missing; fedaim 0.1 kept none. Put it back, or add --new-authority: then every site "
            f"needs the new {AUTHORITY}, and keeps its key."
        )
    trusted = certificates.read_certificate(kit.folder / AUTHORITY)
    if trusted.public_key() != certificates.read_authority_key(key_path).public_key():
        raise FedaimError(f"{key_path}: is not the key of {kit.folder / AUTHORITY}. Put the right one back.")
    for name, content in _server_files(split_address(kit.address)[0], kits).items():
        write_atomically(kit.folder / name, content, mode=0o600 if name == PRIVATE_KEY else 0o666)
    return kit


def _write_authority(kits: Path) -> bytes:
    certificate, key = certificates.new_authority()
    write_atomically(kits / AUTHORITY_KEY, key, mode=0o600)
    return certificate


def _server_files(host: str, kits: Path) -> dict[str, bytes]:
    certificate, key = certificates.server_certificate(host, certificates.read_authority_key(kits / AUTHORITY_KEY))
    return {CERTIFICATE: certificate, PRIVATE_KEY: key}
