import itertools

import pytest
import torch

from fedaim.clients.batches import Batches
from fedaim.clients.building import new_model
from fedaim.clients.captioning.beam_search import LENGTH_PENALTY, beam_search
from fedaim.clients.features import Features
from fedaim.clients.training import Trainer
from fedaim.clients.vocabulary import END, PAD, START, UNKNOWN
from fedaim.config import DECODERS, Member, Plan
from fedaim.data.images import file_digest
from fedaim.data.samples import Dataset, Sample
from tests.support import write_images

CAPTIONS = [
    "ein großer Hund läuft",
    "一只狗在草地上跑",
    "собака бежит по траве",
    "कुत्ता दौड़ रहा है",
    "a dog's 3.5 t-shirts",
]
ANSWERS = ["None", "007", "2", "зелёный", "NA"]


def train(folder, member, samples, steps):
    """On one image a sample; runs on CUDA, in bf16, where there is a GPU."""
    write_images(folder, dict.fromkeys(sample.image for sample in samples))
    dataset = Dataset(folder, {"train": samples}, {s.image: file_digest(folder / s.image) for s in samples})
    (folder / "words.txt").write_text("dog\nred\n")
    plan = Plan(
        topology="hfl",
        rounds=1,
        features={"backbone": "pixels", "concepts": folder / "words.txt"},
        model={"width": 32, "ffn": 32, "dropout": 0},
        training={"steps": steps, "learning_rate": 0.01},
    )
    features = Features(plan.features)
    concepts, batches = features.prepare(dataset), Batches.of(dataset, "train", features.cache)
    trainer = Trainer("site", plan, new_model(plan, member, batches, concepts), batches)
    trainer.run_round(1)
    return trainer.model, batches


@pytest.mark.parametrize("decoder", DECODERS["captioning"])
def test_a_captioner_learns_five_captions_in_five_scripts_by_heart(tmp_path, decoder):
    samples = [Sample(i, f"{i}.png", (text,) * (1 + i % 2)) for i, text in enumerate(CAPTIONS)]
    model, batches = train(tmp_path, Member(name="a", task="captioning", decoder=decoder), samples, 80)
    assert batches.predict(model) == batches.predict(model, quick=True) == CAPTIONS


@pytest.mark.parametrize("decoder", DECODERS["captioning"])
def test_a_beam_of_one_is_greedy_decoding(tmp_path, decoder):
    samples = [Sample(i, f"{i}.png", (text,)) for i, text in enumerate(CAPTIONS)]
    model, batches = train(tmp_path, Member(name="a", task="captioning", decoder=decoder), samples, 6)
    model.cpu().eval()
    encoded, words = model.encode(batches.features()), torch.full((5, 1, 1), START)
    for position in range(model.spec.max_length + 1):  # the whole prefix each time, with no carried state
        hidden, _ = model.decoder(model.decoder.prepare(encoded.memory), model.embed(words))
        logits = model.logits(hidden[:, :, -1], encoded)
        logits[..., [PAD, START, UNKNOWN] + [END] * (position == 0)] = -torch.inf
        words = torch.cat([words, logits.argmax(-1, keepdim=True)], dim=-1)
    greedy = [model.vocabulary.decode(itertools.takewhile(END.__ne__, row)) for row in words[:, 0].tolist()]
    assert batches.predict(model, quick=True) == greedy


@pytest.mark.parametrize("decoder", DECODERS["vqa"])
def test_an_answerer_learns_from_both_image_and_question(tmp_path, decoder):
    samples = [
        Sample(2 * i + j, f"{i}.png", (ANSWERS[(i + j) % 5],) * 7 + ("rare",), question)
        for i in range(5)
        for j, question in enumerate(["what is it?", "and what is next to it?"][: 1 + (i > 0)])
    ]
    model, batches = train(tmp_path, Member(name="a", task="vqa", decoder=decoder), samples, 120)
    assert batches.predict(model) == [sample.references[0] for sample in samples]


def test_a_wide_beam_finds_the_best_caption_of_each_image():
    torch.manual_seed(0)
    # The next word depends on the image and on the last two words, the earlier of which is the state.
    table = torch.randn(3, 6, 6, 6).mul(2).log_softmax(-1)
    table[..., [PAD, START]] = -torch.inf

    def step(last, state):
        before = state[0].view_as(last) if state else last
        return table[torch.arange(3)[:, None], before, last], (last.flatten(),)

    def worth(image, caption):
        words = [START, START, *caption]
        total = sum(table[image, a, b, c] for a, b, c in zip(words, words[1:], words[2:], strict=False))
        return total / len(caption) ** LENGTH_PENALTY

    captions = [(*body, END)[:3] for size in range(4) for body in itertools.product((3, 4, 5), repeat=size)]
    found = beam_search(step, images=3, beams=len(captions), max_length=3, device=torch.device("cpu"))
    for image, row in enumerate(found.tolist()):
        assert tuple(word for word in row if word != PAD) == max(captions, key=lambda c: worth(image, c))


@pytest.mark.parametrize("decoder", DECODERS["vqa"])
def test_padding_does_not_change_an_answers_scores(tmp_path, decoder):
    samples = [Sample(i, f"{i}.png", (answer,), "what is in it?") for i, answer in enumerate(ANSWERS[:2])]
    model, batches = train(tmp_path, Member(name="a", task="vqa", decoder=decoder), samples, 4)
    encoded = model.cpu().eval().encode(batches.features())
    plain, padded = (model.logits(encoded, [["what"], other]) for other in (["is"], ["what is in it", "it"]))
    torch.testing.assert_close(plain[0], padded[0])
