"""Opens a run folder of any kind and any release, to read it."""

from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from fedaim.errors import FedaimError
from fedaim.eval.results import ClientResult, RoundRecord
from fedaim.settings.file import check_settings
from fedaim.settings.schema import Agreement
from fedaim.settings.stored import with_earlier_values
from fedaim.storage.checkpoints import saved_values
from fedaim.storage.run_folder import RunFolder


@dataclass(frozen=True)
class Run:
    folder: RunFolder
    kind: str  # "run", "server", "site", "comparison" or "pooled"
    agreement: Agreement
    sites: list[str]  # those that the folder knows about: one, in a site's own

    @cached_property
    def server(self) -> dict[str, Any]:
        """What the server's checkpoint holds besides weights. Empty before its first round."""
        return saved_values(self.folder.server_checkpoint).get("server", {})

    def curve(self, site: str) -> list[RoundRecord]:
        """The rounds that the site has trained. A server knows those that it used."""
        if self.kind == "server":
            rounds = self.server.get("rounds", {}).get(site, [])
        elif self.folder.result(site).exists():
            return ClientResult.load(self.folder.result(site)).rounds
        elif self.kind == "pooled":
            rounds = saved_values(self.folder.checkpoint("pooled")).get(f"best/{site}", {}).get("rounds", [])
        else:
            rounds = saved_values(self.folder.checkpoint(site)).get("best", {}).get("rounds", [])
        return [RoundRecord(**record) for record in rounds]

    def has_finished(self, site: str) -> bool:
        return site in self.server.get("results", {}) if self.kind == "server" else self.folder.result(site).exists()

    def arms(self) -> dict[str, "Run"]:
        """The runs inside a comparison, by their folder."""
        inside = self.folder.root / "runs"
        found = (path.parent for depth in ("*", "*/*", "*/*/*") for path in inside.glob(f"{depth}/run.json"))
        return {folder.relative_to(inside).as_posix(): open_run(folder) for folder in sorted(found)}


def open_run(root: Path) -> Run:
    folder, source = RunFolder(root), str(root / "run.json")
    if not root.is_dir() or not (stored := folder.description()):
        raise FedaimError(f"{root}: holds no run. Name the --out folder of run, compare, server or client.")
    settings = with_earlier_values(Agreement, stored.get("settings"), source, whole=False)
    agreement = check_settings(Agreement, settings or {}, source)
    kind, names = str(stored.get("kind")), [member.name for member in agreement.clients]
    return Run(folder, kind, agreement, [name for name in names if kind != "site" or name in stored.get("data", ())])
