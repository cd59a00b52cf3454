"""A model of transformers, by hub name or local folder. Only safetensors are read, and no code of its own runs."""

import hashlib
import json
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch

from fedaim.errors import FedaimError


class Pretrained:
    def __init__(self, name: str, setting: str) -> None:
        """`setting` is where the user wrote `name`, for error messages."""
        self.name, self.setting, self.revision = name, setting, "main"
        with self._loading():
            if Path(name).is_absolute():
                config = Path(name) / "config.json"
                parts = (*Path(name).glob("*.safetensors"), *Path(name).glob("*.json"))
                self.key = f"local-{content_id(parts)}"
            else:
                config = _hub_config(name)
                self.revision = config.parent.name
                self.key = f"{name.replace('/', '--')}-{self.revision[:12]}"
            self.config: dict[str, Any] = json.loads(config.read_bytes())

    @contextmanager
    def _loading(self) -> Iterator[None]:
        try:
            yield
        except (OSError, ValueError) as error:
            raise FedaimError(
                f"{self.setting}: '{self.name}' could not be loaded ({str(error).splitlines()[0]}). Check "
                "the name and the network, or name a folder that holds the model as safetensors."
            ) from None

    def load(self, kind: str, **options: Any) -> Any:
        """`kind` names one of transformers' Auto classes."""
        import transformers

        transformers.logging.set_verbosity_error()
        transformers.logging.disable_progress_bar()
        with self._loading():
            return getattr(transformers, kind).from_pretrained(
                self.name, revision=self.revision, trust_remote_code=False, **options
            )

    def load_model(self, kind: str) -> Any:
        return self.load(kind, use_safetensors=True, dtype=torch.float32).eval()


def content_id(files: Iterable[Path]) -> str:
    digest = hashlib.sha256()
    for path in sorted(files):
        with path.open("rb") as file:
            digest.update(hashlib.file_digest(file, "sha256").digest())
    return digest.hexdigest()[:16]


def _hub_config(name: str) -> Path:
    """The copy on this machine if there is one: a model keeps the revision that it was first used at."""
    from huggingface_hub import hf_hub_download, try_to_load_from_cache

    cached = try_to_load_from_cache(name, "config.json")
    return Path(cached if isinstance(cached, str) else hf_hub_download(name, "config.json"))
