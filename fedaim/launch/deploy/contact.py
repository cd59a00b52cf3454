"""Asks a server about itself, and says what to do when a site cannot work with it."""

import ssl
import time
from contextlib import suppress
from datetime import UTC, datetime
from email.utils import parsedate_to_datetime
from typing import Any

import httpx

from fedaim.errors import FedaimError
from fedaim.launch.deploy.certificates import expiry_warning, public_bytes
from fedaim.launch.deploy.consent import on_servers_terms
from fedaim.launch.deploy.kits import AUTHORITY, Kit, about_this_party, key_id
from fedaim.transport.fleet import MAX_SECONDS_AHEAD, MAX_SECONDS_BEHIND
from fedaim.transport.gate import ABOUT
from fedaim.transport.route import route_to

_NOT_YET_VALID, _EXPIRED = 9, 10  # OpenSSL's codes


class Unreachable(FedaimError):
    """May pass by itself."""


def ask_about(kit: Kit) -> dict[str, Any]:
    """What the server says, and as "clock" the seconds that this machine is surely ahead of it, or behind."""
    key, route = key_id(public_bytes(kit.private_key())), route_to(kit.address)
    try:
        with route.client(kit.trust()) as client:
            asked_at = time.time()
            response = client.get(f"https://{kit.address}{ABOUT}", params={"key": key}).raise_for_status()
        about = dict(response.json())
        # Release 0.1 tells its time only in the header, to the second.
        theirs = float(about.get("time") or parsedate_to_datetime(response.headers["date"]).timestamp())
        return {**about, "clock": max(0, asked_at - theirs) + min(0, time.time() - theirs)}
    except (httpx.HTTPError, ValueError, KeyError, TypeError) as error:
        if refusal := route.refusal(error):
            raise FedaimError(f"{kit.address}: cannot be reached {route.description}: the proxy {refusal}") from None
        cause: BaseException | None = error
        while cause and not isinstance(cause, ssl.SSLCertVerificationError):
            cause = cause.__cause__ or cause.__context__
        if isinstance(cause, ssl.SSLCertVerificationError):
            raise FedaimError(f"{kit.address}: {_distrust(kit, cause)}") from None
        raise Unreachable(
            f"{kit.address}: no fedaim server answers ({str(error).splitlines()[0] if str(error) else 'timed out'}). "
            "Check that it is running, and that this machine may connect out to that port. "
            f"The route was {route.description}."
        ) from None


def _distrust(kit: Kit, error: ssl.SSLCertVerificationError) -> str:
    clock = f"This machine's clock says {datetime.now(UTC):%Y-%m-%d}; correct it if that is wrong."
    if error.verify_code == _NOT_YET_VALID:
        return f"its certificate is not valid yet. {clock} Otherwise the organiser's clock is ahead."
    if error.verify_code == _EXPIRED and kit.expires() < datetime.now(UTC):
        renew = "The organiser runs `fedaim renew --new-authority`, and sends the new one."
        return f"{kit.folder / AUTHORITY} has expired. {renew} {clock}"
    if error.verify_code == _EXPIRED:
        return f"its certificate has expired. The organiser runs `fedaim renew`, and starts the server again. {clock}"
    return (
        f"its certificate does not match {kit.folder / AUTHORITY} ({error.verify_message}). "
        "Get this server's current kit, and exempt the address from any proxy that inspects TLS."
    )


def check_key(kit: Kit, about: dict[str, Any]) -> None:
    if about.get("revoked"):
        raise FedaimError(f"{kit.folder}: this key has been revoked or replaced. Ask the organiser why.")
    if about.get("invited"):
        raise FedaimError(f"{kit.folder}: the server's run began before this site was invited. Join the next one.")
    if not about.get("registered"):
        raise FedaimError(f"{kit.folder}: the server does not know this key. Get a kit made with the server's own.")


def check_versions(kit: Kit, about: dict[str, Any]) -> None:
    ours = about_this_party(kit)
    for key, package in (("protocol", "fedaim"), ("flwr", "flwr")):
        if about.get(key) != ours[key]:
            theirs = str(about.get(package))[:20]
            raise FedaimError(f"The server has {package} {theirs}, and this site {ours[package]}. Install the same.")


def check_settings(kit: Kit, about: dict[str, Any]) -> None:
    on_servers_terms(kit, about)


def expiry_note(kit: Kit, about: dict[str, Any]) -> str | None:
    expires = kit.expires()
    with suppress(KeyError, TypeError, ValueError):
        expires = min(expires, datetime.fromisoformat(about["expires"]))
    return expiry_warning(expires)


def check_clock(kit: Kit, about: dict[str, Any]) -> None:
    ahead = about["clock"]
    if not -MAX_SECONDS_BEHIND < ahead < MAX_SECONDS_AHEAD:
        side, most = ("ahead of", MAX_SECONDS_AHEAD) if ahead > 0 else ("behind", MAX_SECONDS_BEHIND)
        raise FedaimError(
            f"This clock is {abs(ahead):.0f} s {side} the server's, which accepts under {most} s. "
            "Synchronise both, as with NTP."
        )
