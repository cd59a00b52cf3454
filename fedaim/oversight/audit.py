"""What left each site, or what a kit would let leave: from the list of parts and the sites' logs."""

from dataclasses import astuple, dataclass, field
from datetime import UTC, datetime
from pathlib import Path

from fedaim.clients.audit import AuditLog, Reading
from fedaim.clients.privacy import Spent, spent_over, total_spent
from fedaim.clients.record import read_record
from fedaim.errors import FedaimError, suggest
from fedaim.eval.heading import run_heading
from fedaim.eval.results import ClientResult
from fedaim.federation.parts import Parts
from fedaim.launch.deploy.kits import MANIFEST, open_kit
from fedaim.oversight.ledger import UNEXPLAINED, Item, Ledger, Values, exposed_to
from fedaim.oversight.retired_parts import parts_of_run
from fedaim.oversight.runs import Run, open_run
from fedaim.settings.member import Member
from fedaim.settings.schema import Agreement
from fedaim.storage.formats import KIT
from fedaim.storage.lineage import FreshStart, Lineage
from fedaim.storage.site_record import Sent, Withdrawal
from fedaim.storage.traffic import Count, Traffic


@dataclass
class SiteAudit:
    items: list[Item]
    epsilon: float | None  # earlier runs included. None: no such guarantee
    no_epsilon_because: str | None = None  # where this run has noise all the same
    own_message_epsilon: float | None = None  # against a reader of its unmasked message, where the noise is divided
    exposed_to: list[str] = field(default_factory=list)  # other sites that can each work out its changes
    counted_by_server: Count | None = None  # where the folder holds the server's own count
    # The rest comes from the site's log, which a kit and a server's folder lack.
    messages: int | None = None
    bytes: int | None = None
    earlier_runs: list[Sent] = field(default_factory=list)  # what it sent in each, which the above leave out
    withdrawals: list[Withdrawal] = field(default_factory=list)
    fresh_starts: list[FreshStart] = field(default_factory=list)
    must_forget: bool = False  # it has withdrawn data, and no run has started afresh since
    reported_bytes: int | None = None  # the report's "Sent"
    kept_alone: bool = False  # release 0.2 let a site keep the model that it trained alone
    values: list[Values] = field(default_factory=list)
    seal: str | None = None
    unchained_lines: int = 0  # written before logs were chained
    unreadable_lines: list[int] = field(default_factory=list)
    problems: list[str] = field(default_factory=list)


@dataclass
class Audit:
    kind: str  # "kit", or that of the run folder
    made: datetime
    agreement: Agreement
    sites: dict[str, SiteAudit]
    address: str | None = None  # the server's, in a kit
    counted_since: str | None = None  # when the server began to count
    heading: str = ""  # names the run and its date, or the kit
    ancestors: list[str] = field(default_factory=list)  # the runs that it goes on from
    fresh_starts: list[FreshStart] = field(default_factory=list)  # as the server knows them, or else the site

    @property
    def problems(self) -> list[str]:
        return [f"{name}: {problem}" for name, site in self.sites.items() for problem in site.problems]


def audit(root: Path, site: str | None = None, signed: str | None = None) -> Audit:
    """`signed` is the seal on an earlier page: the log must still hold all that it held then."""
    now = datetime.now(UTC).replace(microsecond=0)
    if (root / MANIFEST).is_file():
        kit = open_kit(root, for_server=KIT.read(root / MANIFEST).get("site") is None)
        agreement, parts = kit.agreement, Parts(kit.agreement)
        members = _chosen(agreement, [kit.site] if kit.site else [m.name for m in agreement.clients], site)
        spent = astuple(spent_over(agreement, agreement.rounds))
        found = Audit(
            "kit", now, agreement, {m.name: SiteAudit(Ledger(agreement, parts, m).items, *spent) for m in members}
        )
        found.address, found.heading = kit.address, f"Kit “{root.resolve().name}”, as of {now.date()}"
    else:
        outer = open_run(root)
        run = _federation_in(outer)
        parts = parts_of_run(run.agreement, run.folder.retired)
        traffic = Traffic.read(run.folder.traffic)
        sites = {m.name: _site_of(run, parts, m, signed) for m in _chosen(run.agreement, run.sites, site)}
        for name, one in sites.items():
            one.counted_by_server = traffic.sites.get(name, Count()) if traffic else None
        found = Audit(outer.kind, now, run.agreement, sites, counted_since=traffic.since if traffic else None)
        found.ancestors, found.heading = run.folder.ancestors, run_heading(root)
        found.fresh_starts = Lineage.before(run.folder).fresh_starts or next(iter(sites.values())).fresh_starts
    for name, one in found.sites.items():
        one.exposed_to = exposed_to(parts, name)
    if signed and [site.messages is not None for site in found.sites.values()] != [True]:
        raise FedaimError("--signed checks one site's log. Name that site's folder, or a run's folder and --site.")
    return found


def _federation_in(run: Run) -> Run:
    if run.kind == "comparison":
        if first := run.arms().get(f"seed-{run.agreement.seed}/federated"):
            return first
        raise FedaimError(f"{run.folder.root}: its federated arm has not begun, so nothing has been sent.")
    if run.kind == "pooled":
        raise FedaimError(f"{run.folder.root}: is a pooled arm, which sends no messages. Name a federated run.")
    return run


def _chosen(agreement: Agreement, names: list[str], site: str | None) -> list[Member]:
    if site is not None and site not in names:
        raise FedaimError(f"--site: this folder has no site named '{site}'. {suggest(site, names)}")
    return [member for member in agreement.clients if member.name in names and site in (None, member.name)]


def _at_most(run: Run, name: str) -> Spent:
    """As far as a server can tell: if the site took part in every round of every run that it was a member of."""
    if not run.agreement.privacy.adds_noise:
        return Spent()
    if (earlier := Lineage.before(run.folder).most_spent_by(name)) is None:
        return Spent(None, "The server does not know what it sent in earlier runs. The site's own audit may")
    if not all(noise.is_on for noise, _ in earlier):
        return Spent(None, "It was a member of an earlier run without noise")
    return spent_over(run.agreement, run.agreement.rounds, earlier)


def _site_of(run: Run, parts: Parts, member: Member, signed: str | None) -> SiteAudit:
    if run.kind == "server":
        return SiteAudit(Ledger(run.agreement, parts, member).items, *astuple(_at_most(run, member.name)))
    record, result = read_record(run.folder, member.name), run.folder.result(member.name)
    reading = AuditLog(run.folder.audit_log(member.name)).read()
    ledger = Ledger(run.agreement, parts, member, reading.entries)
    problems = [*reading.changes, *_gaps(run, member.name, reading)]
    if signed and signed.strip().lower() not in reading.seals:
        problems.append("The log no longer holds what was signed under the seal that you gave.")
    if any(item.name == UNEXPLAINED.name for item in ledger.items):
        problems.append("The log lists something that the agreement does not explain.")
    # A round that is sent again repeats the same noised update, and so spends nothing more.
    spent = total_spent(run.agreement, len(reading.rounds_sent), record)
    return SiteAudit(
        ledger.items,
        spent.epsilon,
        spent.none_because,
        spent.own_message,
        earlier_runs=record.runs,
        withdrawals=record.withdrawals,
        fresh_starts=record.fresh_starts,
        must_forget=record.must_forget,
        reported_bytes=sum(one.sent for one in run.curve(member.name)),
        kept_alone=result.exists() and ClientResult.load(result).kept_alone,
        messages=len(reading.entries),
        bytes=sum(item.bytes for item in ledger.items),
        values=ledger.values,
        seal=reading.seal,
        unchained_lines=sum(entry.previous is None for entry in reading.entries),
        unreadable_lines=reading.cut_short,
        problems=problems,
    )


def _gaps(run: Run, name: str, reading: Reading) -> list[str]:
    """Shows a log that was deleted with its seal. The latest round may be trained and not yet sent."""
    trained = [record.round for record in run.curve(name)][:-1]
    if lacking := [number for number in trained if number not in reading.rounds_sent]:
        return [f"The site trained round {lacking[0]}, and the log does not list it."]
    return []
