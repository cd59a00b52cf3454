"""Stops a site whose past and its server's do not agree, as after a folder was lost or an old copy restored."""

from dataclasses import dataclass

from fedaim.clients.audit import AuditLog
from fedaim.clients.forgetting import Forgetting
from fedaim.errors import FedaimError
from fedaim.federation.protocol import AHEAD, BEHIND, DISAGREES, Refusal
from fedaim.machine.terminal import log
from fedaim.storage.lineage import Past
from fedaim.storage.origin import SiteOrigin
from fedaim.storage.run_folder import RunFolder
from fedaim.storage.site_record import SiteRecord


@dataclass(frozen=True)
class Progress:
    """As the server tells it."""

    completed: int  # rounds
    counted: int  # the last round in which it used this site's update
    past: Past | None  # of the runs that it goes on from; None if there are none


@dataclass
class Continuity:
    name: str
    folder: RunFolder
    audit_log: AuditLog
    origin: SiteOrigin | None
    record: SiteRecord
    adds_noise: bool
    forgetting: Forgetting
    _has_read_log: bool = False

    def check_own_files(self, done: int) -> None:
        """A round trained twice draws noise twice, and so spends more than the report would say."""
        if self.adds_noise and (sent := max(self.audit_log.read().rounds_sent, default=0)) > done:
            raise FedaimError(
                f"{self.folder.checkpoint(self.name)}: lacks round {sent}, which {self.audit_log.path} shows was sent. "
                "Going on would understate epsilon. Restore it from a copy, or start a new run."
            )

    def check_against(self, server: Progress, done: int) -> None:
        if server.counted > done:
            raise Refusal(
                BEHIND,
                f"{self.name} took part in round {server.counted}, but {self.folder.checkpoint(self.name)} "
                + (f"ends at round {done}" if done else "is gone")
                + ". Restore it from a copy, or start a new run. Check too that no one else uses this kit.",
            )
        if done > server.completed + 1:
            raise Refusal(
                AHEAD,
                f"{self.name} has trained round {done}, but the server knows of only {server.completed}. "
                "Restore the server's folder from a copy. For a new run, use a new --out.",
            )
        self._check_origins(server)
        self.forgetting.follow(server.past, server.completed, done)
        if not self._has_read_log and server.counted and server.counted not in self.audit_log.read().rounds_sent:
            log.warning(
                "%s: lacks round %d, which was sent. Part of it has been lost.", self.audit_log.path, server.counted
            )
        self._has_read_log = True

    def _check_origins(self, server: Progress) -> None:
        if server.past is None and self.origin and self.origin.shared_parts:
            raise Refusal(
                DISAGREES,
                f"{self.name} goes on from an earlier run, but the server starts from nothing. "
                "Ask the organiser to give it --from, or start here without.",
            )
        if not (
            gaps := [gap for gap in self.record.gaps_against(server.past or Past()) if gap not in self.record.gaps]
        ):
            return
        if "missing_run" in gaps:
            how = "its --from names a folder from before that" if self.record.runs else "was started without --from"
            fact = f"{self.name} took part in a run that the server goes on from, but {how}"
            if self.adds_noise and self.record.is_spending_known and all(run.is_on for run in self.record.runs):
                raise Refusal(
                    BEHIND,
                    f"{fact}, so its epsilon would be understated. Give --from its latest folder, with a new --out.",
                )
            log.warning("%s. Its splits and its own part of the model are not those of that run.", fact)
            self.record.must_forget |= bool(self.record.listed)  # it cannot tell what it trained on in that run
        self.record.add_gaps(gaps)
        self.record.save(self.folder.record(self.name))
