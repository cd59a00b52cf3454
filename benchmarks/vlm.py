"""A pretrained vision-language model in fedaim, beside TRL's SFTTrainer with PEFT and batched `generate`.

Both sides have the same weights, precision, processor, texts, start of the adapter, batches, optimiser and threads.
"""

import argparse
import os
import tempfile
import time
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch.utils.flop_counter import FlopCounterMode

from benchmarks.losses import mean_loss
from fedaim.data.dataset import load_dataset
from fedaim.data.samples import Dataset
from fedaim.features.batches import Batches
from fedaim.models.families import new_model, open_features, schedule_of
from fedaim.models.vlm.adapter import ADAPTED
from fedaim.models.vlm.chat import CAPTION_PROMPT, conversation, prompt_for
from fedaim.models.vlm.source import KIND
from fedaim.settings.file import load_federation
from fedaim.training.trainer import WARM_UP, Trainer

EPOCHS = 3


def site(name: str, images: int) -> tuple[Any, Any, Dataset]:
    overrides = {"rounds": EPOCHS, "clients.*.tuning.bridge": False, "clients.*.tuning.epochs": EPOCHS}
    plan = load_federation(Path(__file__).with_name(name), overrides | {"clients.*.limit": images})
    return plan, plan.clients[0], load_dataset(plan.clients[0])


def ours(plan: Any, member: Any, dataset: Dataset) -> tuple[Trainer, float]:
    """From an empty cache. Also the seconds that extraction took."""
    features, train = (
        open_features(plan, [member])[member.name],
        {i: dataset.digests[i] for i in dataset.images("train")},
    )
    started = time.perf_counter()
    facts = features.prepare(replace(dataset, digests=train))
    seconds, batches = time.perf_counter() - started, Batches.of(dataset, "train", features.cache)
    model = new_model(plan, member, batches, facts)
    return Trainer(member.name, plan, model, batches, schedule_of(plan, member, len(batches))), seconds


def train_with_trl(trainer: Trainer, member: Any, dataset: Dataset, scratch: str) -> tuple[list[torch.Tensor], float]:
    """Its adapter's weights, and the seconds that training took."""
    import datasets
    import peft
    import trl

    model: Any = trainer.model
    vlm, tuning = model.language.vlm, member.tuning
    rows = [
        {
            "images": dataset.open_frames(s.image),
            "prompt": (turns := conversation([None], CAPTION_PROMPT, text))[:1],
            "completion": turns[1:],
        }
        for s in dataset.splits["train"]
        for text in s.references[:5]
    ]
    targets = rf".*text_model.*\.({'|'.join(ADAPTED)})"
    adapter = peft.LoraConfig(r=tuning.rank, lora_alpha=2 * tuning.rank, target_modules=targets)
    network = peft.get_peft_model(vlm.source.load_model(KIND, dtype=vlm.dtype), adapter)
    weights = [weight for weight in network.parameters() if weight.requires_grad]
    for weight, start in zip(weights, model.adapter.parameters(), strict=True):
        weight.data.copy_(start)
    config = trl.SFTConfig(
        scratch,
        num_train_epochs=EPOCHS,
        per_device_train_batch_size=5 * tuning.batch_size,
        learning_rate=tuning.learning_rate,
        warmup_steps=int(WARM_UP * EPOCHS * trainer.schedule.steps),  # rounded up, its first step would be wasted
        adam_beta2=0.98,
        weight_decay=0.1,
        bf16=False,
        gradient_checkpointing=False,
        max_length=None,
        use_cpu=vlm.device.type == "cpu",
        save_strategy="no",
        report_to="none",
        disable_tqdm=True,
    )
    peer = trl.SFTTrainer(
        network, config, train_dataset=datasets.Dataset.from_list(rows), processing_class=vlm.processor
    )
    started = time.perf_counter()
    peer.train()
    return weights, time.perf_counter() - started


def matrix_rate(dtype: torch.dtype) -> float:
    left, right, seconds = torch.ones(1024, 576, dtype=dtype), torch.ones(1536, 576, dtype=dtype), []
    for _ in range(30):
        started = time.perf_counter()
        left @ right.T
        seconds.append(time.perf_counter() - started)
    return 2 * 1024 * 576 * 1536 / min(seconds)


def training(images: int, scratch: str) -> None:
    plan, member, dataset = site("vlm-captions.toml", images)
    trainer, extraction = ours(plan, member, dataset)
    model: Any = trainer.model
    before, (theirs, peer) = mean_loss(model, trainer.batches), train_with_trl(trainer, member, dataset, scratch)
    started = time.perf_counter()
    for number in range(1, EPOCHS + 1):
        trainer.run_round(number)
    own, after = time.perf_counter() - started, mean_loss(model, trainer.batches)
    with FlopCounterMode(display=False) as counter:
        trainer.run_round(1)
    for weight, trained in zip(model.adapter.parameters(), theirs, strict=True):
        weight.data.copy_(trained)
    share = counter.get_total_flops() / matrix_rate(model.language.vlm.dtype) / (own / EPOCHS)
    print(f"{images} images, {model.language.vlm.dtype}, {torch.get_num_threads()} threads")
    print(f"An epoch: TRL {peer / EPOCHS:.1f} s, fedaim {own / EPOCHS:.2f} s, {peer / own:.1f} x")
    print(f"Three from cold: TRL {peer:.1f} s, fedaim {extraction + own:.1f} s, {peer / (extraction + own):.1f} x")
    peer_after = mean_loss(model, trainer.batches)
    print(f"Loss on those captions: {before:.3f}, then TRL {peer_after:.3f}, fedaim {after:.3f}")
    print(f"fedaim's matrix products alone would take {share:.0%} of its time at this machine's best rate", flush=True)


def answering(images: int) -> None:
    plan, member, dataset = site("vlm-questions.toml", images)
    os.environ["FEDAIM_CACHE"] += "/questions"
    trainer, extraction = ours(plan, member, dataset)
    model: Any = trainer.model
    started = time.perf_counter()
    answers = model.predict_all(trainer.batches)
    own, vlm, theirs = time.perf_counter() - started, model.language.vlm, []
    network = vlm.source.load_model(KIND, dtype=vlm.dtype)
    vlm.processor.tokenizer.padding_side = "left"
    started = time.perf_counter()
    for group in trainer.batches.groups:
        turns = [conversation(dataset.open_frames(sample.image), prompt_for(sample.question)) for sample in group]
        options = {"add_generation_prompt": True, "tokenize": True, "return_dict": True, "return_tensors": "pt"}
        inputs = vlm.processor.apply_chat_template(turns, **options, processor_kwargs={"padding": True})
        tokens = network.generate(**inputs, max_new_tokens=model.spec.longest["vqa"])[:, inputs["input_ids"].shape[1] :]
        theirs += [model.writer.spellings.of(model.chat.text(row)) for row in tokens.tolist()]
    peer, same = time.perf_counter() - started, sum(a == b for a, b in zip(answers, theirs, strict=True))
    print(f"{len(answers)} questions on {images} images, {same} answered alike: generate {peer:.1f} s")
    print(
        f"  fedaim {extraction + own:.1f} s, {peer / (extraction + own):.1f} x; cached {own:.1f} s, {peer / own:.1f} x"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--images", type=int, default=6)
    images = parser.parse_args().images
    with tempfile.TemporaryDirectory() as scratch:
        os.environ["FEDAIM_CACHE"] = scratch
        training(images, scratch)
        answering(images)


if __name__ == "__main__":
    main()
