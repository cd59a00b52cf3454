"""`fedaim client`: one site, from its kit and its own file of data paths."""

import time
from contextlib import closing
from pathlib import Path

import httpx

from fedaim.clients.overlap import saved_overlaps
from fedaim.clients.site import Site
from fedaim.data.dataset import load_dataset
from fedaim.data.overlap import find_overlaps
from fedaim.data.samples import Dataset
from fedaim.data.skips import log_skipped
from fedaim.errors import FedaimError
from fedaim.eval.comparison import Comparison
from fedaim.eval.report import write_comparisons, write_run_report
from fedaim.eval.results import ClientResult
from fedaim.federation import protocol
from fedaim.launch.compare import check_comparable
from fedaim.launch.deploy import consent, contact
from fedaim.launch.deploy.kits import PRIVATE_KEY, Kit, warn_if_exposed
from fedaim.launch.deploy.site_file import load_site
from fedaim.launch.embedded import identity, log_notes, train_federated
from fedaim.launch.going_on import find_origin
from fedaim.launch.kept_backbone import with_kept_backbone
from fedaim.launch.resuming import keep_samples
from fedaim.launch.withdrawal import clear_withdrawn
from fedaim.machine.terminal import log
from fedaim.models.families import open_features
from fedaim.settings import derived
from fedaim.settings.schema import Agreement
from fedaim.storage.activity import ActivityFile
from fedaim.storage.run_folder import RunFolder
from fedaim.storage.site_record import forgotten_runs
from fedaim.transport.client_app import build_client_app
from fedaim.transport.supernode import BUSY_INTERVAL, Answerer, SuperNode, kind_of

POLL_SECONDS, RETRY_SECONDS = 0.5, 2
STALE_SECONDS = 2 * BUSY_INTERVAL + 30  # by then the server has dropped a connection that died


def take_part(
    issued: Kit, site_file: Path, out: Path, compare: bool, old: Path | None = None, accept: str | None = None
) -> tuple[ClientResult, list[Comparison]]:
    folder = RunFolder(out)
    warn_if_exposed(issued.folder / PRIVATE_KEY)
    kit = _on_agreed_terms(issued, folder, old, accept)
    agreement, member, settings = load_site(kit, site_file)
    origin = find_origin(folder, old, "site", agreement, [member.name])
    dataset = load_dataset(settings, origin.histories(folder).get(member.name))
    log_skipped(member.name, dataset.skipped)
    clear_withdrawn({member.name: dataset})
    if compare := compare or member.share_verdict:
        check_comparable(member.name, dataset)
    own = member.model_dump(include={"decoder", "language_model"})

    def against_alone(result: ClientResult) -> Comparison:
        """The run alone is trained once, and read again after that."""
        alone = train_alone(derived.alone(agreement, member), dataset, folder, old)
        return Comparison.of({"alone": [alone], "federated": [result]})

    with origin.claim(folder, identity("site", agreement, {member.name: dataset}) | own):
        keep_samples(folder, {member.name: dataset})
        consent.record(issued, kit, out)
        is_finished = folder.result(member.name).exists()
        # Before the long extraction, if the server is up. A finished site has no need of it.
        is_up = _server_is_up(kit)
        if is_up or not is_finished:
            features = open_features(with_kept_backbone(agreement, folder, origin), [member])
            site = Site(agreement, member, dataset, features[member.name], folder)
            if member.share_verdict:
                site.verdict = lambda result: against_alone(result).to_share()
            has_trained = site.has_final_average or site.done == agreement.rounds
            if has_trained and not _server_is_up(kit):
                site.finish_at_home()
            else:
                _answer_until_finished(kit, site)
        result, comparisons = ClientResult.load(folder.result(member.name)), []
        log_notes([result])
        if compare:
            comparisons = [against_alone(result)]
            write_comparisons(folder, comparisons)
        overlaps = find_overlaps({member.name: dataset}) + saved_overlaps(folder)
        write_run_report(folder, agreement, [result], overlaps, comparisons)
    return result, comparisons


def _on_agreed_terms(issued: Kit, folder: RunFolder, old: Path | None, accept: str | None) -> Kit:
    kit, about = consent.as_accepted(issued, folder.root, old), None
    while about is None:
        try:
            about = contact.ask_about(kit)
        except contact.Unreachable:
            if not accept or protocol.fingerprint(kit.agreement).startswith(accept):
                break
            log.info("Waiting for %s, to see the terms that --accept names.", kit.address)
            time.sleep(5 * RETRY_SECONDS)
    if warning := contact.expiry_note(kit, about or {}):
        log.warning("%s", warning)
    if about is None or folder.checkpoint(kit.member.name).exists():
        return kit  # a run that has begun keeps its terms
    contact.check_key(kit, about)
    contact.check_versions(kit, about)
    agreed = consent.on_servers_terms(kit, about, accept)
    if agreed is not kit:
        folder.forget_unused()  # it may have been claimed on the earlier terms, while the server was away
    return agreed


def train_alone(plan: Agreement, dataset: Dataset, folder: RunFolder, old: Path | None) -> ClientResult:
    """After `--from` it goes on from the earlier run's own comparison, so that both arms have trained as long."""
    log.info("Training alone, to compare with the federated model")
    out, name = RunFolder(folder.root / "runs" / "alone"), plan.clients[0].name
    earlier = old / "runs" / "alone" if old and (old / "runs" / "alone" / "run.json").exists() else None
    goes_on = forgotten_runs(folder, name) < len(folder.ancestors)
    origin = find_origin(out, earlier if goes_on else None, "run", plan, [name])
    if goes_on and not origin.summary:
        log.warning("The earlier run has no model trained alone, so this comparison favours the federated one.")
    return train_federated(plan, {name: dataset}, out, origin=origin)[0]


def _server_is_up(kit: Kit) -> bool:
    """Raises on whatever waiting will not mend."""
    try:
        about = contact.ask_about(kit)
    except contact.Unreachable:
        return False
    for check in (contact.check_key, contact.check_versions, contact.check_settings):
        check(kit, about)
    return True


def _is_in_use(kit: Kit) -> bool:
    try:
        return bool(contact.ask_about(kit).get("connected"))
    except contact.Unreachable:
        return False


def _answer_until_finished(kit: Kit, site: Site) -> None:
    with closing(SuperNode(kit, on_heartbeat=(site.folder.root / ".connected").touch)) as node:
        is_waiting, activity, free_at = False, ActivityFile(site.folder.activity), time.monotonic()
        while True:
            try:
                node.connect()
                log.info("Connected to %s as %s", kit.address, site.member.name)
                is_waiting = False
                return _answer(node, site, activity)
            except httpx.HTTPError:
                activity.update(doing=f"waiting for the server at {kit.address}", connected=[], round_began=None)
                is_up = _server_is_up(kit)
                if not (is_up and is_waiting and _is_in_use(kit)):
                    free_at = time.monotonic()
                elif time.monotonic() - free_at > STALE_SECONDS:
                    raise FedaimError(
                        f"{kit.folder}: another process is connected with this kit. Stop one of the two. "
                        "If the other is not yours, have the organiser replace the key."
                    ) from None
                if not is_up and site.is_finished:
                    return None
                if not is_waiting:
                    why = "this kit may be in use or have just been, or the clocks differ" if is_up else "no answer"
                    log.info("Waiting for %s: %s. `fedaim client --check` says more.", kit.address, why)
                is_waiting = True
                time.sleep(RETRY_SECONDS)


def _answer(node: SuperNode, site: Site, activity: ActivityFile) -> None:
    failures: list[Exception] = []
    answerer = Answerer(build_client_app(site, failures.append))
    while True:
        activity.update(doing="waiting for the server's next request", connected=[site.member.name])
        if (message := node.receive()) is None:
            time.sleep(POLL_SECONDS)
            continue
        kind, done = kind_of(message), site.done
        if kind == protocol.TRAIN:
            activity.begin_round("training")
        elif kind == protocol.FINISH:
            activity.pause("choosing and testing its final model")
        reply = answerer.reply_to(message)
        try:
            is_delivered = node.send(reply)
        finally:
            if failures:
                _stop_unless_harmless(failures.pop(), kind, node, site)
        if site.done > done:
            activity.end_round()
            record = site.learner.curve.rounds[-1]
            loss = "" if record.loss is None else f"  loss {record.loss:.2f}"
            log.info("Round %d/%d%s", record.round, site.agreement.rounds, loss)
        if kind == protocol.FINISH and is_delivered:
            return node.leave_quietly()


def _stop_unless_harmless(failure: Exception, kind: str, node: SuperNode, site: Site) -> None:
    """A site that restarts amid the overlap check or a masked round has lost its keys for that exchange only."""
    is_exchange = kind.startswith("query.overlap") or (bool(site.masked) and kind == "train")
    if isinstance(failure, FedaimError) or not is_exchange:
        node.leave_quietly()
        raise failure
    log.warning("Left out of this exchange: %s", failure)
