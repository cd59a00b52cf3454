"""The concept predictor: which listed word a caption uses, given the image and the listed words near it.

It sees words only by their public meanings, so what it learns at one site holds at any other.
"""

from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from fedaim.aimnet.blocks import zeroed
from fedaim.aimnet.dropout import Dropout
from fedaim.settings.model import ModelSettings

NEARBY = 6  # concepts of context
# A small site would otherwise learn its images by heart. The vector has unit variance.
IMAGE_NOISE, IMAGE_DROPOUT = 0.7, 0.2
OUTPUT_SCALE, REPEAT_PENALTY = 3.0, 3.0


class ConceptPredictor(nn.Module):
    meanings: Tensor
    prior: Tensor

    def __init__(self, settings: ModelSettings, feature_width: int, concepts: int) -> None:
        super().__init__()
        width = settings.width
        self.register_buffer("meanings", torch.zeros(concepts, width))
        self.register_buffer("prior", torch.zeros(concepts))
        self.image = nn.Sequential(Dropout(IMAGE_DROPOUT), nn.Linear(feature_width, width))
        self.context = nn.Linear(4 * width, width, bias=False)
        self.mix = nn.Sequential(nn.Linear(2 * width, 2 * width), nn.GELU(), nn.Linear(2 * width, width))
        self.norm = nn.Sequential(nn.LayerNorm(width), Dropout(settings.dropout))
        self.meaning = zeroed(nn.Linear(width, width))
        self.add_module("trust", zeroed(nn.Linear(width, 1)))

    @property
    def evidence_gate(self) -> nn.Module:
        """How much a prediction should lean on the concept scores. Files call it "trust"."""
        return self.get_submodule("trust")

    @torch.no_grad()
    def start_from(self, meanings: Tensor, used: Tensor) -> None:
        """`used` lists the concepts of the site's own texts. Their frequencies are a buffer, and so stay at home."""
        self.meanings.copy_(F.normalize(meanings, dim=-1))
        frequencies = used.bincount(minlength=len(self.prior))[: len(self.prior)].log1p()
        self.prior.copy_(frequencies - frequencies.mean())

    def padded(self, contexts: Sequence[Sequence[int]]) -> Tensor:
        """(contexts, NEARBY), filled with the number of concepts, which stands for none."""
        rows = [[*context, *[len(self.prior)] * NEARBY][:NEARBY] for context in contexts]
        return torch.tensor(rows, dtype=torch.long, device=self.prior.device).view(-1, NEARBY)

    def forward(self, whole: Tensor, evidence: Tensor, images: Tensor, nearby: Tensor, unordered: Tensor) -> Tensor:
        """Log-probabilities, (N, concepts), for N places in texts about B images.

        whole (B, F) and evidence (B, concepts + 1) describe the images, and images (N,) says which each place has.
        nearby (N, NEARBY) holds the concepts before a place, the latest first; where unordered (N,), any around it.
        """
        if self.training:
            whole = whole + IMAGE_NOISE * torch.randn_like(whole)
        image, context = self.image(whole).index_select(0, images), self._read(nearby, unordered)
        hidden = self.norm(image + context + self.mix(torch.cat([image + context, image * context], dim=-1)))
        logits = (OUTPUT_SCALE * self.meaning(hidden) @ self.meanings.T).float() + self.prior
        is_repeat = logits.new_zeros(len(nearby), evidence.shape[1]).scatter_(1, nearby, 1)
        logits = logits + ((1 + self.evidence_gate(hidden)) * evidence[images] - REPEAT_PENALTY * is_repeat)[:, :-1]
        return logits.log_softmax(-1)

    def _read(self, nearby: Tensor, unordered: Tensor) -> Tensor:
        words = F.embedding(nearby, F.pad(self.meanings, (0, 0, 0, 1))) * self.meanings.shape[1] ** 0.5
        in_order = torch.cat([words[:, 0], words[:, 1], words[:, 2:].sum(1) / 2], dim=-1)
        bag = words.sum(1) / (nearby < len(self.prior)).sum(1, keepdim=True).clamp(min=1).sqrt()
        return self.context(torch.cat([in_order * ~unordered[:, None], bag * unordered[:, None]], dim=-1))
