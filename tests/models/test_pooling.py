"""A text encoder's tokens become one vector as the model's own files say."""

import json
import shutil

import pytest
import torch
from torch.nn import functional as F

from fedaim import FedaimError
from fedaim.models.text.encoder import open_text_encoder
from tests.models.test_public_decoders import save_text_encoder

TEXT = "a red dog"


@pytest.fixture(scope="module")
def bert(tmp_path_factory):
    return save_text_encoder(tmp_path_factory.mktemp("bert"))


def stating(config, bert, tmp_path):
    (shutil.copytree(bert, tmp_path / "model") / "1_Pooling").mkdir()
    (tmp_path / "model/1_Pooling/config.json").write_text(json.dumps(config))
    return str(tmp_path / "model")


@pytest.mark.parametrize(
    ("config", "pool"),
    [
        ({"pooling_mode_cls_token": True, "pooling_mode_mean_tokens": False}, lambda states: states[0]),
        ({"pooling_mode": "cls"}, lambda states: states[0]),
        ({"pooling_mode_mean_tokens": True}, lambda states: states.mean(0)),
        ({"pooling_mode_max_tokens": True}, lambda states: states.amax(0)),
        ({"pooling_mode_lasttoken": True}, lambda states: states[-1]),
        ({"pooling_mode_weightedmean_tokens": True}, lambda states: torch.arange(1.0, len(states) + 1) @ states),
    ],
)
def test_it_pools_as_stated_and_stored_models_keep_the_mean(bert, tmp_path, config, pool):
    name = stating(config, bert, tmp_path)
    own, earlier = open_text_encoder(name, own_pooling=True), open_text_encoder(name)
    states = own.model(**own.tokenizer(TEXT, return_tensors="pt")).last_hidden_state[0].detach()
    for encoder, expected in ((own, pool(states)), (earlier, states.mean(0))):
        vector = encoder.embed([TEXT, "a much longer text about a cat"])[0, : len(expected)]
        torch.testing.assert_close(vector, F.normalize(expected, dim=0), atol=1e-3, rtol=0)


def test_a_way_that_it_does_not_know_is_refused(bert, tmp_path):
    name = stating({"pooling_mode_cls_token": True, "pooling_mode_max_tokens": True}, bert, tmp_path)
    with pytest.raises(FedaimError, match=r"pools its tokens by 'cls\+max'"):
        open_text_encoder(name, own_pooling=True).embed([TEXT])
