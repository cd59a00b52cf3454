"""An audit as a page to sign, and as JSON."""

from typing import Any

from pydantic_core import to_jsonable_python

from fedaim.clients.disclosures import NUMBER_TITLES
from fedaim.eval.pages import render
from fedaim.oversight.audit import Audit
from fedaim.oversight.ledger import Values

FORMAT = 1
_SPLITS = {"train": "training", "val": "validation", "test": "test"}


def audit_json(audit: Audit) -> dict[str, Any]:
    sizes = [site.bytes for site in audit.sites.values() if site.bytes is not None]
    facts = {key: value for key, value in vars(audit).items() if key != "agreement"}
    return {"format": FORMAT, **to_jsonable_python(facts), "bytes": sum(sizes) if sizes else None}


def audit_page(audit: Audit) -> str:
    names = [member.name for member in audit.agreement.clients]
    has_logs = any(site.messages is not None for site in audit.sites.values())
    items = {name: [item for item in site.items if item.messages or not has_logs] for name, site in audit.sites.items()}

    def title(values: Values, number: str) -> str:
        """Overlap counts are named SPLIT and SITE.SPLIT, where SITE is a place in the list of clients."""
        place, _, split = number.rpartition(".")
        if values.round is not None or split not in _SPLITS:
            return NUMBER_TITLES.get(number, number)
        is_site = place.isdecimal() and int(place) < len(names)
        return f"{_SPLITS[split]} images" + (f" that {names[int(place)]} trains on" if is_site else "")

    return render(
        "audit.html",
        audit=audit,
        plan=audit.agreement,
        has_logs=has_logs,
        items=items,
        reveals=list(dict.fromkeys((item.name, item.reveals) for own in items.values() for item in own)),
        title_of=title,
    )
