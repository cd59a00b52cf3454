"""Asks a server about itself, and says what to do when a site cannot work with it."""

import ssl
from datetime import UTC, datetime
from email.utils import parsedate_to_datetime
from typing import Any

import httpx

from fedaim.errors import FedaimError
from fedaim.launch.deploy.certificates import public_bytes
from fedaim.launch.deploy.kits import AUTHORITY, Kit, about_this_party, key_id
from fedaim.launch.flower.gate import ABOUT

MAX_CLOCK_SECONDS = 10  # Flower refuses signatures with a time much further off


class Unreachable(FedaimError):
    """May pass by itself."""


def ask_about(kit: Kit) -> dict[str, Any]:
    key = key_id(public_bytes(kit.private_key()))
    try:
        response = httpx.get(f"https://{kit.address}{ABOUT}", params={"key": key}, verify=kit.trust(), timeout=10)
        skew = datetime.now(UTC) - parsedate_to_datetime(response.raise_for_status().headers["date"])
        return {**response.json(), "clock": skew.total_seconds()}
    except (httpx.HTTPError, ValueError, KeyError, TypeError) as error:
        cause: BaseException | None = error
        while cause and not isinstance(cause, ssl.SSLCertVerificationError):
            cause = cause.__cause__ or cause.__context__
        if isinstance(cause, ssl.SSLCertVerificationError):
            raise FedaimError(
                f"{kit.address}: its certificate does not match {kit.folder / AUTHORITY} ({cause.verify_message}). "
                "Get this server's current kit, and exempt the address from any proxy that inspects TLS."
            ) from None
        raise Unreachable(
            f"{kit.address}: no fedaim server answers ({str(error).splitlines()[0] if str(error) else 'timed out'}). "
            "Check that it is running, and that this machine may connect out to that port."
        ) from None


def check_key(kit: Kit, about: dict[str, Any]) -> None:
    if not about.get("registered"):
        raise FedaimError(f"{kit.folder}: the server does not know this key. Get a kit made with the server's own.")


def check_versions(kit: Kit, about: dict[str, Any]) -> None:
    ours = about_this_party(kit)
    for key, package in (("protocol", "fedaim"), ("flwr", "flwr")):
        if about.get(key) != ours[key]:
            theirs = str(about.get(package))[:20]
            raise FedaimError(f"The server has {package} {theirs}, and this site {ours[package]}. Install the same.")


def check_settings(kit: Kit, about: dict[str, Any]) -> None:
    if about.get("agreement") != about_this_party(kit)["agreement"]:
        raise FedaimError(
            f"{kit.folder}: the server's settings differ from those in this kit. "
            "Ask for a new kit, and read its kit.json before you agree."
        )


def check_clock(kit: Kit, about: dict[str, Any]) -> None:
    if abs(about["clock"]) > MAX_CLOCK_SECONDS:
        raise FedaimError(f"This clock is {about['clock']:+.0f} s from the server's. Synchronise both, as with NTP.")
