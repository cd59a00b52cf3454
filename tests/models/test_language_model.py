import pytest
import torch
import transformers

from fedaim import FedaimError
from fedaim.data.samples import Sample
from fedaim.features.backbones.pixels import PixelBackbone
from fedaim.models.folder import read_model, save_model
from fedaim.settings.member import Member
from fedaim.settings.model import FeatureSettings
from tests.models.tiny import train, untrained

CAPTIONS = ["a red dog", "the dog sleeps", "a cat sleeps"]
SAMPLES = [Sample(i, f"{i}.png", (text,)) for i, text in enumerate(CAPTIONS)]


@pytest.fixture
def gpt(tmp_path):
    tokenizer = transformers.GPT2Tokenizer().train_new_from_iterator([f" {c}." for c in CAPTIONS] * 9, 300)
    torch.manual_seed(0)
    config = transformers.GPT2Config(vocab_size=len(tokenizer), n_embd=48, n_layer=3, n_head=3, initializer_range=0.2)
    model = transformers.GPT2LMHeadModel(config).eval()
    for part in (model, tokenizer):
        part.save_pretrained(tmp_path / "gpt")
    return (
        model,
        tokenizer,
        Member(name="a", task="captioning", decoder="transformer", language_model=f"{tmp_path}/gpt"),
    )


def test_the_captioner_starts_as_the_language_model(tmp_path, gpt):
    theirs, tokenizer, member = gpt
    trainer = untrained(tmp_path, member, SAMPLES, 1)
    ours = trainer.model.cpu().eval()
    hidden = ours.follow(torch.tensor([[ours.bracket("a red dog")]]), ours.encode(trainer.batches.features()[:1]))
    tokens = torch.tensor([[tokenizer.eos_token_id, *tokenizer(" a red dog")["input_ids"]]])
    torch.testing.assert_close(hidden, theirs.transformer(tokens).last_hidden_state, atol=1e-4, rtol=1e-4)


def test_it_learns_and_its_folder_opens_without_the_language_model(tmp_path, gpt):
    model, batches = train(tmp_path, gpt[2], SAMPLES, 60)
    save_model(tmp_path / "model", model, gpt[2], FeatureSettings(backbone="pixels"), PixelBackbone(6))
    (tmp_path / "gpt").rename(tmp_path / "gone")
    assert read_model(tmp_path / "model")[0].predict_all(batches) == CAPTIONS


def test_another_architecture_is_refused(tmp_path):
    transformers.BertConfig().save_pretrained(tmp_path / "bert")
    member = Member(name="a", task="captioning", decoder="transformer", language_model=f"{tmp_path}/bert")
    with pytest.raises(FedaimError, match="not built like GPT-2"):
        untrained(tmp_path, member, SAMPLES, 1)
