import pytest
import torch

from fedaim.aimnet.concepts import MultipleInstanceDetector, public_vectors
from fedaim.aimnet.dropout import Dropout
from fedaim.aimnet.model import AimNet, Aligning, Integrating
from fedaim.settings.model import ModelSettings


def trained_looking(module):
    torch.manual_seed(0)
    for parameter in module.parameters():
        torch.nn.init.normal_(parameter, std=0.3)
    return module.eval()


def test_aligning_crosses_modalities_and_integrating_does_not():
    settings, visual, (words, other) = ModelSettings(width=8), torch.randn(1, 36, 8), torch.randn(2, 1, 36, 8)
    assert torch.equal(Aligning(settings).eval()(visual, words)[0], visual)
    aligning, integrating = trained_looking(Aligning(settings)), trained_looking(Integrating(settings))
    assert not torch.allclose(aligning(visual, words)[0], aligning(visual, other)[0])
    assert torch.equal(integrating(visual, words)[0], integrating(visual, other)[0])


@pytest.mark.parametrize("off", [(), ("aligning",), ("integrating",), ("mapping",), ("aligning", "integrating")])
def test_each_stage_can_be_switched_off(off):
    model = trained_looking(AimNet(ModelSettings(width=8, **dict.fromkeys(off, False)), feature_width=5, grid=8))
    features, (words, other) = (torch.randn(2, 1, 65, 5), torch.ones(2, dtype=torch.long)), torch.randn(2, 2, 36, 8)
    stages = {name.split(".")[0] for name, _ in model.named_parameters()} - {"visual", "ranks"}
    assert stages == {"aligning", "integrating", "mapping"} - set(off)
    assert model(*features, words).shape == (2, 36, 8)
    assert torch.equal(model(*features, words), model(*features, other)) == (len(off) == 2)


def test_the_detector_is_a_noisy_or_over_regions():
    detector, cells = trained_looking(MultipleInstanceDetector(7, 5, 6)), torch.randn(2, 4, 5)
    in_region = detector.words(detector.hidden(cells).relu()).sigmoid()
    torch.testing.assert_close(detector(cells).sigmoid(), 1 - (1 - in_region).prod(1))
    assert detector(1e4 * cells).isfinite().all()


def test_public_vectors_depend_on_the_word_alone():
    torch.manual_seed(1)
    here = public_vectors(["dog", "cat"], None, 8)
    torch.manual_seed(2)
    assert torch.equal(public_vectors(["bus", "dog"], None, 8)[1], here[0]) and not torch.equal(here[0], here[1])


@pytest.mark.parametrize("rate", [0.1, 0.5, 0.9])
def test_dropout_drops_at_its_rate_and_keeps_the_mean(rate):
    torch.manual_seed(0)
    kept = Dropout(rate)(torch.ones(100_001, 3))
    assert (kept == 0).float().mean(0).tolist() == pytest.approx([rate] * 3, abs=0.005)
    assert kept.max() == pytest.approx(1 / (1 - rate), rel=1e-3)
    assert Dropout(rate).eval()(torch.ones(9)).sum() == 9
