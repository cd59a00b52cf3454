"""The organiser's folder of kits: its first making, and the renewal of its certificate."""

import ipaddress
import socket
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from cryptography.hazmat.primitives.asymmetric import ec

from fedaim.errors import FedaimError
from fedaim.federation.protocol import fingerprint
from fedaim.launch.deploy import certificates
from fedaim.launch.deploy.changing import Files, changing
from fedaim.launch.deploy.kits import (
    AUTHORITY,
    CERTIFICATE,
    MANIFEST,
    PRIVATE_KEY,
    UNDO,
    Kit,
    kit_files,
    open_kit,
    split_address,
    warn_if_exposed,
)
from fedaim.settings.schema import Agreement

AUTHORITY_KEY = Path("authority", PRIVATE_KEY)


def provision(agreement: Agreement, address: str, out: Path) -> list[Path]:
    """Write out/server and out/sites/NAME. Kits that exist already for the same terms are left as they are."""
    host, port = split_address(address)
    if _is_wildcard(host):
        raise FedaimError(
            f"--address: {host} means every interface, and no site can connect to it. Give the name or address at "
            "which the sites reach the server. Where it listens is set by `fedaim server --listen`."
        )
    address = f"[{host}]:{port}" if ":" in host else f"{host}:{port}"
    server, sites = out / "server", {member.name: out / "sites" / member.name for member in agreement.clients}
    folders, agreed = [server, *sites.values()], fingerprint(agreement)
    with changing(out) as files:
        if (server / MANIFEST).exists():
            old = open_kit(server, for_server=True)
            is_same = (old.agreement.faults, old.agreement.meteor) == (agreement.faults, agreement.meteor)
            if not is_same or (old.address, fingerprint(old.agreement)) != (address, agreed):
                raise FedaimError(
                    f"{out}: holds kits for another address or other settings. Choose another --out, or change "
                    "them with `fedaim amend`."
                )
            return folders
        for key in filter(Path.exists, [out / AUTHORITY_KEY, *(folder / PRIVATE_KEY for folder in folders)]):
            raise FedaimError(
                f"{key}: exists already, and would be lost. Choose another --out, or put {server} back if it was moved."
            )
        authority, authority_key = certificates.new_authority()
        files[out / AUTHORITY_KEY], public_keys = certificates.private_bytes(authority_key), {}
        for name, folder in sites.items():
            private_key, public_key = certificates.site_keys()
            public_keys[name] = public_key.decode()
            files |= kit_files(
                Kit(folder, address, agreement, name, {}), {PRIVATE_KEY: private_key, AUTHORITY: authority}
            )
        servers_own = {AUTHORITY: authority, **_server_files(host, authority_key)}
        files |= kit_files(Kit(server, address, agreement, None, public_keys), servers_own)
    return folders


@contextmanager
def changing_kits(kits: Path) -> Iterator[tuple[Kit, Files]]:
    """As `changing`, with the server's kit as it is once no other command is changing it."""
    missing = FedaimError(f"{kits}: holds no server/{MANIFEST}. Name the folder that `fedaim provision` wrote.")
    if not (kits / "server" / MANIFEST).exists() and not (kits / UNDO).exists():
        raise missing
    with changing(kits) as files:
        if not (kits / "server" / MANIFEST).exists():
            raise missing
        yield open_kit(kits / "server", for_server=True), files


def renew(kits: Path, new_authority: bool) -> Kit:
    """A new certificate and key for the server. Only a `new_authority` changes anything for the sites."""
    with changing_kits(kits) as (kit, files):
        key_path = kits / AUTHORITY_KEY
        if not new_authority and not key_path.exists():
            raise FedaimError(
                f"{key_path}: is missing; fedaim 0.1 kept none. Put it back, or add --new-authority: then every "
                f"site needs the new {AUTHORITY}, and keeps its key."
            )
        if not new_authority:
            warn_if_exposed(key_path)
            key = _authority_key(key_path, kit)
        else:
            _check_replaceable(key_path, kit)
            files[kit.folder / AUTHORITY], key = certificates.new_authority()
            files[key_path] = certificates.private_bytes(key)
        for name, content in _server_files(split_address(kit.address)[0], key).items():
            files[kit.folder / name] = content
    return kit


def _authority_key(path: Path, server: Kit) -> ec.EllipticCurvePrivateKey:
    key = certificates.read_authority_key(path)
    if certificates.read_certificate(server.folder / AUTHORITY).public_key() != key.public_key():
        raise FedaimError(f"{path}: is not the key of {server.folder / AUTHORITY}. Put the right one back.")
    return key


def _check_replaceable(path: Path, server: Kit) -> None:
    """Only the key that is being retired is. Any other may be the one copy of another federation's."""
    try:
        if path.exists():
            _authority_key(path, server)
    except FedaimError:
        raise FedaimError(
            f"{path}: is not known to be the key of {server.folder / AUTHORITY}, and would be lost. Move it away."
        ) from None


def _server_files(host: str, authority_key: ec.EllipticCurvePrivateKey) -> dict[str, bytes]:
    certificate, key = certificates.server_certificate(host, authority_key)
    return {CERTIFICATE: certificate, PRIVATE_KEY: key}


def _is_wildcard(host: str) -> bool:
    """However it is spelled: "0" is 0.0.0.0 too."""
    with suppress(OSError, ValueError):
        if ":" not in host:
            return not any(socket.inet_aton(host))
        address = ipaddress.IPv6Address(host)
        return (address.ipv4_mapped or address).is_unspecified
    return False
