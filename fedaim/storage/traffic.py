"""The server's own count of what each site has sent it, to set beside the sites' logs."""

from datetime import UTC, datetime
from pathlib import Path

from pydantic import BaseModel, Field, ValidationError

from fedaim.errors import FedaimError
from fedaim.storage.formats import TRAFFIC


class Count(BaseModel):
    messages: int = 0
    bytes: int = 0


class Traffic(BaseModel):
    since: str = Field(default_factory=lambda: datetime.now(UTC).isoformat("T", "seconds"))
    sites: dict[str, Count] = {}

    def add(self, site: str, size: int) -> None:
        count = self.sites.setdefault(site, Count())
        count.messages, count.bytes = count.messages + 1, count.bytes + size

    def write(self, path: Path) -> None:
        TRAFFIC.write(path, self.model_dump())

    @classmethod
    def read(cls, path: Path) -> "Traffic | None":
        try:
            return cls.model_validate(TRAFFIC.read(path)) if path.exists() else None
        except ValidationError:
            raise FedaimError(f"{path}: is damaged. Restore it from a copy, or delete it to count afresh.") from None
