"""A model of transformers, by hub name or local folder. Only safetensors are read, and no code of its own runs.

A hub name may end in @REVISION. It is looked for in the folders of carried models, then in the hub's cache, and only
then on the hub: a model that is on this machine loads without one request.
"""

import hashlib
import json
import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import Path
from typing import Any

from fedaim.errors import FedaimError
from fedaim.features import hub
from fedaim.features.model_folders import carry, check_carried, find_carried, has_tag, note_tag
from fedaim.machine.memory import out_of_memory
from fedaim.machine.terminal import log

_PARTS = {"tokenizer": hub.TOKENIZER, "image processor": hub.IMAGE_PROCESSOR}
WEIGHTS = "safetensors weights"
_noted: ContextVar[list["Pretrained"] | None] = ContextVar("noted_models", default=None)


class Pretrained:
    """Opening one reads only its config.json."""

    layout = hub.TRANSFORMERS
    key: str  # differs whenever the weights would
    pinned_name: str  # opens the same weights on any machine; store this one

    def __init__(self, name: str, setting: str) -> None:
        """`setting` is where the user wrote `name`, for error messages."""
        self.name, self.setting = name, setting
        self._repository: str | None = None  # set if missing files can be downloaded
        self._needs_check, self._tag = False, ""
        with self.loading():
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
            self.config: dict[str, Any] = dict(json.loads((self.folder / self.layout.config).read_bytes()))
        if (noted := _noted.get()) is not None:
            noted.append(self)

    @property
    def is_from_hub(self) -> bool:
        """It is neither a local folder nor a carried model."""
        return self._repository is not None

    def _locate(self, name: str, revision: str) -> Path:
        from huggingface_hub.utils import validate_repo_id

        validate_repo_id(repository := name.removeprefix(self.layout.prefix))
        self._tag = "" if hub.is_commit(revision) else hub.flat(revision)
        if carried := find_carried(hub.flat(name), revision if hub.is_commit(revision) else "*"):
            self._needs_check = True
            return self._chosen(carried, name, revision)
        self._repository = repository
        return hub.snapshot(repository, revision or hub.default_revision(repository), self.layout.config)

    def _chosen(self, carried: list[Path], name: str, revision: str) -> Path:
        """The one of these revisions that the name means."""
        fitting, pinned = carried, None if revision else hub.PINNED.get(name)
        if self._tag:
            fitting = [folder for folder in carried if has_tag(folder, self._tag)]
        elif pinned:
            fitting = [folder for folder in carried if folder.name == pinned]
        if len(fitting) == 1:
            return fitting[0]
        if fitting:
            fault = "holds several revisions. Remove all but one"
        elif pinned:
            fault = f"lacks the commit {pinned}, which this name means. Bring that with `fedaim fetch-models`"
        else:
            fault = f"does not say which commit {revision} is. Bring it with `fedaim fetch-models`"
        raise FedaimError(
            f"{self.setting}: {carried[0].parent} {fault}, or name one that is there: {name}@{carried[0].name}"
        )

    @contextmanager
    def loading(self) -> Iterator[None]:
        """Whatever a library raises inside becomes one message."""
        try:
            yield
        except Exception as error:  # the hub's client, safetensors and tokenizers each raise their own kinds
            if isinstance(error, FedaimError) or out_of_memory(error):
                raise
            if self._repository and (advice := hub.advice(error, self._repository, self.layout)):
                raise FedaimError(f"{self.setting}: '{self.name}' {advice}") from error
            cause = next(iter(str(error).strip().splitlines()), type(error).__name__)
            fix = (
                "Name a folder that holds the whole model as safetensors."
                if Path(self.name).is_absolute()
                else "Check the name, the network and HTTPS_PROXY, or bring the model with `fedaim fetch-models`."
            )
            raise FedaimError(f"{self.setting}: '{self.name}' could not be loaded ({cause}). {fix}") from error

    def _fetch(self, *parts: str) -> None:
        if self._needs_check:
            check_carried(self.folder)
            self._needs_check = False
        if self._repository and not all(map(self._has, parts)):
            hub.download(self._repository, self.folder.name, self.layout, weights=WEIGHTS in parts)

    def _require(self, *parts: str) -> None:
        """transformers makes an empty tokenizer, without a word, of a folder that has none."""
        self._fetch(*parts)
        for part in parts:
            if not self._has(part):
                raise FedaimError(f"{self.setting}: '{self.name}' has no {part}. Name a model that has.")

    def _has(self, part: str) -> bool:
        patterns = self.layout.weights if part == WEIGHTS else _PARTS[part]
        if hub.INDEX in patterns and (index := self.folder / hub.INDEX).is_file():
            shards = json.loads(index.read_bytes())["weight_map"].values()
            return all((self.folder / shard).is_file() for shard in set(shards))
        return any(any(self.folder.glob(pattern)) for pattern in patterns)

    def side_file(self, pattern: str) -> Any:
        """The content of a JSON file that transformers itself has no use for, or None."""
        with self.loading():
            self._require("tokenizer")
            # transformers leaves out the README too. No pinned model needs such a file.
            if self._repository and self._repository not in hub.PINNED and not (self.folder / "README.md").exists():
                try:
                    hub.download(self._repository, self.folder.name, self.layout, weights=False)
                except Exception:  # the model itself is here, and must load with no network
                    log.warning("%s: the hub could not be asked whether it has a %s.", self.name, pattern)
            return next((dict(json.loads(path.read_bytes())) for path in sorted(self.folder.glob(pattern))), None)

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
        model, report = self._from_pretrained(kind, [WEIGHTS], **options)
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
        with self.loading():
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
        with self.loading():
            if self._repository:
                try:
                    hub.download(self._repository, self.folder.name, self.layout, weights=True)
                except Exception:  # with no network, what has been used here is what there is to copy
                    if not self._has(WEIGHTS):
                        raise
            self._require(WEIGHTS)
        copy = carry(self._files(), models / self._carried_as)
        if self._tag:
            note_tag(copy, self._tag)
        return copy

    def _files(self) -> dict[str, Path]:
        """What a copy holds, by its name there."""
        names = (path.relative_to(self.folder).as_posix() for path in self.folder.rglob("*") if path.is_file())
        return {
            name: self.folder / name
            for name in names
            if hub.is_wanted(name, self.layout) or ("/" not in name and name.endswith(".safetensors"))
        }


def as_trained(name: str, key: str) -> str:
    """`name` with the commit that features of this key came from, if that is another and this machine has it."""
    repository, _, revision = name.partition("@")
    found = re.match(rf"{re.escape(hub.flat(repository))}-([0-9a-f]{{12}})-", key)
    if not found or (revision or hub.default_revision(repository)).startswith(found[1]):
        return name
    here = find_carried(hub.flat(repository), f"{found[1]}*")
    here = here or hub.cached_commits(repository.removeprefix(hub.OPEN_CLIP.prefix), found[1])
    return f"{repository}@{here[0].name}" if here else name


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
