"""Hugging Face's hub and its cache: which revision a name stands for, and the files that a model needs."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from fnmatch import fnmatch
from pathlib import Path

from fedaim.machine.caches import cache_folder, check_writable
from fedaim.machine.terminal import log

# The models that fedaim's defaults and docs name. Their names mean these commits, wherever their `main` moves.
PINNED = {
    "HuggingFaceTB/SmolVLM-256M-Instruct": "d039ab0d4b9311b617e8ffec1d06c8464364aeb3",
    "distilbert/distilgpt2": "2290a62682d06624634c1f46a6ad5be0f47f38aa",
    "facebook/detr-resnet-50": "1d5f47bd3bdd2c4bbfa585418ffe6da5028b4c0b",
    "google/siglip-base-patch16-224": "7fd15f0689c79d79e38b1c2e2e2370a7bf2761ed",
    "sentence-transformers/all-MiniLM-L6-v2": "1110a243fdf4706b3f48f1d95db1a4f5529b4d41",
}
# One file of each group shows that the part is there. `download` fetches them last, so that this holds.
TOKENIZER = ("tokenizer.json", "vocab.txt", "vocab.json", "*.model")
IMAGE_PROCESSOR = ("preprocessor_config.json", "processor_config.json")
_WANTED = ("*.json", "*.txt", "*.model", "*.jinja", "README.md", "LICEN[CS]E*", "NOTICE*")
INDEX = "model.safetensors.index.json"


@dataclass(frozen=True)
class Layout:
    """How a library lays a model out in its folder."""

    prefix: str  # of a hub name
    config: str
    weights: tuple[str, ...]
    weight_files: str  # a pattern for all of them


TRANSFORMERS = Layout("", "config.json", ("model.safetensors", INDEX), "model*.safetensors")
OPEN_CLIP = Layout("hf-hub:", "open_clip_config.json", ("open_clip*.safetensors",), "open_clip*.safetensors")


def is_commit(revision: str) -> bool:
    return bool(re.fullmatch("[0-9a-f]{40}", revision))


def flat(repository: str) -> str:
    return re.sub("[/:]", "--", repository)


def key_of(repository: str, commit: str) -> str:
    return f"{flat(repository)}-{commit[:12]}"


def default_revision(repository: str) -> str:
    """What a name without a revision stands for."""
    return PINNED.get(repository, "main")


def commit_of_first_release(repository: str) -> str | None:
    """Release 0.1 took whichever revision the cache had, and its unfinished runs do not say which that was."""
    cached = _cached(repository, "main", TRANSFORMERS.config) if repository in PINNED else None
    if cached and any(cache_folder().glob(f"features-v1/{key_of(repository, cached.parent.name)}-*")):
        return cached.parent.name
    return None


def cached_commits(repository: str, start: str) -> list[Path]:
    """The cache's folders for the commits that begin so."""
    from huggingface_hub import constants

    return sorted(Path(constants.HF_HUB_CACHE, f"models--{flat(repository)}", "snapshots").glob(f"{start}*"))


def snapshot(repository: str, revision: str, config: str) -> Path:
    """The cache's folder for a revision, named by its commit. A branch stays where the cache last saw it."""
    return (_cached(repository, revision, config) or _download_file(repository, revision, config)).parent


def _download_file(repository: str, revision: str, file: str) -> Path:
    from huggingface_hub import constants, hf_hub_download

    folder = Path(constants.HF_HUB_CACHE)
    check_writable(folder, "FEDAIM_CACHE" if folder.is_relative_to(cache_folder().absolute()) else "HF_HOME")
    return Path(hf_hub_download(repository, file, revision=revision))


def _cached(repository: str, revision: str, file: str) -> Path | None:
    from huggingface_hub import try_to_load_from_cache

    cached = try_to_load_from_cache(repository, file, revision=revision)
    return Path(cached) if isinstance(cached, str) else None


def is_wanted(file: str, layout: Layout) -> bool:
    """No pickles, no code, and no second copy of the weights for another runtime."""
    is_in_place = "/" not in file or fnmatch(file, "?_*/config.json")  # sentence-transformers' pooling
    return is_in_place and _matches(file, (*_WANTED, layout.weight_files))


def download(repository: str, commit: str, layout: Layout, weights: bool) -> None:
    """Add to `snapshot`'s folder what it lacks."""
    from huggingface_hub import list_repo_files

    files = [file for file in list_repo_files(repository, revision=commit) if is_wanted(file, layout)]
    if weights:
        log.info("Downloading %s", repository)
    else:
        files = [file for file in files if ".safetensors" not in file]
    for file in sorted(files, key=lambda file: _matches(file, TOKENIZER + IMAGE_PROCESSOR + layout.weights)):
        _download_file(repository, commit, file)


def advice(error: Exception, repository: str, layout: Layout) -> str | None:
    """What to do about a refusal that the hub itself has explained."""
    from huggingface_hub import errors

    if isinstance(error, errors.GatedRepoError):
        return (
            f"is gated. Accept its terms at https://huggingface.co/{repository}, and set HF_TOKEN to a token of "
            "that account."
        )
    if isinstance(error, errors.RepositoryNotFoundError):
        return "is not on the hub, or is private. Check the name, or set HF_TOKEN to a token that may read it."
    if isinstance(error, errors.RemoteEntryNotFoundError) and error.response.url.path.endswith(f"/{layout.config}"):
        if layout is OPEN_CLIP:
            return f"has no {layout.config}. If it is a model of transformers, name it without {layout.prefix}"
        return f"has no {layout.config}. If it is a backbone of open_clip, name it {OPEN_CLIP.prefix}{repository}"
    return None


def _matches(file: str, patterns: Sequence[str]) -> bool:
    return any(fnmatch(file, pattern) for pattern in patterns)
