"""What the server tells someone who asks about it. Only a member's key gets more than versions and a hash."""

from collections.abc import Callable, Collection
from typing import Any

from fedaim.launch.deploy.consent import offer
from fedaim.launch.deploy.kits import Kit, about_this_party, key_id
from fedaim.machine.terminal import log


class About:
    def __init__(self, kit: Kit) -> None:
        self._kit = kit
        self._public = about_this_party(kit) | {"expires": kit.expires().isoformat()}
        self._names = {key_id(key.encode()): name for name, key in kit.sites.items()}
        self._members = {member.name for member in kit.agreement.clients}
        self._reported: set[str] = set()

    def __call__(self, key: str, online: Callable[[], Collection[str]]) -> dict[str, Any]:
        if (name := self._names.get(key)) in self._members:
            terms = offer(self._kit.agreement)
            return self._public | {"registered": True, "connected": name in online(), "terms": terms}
        if key in self._kit.revoked and key not in self._reported:
            log.warning("A withdrawn key of %s was refused.", self._kit.revoked[key])
            self._reported.add(key)
        return self._public | {"registered": False, "revoked": key in self._kit.revoked, "invited": name is not None}
