"""The tree of texts, the cache and the search, each against transformers' own plain way."""

import json
import shutil
from dataclasses import replace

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
from fedaim.settings.data import DataSettings
from fedaim.settings.member import Member
from fedaim.settings.schema import Plan
from fedaim.training import crew
from fedaim.training.trainer import Trainer
from tests.models.tiny_vlm import write_vlm

NAMES = [f"scene_000{i}.png" for i in range(3)]
SAMPLES = [
    Sample(0, NAMES[0], ("a red dog", "a red cat runs", "birds")),
    Sample(1, NAMES[0], ("red",), "What colour?"),
    Sample(2, NAMES[1], ("two",), "How many?"),
    Sample(3, NAMES[1], ("no", "yes", "yes"), "How odd is it, all in all?"),
    Sample(4, NAMES[2], ("a ship",)),
]
PLAN = Plan(topology="hfl", rounds=1, features={"backbone": "pixels"}, model={"width": 16, "ffn": 16})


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


@pytest.fixture(scope="module", params=["idefics3", "llava", "qwen2_vl"])
def any_vlm(request, tmp_path_factory):
    return write_vlm(tmp_path_factory.mktemp(request.param), request.param)


@pytest.fixture(scope="module")
def vlm(tmp_path_factory):
    return write_vlm(tmp_path_factory.mktemp("vlm"))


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


def plain_inputs(model, dataset, sample, reply=None):
    images = [Image.open(dataset.folder / name) for name in sample.image.split(" | ")]
    images = [image.resize((448, 448)) for image in images] if model.language.tower.squashes else images
    options = {"tokenize": True, "return_dict": True, "return_tensors": "pt", "add_generation_prompt": reply is None}
    turns = conversation(images, prompt_for(sample.question), reply)
    return model.language.vlm.processor.apply_chat_template(turns, **options)


def plain_network(vlm, model):
    network = transformers.AutoModelForImageTextToText.from_pretrained(vlm)
    config = peft.LoraConfig(r=8, lora_alpha=16, target_modules=r".*(text|language)_model.*\.(q|v|o|down)_proj")
    network = peft.get_peft_model(network, config)
    weights = [weight for weight in network.parameters() if weight.requires_grad]
    for weight, ours in zip(weights, model.adapter.parameters(), strict=True):
        weight.data.copy_(ours)
    return network, weights


def test_loss_and_gradients_equal_those_of_transformers_and_peft(any_vlm, dataset):
    trainer = trainer_for(any_vlm, dataset)
    model, (features, groups) = trainer.model, trainer.batches.take(range(3))
    for weight in model.adapter.parameters():
        weight.data.normal_(0, 0.1)
    network, weights = plain_network(any_vlm, model)
    total, count = 0, 0
    for sample in SAMPLES:
        commonest = max(sample.references, key=sample.references.count)
        for reply in [as_sentence(commonest)] if sample.question else sample.references:
            inputs = plain_inputs(model, dataset, sample, reply)
            labels = inputs["input_ids"].clone()
            labels[:, : plain_inputs(model, dataset, sample)["input_ids"].shape[1]] = -100
            labels[labels == model.chat.plain("\n")[0]] = -100
            assert (labels != -100).sum() == len(reply) + 1
            total, count = total + network(**inputs, labels=labels).loss * (len(reply) + 1), count + len(reply) + 1
    expected = torch.autograd.grad(total / count, weights)

    assert len(passes := model.passes(groups)) == 2
    # The cache holds an image's tokens in 16 bits.
    assert float(crew.backward(model, features, passes)) == pytest.approx(total.item() / count, rel=2e-4)
    for ours, theirs in zip(model.adapter.parameters(), expected, strict=True):
        assert (ours.grad - theirs).norm() < 5e-3 * theirs.norm()


def test_batched_output_equals_one_by_one_output_and_generate(any_vlm, dataset):
    trainer = trainer_for(any_vlm, dataset, steps=12, learning_rate=0.03)
    trainer.run_round(1)
    model, network = trainer.model, plain_network(any_vlm, trainer.model)[0]
    together = model.predict_all(trainer.batches)
    assert len(set(together)) > 2
    for sample, text in zip(SAMPLES, together, strict=True):
        assert model.predict_all(Batches(trainer.batches.cache, [dataset.key(sample.image)], [[sample]])) == [text]
        inputs, longest = (
            plain_inputs(model, dataset, sample),
            model.spec.longest["vqa" if sample.question else "captioning"],
        )
        search = {} if sample.question else {"num_beams": 3, "length_penalty": 0.5}
        tokens = network.generate(**inputs, **search, max_new_tokens=longest, eos_token_id=2)
        said = " ".join(model.chat.text(tokens[0, inputs["input_ids"].shape[1] :].tolist()).split())
        assert text == (model.writer.spellings.of(said) if sample.question else said)


def test_several_images_are_shown_as_the_processor_shows_them(any_vlm, dataset):
    (file := dataset.folder.parent / "lists.csv").write_text(f"image,question,answer\n{NAMES[1]};{NAMES[0]},Why?,so\n")
    lists = load_test_set(DataSettings(task="vqa", images=dataset.folder, test=file))
    (sample,), trainer = lists.splits["test"], trainer_for(any_vlm, dataset)
    model, cache = trainer.model.eval(), trainer.batches.cache
    cache.fill(lists)
    inputs = plain_inputs(model, dataset, sample, "So.")
    labels = inputs["input_ids"].clone()
    labels[:, : plain_inputs(model, dataset, sample)["input_ids"].shape[1]] = -100
    labels[labels == model.chat.plain("\n")[0]] = -100
    beside_a_picture = Batches.joined([Batches.of(lists, "test", cache), trainer.batches]).take([0, 1])[0]
    loss = model.loss(beside_a_picture[:1], [[sample]]).item()
    assert loss == pytest.approx(plain_network(any_vlm, model)[0](**inputs, labels=labels).loss.item(), rel=1e-3)


def test_the_bridge_starts_with_no_effect_and_then_trains_aimnet(vlm, dataset):
    plain, bridged = trainer_for(vlm, dataset), trainer_for(vlm, dataset, steps=3, bridge=True)
    features, groups = bridged.batches.take(range(3))
    assert bridged.model.predict_all(bridged.batches) == plain.model.predict_all(plain.batches)
    torch.testing.assert_close(bridged.model._see(features)[0], plain.model._see(features)[0], rtol=0, atol=0)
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
            crew.backward(model, features, passes := model.passes(groups))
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


def test_a_model_whose_own_forward_pass_does_more_is_refused(vlm, dataset, tmp_path, monkeypatch):
    kind = transformers.Idefics3ForConditionalGeneration
    forward = kind.forward

    def capped(*arguments, **options):
        output = forward(*arguments, **options)
        output.logits = output.logits.tanh()
        return output

    monkeypatch.setattr(kind, "forward", capped)
    with pytest.raises(FedaimError, match="uses its image in more ways"):
        trainer_for(shutil.copytree(vlm, tmp_path / "copy"), dataset)


def test_a_text_that_the_model_cannot_read_whole_is_refused(vlm, dataset):
    long = replace(dataset, splits={"train": [Sample(0, NAMES[0], ("word " * 500,))]})
    with pytest.raises(FedaimError, match=r"scene_0000\.png is too long"):
        trainer_for(vlm, long)
