"""All that leaves a site besides the weights of `parts`, in a privacy officer's words.

The outgoing filter lets a number pass only if it is listed here.
"""

from collections.abc import Collection, Iterator
from dataclasses import dataclass

from fedaim.federation import protocol
from fedaim.federation.compression import SCALES
from fedaim.federation.parts import Parts
from fedaim.settings.catalog import final_numbers
from fedaim.settings.member import Member
from fedaim.settings.schema import Agreement

SERVER = "The server"


@dataclass(frozen=True)
class Disclosure:
    name: str
    when: str
    reveals: str
    to: str = SERVER
    messages: Collection[str] = ()  # the types of message that carry it
    numbers: Collection[str] = ()
    tensors: Collection[str] = ()


MASKING_KEYS = Disclosure(
    "Keys for masking",
    "Each round",
    "Nothing of the data: they are drawn at random. With them the server can unmask the sum of the sites' changes.",
    to="The server, and through it the other sites",
)
ERRORS = Disclosure("Error codes", "On a failure", "That the site failed or refused a request, but never the details.")
FRESH_START = Disclosure(
    "A request to start afresh",
    "On joining, after a withdrawal",
    "That the site has withdrawn something that was trained on, but not what or how much.",
    messages=[protocol.HELLO],
    numbers=[protocol.AFRESH],
)
PLACE = Disclosure(
    "Which site this is",
    "On joining a run on Flower's own SuperLink",
    "The site's place in the agreed list of sites. Nothing of the data.",
    messages=[protocol.WHO],
    numbers=[protocol.PLACE],
)
RECEIPTS = Disclosure("Empty replies", "When the server asks", "That the site is online.")


def disclosures(agreement: Agreement, member: Member) -> Iterator[Disclosure]:
    if member.on_aimnet:
        reveals = "Which public model reads the images, and how long the agreed word list is. Nothing of the data."
        yield Disclosure(
            "The model's sizes", "On joining", reveals, SERVER, [protocol.HELLO], protocol.EXTRACTOR_NUMBERS
        )
    if agreement.strategy.precision == "int8":
        reveals = "How large the changes to the weights were. They are part of those changes."
        yield Disclosure("Scales of the changes", "Each round", reveals, SERVER, [protocol.TRAIN], tensors=[SCALES])
    if Parts(agreement).sent_by(member.name, masked=True):
        yield MASKING_KEYS
    # Counts and scores carry no noise, so a site that adds noise keeps them to itself.
    if not agreement.privacy.adds_noise:
        yield from _counts_and_scores(agreement, member)
    yield from (FRESH_START, PLACE, RECEIPTS, ERRORS)


def _counts_and_scores(agreement: Agreement, member: Member) -> Iterator[Disclosure]:
    sites = len(agreement.clients)
    yield Disclosure(
        "The number of training images",
        "On joining",
        "How much data the site has, and whether it has been checked for images in common.",
        messages=[protocol.HELLO],
        numbers=[name for name in protocol.HELLO_NUMBERS if name not in protocol.EXTRACTOR_NUMBERS],
    )
    yield Disclosure(
        "Blinded hashes of images",
        "At the start, and when a site joins late",
        "How many images the site has. Each is a fingerprint of a file, scrambled with a secret key. A party that "
        "breaks the protocol could test whether the site trains on a file that the party already holds.",
        to="The other sites, through the server",
        messages=[protocol.OVERLAP_ASK, protocol.OVERLAP_ANSWER],
        tensors=protocol.blinded_tensors(sites),
    )
    yield Disclosure(
        "Counts of images in common",
        "After the blinded hashes",
        "The size of each of the site's splits, and how many of those images each site trains on, but not which.",
        messages=[protocol.OVERLAP_COUNT],
        numbers=protocol.overlap_numbers(sites),
    )
    yield Disclosure(
        "Training error and validation score",
        "Each round",
        "How well the site's model is doing, as averages. With very few images, an average says much about each.",
        messages=[protocol.TRAIN],
        numbers=protocol.TRAIN_NUMBERS,
    )
    yield Disclosure(
        "Test scores",
        "At the end",
        "How good the site's final model is, as averages. They appear in the server's report.",
        messages=[protocol.FINISH],
        numbers=final_numbers(),
    )
    if member.share_verdict:
        yield Disclosure(
            "The verdict on joining",
            "At the end",
            "The site's score alone and without images, and how much it gained. They appear in the server's report.",
            messages=[protocol.FINISH],
            numbers=protocol.VERDICT_NUMBERS,
        )


# Scores go by their own names.
NUMBER_TITLES = {
    "feature_width": "numbers for each part of an image",
    "grid": "parts along an image's side",
    "concepts": "words in the agreed list",
    "zero_shot": "image model reads words (1 is yes)",
    "backbone": "fingerprint of the image model",
    "images": "training images",
    "overlaps_checked": "already checked for images in common (1 is yes)",
    "afresh": "asks to start afresh (1 is yes)",
    "place": "place in the list of sites, from 0",
    "loss": "training error",
    "val": "validation score",
    "best_round": "round whose model was kept",
    "alone": "score alone",
    "gain_low": "gain by joining, at least",
    "gain_high": "gain by joining, at most",
    "floor": "score without images",
}
