"""Hugging Face's hub and its cache: which revision a name stands for, and the files that a model needs."""

import re
from collections.abc import Sequence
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
WEIGHTS = ("model.safetensors", "model.safetensors.index.json")
_WANTED = ("*.json", "*.txt", "*.model", "*.jinja", "model*.safetensors", "README.md", "LICEN[CS]E*", "NOTICE*")


def is_commit(revision: str) -> bool:
    return bool(re.fullmatch("[0-9a-f]{40}", revision))


def flat(repository: str) -> str:
    return repository.replace("/", "--")


def key_of(repository: str, commit: str) -> str:
    return f"{flat(repository)}-{commit[:12]}"


def default_revision(repository: str) -> str:
    """What a name without a revision stands for."""
    if repository not in PINNED:
        return "main"
    # Release 0.1 took whichever revision the cache had. Features that it extracted stay in use.
    cached = _cached_config(repository, "main")
    if cached and any(cache_folder().glob(f"features-v1/{key_of(repository, cached.parent.name)}-*")):
        return cached.parent.name
    return PINNED[repository]


def snapshot(repository: str, revision: str) -> Path:
    """The cache's folder for a revision, named by its commit. A branch stays where the cache last saw it."""
    return (_cached_config(repository, revision) or _download_file(repository, revision, "config.json")).parent


def _download_file(repository: str, revision: str, file: str) -> Path:
    from huggingface_hub import constants, hf_hub_download

    folder = Path(constants.HF_HUB_CACHE)
    check_writable(folder, "FEDAIM_CACHE" if folder.is_relative_to(cache_folder().absolute()) else "HF_HOME")
    return Path(hf_hub_download(repository, file, revision=revision))


def _cached_config(repository: str, revision: str) -> Path | None:
    from huggingface_hub import try_to_load_from_cache

    cached = try_to_load_from_cache(repository, "config.json", revision=revision)
    return Path(cached) if isinstance(cached, str) else None


def is_wanted(file: str) -> bool:
    """No pickles, no code, and no second copy of the weights for another runtime."""
    is_in_place = "/" not in file or fnmatch(file, "?_*/config.json")  # sentence-transformers' pooling
    return is_in_place and _matches(file, _WANTED)


def download(repository: str, commit: str, weights: bool) -> None:
    """Add to `snapshot`'s folder what it lacks."""
    from huggingface_hub import list_repo_files

    files = [file for file in list_repo_files(repository, revision=commit) if is_wanted(file)]
    if weights:
        log.info("Downloading %s", repository)
    else:
        files = [file for file in files if ".safetensors" not in file]
    for file in sorted(files, key=lambda file: _matches(file, TOKENIZER + IMAGE_PROCESSOR + WEIGHTS)):
        _download_file(repository, commit, file)


def _matches(file: str, patterns: Sequence[str]) -> bool:
    return any(fnmatch(file, pattern) for pattern in patterns)
