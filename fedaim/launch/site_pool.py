"""Keeps in memory only the sites that a round needs. The others wait in their checkpoints."""

import gc
from collections import OrderedDict
from collections.abc import Callable
from typing import Any, NoReturn

from fedaim.clients.site import Site
from fedaim.transport.client_app import build_client_app


class SitePool:
    def __init__(self, open_site: Callable[[str], Site], room: int) -> None:
        self._open_site, self._room = open_site, room
        self._apps: OrderedDict[str, Callable[..., Any]] = OrderedDict()  # the longest unused first
        self._closed = 0

    def answer(self, name: str, *request: Any) -> Any:
        """As that site's app does."""
        return self.load(name)(*request)

    def load(self, name: str) -> Callable[..., Any]:
        if name not in self._apps:
            if len(self._apps) == self._room:
                self._close_one()
            self._apps[name] = build_client_app(self._open_site(name), _raise)
        self._apps.move_to_end(name)
        return self._apps[name]

    def _close_one(self) -> None:
        self._apps.popitem(last=False)
        self._closed += 1
        if self._closed % self._room == 0:
            gc.collect()  # a site's parts refer to each other, and the collector does not know how large they are


def _raise(error: Exception) -> NoReturn:
    """Every site here belongs to the user who started the run, so a failure stops it, with its cause."""
    raise error
