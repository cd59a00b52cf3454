"""A site's kit never changes. When the federation's terms do, the site is shown how, and must accept them."""

from dataclasses import replace
from pathlib import Path
from typing import Any

from fedaim.errors import FedaimError
from fedaim.federation.changes import changes_between
from fedaim.federation.protocol import fingerprint
from fedaim.launch.deploy.kits import Kit
from fedaim.settings.file import check_settings
from fedaim.settings.retired import take_retired
from fedaim.settings.schema import Agreement
from fedaim.settings.stored import with_earlier_values, without_earlier_values
from fedaim.storage.formats import ACCEPTED_TERMS

ACCEPTED = "accepted.json"
_FIXED = {"features", "faults", "meteor"}  # always as in the kit
CODE_LENGTH = 20  # 80 bits, so that a server cannot find other terms with the same code


def offer(agreement: Agreement) -> dict[str, Any]:
    """The terms that may change, as the server shows them to a site."""
    table: dict[str, Any] = without_earlier_values(Agreement, agreement.model_dump(mode="json", exclude=_FIXED))
    return table


def _on_terms(kit: Kit, terms: Any, source: str) -> Kit:
    if not isinstance(terms, dict):
        raise FedaimError(f"{kit.folder}: the server's settings differ from those in this kit. Ask for a new kit.")
    table = with_earlier_values(Agreement, terms | kit.agreement.model_dump(mode="json", include=_FIXED), source)
    agreement = check_settings(Agreement, table, source)
    if kit.site not in {member.name for member in agreement.clients}:
        raise FedaimError(f"{source}: leaves out {kit.site}. Ask the organiser when it will take part.")
    return replace(kit, agreement=agreement)


def as_accepted(kit: Kit, *folders: Path | None) -> Kit:
    """The kit, with the terms that its site accepted in the first of these run folders that has any."""
    for path in (folder / ACCEPTED for folder in folders if folder and (folder / ACCEPTED).exists()):
        stored = ACCEPTED_TERMS.read(path)
        take_retired(stored.get("kit") or {})
        if stored.get("kit") == offer(kit.agreement):  # a newer kit replaces what was accepted with an older one
            return _on_terms(kit, stored.get("terms"), str(path))
    return kit


def record(issued: Kit, accepted: Kit, out: Path) -> None:
    if accepted.agreement != issued.agreement:
        ACCEPTED_TERMS.write(out / ACCEPTED, {"kit": offer(issued.agreement), "terms": offer(accepted.agreement)})
    else:
        (out / ACCEPTED).unlink(missing_ok=True)


def on_servers_terms(kit: Kit, about: dict[str, Any], accepted_code: str | None = None) -> Kit:
    """Raises, with the changes and their code, unless there are none or that code is given."""
    if about.get("agreement") == fingerprint(kit.agreement):
        return kit
    offered = _on_terms(kit, about.get("terms"), "The server's offer")
    if about.get("agreement") != (agreed := fingerprint(offered.agreement)):
        attached = [str(path) for path in (kit.agreement.features.concepts, kit.agreement.features.weights) if path]
        copy = f" Or {' or '.join(attached)} was changed: then copy the server's again." if attached else ""
        raise FedaimError(
            f"{kit.folder}: the server's settings differ from this kit's in [features]. Ask for a new kit.{copy}"
        )
    if (accepted_code or "").strip().lower() == agreed[:CODE_LENGTH]:
        return offered
    listed = "".join(f"\n- {line}" for line in changes_between(kit.agreement, offered.agreement, kit.site))
    raise FedaimError(
        f"{kit.folder}: the server's settings differ from those that this site has agreed to:{listed}\n"
        f"Nothing has been sent on these terms. To agree, add --accept {agreed[:CODE_LENGTH]}"
    )
