"""An audit as a page to sign, and as JSON."""

from typing import Any

from pydantic_core import to_jsonable_python

from fedaim.clients.disclosures import NUMBER_TITLES
from fedaim.eval.glossary import explain
from fedaim.eval.pages import render
from fedaim.federation.parts import Parts, masking_of
from fedaim.oversight.audit import Audit
from fedaim.oversight.ledger import Values
from fedaim.settings.catalog import main_metric

FORMAT = 1
_SPLITS = {"train": "training", "val": "validation", "test": "test"}
# Each is shown if the page uses it.
_TERMS = {
    "Backbone": "A public model that turns an image into numbers. It is not trained here.",
    "Concept": "A word from a public list that the sites agreed on.",
    "Concept map": "The part that all sites learn together: which concepts a text about an image would use.",
    "aimNet": "The part of the model that ties the backbone's numbers to concepts, region by region.",
    "Mapping": "The last step of aimNet, shared among the sites that have the same task.",
    "Concept adapter": "A small part that adjusts what each concept stands for, to suit the sites' texts.",
    "Concept predictor": "A part that guesses, from an image and the words nearby, which concept a caption uses.",
    "Decoder": "The part of the model that writes the caption or the answer.",
    "Validation": "Scoring a model on images that were set aside for choosing it. The test images are others again.",
    "Split": "One of three sets of a site's images: for training, for validation or for testing.",
}


def audit_json(audit: Audit) -> dict[str, Any]:
    sizes = [site.bytes for site in audit.sites.values() if site.bytes is not None]
    facts = {key: value for key, value in vars(audit).items() if key != "agreement"}
    return {"format": FORMAT, **to_jsonable_python(facts), "bytes": sum(sizes) if sizes else None}


def _scores_in(audit: Audit) -> list[str]:
    """Those that left, and the one that each site validates by."""
    main = [main_metric(member.task) for member in audit.agreement.clients if member.name in audit.sites]
    return main + [name for site in audit.sites.values() for values in site.values for name in values.numbers]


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

    reveals = list(dict.fromkeys((item.name, item.reveals) for own in items.values() for item in own))
    said = " ".join(text for pair in reveals for text in pair).lower()
    return render(
        "audit.html",
        audit=audit,
        plan=audit.agreement,
        has_logs=has_logs,
        items=items,
        heading=audit.heading,
        masking=masking_of(audit.agreement),
        is_masked=any(part.is_masked for part in Parts(audit.agreement)),
        reveals=reveals,
        terms={term: meaning for term, meaning in _TERMS.items() if term.lower() in said},
        scores={} if audit.agreement.privacy.adds_noise else explain(_scores_in(audit)),
        title_of=title,
    )
