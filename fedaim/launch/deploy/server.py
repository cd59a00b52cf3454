"""`fedaim server`: the SuperLink and the ServerApp. It needs no site's files."""

import json
from collections.abc import Sequence
from contextlib import AbstractContextManager
from dataclasses import replace
from pathlib import Path

from fedaim.eval.comparison import Comparison
from fedaim.eval.report import write_run_report
from fedaim.eval.results import Assessment, ClientResult, RoundRecord
from fedaim.federation.overlap import Overlap
from fedaim.federation.protocol import VERDICT_NUMBERS, terms
from fedaim.launch.deploy.about import About
from fedaim.launch.deploy.certificates import expiry_warning
from fedaim.launch.deploy.kits import CERTIFICATE, PRIVATE_KEY, Kit, default_interface, split_address, warn_if_exposed
from fedaim.launch.deploy.membership import next_agreement
from fedaim.launch.going_on import find_origin
from fedaim.launch.resuming import agreement_of
from fedaim.machine.terminal import log
from fedaim.server.state import ServerState
from fedaim.settings import derived
from fedaim.settings.schema import Agreement
from fedaim.storage.run_folder import RunFolder
from fedaim.storage.site_record import forgotten_runs
from fedaim.transport.server_app import build_server_app
from fedaim.transport.strategies import check_strategy
from fedaim.transport.superlink import superlink
from fedaim.transport.superlink_grid import SuperLinkGrid


def serve(
    kit: Kit, out: Path, listen: str | None = None, old: Path | None = None, forget: Sequence[str] = ()
) -> list[ClientResult]:
    folder = RunFolder(out)
    kit = replace(kit, agreement=(agreement := _for_this_run(kit, folder)))
    if warning := expiry_warning(kit.expires()):
        log.warning("%s", warning)
    host, port = split_address(listen or kit.address)
    host = host if listen else default_interface(host)
    check_strategy(agreement)
    origin = find_origin(folder, old, "server", agreement, (), forget)
    with origin.claim(folder, {"kind": "server", "settings": terms(agreement)}):
        with listening(kit, host, port) as (grid, nodes):
            log.info("Listening on %s:%d", host, port)
            grid.serve(build_server_app(agreement, nodes, folder.server, deployed=True))
        return report_on(kit, folder)


def report_on(kit: Kit, folder: RunFolder) -> list[ClientResult]:
    """Write the server's report, once the run is over."""
    state = ServerState.load(folder.server)
    results = _aggregates(kit, state, folder)
    verdicts = [found for r in results if (found := Comparison.shared_by(r, state.results.get(r.name, {})))]
    write_run_report(folder, kit.agreement, results, [Overlap(**one) for one in state.overlaps or ()], verdicts)
    return results


def listening(kit: Kit, host: str, port: int) -> AbstractContextManager[tuple[SuperLinkGrid, dict[str, int]]]:
    """A site is known by its registered key, never by what it says of itself."""
    warn_if_exposed(kit.folder / PRIVATE_KEY)
    keys = {member.name: kit.sites[member.name] for member in kit.agreement.clients if member.name in kit.sites}
    return superlink(host, port, kit.folder / CERTIFICATE, kit.folder / PRIVATE_KEY, keys, About(kit))


def _for_this_run(kit: Kit, folder: RunFolder) -> Agreement:
    """A run that has begun keeps its list of sites, whoever has been invited or revoked since."""
    if folder.description() is None:
        return next_agreement(kit)
    begun = agreement_of(folder)
    names = [member.name for member in begun.clients]
    if waiting := [name for name in kit.sites if name not in names]:
        log.info("%s can join the next run: stop this one, and go on with --from.", ", ".join(waiting))
    if names == [member.name for member in kit.agreement.clients]:
        return kit.agreement
    return derived.with_members_of(kit.agreement, begun)


def _aggregates(kit: Kit, state: ServerState, folder: RunFolder) -> list[ClientResult]:
    agreement, results = kit.agreement, []
    # In release 0.2, a site that kept the model that it trained alone sent its scores without a best round.
    could_fall_back = "fall_back" in json.loads((folder.root / "run.json").read_bytes())["settings"]["training"]
    for member in agreement.clients:
        scores = dict(state.results.get(member.name, {}))
        best_round = int(scores.pop("best_round", 0)) or None
        is_counted = member.name in state.images and not agreement.privacy.adds_noise
        absent = f"{member.name} was away at the end. Start it and the server again, and it will finish."
        if member.name not in kit.sites:
            absent = f"{member.name} was revoked. The shared weights remember its data until a run with --forget."
        results.append(
            ClientResult(
                name=member.name,
                task=member.task,
                decoder=member.decoder,
                images={"train": state.images[member.name]} if is_counted else {},
                test={metric: score for metric, score in scores.items() if metric not in VERDICT_NUMBERS},
                assessment=Assessment(floor=scores.get("floor")),
                rounds=[RoundRecord(**record) for record in state.rounds.get(member.name, ())],
                best_round=best_round,
                kept_alone=could_fall_back and bool(scores) and best_round is None,
                ancestors=folder.ancestors,
                forgotten_ancestors=forgotten_runs(folder, member.name),
                notes=[] if member.name in state.results else [absent],
            )
        )
    return results
