"""keygen, invite, revoke, rekey, amend and renew."""

from pathlib import Path
from typing import Annotated

import typer

from fedaim.cli.console import say, tell
from fedaim.cli.options import Out, Overrides
from fedaim.errors import FedaimError
from fedaim.settings.file import parse_overrides

Kits = Annotated[Path, typer.Argument(metavar="KITS", help="The folder that `fedaim provision` wrote.")]
Name = Annotated[str, typer.Argument(metavar="NAME", help="The site's name.")]
PublicKey = Annotated[
    Path | None, typer.Option("--key", metavar="FILE", help="The public.pem that the site made with `fedaim keygen`.")
]
NEXT_RUN = "It holds from the server's next run. Each site is then shown the change, and must accept it."
RESTART = "Start the server again with this kit; until then it goes on as before."


def keygen(out: Out) -> None:
    """At a site: make its own key, so that the organiser never holds it."""
    from fedaim.launch.deploy.membership import PUBLIC_KEY, make_own_key

    key_id = make_own_key(out)
    say(f"Send {out / PUBLIC_KEY} to the organiser, and confirm its id by another way, such as a call: {key_id[:20]}")
    say(f"Keep {out / 'private.key'} secret, and copy it into this site's kit.")


def invite(
    kits: Kits,
    name: Name,
    task: Annotated[str, typer.Option(help="captioning or vqa.")],
    decoder: Annotated[str | None, typer.Option(help="If not that of the first site with this task.")] = None,
    share_decoder: Annotated[bool, typer.Option("--share-decoder", help="It shares its decoder.")] = False,
    key: PublicKey = None,
    overrides: Overrides = None,
) -> None:
    """Add one site, and write its kit."""
    from fedaim.launch.deploy import membership

    client = {"name": name, "task": task, "share_decoder": share_decoder} | ({"decoder": decoder} if decoder else {})
    server = membership.invite(kits, client, key, parse_overrides(overrides))
    name = server.agreement.clients[-1].name
    _hand_over(kits, name, server.sites[name], is_own=key is not None)
    say(NEXT_RUN)


def rekey(kits: Kits, name: Name, key: PublicKey = None) -> None:
    """Replace one site's key. The old one is refused from then on."""
    from fedaim.launch.deploy import membership

    _hand_over(kits, name, membership.replace_key(kits, name, key).sites[name], is_own=key is not None)
    say(RESTART)


def _hand_over(kits: Path, name: str, public_key: str, is_own: bool) -> None:
    from fedaim.launch.deploy.kits import key_id

    if is_own:
        say(f"Confirm the key's id with {name}: {key_id(public_key.encode())[:20]}")
        say(f"Send {kits / 'sites' / name} to {name}, which adds its own private.key.")
    else:
        say(f"Send {kits / 'sites' / name} to {name} alone, privately.")


def revoke(kits: Kits, name: Name) -> None:
    """Shut one site out. What the shared weights have learnt from it stays in them."""
    from fedaim.launch.deploy import membership

    server = membership.revoke(kits, name)
    say(f"{name} is revoked. {RESTART}")
    try:
        membership.next_agreement(server)
    except FedaimError as error:
        tell(f"Warning: {error}", "yellow")


def amend(kits: Kits, overrides: Overrides = None) -> None:
    """Change the agreed settings with --set, without new kits."""
    from fedaim.federation.changes import changes_between
    from fedaim.launch.deploy import membership

    if not overrides:
        raise FedaimError("Say what to change, such as --set rounds=10.")
    changes = changes_between(*membership.amend(kits, parse_overrides(overrides)))
    for line in changes:
        say(line)
    say(NEXT_RUN if changes else f"Nothing changes that a site must accept. {RESTART}")


def renew(
    kits: Kits,
    new_authority: Annotated[
        bool, typer.Option("--new-authority", help="If the authority's key is lost, or any server key was stolen.")
    ] = False,
) -> None:
    """Give the server a new certificate and key."""
    from fedaim.launch.deploy import provisioning

    server = provisioning.renew(kits, new_authority)
    say(f"The certificate lasts until {server.expires():%Y-%m-%d}. {RESTART}")
    if new_authority:
        say(f"Every site must put {server.folder / 'ca.pem'} in place of the one in its kit.")
