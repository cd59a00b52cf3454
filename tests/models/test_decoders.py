import itertools
from functools import partial

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

import fedaim
from fedaim.data.images.pictures import as_source
from fedaim.data.samples import Sample
from fedaim.features.seen import Seen
from fedaim.models.captioning.beam_search import LENGTH_PENALTY, beam_search
from fedaim.models.texts import pad_texts
from fedaim.models.vocabulary import END, PAD, START, UNKNOWN
from fedaim.settings.catalog import find
from fedaim.settings.member import Member
from tests.models.tiny import train, trained_from_scratch, untrained

CAPTIONS = [
    "ein großer Hund läuft",
    "一只狗在草地上跑",
    "собака бежит по траве",
    "कुत्ता दौड़ रहा है",
    "a man in a dog's 3.5 t-shirts",
]
ANSWERS = ["None", "007", "2", "зелёный", "NA"]


@pytest.mark.parametrize("decoder", [*trained_from_scratch("captioning"), "motion"])
def test_a_captioner_learns_five_captions_in_five_scripts_by_heart(tmp_path, decoder):
    samples = [Sample(i, f"{i}.png", (text,) * (1 + i % 2)) for i, text in enumerate(CAPTIONS)]
    model, batches = train(tmp_path, Member(name="a", task="captioning", decoder=decoder), samples, 80)
    assert model.predict_all(batches) == model.predict_all(batches, quick=True) == CAPTIONS


@pytest.mark.parametrize("decoder", trained_from_scratch("captioning"))
def test_a_beam_of_one_is_greedy_decoding(tmp_path, decoder):
    samples = [Sample(i, f"{i}.png", (text,)) for i, text in enumerate(CAPTIONS)]
    model, batches = train(tmp_path, Member(name="a", task="captioning", decoder=decoder), samples, 6)
    model.cpu().eval()
    encoded, words = model.encode(batches.features()), torch.full((5, 1, 1), START)
    for position in range(model.spec.max_length + 1):  # the whole prefix each time, with no carried state
        hidden, _ = model.decoder(model.decoder.prepare(encoded.memory), encoded.embed(words))
        logits = model.log_probs(hidden[:, :, -1], encoded)
        logits[..., [PAD, START, UNKNOWN] + [END] * (position == 0)] = -torch.inf
        words = torch.cat([words, logits.argmax(-1, keepdim=True)], dim=-1)
    greedy = [model.vocabulary.decode(itertools.takewhile(END.__ne__, row)) for row in words[:, 0].tolist()]
    assert model.predict_all(batches, quick=True) == greedy


@pytest.mark.parametrize(("decoder", "regions"), [("matching", False), ("butd", False), ("ban", False), ("ban", True)])
def test_an_answerer_learns_from_both_image_and_question(tmp_path, decoder, regions):
    samples = [
        Sample(2 * i + j, f"{i}.png", (ANSWERS[(i + j) % 5],) * 7 + ("rare",), question)
        for i in range(5)
        for j, question in enumerate(["what is it?", "and what is next to it?"][: 1 + (i > 0)])
    ]
    model, batches = train(tmp_path, Member(name="a", task="vqa", decoder=decoder), samples, 120, regions=regions)
    assert model.predict_all(batches) == [sample.references[0] for sample in samples]


def test_a_wide_beam_finds_the_best_caption_of_each_image():
    torch.manual_seed(0)
    # The next word depends on the image and on the last two words, the earlier of which is the state.
    table = torch.randn(3, 6, 6, 6).mul(2).log_softmax(-1)
    table[..., [PAD, START]] = -torch.inf

    def step(images, last, state, is_first):
        before = state[0].view_as(last) if state else last
        return table[images[:, None], before, last], (last.flatten(),)

    def worth(image, caption):
        words = [START, START, *caption]
        total = sum(table[image, a, b, c] for a, b, c in zip(words, words[1:], words[2:], strict=False))
        return total / len(caption) ** LENGTH_PENALTY

    captions = [(*body, END)[:3] for size in range(4) for body in itertools.product((3, 4, 5), repeat=size)]
    found = beam_search(lambda images: partial(step, images), torch.arange(3), beams=len(captions), max_length=3)
    for image, row in enumerate(found[:, 0, 1:].tolist()):
        assert tuple(word for word in row if word != PAD) == max(captions, key=lambda c: worth(image, c))


@pytest.mark.parametrize("decoder", trained_from_scratch("captioning"))
def test_a_caption_does_not_depend_on_the_batch_around_it(tmp_path, decoder):
    samples = [Sample(i, f"{i}.png", (text,)) for i, text in enumerate(CAPTIONS)]
    model, batches = train(tmp_path, Member(name="a", task="captioning", decoder=decoder), samples, 25)
    together = model.cpu().eval().predict(batches.features(), [])
    assert len({len(model.vocabulary.encode(caption)) for caption in together}) > 1  # some left the search early
    assert together == [model.predict(batches.features()[[row]], [])[0] for row in range(len(batches))]


@pytest.mark.parametrize("decoder", trained_from_scratch("vqa"))
def test_padding_does_not_change_an_answers_scores(tmp_path, decoder):
    samples = [Sample(i, f"{i}.png", (answer,), "what is in it?") for i, answer in enumerate(ANSWERS[:2])]
    model, batches = train(tmp_path, Member(name="a", task="vqa", decoder=decoder), samples, 4, regions=True)
    encoded = model.cpu().eval().encode(batches.features())
    plain, padded = (model.logits(encoded, [["what"], other]) for other in (["is"], ["what is in it", "it"]))
    torch.testing.assert_close(plain[0], padded[0])


@pytest.fixture(scope="module")
def transformer(tmp_path_factory):
    samples = [Sample(i, f"{i}.png", ("a red dog",)) for i in range(3)]
    member = Member(name="a", task="captioning", decoder="transformer")
    model, batches = train(tmp_path_factory.mktemp("images"), member, samples, 3)
    return model.cpu().eval(), batches.features()


SHORT_TEXT = st.lists(st.sampled_from(["a", "red", "dog"]), max_size=5).map(" ".join)


@given(st.lists(st.lists(SHORT_TEXT, min_size=1, max_size=5), min_size=3, max_size=3))
def test_computing_each_prefix_once_changes_neither_loss_nor_gradient(transformer, captions):
    model, features = transformer
    encoded, groups = model.encode(features), [[Sample(0, "", tuple(texts))] for texts in captions]
    ids = pad_texts([[model.bracket(text) for text in texts] for texts in captions], "cpu")
    plain = model.word_loss(model.follow(ids, encoded), ids[..., 1:].flatten(1), encoded, groups)
    found = [
        (loss, *torch.autograd.grad(loss, [encoded.memory, encoded.word_vectors], retain_graph=True))
        for loss in (plain, model.decoder_loss(encoded, groups))
    ]
    torch.testing.assert_close(*found)


def sample_for(member, text):
    return Sample(0, "0.png", (text,), text if member.task == "vqa" else "")


@pytest.mark.parametrize("decoder", ["subword", "spatial", "butd"])
def test_sites_start_alike_whatever_their_vocabularies(tmp_path, decoder):
    member = Member(name="a", task=find(decoder).tasks[0], decoder=decoder)
    first, second = (
        untrained(tmp_path, member, [sample_for(member, text)], 1).model
        for text in ("a dog sleeps", "see how it sleeps all day")
    )
    torch.testing.assert_close(first.decoder.state_dict(), second.decoder.state_dict())
    assert torch.equal(*(model.embedding[model.vocabulary.find("sleeps")] for model in (first, second)))


@pytest.mark.parametrize("decoder", ["subword", "matching", "spatial", "butd"])
def test_a_shared_decoder_starts_from_nothing_of_the_sites(tmp_path, decoder):
    member = Member(name="a", task=find(decoder).tasks[0], decoder=decoder, share_decoder=True)
    samples = [sample_for(member, text) for text in ("a dog", "red pneumothorax")]
    first, second = (untrained(tmp_path, member, [sample], 1).model for sample in samples)
    torch.testing.assert_close(first.shareable(), second.shareable(), atol=0, rtol=0)


def test_the_picture_lights_the_part_that_decided(tmp_path):
    samples = [Sample(i, f"{i}.png", (answer,), "what?") for i, answer in enumerate(["yes", "no"])]
    trainer = untrained(tmp_path, Member(name="a", task="vqa", decoder="butd"), samples, 40)
    features = torch.randn(trainer.batches.features().frames.shape[2:]).repeat(2, 1, 1)
    features[0, 1 + 6 * 1 + 4] *= -1  # only row 1, column 4 tells the two apart
    trainer.model.start_from(None, features.float().to(trainer.device))
    features = Seen.of(features.numpy())
    trainer._loss = lambda *_: trainer.model.loss(features.to(trainer.device), [[sample] for sample in samples])
    trainer.run_round(1)
    white = Image.new("RGB", (60, 60), "white")
    pictures = [trainer.model.eval().look([white], features[[i]].to(trainer.device), samples[i]) for i in (0, 1)]
    # One of the two answers may be what the model says unless it sees otherwise.
    assert any(picture.getpixel((45, 15))[0] > 240 and picture.getpixel((15, 45))[0] < 100 for picture in pictures)


def test_by_the_word_a_long_likely_caption_beats_a_short_one():
    def step(last, state, is_first):
        """END has 0.5 at first. Each word of 4, 5, ... 11, END has 0.7."""
        chances = torch.full((*last.shape, 12), 1e-9)
        following = torch.where(last == START, 4, torch.where(last == 11, END, last + 1))
        chances.scatter_(-1, following[..., None], 0.5 if is_first else 0.7)
        return (chances.index_fill(-1, torch.tensor(END), 0.5) if is_first else chances).log(), ()

    short, long = (beam_search(lambda _: step, torch.arange(1), 2, 12, per_word=each)[0, 0] for each in (False, True))
    assert short[1] == END and long[1:10].tolist() == [*range(4, 12), END]


def test_the_words_that_it_noticed_follow_the_image(finished_run, federation):
    model = fedaim.load_model(finished_run / "clients/site-c")
    seen = model._cache.extract([as_source(path) for path in sorted(federation.parent.glob("site-c/images/*"))[:1]])
    last, scores = model._model.spec.concepts[-1], model._model.shared.detector.words.bias.data
    scores.fill_(-30)
    assert model._model.noticed(seen) == [[]]
    scores[-1] = 30
    assert model._model.noticed(seen) == [[last]]
