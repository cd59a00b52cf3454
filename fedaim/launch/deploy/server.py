"""`fedaim server`: the SuperLink and the ServerApp. It needs no site's files."""

from pathlib import Path

from fedaim.eval.comparison import Comparison
from fedaim.eval.report import write_run_report
from fedaim.eval.results import Assessment, ClientResult, RoundRecord
from fedaim.federation.overlap import Overlap
from fedaim.federation.protocol import VERDICT_NUMBERS, terms
from fedaim.launch.deploy.kits import Kit, default_interface, split_address
from fedaim.launch.flower.superlink import superlink
from fedaim.machine.terminal import log
from fedaim.server.app import build_server_app
from fedaim.server.state import ServerState
from fedaim.settings.schema import Agreement
from fedaim.storage.run_folder import RunFolder


def serve(kit: Kit, out: Path, listen: str | None = None) -> list[ClientResult]:
    agreement, folder = kit.agreement, RunFolder(out)
    host, port = split_address(listen or kit.address)
    host = host if listen else default_interface(host)
    with folder.claim({"kind": "server", "settings": terms(agreement)}):
        with superlink(kit, host, port) as (grid, nodes):
            log.info("Listening on %s:%d", host, port)
            grid.serve(build_server_app(agreement, nodes, folder.server, deployed=True))
        state = ServerState.load(folder.server)
        results = _aggregates(agreement, state)
        verdicts = [found for r in results if (found := Comparison.shared_by(r, state.results.get(r.name, {})))]
        write_run_report(folder, agreement, results, [Overlap(**overlap) for overlap in state.overlaps or ()], verdicts)
    return results


def _aggregates(agreement: Agreement, state: ServerState) -> list[ClientResult]:
    results = []
    for member in agreement.clients:
        scores = dict(state.results.get(member.name, {}))
        best_round = int(scores.pop("best_round", 0)) or None
        is_counted = member.name in state.images and not agreement.privacy.noise
        absent = f"{member.name} was away at the end. Start it and the server again, and it will finish."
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
                notes=[] if member.name in state.results else [absent],
            )
        )
    return results
