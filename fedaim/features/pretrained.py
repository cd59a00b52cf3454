"""A model of transformers, by hub name or local folder. Only safetensors are read, and no code of its own runs.

A hub name may end in @REVISION. It is looked for in the folders of carried models, then in the hub's cache, and only
then on the hub: a model that is on this machine loads without one request.
"""

import hashlib
import json
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import Path
from typing import Any

from fedaim.errors import FedaimError
from fedaim.features import hub
from fedaim.features.model_folders import carry, check_carried, find_carried
from fedaim.machine.memory import out_of_memory

_PARTS = {"tokenizer": hub.TOKENIZER, "image processor": hub.IMAGE_PROCESSOR, "safetensors weights": hub.WEIGHTS}
_noted: ContextVar[list["Pretrained"] | None] = ContextVar("noted_models", default=None)


class Pretrained:
    """Opening one reads only its config.json."""

    key: str  # differs whenever the weights would
    pinned_name: str  # opens the same weights on any machine; store this one

    def __init__(self, name: str, setting: str) -> None:
        """`setting` is where the user wrote `name`, for error messages."""
        self.name, self.setting = name, setting
        self._repository: str | None = None  # set if missing files can be downloaded
        self._needs_check = False
        with self._loading():
            if Path(name).is_absolute():
                self.folder, self.pinned_name = Path(name), name
                self.key = f"local-{content_id((*self.folder.glob('*.safetensors'), *self.folder.glob('*.json')))}"
                self._carried_as = Path(self.key)
            else:
                repository, _, revision = name.partition("@")
                self.folder = self._locate(repository, revision)
                commit = self.folder.name
                self.key, self.pinned_name = hub.key_of(repository, commit), f"{repository}@{commit}"
                self._carried_as = Path(hub.flat(repository), commit)
            self.config: dict[str, Any] = dict(json.loads((self.folder / "config.json").read_bytes()))
        if (noted := _noted.get()) is not None:
            noted.append(self)

    @property
    def is_from_hub(self) -> bool:
        """It is neither a local folder nor a carried model."""
        return self._repository is not None

    def _locate(self, repository: str, revision: str) -> Path:
        from huggingface_hub.utils import validate_repo_id

        validate_repo_id(repository)
        carried = find_carried(hub.flat(repository), revision if hub.is_commit(revision) else "*")
        if len(carried) > 1:
            pinned = [folder for folder in carried if not revision and folder.name == hub.PINNED.get(repository)]
            if not pinned:
                raise FedaimError(
                    f"{self.setting}: {carried[0].parent} holds several revisions. Remove all but one, or name one: "
                    f"{repository}@{carried[0].name}"
                )
            carried = pinned
        if carried:
            self._needs_check = True
            return carried[0]
        self._repository = repository
        return hub.snapshot(repository, revision or hub.default_revision(repository))

    @contextmanager
    def _loading(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # the hub's client, safetensors and tokenizers each raise their own kinds
            if isinstance(error, FedaimError) or out_of_memory(error):
                raise
            cause = next(iter(str(error).strip().splitlines()), type(error).__name__)
            fix = (
                "Name a folder that holds the whole model as safetensors."
                if Path(self.name).is_absolute()
                else "Check the name, the network and HTTPS_PROXY, or bring the model with `fedaim fetch-models`."
            )
            raise FedaimError(f"{self.setting}: '{self.name}' could not be loaded ({cause}). {fix}") from error

    def _require(self, *parts: str) -> None:
        """transformers makes an empty tokenizer, without a word, of a folder that has none."""
        if self._needs_check:
            check_carried(self.folder)
            self._needs_check = False
        if self._repository and not all(map(self._has, parts)):
            hub.download(self._repository, self.folder.name, weights="safetensors weights" in parts)
        for part in parts:
            if not self._has(part):
                raise FedaimError(f"{self.setting}: '{self.name}' has no {part}. Name a model that has.")

    def _has(self, part: str) -> bool:
        index = self.folder / hub.WEIGHTS[1]
        if _PARTS[part] is hub.WEIGHTS and index.is_file():
            shards = json.loads(index.read_bytes())["weight_map"].values()
            return all((self.folder / shard).is_file() for shard in set(shards))
        return any(any(self.folder.glob(pattern)) for pattern in _PARTS[part])

    def load(self, kind: str, **options: Any) -> Any:
        """`kind` names a class of transformers: AutoTokenizer, AutoImageProcessor, AutoProcessor or AutoConfig."""
        parts = {
            "AutoConfig": [],
            "AutoTokenizer": ["tokenizer"],
            "AutoImageProcessor": ["image processor"],
            "AutoProcessor": ["tokenizer", "image processor"],
        }
        return self._from_pretrained(kind, parts[kind], **options)

    def load_model(self, kind: str = "AutoModel", **options: Any) -> Any:
        """In evaluation mode, and in float32 unless `dtype` says otherwise."""
        options = {"dtype": "float32", **options, "use_safetensors": True, "output_loading_info": True}
        model, report = self._from_pretrained(kind, ["safetensors weights"], **options)
        # transformers fills what is missing with random numbers. Many checkpoints leave out a pooler that is not used.
        if missing := sorted(name for name in report["missing_keys"] if "pooler" not in name):
            raise FedaimError(
                f"{self.setting}: '{self.name}' has no weights for {missing[0]}, so it is not a whole "
                f"{type(model).__name__}. Name another model."
            )
        return model.eval()

    def _from_pretrained(self, kind: str, parts: list[str], **options: Any) -> Any:
        import transformers

        transformers.logging.set_verbosity_error()
        transformers.logging.disable_progress_bar()
        loader = getattr(transformers, kind).from_pretrained
        with self._loading():
            self._require(*parts)
            return loader(str(self.folder), local_files_only=True, trust_remote_code=False, **options)

    def try_out(self) -> None:
        """Raise now what loading a model of text would raise later."""
        self.load("AutoTokenizer")
        self.load_model()

    def copy_to(self, models: Path) -> Path:
        """Put the whole model in a folder of carried models, and return its own folder there.

        A hub model is then found by its name, with the same key. A local one must be named by the folder returned.
        """
        with self._loading():
            if self._repository:
                try:
                    hub.download(self._repository, self.folder.name, weights=True)
                except Exception:  # with no network, what has been used here is what there is to copy
                    if not self._has("safetensors weights"):
                        raise
            self._require("safetensors weights")
        names = (path.relative_to(self.folder).as_posix() for path in self.folder.rglob("*") if path.is_file())
        wanted = [name for name in names if hub.is_wanted(name) or ("/" not in name and name.endswith(".safetensors"))]
        return carry({name: self.folder / name for name in wanted}, models / self._carried_as)


@contextmanager
def noting_opened() -> Iterator[list[Pretrained]]:
    """Gives a list that gains every model opened inside the block."""
    noted: list[Pretrained] = []
    token = _noted.set(noted)
    try:
        yield noted
    finally:
        _noted.reset(token)


def content_id(files: Iterable[Path]) -> str:
    digest = hashlib.sha256()
    for path in sorted(files):
        with path.open("rb") as file:
            digest.update(hashlib.file_digest(file, "sha256").digest())
    return digest.hexdigest()[:16]


def is_carried(repository: str) -> bool:
    return bool(find_carried(hub.flat(repository)))
