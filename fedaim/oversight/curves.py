"""Copies learning curves into TensorBoard's event files, a folder for each site."""

from pathlib import Path

from fedaim.errors import FedaimError
from fedaim.oversight.runs import Run, open_run
from fedaim.settings.catalog import main_metric

_SUFFIX = ".fedaim"


class CurveWriter:
    """Each `write` adds the rounds that are new. The first replaces what an earlier command wrote."""

    def __init__(self, root: Path, out: Path) -> None:
        try:
            from tensorboardX import SummaryWriter
        except ImportError:
            raise FedaimError("--tensorboard needs an extra. Install it: pip install 'fedaim[tensorboard]'") from None
        self._root, self._out, self._open = root, out, SummaryWriter
        self._writers: dict[Path, SummaryWriter] = {}
        self._written: dict[Path, int] = {}

    def write(self) -> None:
        run = open_run(self._root)
        for place, inner in {"": run, **run.arms()}.items():
            for name in inner.sites:
                self._write_site(inner, name, self._out / place / name)

    def close(self) -> None:
        for writer in self._writers.values():
            writer.close()

    def _write_site(self, run: Run, name: str, folder: Path) -> None:
        if not (new := [record for record in run.curve(name) if record.round > self._written.get(folder, 0)]):
            return
        if folder not in self._writers:
            for earlier in folder.glob(f"events.out.tfevents.*{_SUFFIX}"):
                earlier.unlink()
            # An absolute path, as tensorboardX takes one that starts like "s3:" for an address.
            self._writers[folder] = self._open(str(folder.absolute()), flush_secs=2, filename_suffix=_SUFFIX)
        metric = next(main_metric(member.task) for member in run.agreement.clients if member.name == name)
        for record in new:
            for tag, value in (("training/loss", record.loss), (f"validation/{metric}", record.val)):
                if value is not None:
                    self._writers[folder].add_scalar(tag, value, record.round)
        self._written[folder] = new[-1].round
