"""A model in open_clip's format. fedaim finds its files as it finds any model's, and open_clip only builds it."""

import json
import logging
from collections.abc import Callable
from importlib.util import find_spec
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch

from fedaim.errors import FedaimError
from fedaim.features import hub
from fedaim.features.pretrained import WEIGHTS, Pretrained

# A text side of transformers names other repositories for these. A copy keeps what it needs of them in subfolders.
_TOWER, _TOKENIZER = "hf_model_name", "hf_tokenizer_name"
_SUBFOLDERS = {_TOWER: "text_tower", _TOKENIZER: "text_tokenizer"}


class OpenClipFiles(Pretrained):
    layout = hub.OPEN_CLIP

    def __init__(self, name: str, setting: str) -> None:
        super().__init__(name, setting)
        if not find_spec("open_clip"):
            raise FedaimError(f"{setting}: '{name}' needs an extra: pip install 'fedaim[open-clip]'")
        with self.loading():
            self._text, vision = (dict(self.config["model_cfg"][side]) for side in ("text_cfg", "vision_cfg"))
            # With these, the libraries would fetch or open files of the config's choosing.
            options = [*(vision.get("timm_model_kwargs") or ()), *(self._text.get("tokenizer_kwargs") or ())]
            if (
                any(word in option for option in options for word in ("checkpoint", "pretrained", "path", "code"))
                or ":" in (vision.get("timm_model_name") or "")
                or self._text.get("tokenizer_type")
            ):
                raise FedaimError(f"{setting}: '{name}' needs files or code from elsewhere. Name another model.")

    def _require(self, *parts: str) -> None:
        self._fetch(*parts)
        if WEIGHTS in parts and not self._has(WEIGHTS):
            raise FedaimError(
                f"{self.setting}: '{self.name}' has no open_clip_model.safetensors, and fedaim opens no pickled "
                "weights. Name a revision that has one, or convert them as docs/backbones.md shows."
            )
        super()._require(*parts)

    def _part(self, field: str) -> Pretrained | None:
        """Where the text tower's config, or the tokenizer, is found. None if open_clip has its own."""
        if not self._text.get(field):
            return None
        if field == _TOKENIZER:
            self._fetch("tokenizer")
            if self._has("tokenizer"):
                return self
        inside = self.folder / _SUBFOLDERS[field]
        return Pretrained(str(inside) if inside.is_dir() else self._text[field], f"{self.setting}, its {field}")

    def build(self) -> tuple[Any, Callable[[list[str]], torch.Tensor]]:
        """The model in evaluation mode, and its tokenizer."""
        import open_clip

        logging.getLogger("open_clip").setLevel(logging.ERROR)  # it would warn that no weights are loaded yet
        # It is given a folder with only what fedaim has loaded itself, so it makes no request and finds no pickle.
        with self.loading(), TemporaryDirectory() as scratch, torch.random.fork_rng(devices=[]):
            self._require(WEIGHTS)
            text = dict(self._text)
            if tower := self._part(_TOWER):
                text[_TOWER] = str(Path(scratch, "tower"))
                tower.load("AutoConfig").save_pretrained(text[_TOWER])
            if tokenizer := self._part(_TOKENIZER):
                tokenizer.load("AutoTokenizer").save_pretrained(scratch)
            config = self.config | {"model_cfg": self.config["model_cfg"] | {"text_cfg": text}}
            Path(scratch, self.layout.config).write_text(json.dumps(config))
            model = open_clip.create_model(f"local-dir:{scratch}", load_weights=False, pretrained_text=False)
            open_clip.load_checkpoint(model, str(min(self.folder.glob(self.layout.weight_files))))
            return model.eval(), open_clip.get_tokenizer(f"local-dir:{scratch}")

    def _files(self) -> dict[str, Path]:
        files = super()._files()
        with self.loading():
            for field, subfolder in _SUBFOLDERS.items():
                if (part := self._part(field)) and part is not self:
                    part.load("AutoTokenizer" if field == _TOKENIZER else "AutoConfig")
                    own = (name for name in part._files() if ".safetensors" not in name)
                    names = own if field == _TOKENIZER else [part.layout.config]
                    files |= {f"{subfolder}/{name}": part.folder / name for name in names}
        return files
