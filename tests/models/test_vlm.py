"""Both paths of a vision-language model, against transformers and PEFT used plainly."""

import json
import shutil
from dataclasses import replace
from functools import cache
from types import SimpleNamespace

import peft
import pytest
import torch
import transformers
from PIL import Image

from fedaim import FedaimError
from fedaim.data.dataset import load_test_set
from fedaim.data.demo import write_site
from fedaim.data.images.loading import file_digest
from fedaim.data.samples import Dataset, Sample
from fedaim.features.batches import Batches
from fedaim.models.families import new_model, open_features, schedule_of
from fedaim.models.vlm import source
from fedaim.models.vlm.chat import Spellings, as_sentence, conversation, prompt_for
from fedaim.models.vlm.language import language_of
from fedaim.settings.data import DataSettings
from fedaim.settings.member import Member
from fedaim.settings.schema import Plan
from fedaim.training import data_parallel
from fedaim.training.trainer import Trainer
from tests.models.tiny_vlm import FAST, PLAIN, TEMPLATE, write_vlm

NAMES = [f"scene_000{i}.png" for i in range(3)]
SAMPLES = [
    Sample(0, NAMES[0], ("a red dog", "a red cat runs over the hills and far away, to the sea and back", "birds")),
    Sample(1, NAMES[0], ("red",), "What colour?"),
    Sample(2, NAMES[1], ("two",), "How many?"),
    Sample(3, NAMES[1], ("no", "yes", "yes"), "How odd is it, all in all?"),
    Sample(4, NAMES[2], ("a ship",)),
]
PLAN = Plan(topology="hfl", rounds=1, features={"backbone": "pixels"}, model={"width": 16, "ffn": 16})
QUICK = ("idefics3", "llava", "qwen2_vl", "gemma3")


def kinds(names):
    return [pytest.param(name, marks=() if name in QUICK else pytest.mark.slow) for name in names]


every_kind = pytest.mark.parametrize("kind", kinds(FAST | PLAIN))
either_precision = pytest.mark.parametrize("precision", ["float32", pytest.param("bfloat16", marks=pytest.mark.slow)])


@pytest.fixture(autouse=True)
def in_float32(monkeypatch):
    monkeypatch.setenv("FEDAIM_PRECISION", "float32")
    monkeypatch.setenv("FEDAIM_DEVICE", "cpu")


@pytest.fixture(scope="module")
def dataset(tmp_path_factory):
    write_site(folder := tmp_path_factory.mktemp("site"), "vqa", 10, "vlm")
    return Dataset(
        folder / "images", {"train": SAMPLES}, {name: file_digest(folder / "images" / name) for name in NAMES}
    )


@pytest.fixture(scope="module")
def written(tmp_path_factory):
    return cache(lambda kind: write_vlm(tmp_path_factory.mktemp(kind), kind))


@pytest.fixture(scope="module")
def vlm(written):
    return written("idefics3")


@pytest.fixture(scope="module")
def studies(dataset):
    """Two samples of two images each, and one of one image."""
    rows = [f"{NAMES[1]};{NAMES[0]},Why?,so", f"{NAMES[2]};{NAMES[1]},Why?,no", f"{NAMES[2]},Who?,me"]
    rows.append(f"{NAMES[2]};{NAMES[1]},{'And then? ' * 20},more")
    (file := dataset.folder.parent / "lists.csv").write_text("\n".join(["image,question,answer", *rows]))
    return load_test_set(DataSettings(task="vqa", images=dataset.folder, test=file))


def trainer_for(vlm, dataset, steps=1, **tuning):
    member = Member(
        name="a",
        task="vqa",
        decoder="vlm",
        language_model=str(vlm),
        tuning={"bridge": False, "batch_size": 4, **tuning},
    )
    features = open_features(PLAN, [member])["a"]
    facts, batches = features.prepare(dataset), Batches.of(dataset, "train", features.cache)
    schedule = replace(schedule_of(PLAN, member, len(batches)), steps=steps)
    return Trainer("a", PLAN, new_model(PLAN, member, batches, facts), batches, schedule)


def batches_of(studies, trainer):
    trainer.batches.cache.fill(studies)
    return Batches.joined([Batches.of(studies, "test", trainer.batches.cache), trainer.batches])


def plain_inputs(model, dataset, sample, reply=None):
    images = [Image.open(dataset.folder / name) for name in sample.image.split(" | ")]
    side = model.language.framing.side
    images = [image.resize((side, side)) for image in images] if model.route.extractor.squashes else images
    options = {"tokenize": True, "return_dict": True, "return_tensors": "pt", "add_generation_prompt": reply is None}
    turns = conversation(images, prompt_for(sample.question), reply)
    return model.language.vlm.processor.apply_chat_template(turns, **options).to(model.network.dtype)


def plain_network(vlm, model):
    network = transformers.AutoModelForImageTextToText.from_pretrained(vlm, dtype=model.network.dtype)
    config = peft.LoraConfig(r=8, lora_alpha=16, target_modules=r".*(text|language)_model.*\.(q|v|o|down)_proj")
    network = peft.get_peft_model(network, config)
    weights = [weight for weight in network.parameters() if weight.requires_grad]
    for weight, ours in zip(weights, model.adapter.parameters(), strict=True):
        weight.data.copy_(ours)
    return network, weights


def plain_loss(network, model, dataset, samples):
    """The mean over the replies' tokens, each of which is a byte here, and the tokens that end them."""
    total, count = 0, 0
    for sample in samples:
        commonest = max(sample.references, key=sample.references.count)
        for reply in [as_sentence(commonest)] if sample.question else sample.references:
            inputs = plain_inputs(model, dataset, sample, reply)
            start = plain_inputs(model, dataset, sample)["input_ids"].shape[1]
            taught, labels = slice(start, start + len(reply) + 1), torch.full_like(inputs["input_ids"], -100)
            labels[0, taught] = torch.tensor([*inputs["input_ids"][0, taught][:-1], 2])
            total, count = total + network(**inputs, labels=labels).loss * (len(reply) + 1), count + len(reply) + 1
    return total / count


def shake(parameters):
    torch.manual_seed(0)
    for weight in parameters:
        weight.data.normal_(0, 0.1)


@every_kind
@either_precision
def test_loss_and_gradients_equal_transformers_and_pefts(written, kind, dataset, studies, precision, monkeypatch):
    monkeypatch.setenv("FEDAIM_PRECISION", precision)
    trainer = trainer_for(written(kind), dataset)
    model, batches = trainer.model, batches_of(studies, trainer)
    assert model.description()["path"] == ("fast" if kind in FAST else "plain")
    shake(model.adapter.parameters())
    network, weights = plain_network(written(kind), model)
    loss = plain_loss(network, model, dataset, batches.samples)
    expected = torch.cat([gradient.flatten() for gradient in torch.autograd.grad(loss, weights)])

    features, groups = batches.take(range(len(batches)))
    found = data_parallel.backward(model, features, model.passes(groups))
    gradients = torch.cat([weight.grad.flatten() for weight in model.adapter.parameters()])
    # The fast path's cache holds an image's tokens in 16 bits.
    near, close = (5e-3, 0.1) if precision == "bfloat16" else (2e-4, 5e-3) if kind in FAST else (1e-6, 1e-4)
    assert float(found) == pytest.approx(loss.item(), rel=near)
    assert (gradients - expected).norm() < close * expected.norm()


@every_kind
@either_precision
def test_it_writes_what_generate_writes(written, kind, dataset, studies, precision, monkeypatch):
    """In bf16 the fast path rounds in another order, so a close call between two tokens may go the other way."""
    monkeypatch.setenv("FEDAIM_PRECISION", precision)
    trainer = trainer_for(written(kind), dataset)
    model, batches, expected = trainer.model, batches_of(studies, trainer), []
    shake(model.adapter.parameters())
    model.writer.longest = {"vqa": 4, "captioning": 6}
    network = plain_network(written(kind), model)[0]
    for sample in batches.samples:
        inputs = plain_inputs(model, dataset, sample)
        search = (
            {"max_new_tokens": 4} if sample.question else {"max_new_tokens": 6, "num_beams": 3, "length_penalty": 0.5}
        )
        tokens = network.generate(**inputs, **search, eos_token_id=2)
        said = " ".join(model.chat.text(tokens[0, inputs["input_ids"].shape[1] :].tolist()).split())
        expected.append(model.writer.spellings.of(said) if sample.question else said)
    alike = [ours == theirs for ours, theirs in zip(model.predict_all(batches), expected, strict=True)]
    assert len(set(expected)) > 2
    assert sum(alike) > len(alike) / 2 if kind in FAST and precision == "bfloat16" else all(alike)


def test_every_architecture_of_the_fast_path_is_tested(written):
    configs = [json.loads((written(kind) / "config.json").read_text()) for kind in FAST]
    assert {(config["model_type"], config["text_config"]["model_type"]) for config in configs} == source.FAST


@pytest.mark.parametrize("kind", [pytest.param(k, marks=() if k == "qwen2_vl" else pytest.mark.slow) for k in FAST])
def test_the_fast_path_agrees_with_the_plain_one_through_the_bridge(written, kind, dataset, studies, tmp_path):
    def outcome(folder, path):
        trainer = trainer_for(folder, dataset, bridge=True)
        model, batches = trainer.model.eval(), batches_of(studies, trainer)
        shake([*model.adapter.parameters(), *model.bridge.tokens.parameters()])
        features, groups = batches.take(range(len(batches)))
        (loss := model.loss(features, groups)).backward()
        with torch.no_grad():
            ranked = model.rank(features[1:3], [[Sample(0, "", (), "Why?")]] * 2, 3)
        assert model.route.name == path
        return loss.item(), model.bridge.tokens.weight.grad, model.predict_all(batches), ranked

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("fedaim.models.vlm.framing.Framing.needs_square", True)  # the plain path always squashes
        patch.setenv("FEDAIM_CACHE", str(tmp_path / "cache"))
        fast = outcome(shutil.copytree(written(kind), tmp_path / "fast"), "fast")
        patch.setattr(source, "FAST", set())
        plain = outcome(shutil.copytree(written(kind), tmp_path / "plain"), "plain")
    assert fast[0] == pytest.approx(plain[0], rel=2e-4) and (fast[1] - plain[1]).norm() < 5e-3 * plain[1].norm()
    assert fast[2] == plain[2]
    assert fast[3] == [pytest.approx(chances, rel=0.05, abs=0) for chances in plain[3]]


@every_kind
def test_the_edges_of_a_wide_image_are_seen(written, kind):
    extractor = language_of(source.open_vlm(str(written(kind)))).route.extractor
    wide = Image.new("RGB", (300, 100), "grey")
    (marked := wide.copy()).paste("red", (0, 0, 15, 100))
    assert (extractor.extract([wide]) != extractor.extract([marked])).any()


@pytest.mark.parametrize(
    "template",
    [TEMPLATE, TEMPLATE.replace("<end_of_utterance>\n", " "), TEMPLATE.replace("'a:' if", "'a: (thought) ' if")],
)
def test_a_reply_is_taught_after_the_prompt_that_asks_for_it_and_is_ended(vlm, template, monkeypatch):
    language = language_of(source.open_vlm(str(vlm)))
    chat = language.chat
    monkeypatch.setattr(language.vlm.processor, "chat_template", template)
    assert chat.exchange("What?", "a dog") == (chat.tokens("What?"), [*chat.plain("a dog"), 2])


def test_the_plain_path_holds_few_texts_at_once_and_the_run_names_it(written, dataset, tmp_path, caplog):
    with caplog.at_level("INFO", "fedaim"):
        trainer = trainer_for(shutil.copytree(written("gemma3"), tmp_path / "copy"), dataset, images_per_pass=1)
    assert "takes the plain path" in caplog.text
    assert len(trainer.model.passes(trainer.batches.take(range(3))[1])) == 7


@pytest.mark.parametrize(("bridged", "is_on"), [(10, False), (89, True), (95, True)])
def test_a_bridge_that_clearly_validates_worse_is_left_off(vlm, dataset, bridged, is_on):
    trainer = trainer_for(vlm, dataset, bridge=True)
    model = trainer.model
    model.calibrate(trainer.batches, SimpleNamespace(validate=lambda: bridged if model.bridge_is_on else 90))
    assert model.validated.tolist() == [bridged, 90] and bool(model.weights()["bridge_is_on"]) == is_on
    assert any("left off" in note for note in model.notes) != is_on


def test_the_bridge_starts_with_no_effect_and_then_trains_aimnet(vlm, dataset):
    plain, bridged = trainer_for(vlm, dataset), trainer_for(vlm, dataset, steps=3, bridge=True)
    features, groups = bridged.batches.take(range(3))
    assert bridged.model.predict_all(bridged.batches) == plain.model.predict_all(plain.batches)
    assert not any(shown.correction.any() for shown in bridged.model._see(features)[0])
    bridged.run_round(1)
    bridged.model.zero_grad()
    bridged.model.loss(features, groups).backward()
    assert bridged.model.shareable()["aimnet.visual.cell.weight"].grad.any()


@pytest.mark.parametrize("tuning", [{"gradient_checkpointing": True}, {"images_per_pass": 1}])
def test_saving_memory_changes_no_gradient(vlm, dataset, tuning):
    gradients, saved = [], []
    for trainer in (trainer_for(vlm, dataset, images_per_pass=3), trainer_for(vlm, dataset, **tuning)):
        model, (features, groups), sizes = trainer.model.train(), trainer.batches.take(range(3)), []
        with torch.autograd.graph.saved_tensors_hooks(lambda t, sizes=sizes: sizes.append(t.numel()) or t, lambda t: t):
            data_parallel.backward(model, features, passes := model.passes(groups))
        gradients.append([weight.grad for weight in model.parameters()])
        saved.append(sum(sizes) / len(passes))
    torch.testing.assert_close(*gradients, rtol=1e-4, atol=1e-6)
    assert saved[1] < saved[0] / 2


def test_bfloat16_follows_float32(vlm, dataset, monkeypatch):
    exact = trainer_for(vlm, dataset, steps=3).run_round(1)
    monkeypatch.setenv("FEDAIM_PRECISION", "bfloat16")
    trainer = trainer_for(vlm, dataset, steps=3)
    assert trainer.model.network.dtype == torch.bfloat16
    assert {weight.dtype for weight in trainer.model.parameters()} == {torch.float32}
    assert exact != (rounded := trainer.run_round(1)) and rounded == pytest.approx(exact, rel=0.02)


def test_sites_in_one_process_share_the_frozen_weights_and_nothing_else(vlm, dataset):
    first, second = (trainer_for(vlm, dataset).model for _ in range(2))
    own, other = ({weight.data_ptr() for weight in model.network.parameters()} for model in (first, second))
    assert own - other == {weight.data_ptr() for weight in first.parameters()} and len(own & other) > 20


def test_text_that_spells_a_mark_stays_text(vlm, dataset):
    chat = trainer_for(vlm, dataset).model.chat
    prompt, reply = chat.exchange("Is <image> there?", "An <end_of_utterance> sign")
    assert prompt.count(3) == reply.count(2) == 1 and chat.text(reply) == "An <end_of_utterance> sign"


@pytest.mark.parametrize(
    ("reply", "answer"),
    [("Yes.", "yes"), ("Two.", "2"), ("Mr - flair.", "MR - FLAIR"), ("Zebra.", "zebra"), ("USA", "USA"), ("", "")],
)
def test_answers_are_spelt_as_the_site_spells_them(reply, answer):
    assert Spellings(["yes", "2", "MR - FLAIR", "two"]).of(reply) == answer


def test_a_sign_is_part_of_an_answer():
    assert [Spellings(["ER+", "er-"]).of(reply) for reply in ("ER-.", "Er+.")] == ["er-", "ER+"]


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        ({"model_type": "bert"}, "architecture bert, which is no vision-language model"),
        ({"model_type": "novel", "auto_map": {"AutoConfig": "code.Config"}}, "needs code of its own"),
        ({"text_config": {"model_type": "llama", "num_hidden_layers": 90, "intermediate_size": 10**6}}, "GB to train"),
        ({"is_encoder_decoder": True}, "does not read an image as tokens"),
    ],
)
def test_an_unfit_model_is_refused_by_its_config_alone(vlm, tmp_path, change, reason):
    (tmp_path / "config.json").write_text(json.dumps(json.loads((vlm / "config.json").read_text()) | change))
    with pytest.raises(FedaimError, match=reason):
        source.open_vlm(str(tmp_path))


def test_a_model_whose_own_forward_pass_does_more_takes_the_plain_path(vlm, dataset, tmp_path, monkeypatch):
    kind = transformers.Idefics3ForConditionalGeneration
    forward = kind.forward

    def capped(*arguments, **options):
        output = forward(*arguments, **options)
        output.logits = output.logits.tanh()
        return output

    monkeypatch.setattr(kind, "forward", capped)
    assert trainer_for(shutil.copytree(vlm, tmp_path / "copy"), dataset).model.route.name == "plain"


@pytest.mark.parametrize(
    ("change", "reason"),
    [(lambda logits: logits.flip(1), "from left to right"), (lambda logits: logits @ logits, "fails in transformers")],
)
def test_a_model_that_looks_ahead_or_fails_is_refused(written, dataset, tmp_path, monkeypatch, change, reason):
    kind = transformers.Gemma3ForConditionalGeneration
    forward = kind.forward
    monkeypatch.setattr(
        kind, "forward", lambda *a, **k: SimpleNamespace(logits=change(forward(*a, **k).logits[:, -3:]))
    )
    with pytest.raises(FedaimError, match=reason):
        trainer_for(shutil.copytree(written("gemma3"), tmp_path / "copy"), dataset)


def test_a_text_that_the_model_cannot_read_whole_is_refused(vlm, dataset):
    long = replace(dataset, splits={"train": [Sample(0, NAMES[0], ("word " * 500,))]})
    with pytest.raises(FedaimError, match=r"scene_0000\.png is too long"):
        trainer_for(vlm, long)
