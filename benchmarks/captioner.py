"""The transformer captioner beside transformers' VisionEncoderDecoderModel of the same size, on cached features.

Usage: python -m benchmarks.captioner FEDERATION.toml. Each side trains on the same batches of the first client, with
the same optimiser, and then captions its validation images with the same number of beams.
"""

import sys
import time
from collections.abc import Callable, Iterable
from copy import deepcopy
from itertools import islice
from pathlib import Path
from statistics import fmean, median

import torch
import transformers
from torch import Tensor, nn
from transformers.modeling_outputs import BaseModelOutput

from fedaim.data.dataset import load_dataset
from fedaim.features.batches import Batches, Groups
from fedaim.features.extraction import Features
from fedaim.features.seen import Seen
from fedaim.machine.devices import autocast, pick_device
from fedaim.models.captioning.beam_search import LENGTH_PENALTY
from fedaim.models.captioning.captioner import CAPTIONS_PER_STEP, Captioner
from fedaim.models.captioning.transformer import LAYERS
from fedaim.models.families import new_model
from fedaim.models.seam import PREDICTION_BATCH
from fedaim.models.vocabulary import END, PAD, START, UNKNOWN
from fedaim.settings.file import load_federation

DEVICE = pick_device()
STEPS, PEER = 120, "transformers"


class Theirs(nn.Module):
    """Features go through the same first layers as ours, once an image, and are then repeated for its captions."""

    def __init__(self, like: Captioner) -> None:
        super().__init__()
        self.spec, self.vocabulary, self.bracket = like.spec, like.vocabulary, like.bracket
        width, heads, dropout = like.spec.settings.width, like.spec.settings.heads, like.spec.settings.dropout
        encoder = transformers.ViTConfig(hidden_size=width, num_hidden_layers=0, num_attention_heads=heads)
        decoder = transformers.GPT2Config(
            **{"vocab_size": len(like.vocabulary), "n_positions": 101, "n_embd": width, "n_inner": 2 * width},
            **{"n_head": heads, "n_layer": LAYERS, "resid_pdrop": dropout, "embd_pdrop": dropout, "attn_pdrop": 0.0},
            **{"activation_function": "gelu_pytorch_tanh", "bos_token_id": START, "eos_token_id": END},
        )
        config = transformers.VisionEncoderDecoderConfig.from_encoder_decoder_configs(encoder, decoder)
        config.decoder_start_token_id, config.pad_token_id = START, PAD
        self.model = transformers.VisionEncoderDecoderModel(config)
        self.model.encoder.requires_grad_(False)  # never runs: its output is given
        self.visual, self.mapping = deepcopy(like.shared.aimnet.visual), deepcopy(like.shared.aimnet.mapping)

    def project(self, seen: Seen) -> Tensor:
        return self.mapping(self.visual(seen.frames.float(), seen.lengths))

    def loss(self, seen: Seen, groups: Groups) -> Tensor:
        captions = [group[0].references[:CAPTIONS_PER_STEP] for group in groups]
        rows = [torch.tensor(self.bracket(text)[1:]) for texts in captions for text in texts]
        labels = nn.utils.rnn.pad_sequence(rows, batch_first=True, padding_value=-100).to(DEVICE)
        counts = torch.tensor([len(texts) for texts in captions], device=DEVICE)
        memory = self.project(seen).repeat_interleave(counts, dim=0)
        return self.model(encoder_outputs=(memory,), labels=labels).loss

    def predict(self, seen: Seen, groups: Groups) -> list[str]:
        ids = self.model.generate(
            encoder_outputs=BaseModelOutput(last_hidden_state=self.project(seen)),
            **{"num_beams": self.spec.beam_size, "max_new_tokens": self.spec.max_length + 1},
            **{"length_penalty": LENGTH_PENALTY, "early_stopping": True, "suppress_tokens": [UNKNOWN]},
            **{"decoder_start_token_id": START, "eos_token_id": END, "pad_token_id": PAD},
        )
        return [self.vocabulary.decode(row) for row in ids.tolist()]


def training(model: nn.Module) -> Callable[[Seen, Groups], None]:
    parameters = [parameter for parameter in model.parameters() if parameter.requires_grad]
    optimiser = torch.optim.AdamW(parameters, lr=1e-3, fused=True)

    def step(seen: Seen, groups: Groups) -> None:
        optimiser.zero_grad()
        with autocast(DEVICE):
            loss = model.train().loss(seen, groups)
        loss.backward()
        nn.utils.clip_grad_norm_(parameters, 1.0, foreach=True)
        optimiser.step()

    return step


def writing(model: nn.Module, captions: list[str]) -> Callable[[Seen, Groups], None]:
    def step(seen: Seen, groups: Groups) -> None:
        with torch.inference_mode(), autocast(DEVICE):
            captions.extend(model.eval().predict(seen, groups))

    return step


def race(title: str, batches: Iterable[tuple[Seen, Groups]], sides: dict[str, Callable[..., None]]) -> None:
    """The sides take turns at each batch, so that a busy machine slows all alike."""
    rates: dict[str, list[float]] = {name: [] for name in sides}
    for seen, groups in batches:
        for name, step in sides.items():
            started = time.perf_counter()
            step(seen.to(DEVICE), groups)
            if DEVICE.type == "cuda":
                torch.cuda.synchronize()
            rates[name].append(len(seen) / (time.perf_counter() - started))
    print(title)
    for name, each in rates.items():
        print(f"  {name:20} {median(each):8.0f} a second {median(each) / median(rates[PEER]):6.2f} x")


def main(file: Path) -> None:
    transformers.logging.set_verbosity_error()
    plan = load_federation(file, {"model.concept_map": False})
    client, seen = plan.clients[0].replace(decoder="transformer"), Features(plan.features)
    dataset = load_dataset(client)
    facts = seen.prepare(dataset)
    train, val = (Batches.of(dataset, split, seen.cache) for split in ("train", "val"))
    plain = plan.model.replace(aligning=False, integrating=False)
    ours = new_model(plan.replace(model=plain), client, train, facts)
    models = {PEER: Theirs(ours), "fedaim": ours, "fedaim with aimNet": new_model(plan, client, train, facts)}
    print(f"{DEVICE}, {torch.get_num_threads()} threads, transformers {transformers.__version__}")

    batches = islice(train.shuffled(plan.training.batch_size, 0, 0), STEPS)
    race("Training images", batches, {name: training(model.to(DEVICE)) for name, model in models.items()})
    written: dict[str, list[str]] = {name: [] for name in models}
    batches = islice(val.shuffled(PREDICTION_BATCH, 0, 0), 12)
    race("Captions", batches, {name: writing(model, written[name]) for name, model in models.items()})
    for name, model in models.items():
        size = sum(parameter.numel() for parameter in model.parameters() if parameter.requires_grad)
        print(f"{name}: {size:,} parameters, {fmean(len(text.split()) for text in written[name]):.1f} words a caption")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
