"""The way from a site to its server: direct, or through the HTTP proxy that the environment names."""

import ipaddress
import ssl
from contextlib import suppress
from dataclasses import dataclass
from urllib.request import getproxies, proxy_bypass

import httpx

from fedaim.errors import FedaimError

SILENCE_SECONDS = 30  # a line that carries nothing for so long is taken to be dead


@dataclass(frozen=True)
class Route:
    proxy: httpx.Proxy | None
    description: str  # never holds the proxy's password

    def client(self, trust: ssl.SSLContext) -> httpx.Client:
        """It follows no redirect: the server must not point a site at other hosts."""
        return httpx.Client(verify=trust, proxy=self.proxy, trust_env=False, timeout=SILENCE_SECONDS)

    def refusal(self, error: Exception) -> str | None:
        """What to do, if `error` is the proxy saying no. Its other errors mean that the server is away."""
        status = str(error)[:3] if isinstance(error, httpx.ProxyError) else None
        if status == "407":
            return "wants a user name and password. Set HTTPS_PROXY to http://USER:PASSWORD@HOST:PORT."
        if status in ("403", "405"):
            return "refuses to connect there. Have that host and port allowed, or list the host in NO_PROXY."
        return None


def route_to(address: str) -> Route:
    """`address` is HOST:PORT."""
    proxies = getproxies()
    scheme = next((scheme for scheme in ("https", "all") if proxies.get(scheme)), None)
    if scheme is None:
        return Route(None, "direct (HTTP_PROXY is not for TLS; HTTPS_PROXY is)" if proxies.get("http") else "direct")
    if _is_exempt(address, proxies.get("no", "")):
        return Route(None, "direct (NO_PROXY lists the server)")
    variable, named = f"{scheme.upper()}_PROXY", proxies[scheme].strip()
    with suppress(ValueError, httpx.InvalidURL):
        proxy = httpx.Proxy(named if "://" in named else f"http://{named}")
        # A password with a bare / or # in it would otherwise be read, and shown, as a part of the address.
        if proxy.url.scheme in ("http", "https") and proxy.url.host and "@" not in str(proxy.url):
            return Route(proxy, f"through the proxy {proxy.url.netloc.decode()} ({variable})")
    raise FedaimError(
        f"{variable} does not name an HTTP proxy. Write http://HOST:PORT or http://USER:PASSWORD@HOST:PORT, with "
        "the password percent-encoded, or list the server in NO_PROXY."
    )


def _is_exempt(address: str, listed: str) -> bool:
    """Names as urllib reads them, and ranges of addresses as curl does."""
    host = address.rpartition(":")[0].strip("[]")
    for entry in listed.split(","):
        with suppress(ValueError):
            if ipaddress.ip_address(host) in ipaddress.ip_network(entry.strip(), strict=False):
                return True
    return bool(proxy_bypass(address))
