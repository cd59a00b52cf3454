import collections
import os

import numpy as np
import pytest
import torch
from torch.nn import functional as F

from fedaim import FedaimError
from fedaim.aimnet import MambaND, MambaNDImageModel, load_mamba_nd


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def reach(model, grid, position):
    """Which input positions the output at `position` depends on."""
    tokens = torch.randn(1, *grid, model.width, requires_grad=True)
    model(tokens)[(0, *position)].square().sum().backward()
    return (tokens.grad[0].abs().sum(-1) > 0).int().tolist()


def test_a_block_matches_the_mamba_mixer_of_transformers():
    from transformers.models.mamba.modeling_mamba import MambaConfig, MambaMixer

    theirs = MambaMixer(MambaConfig(hidden_size=40, num_hidden_layers=1), layer_idx=0).eval()
    ours = MambaND(40, 1, dimensions=1).layers[0].mixer
    ours.load_state_dict(theirs.state_dict())
    tokens = torch.randn(2, 70, 40)
    for mixer in (ours, theirs):
        mixer(tokens).square().sum().backward()
    torch.testing.assert_close(ours(tokens), theirs(tokens), rtol=1e-4, atol=1e-6)
    for name, parameter in theirs.named_parameters():
        assert (ours.get_parameter(name).grad - parameter.grad).norm() <= 1e-4 * parameter.grad.norm(), name


@pytest.mark.parametrize(("order", "transposed", "flipped"), [("W-", 0, 1), ("H+", 1, 0), ("H-", 1, 1)])
def test_a_direction_is_the_plain_block_on_a_rearranged_sequence(order, transposed, flipped):
    block, plain, tokens = MambaND(8, 1, order=order), MambaND(8, 1, dimensions=1), torch.randn(2, 3, 5, 8)
    plain.load_state_dict(block.state_dict())

    def rearranged(x):
        line = (x.transpose(1, 2) if transposed else x).flatten(1, 2)
        return line.flip(1) if flipped else line

    torch.testing.assert_close(rearranged(block(tokens)), plain(rearranged(tokens)))


@pytest.mark.parametrize(
    ("depth", "options", "expected"),
    [
        (1, {}, [[1, 1, 1], [1, 1, 0], [0, 0, 0]]),
        (1, {"order": "H+"}, [[1, 1, 0], [1, 1, 0], [1, 0, 0]]),
        (2, {}, [[1, 1, 1]] * 3),
        (2, {"order": "[W+H+]"}, [[1, 1, 1], [1, 1, 0], [1, 0, 0]]),
        (2, {"span": 1}, [[0, 0, 0], [1, 1, 1], [0, 0, 0]]),
        (1, {"span": 1, "order": "H-"}, [[0, 0, 0], [0, 1, 0], [0, 1, 0]]),
        *((1, {"layer": layer}, [[1, 1, 1]] * 3) for layer in ("bidirectional", "nd-ssm", "multi-head")),
    ],
)
def test_what_the_centre_can_see(depth, options, expected):
    assert reach(MambaND(8, depth, **options), (3, 3), (1, 1)) == expected


def test_video_factorised_into_frames():
    model = MambaND(8, 2, dimensions=3, span=2)
    assert reach(model, (2, 1, 3), (1, 0, 1)) == [[[0, 0, 0]], [[1, 1, 1]]]


@pytest.mark.parametrize("grid", [(1,), (9,), (1, 7), (5, 2), (2, 3, 4)])
@pytest.mark.parametrize("layer", ["standard", "bidirectional", "nd-ssm", "multi-head"])
def test_any_grid_trains_every_parameter_under_autocast(grid, layer):
    model, tokens = MambaND(12, 6, dimensions=len(grid), layer=layer), torch.randn(2, *grid, 12)
    with torch.autocast("cpu", torch.bfloat16):
        output = model(tokens)
    output.square().sum().backward()
    torch.testing.assert_close(output, model(tokens), atol=0.05, rtol=0.05)
    assert all(parameter.grad.isfinite().all() for parameter in model.parameters())


def test_merging_takes_channels_in_unfold_order():
    merge, tokens = MambaND(4, 1, merge_after=[0]).merges["0"], torch.randn(1, 4, 6, 4)
    unfolded = F.unfold(tokens.movedim(-1, 1), 2, stride=2).mT
    torch.testing.assert_close(merge(tokens).flatten(1, 2), merge.reduction(merge.norm(unfolded)))


@pytest.mark.parametrize("options", [{"order": "W"}, {"order": "T+"}, {"layer": "wide"}, {"span": 3}])
def test_wrong_options_are_refused(options):
    with pytest.raises(ValueError):
        MambaND(8, 2, **options)


def test_the_small_preset_has_the_published_size():
    with torch.device("meta"):
        assert sum(p.numel() for p in MambaNDImageModel("2d-s").parameters()) == 24_120_192


def test_loads_a_checkpoint_in_the_authors_layout(tmp_path):
    source, names = MambaNDImageModel().eval(), {"patches": "patch_embed.projection", "positions": "pos_embed"}
    names |= {"encoder.merges.9": "layers.9.down_sample_layer", "encoder.": "", "norm": "ln1", "pooled_norm": "ln2"}
    weights = {"head.fc.weight": torch.ones(1000, 384)}
    for key, value in source.state_dict().items():
        ours = next(name for name in names if key.startswith(name))
        weights["backbone." + key.replace(ours, names[ours], 1)] = value
    log = {"loss": np.arange(3.0), "window": collections.UserString("x")}
    torch.save({"state_dict": weights, "message_hub": log}, tmp_path / "s.pth")
    images = torch.randn(1, 3, 32, 48)
    grid, pooled = load_mamba_nd(tmp_path / "s.pth")(images)
    assert grid.shape == (1, 2, 3, 384)
    assert torch.equal(pooled, source(images)[1])


def test_code_in_a_checkpoint_is_not_run(tmp_path):
    class Trap:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    torch.save({"state_dict": {}, "meta": Trap()}, tmp_path / "bad.pth")
    with pytest.raises(FedaimError, match=r"bad\.pth"):
        load_mamba_nd(tmp_path / "bad.pth")
    assert not (tmp_path / "ran").exists()
