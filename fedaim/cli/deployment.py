"""provision, server, client and flower-app."""

from pathlib import Path
from typing import Annotated

import typer

from fedaim.cli.console import print_table, say, tell, tell_epsilon
from fedaim.cli.options import FederationFile, Forget, From, Out, Overrides
from fedaim.cli.training import print_results
from fedaim.settings.file import load_agreement, parse_overrides

KitFolder = Annotated[Path, typer.Argument(metavar="KIT", help="A folder from `fedaim provision`.")]


def provision(
    file: FederationFile,
    address: Annotated[str, typer.Option(metavar="HOST:PORT", help="Where the sites will reach the server.")],
    out: Out,
    overrides: Overrides = None,
) -> None:
    """Write a kit of keys and agreed settings for the server and for each site."""
    from fedaim.launch.deploy.provisioning import provision as write_kits

    agreement = load_agreement(file, parse_overrides(overrides))
    server_kit, *site_kits = write_kits(agreement, address, out)
    tell_epsilon(agreement)
    say(f"The server's kit: {server_kit}")
    for kit in site_kits:
        say(f"Send {kit} to {kit.name} alone, privately.")
    say(f"Keep {out / 'authority'} private, and off the server: `fedaim renew` needs it.")


def flower_app(file: FederationFile, out: Out, overrides: Overrides = None) -> None:
    """Write a Flower App, to submit with `flwr run` to Flower's own SuperLink and SuperNodes."""
    agreement = load_agreement(file, parse_overrides(overrides))
    from fedaim.launch.flower_app import write_app

    write_app(agreement, out)
    say("""Start each site's SuperNode with --node-config 'site="SITE.toml" name="NAME"'.""")
    say(f"Then submit it: flwr run {out} SUPERLINK --stream")
    say("A SuperNode runs whatever code is submitted to it. With `fedaim provision`, a site runs only its own.")


def server(
    kit: KitFolder,
    out: Out,
    listen: Annotated[str | None, typer.Option(metavar="HOST:PORT", help="If not the kit's port, everywhere.")] = None,
    old: From = None,
    forget: Forget = None,
) -> None:
    """Run the server until the last round is done. The same command again resumes."""
    from fedaim.launch.deploy.kits import open_kit

    opened = open_kit(kit, for_server=True)
    from fedaim.launch.deploy.server import serve

    results = serve(opened, out, listen, old, forget or ())
    for note in (note for result in results for note in result.notes):
        tell(f"Warning: {note}", "yellow")
    print_results({result.name: result.test for result in results}, out)


def client(
    kit: KitFolder,
    data: Annotated[Path, typer.Option(metavar="FILE", help="This site's own TOML file of data paths.")],
    out: Out = Path("fedaim-site"),
    check: Annotated[bool, typer.Option("--check", help="Test data, disk and connection, and stop.")] = False,
    compare: Annotated[bool, typer.Option("--compare", help="Afterwards train alone too, and compare.")] = False,
    old: From = None,
    accept: Annotated[
        str | None, typer.Option(metavar="CODE", help="Agree to the changed terms that were shown.")
    ] = None,
) -> None:
    """Run one site until the last round is done. The same command again resumes."""
    from fedaim.launch.deploy.kits import open_kit

    opened = open_kit(kit, for_server=False)
    if check:
        from fedaim.launch.deploy.consent import as_accepted
        from fedaim.launch.deploy.preflight import preflight

        rows = preflight(as_accepted(opened, out, old), data, out)
        print_table(["check", "result", ""], [(name, end, "" if end == "FAILED" else text) for name, end, text in rows])
        for name, _, fix in (row for row in rows if row[1] == "FAILED"):
            tell(f"Error: {name}: {fix}", "red")
        raise typer.Exit(int(any(result != "ok" for _, result, _ in rows)))
    from fedaim.launch.deploy.site import take_part

    result, comparisons = take_part(opened, data, out, compare, old, accept)
    for comparison in comparisons:
        say(comparison.sentence)
    print_results({result.name: result.test}, out)
