"""Withdrawal at a site. No trained weight can be made to forget one patient, so every site's are given up.

A site asks for that in its greeting, and gives no reason. The server then tells all sites that the run starts afresh.
"""

from collections.abc import Callable, Iterable
from dataclasses import dataclass

from fedaim.data.samples import Dataset
from fedaim.federation.protocol import MUST_FORGET, Refusal
from fedaim.storage.lineage import FreshStart, Past
from fedaim.storage.origin import SiteOrigin
from fedaim.storage.run_folder import RunFolder
from fedaim.storage.site_record import SiteRecord, Withdrawal


def enter_withdrawals(record: SiteRecord, dataset: Dataset, folder: RunFolder, learnt: Iterable[str]) -> None:
    """`learnt` are the files that the earlier weights may have learnt from."""
    withdrawn, present, learnt = dataset.withdrawn, dataset.splits_by_content(), set(learnt)
    new_files = withdrawn.files.difference(record.withdrawn) & (record.files.keys() | learnt)
    new_lines = [is_known for line, is_known in withdrawn.lines.items() if line not in record.listed]
    # Where the record cannot tell what a new line names, or all that was trained on, it assumes the worst.
    is_vague = record.is_coarse or record.unrecorded or set(record.gaps) - {"weights_file"}
    may_hold = (new_lines and is_vague) or (not all(new_lines) and learnt.difference(present))
    if folder.ancestors and (new_files or may_hold):
        trained = len(new_files & learnt)
        record.withdrawals.append(Withdrawal(files=len(new_files), trained=trained, runs=folder.ancestors))
        record.must_forget |= bool(trained or may_hold)
    record.listed = sorted(withdrawn.lines)
    record.withdrawn = sorted(withdrawn.files.union(record.withdrawn).difference(present))


@dataclass
class Forgetting:
    name: str
    folder: RunFolder
    dataset: Dataset
    record: SiteRecord
    origin: SiteOrigin | None
    untrain: Callable[[], None] | None = None  # once the model has inherited: what undoes that

    def __post_init__(self) -> None:
        if self.record.must_forget:
            self._give_up_own_model()

    def follow(self, past: Past | None, completed: int, done: int) -> None:
        """Before each request, with what the server says of its past and of the rounds that it has completed."""
        if past is None:  # it starts from nothing
            if self.record.must_forget and not done:
                self._start_afresh(0)
        elif past.is_afresh or past.fresh_starts > self.record.servers_fresh_starts:
            if done and past.fresh_starts > self.record.servers_fresh_starts:
                raise Refusal(
                    MUST_FORGET,
                    f"The federation has started afresh, and {self.name} has already trained on its earlier weights. "
                    f"Give --from {self.folder.root}, with a new --out.",
                )
            if past.is_afresh or not self.record.must_forget:
                self._start_afresh(past.fresh_starts)
        if completed:
            self.check_forgotten()

    def check_forgotten(self) -> None:
        if self.record.must_forget:
            raise Refusal(
                MUST_FORGET,
                f"{self.name} has withdrawn data that the shared weights may have learnt from, and this run began with "
                f"those weights. Ask the organiser for a new run with --forget {self.name}.",
            )

    def _give_up_own_model(self) -> None:
        if self.origin and self.origin.weights:
            self.origin.forget()
            self.origin.save(self.folder.origin(self.name))
            if self.untrain:
                self.untrain()

    def _start_afresh(self, count: int) -> None:
        self._give_up_own_model()
        record, runs = self.record, self.folder.ancestors
        is_new = bool(runs) and not any(start.runs == runs for start in record.fresh_starts)
        if is_new or record.must_forget or record.servers_fresh_starts != count:
            record.fresh_starts += [FreshStart(runs=runs)] * is_new
            record.forgotten = sorted(record.trained - training_files(self.dataset))
            record.must_forget, record.servers_fresh_starts = False, count
            record.save(self.folder.record(self.name))


def training_files(dataset: Dataset) -> set[str]:
    return {file for image in dataset.images("train") for file in dataset.contents(image)}
