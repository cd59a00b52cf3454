"""The decoders that know words only by public vectors, and what any decoder says of texts that it cannot take in."""

import shutil
from dataclasses import replace

import pytest
import torch
import transformers
from hypothesis import given
from hypothesis import strategies as st

import fedaim
from fedaim.data.demo import write_demo
from fedaim.data.samples import Sample
from fedaim.models import building
from fedaim.models.text import encoder as encoders
from fedaim.models.text import subwords
from fedaim.models.text.encoder import open_text_encoder
from fedaim.models.text.subwords import SubwordVocabulary, used_subwords
from fedaim.models.vocabulary import UNKNOWN
from fedaim.settings.member import Member
from tests.models.tiny import train, untrained
from tests.support import TINY, as_flags

SCANS = {"pneumothorax": "what is abnormal?", "Mammographie": "welche Aufnahme?", "肺炎": "这是什么病"}


def save_text_encoder(folder):
    """With random weights."""
    pieces = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *"abcd", *(f"##{c}" for c in "abcd"), "ab", "##cd", "red"]
    transformers.BertTokenizer({piece: i for i, piece in enumerate(pieces)}).save_pretrained(folder)
    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = transformers.BertConfig(vocab_size=len(pieces), max_position_embeddings=32, **sizes)
    transformers.BertModel(config).save_pretrained(folder)
    return folder


@pytest.fixture(scope="module")
def bert(tmp_path_factory):
    return save_text_encoder(tmp_path_factory.mktemp("bert"))


TEXTS = st.lists(st.text("abcdABÉéß狗跑ж5 -#.,>(?±", min_size=1, max_size=60), min_size=1, max_size=12)


@given(TEXTS, st.sampled_from([1, subwords.MIN_SUBWORDS]))
def test_a_sites_subwords_spell_every_one_of_its_words(bert, texts, commonest):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(subwords, "MIN_SUBWORDS", commonest)
        vocabulary = SubwordVocabulary(used_subwords(texts, open_text_encoder(str(bert))))
    for text in texts:
        assert UNKNOWN not in vocabulary.encode(text)
        assert vocabulary.decode(vocabulary.encode(text)) == " ".join(text.split())


@given(TEXTS)
def test_a_texts_vector_does_not_depend_on_the_texts_around_it(bert, texts):
    encoder = open_text_encoder(str(bert))
    assert torch.equal(encoder._compute(texts), torch.cat([encoder._compute([text]) for text in texts]))


@pytest.mark.parametrize("decoder", ["subword", "transformer"])
def test_reports_of_300_words_train_and_decode_whole(tmp_path, decoder):
    report = " ".join(f"finding{i}" for i in range(300))
    member = Member(name="a", task="captioning", decoder=decoder)
    model, batches = train(tmp_path, member, [Sample(0, "0.png", (report,))], 120, width=64)
    assert model.predict_all(batches) == [report]


AS_WRITTEN = [
    "Pneumothorax? No. Effusion, left > right.",
    "ER+, PR-, HER2 (2+); Ki-67 ≥ 20%.",
    "A 3.5 × 2 cm mass at T12–L1, pH 7.4 [cf. 01/02].",
    "no. No! NO",
    "Тень справа — 5 мм.",
    "右肺に結節（5mm）あり。",
    "لا يوجد استرواح، القلب طبيعي؟",
]


def test_the_default_decoders_give_texts_back_as_they_were_written(tmp_path):
    for task, question in (("captioning", ""), ("vqa", "what?")):
        samples = [Sample(i, f"{i}.png", (text,), question) for i, text in enumerate(AS_WRITTEN)]
        model, batches = train(tmp_path, Member(name="a", task=task), samples, 150, width=64)
        assert model.predict_all(batches) == AS_WRITTEN


def test_a_caption_never_repeats_more_than_a_training_text_did(tmp_path):
    samples = [Sample(0, "0.png", (" ".join(f"a{n} b" for n in range(30)),))]
    trainer = untrained(tmp_path, Member(name="a", task="captioning"), samples, 1)
    trainer.model.word_bias.data[trainer.model.vocabulary.encode("a1 b")] += 50
    (written,) = trainer.model.predict_all(trainer.batches)
    assert len(written.split()) > 5 and subwords.longest_repeat(written.split()) == 2


@pytest.mark.parametrize("decoder", ["matching", "butd"])
def test_a_shared_answerer_gives_a_specialists_answers(tmp_path, decoder):
    samples = [Sample(i, f"{i}.png", (answer,), question) for i, (answer, question) in enumerate(SCANS.items())]
    model, batches = train(tmp_path, Member(name="a", task="vqa", decoder=decoder, share_decoder=True), samples, 60)
    assert model.predict_all(batches) == list(SCANS)


@pytest.mark.parametrize("decoder", ["subword", "spatial"])
def test_a_shared_captioner_writes_a_specialists_words(tmp_path, decoder):
    samples = [Sample(i, f"{i}.png", (f"a {word} on the left",)) for i, word in enumerate(SCANS)]
    member = Member(name="a", task="captioning", decoder=decoder, share_decoder=True)
    model, batches = train(tmp_path, member, samples, 80)
    assert model.predict_all(batches) == [sample.references[0] for sample in samples]


@pytest.mark.parametrize("decoder", ["butd", "matching"])
@pytest.mark.parametrize("strange", ["où est le chien", "???"])
def test_a_question_with_no_word_that_the_model_was_trained_on_gets_a_warning(tmp_path, decoder, strange):
    member = Member(name="a", task="vqa", decoder=decoder)
    model = untrained(tmp_path, member, [Sample(0, "0.png", ("red",), "what colour?")], 1).model
    assert "its answer is a guess" in model.doubts(strange)[0] and not model.doubts("what is that?")


def test_exported_models_work_once_the_text_encoder_is_gone(bert, cli, monkeypatch, tmp_path):
    file, copy = write_demo(tmp_path / "demo", scene_count=20), shutil.copytree(bert, tmp_path / "encoder")
    flags = as_flags({**TINY, "rounds": 1, "features.text_encoder": str(copy)})
    assert cli("run", file, "--out", tmp_path / "run", *flags).code == 0
    image = next((tmp_path / "demo/answerer/images").iterdir())

    def outputs(folder):
        answerer, captioner = (fedaim.load_model(folder / site) for site in ("answerer", "captioner"))
        return answerer.ask_all([image], ["is it red?"]), captioner.caption(image)

    before = outputs(tmp_path / "run/clients")
    for site in ("answerer", "captioner"):
        assert cli("export", tmp_path / "run/clients" / site, "--out", tmp_path / "exported" / site).code == 0
    shutil.rmtree(copy)
    monkeypatch.setattr(encoders, "_opened", {})
    assert outputs(tmp_path / "exported") == before


def test_a_model_that_is_no_text_encoder_is_refused_before_training(federation, cli, tmp_path):
    transformers.ViTConfig().save_pretrained(tmp_path / "vit")
    flags = as_flags({"features.text_encoder": str(tmp_path / "vit")})
    assert "is not a text encoder" in cli("run", federation, "--out", tmp_path / "run", *flags).error


def test_a_concept_favours_its_words_only_until_the_caption_has_named_it(tmp_path):
    member = Member(name="a", task="captioning", decoder="subword")
    model, batches = train(tmp_path, member, [Sample(0, "0.png", ("a dog by two dogs",))], 1)
    encoded, ids = model.eval().encode(batches.take([0])[0]), torch.tensor([[model.bracket("a dog by two dogs")]])
    dog, word = model.spec.concepts.index("dog"), model.vocabulary.find("dogs")

    def odds_of_dogs(evidence):
        shown = replace(encoded, evidence=torch.zeros_like(encoded.evidence), said=model._said(ids))
        shown.evidence[0, dog] = evidence
        every = model.log_probs(model.follow(ids, shown), shown)[0]
        return every[:, word] - every[:, model.vocabulary.find("a")]

    assert ((odds_of_dogs(6) - odds_of_dogs(0)) > 1e-3).tolist() == [True, True, False, False, False, False]


def test_a_large_sites_answerer_picks_what_a_question_offers_and_keeps_that_part_at_home(tmp_path, monkeypatch):
    monkeypatch.setattr(building, "LARGE_SITE", 2)
    samples = [Sample(i, f"{i}.png", (word,), f"is it {word}?") for i, word in enumerate(["dog", "red"])]
    model, batches = train(tmp_path, Member(name="a", task="vqa", share_decoder=True), samples, 20)
    assert model.predict_all(batches) == ["dog", "red"]
    assert not any("named" in name for name in model.shareable())

    model.home_named.repeat.bias.data += 100
    encoded, questions = model.encode(batches.take([0])[0]), [["is it red?", "red dogs?", "is it?"]]
    assert (model.logits(encoded, questions) > 50).tolist() == [[False, True], [True, True], [False, False]]


def test_an_unfinished_answerer_of_a_large_site_goes_on_without_weights_for_named_concepts(tmp_path, monkeypatch):
    member, samples = Member(name="a", task="vqa"), [Sample(0, "0.png", ("red",), "what colour is the dog?")]
    earlier, batches = train(tmp_path, member, samples, 2)
    monkeypatch.setattr(building, "LARGE_SITE", 1)
    model = untrained(tmp_path, member, samples, 1).model
    model.load_weights(earlier.weights())
    assert earlier.home_named is None and model.home_named is not None
    assert torch.equal(model.decoder.answer.weight, earlier.decoder.answer.weight)
    assert model.predict_all(batches) == ["red"]


@pytest.mark.parametrize(("second", "learns"), [("a red dog", False), ("a dog asleep", True)])
def test_a_captioner_learns_its_subwords_vectors_at_home_unless_its_captions_recur(tmp_path, second, learns):
    samples = [Sample(0, "0.png", ("a red dog",)), Sample(1, "1.png", (second,))]
    trainer = untrained(tmp_path, Member(name="a", task="captioning", share_decoder=True), samples, 2)
    start = trainer.model.embedding.detach().clone()
    trainer.run_round(1)
    assert torch.equal(trainer.model.embedding, start) != learns
    assert "decoder.embedding" not in trainer.model.shareable()


def test_a_large_phrasebook_is_searched_on_several_threads(tmp_path):
    captions = [" ".join(f"w{(i * n) % 1009}" for n in range(1, 13)) for i in range(1, 1001)]
    samples = [Sample(i, f"{i}.png", tuple(captions)) for i in range(2)]
    trainer, threads = untrained(tmp_path, Member(name="a", task="captioning"), samples, 1), torch.get_num_threads()
    book = trainer.model.phrasebook
    book.fit(trainer.batches, trainer.model.shared.concept_map)
    book.writers_share.zero_()
    torch.set_num_threads(2)
    try:
        assert set(trainer.model.predict_all(trainer.batches)) <= set(captions)
    finally:
        torch.set_num_threads(threads)
