"""Real detectors with random weights, loaded from local folders and files."""

import json
import re
import shutil

import numpy as np
import pytest
import torch
import transformers
from PIL import Image

import fedaim
from fedaim import FedaimError
from fedaim.features.backbones import open_backbone
from fedaim.features.regions import BOX, CONFIDENCE, LABEL
from fedaim.machine.products import fast_products
from fedaim.settings.model import FeatureSettings
from tests.support import NO_DOWNLOAD, TINY, as_flags

IMAGE = Image.effect_noise((90, 60), 60).convert("RGB")


@pytest.fixture(scope="module")
def detr(tmp_path_factory):
    """It is sure that everything is a circle."""
    torch.manual_seed(0)
    trunk = transformers.ResNetConfig(embedding_size=8, hidden_sizes=[8, 16], depths=[1, 1], out_features=["stage2"])
    sizes = {"d_model": 16, "encoder_ffn_dim": 16, "decoder_ffn_dim": 16, "encoder_layers": 1, "decoder_layers": 1}
    config = transformers.DetrConfig(backbone_config=trunk, num_queries=40, id2label={0: "N/A", 1: "circle"}, **sizes)
    model, folder = transformers.DetrForObjectDetection(config), tmp_path_factory.mktemp("detr")
    for parameter in model.model.query_position_embeddings.weight, *model.model.decoder.parameters():
        torch.nn.init.normal_(parameter)
    model.class_labels_classifier.bias.data[1] = 4
    model.save_pretrained(folder)
    transformers.DetrImageProcessor().save_pretrained(folder)
    return folder


def test_detr_gives_the_36_best_of_transformers_own_detections(detr):
    backbone = open_backbone(FeatureSettings(backbone=str(detr), side=64))
    (regions,) = backbone.extract([IMAGE])[:, 1:]
    inputs = backbone.processor(IMAGE, size={"shortest_edge": 64, "longest_edge": 106}, return_tensors="pt")
    with torch.no_grad():
        (found,) = backbone.processor.post_process_object_detection(backbone.model(**inputs.to(backbone.device)), 0)
    best = found["scores"].argsort(descending=True, stable=True)[:36]
    assert regions[:, BOX] == pytest.approx(found["boxes"][best].clamp(0, 1).cpu().numpy(), abs=2e-3)
    assert regions[:, CONFIDENCE] == pytest.approx(found["scores"][best].cpu().numpy(), abs=2e-3)
    assert [backbone.labels[int(i)] for i in regions[:, LABEL]] == ["circle"] * 36


def test_faster_rcnn_gives_torchvisions_own_detections(tmp_path):
    from torchvision.models import get_model
    from torchvision.transforms.functional import to_tensor

    torch.manual_seed(0)
    name, options = "fasterrcnn_mobilenet_v3_large_fpn", {"min_size": 96, "max_size": 160, "box_score_thresh": 0}
    network = get_model(name, weights_backbone=None, box_detections_per_img=36, **options).eval()
    torch.save(network.state_dict(), tmp_path / "weights.pth")
    backbone = open_backbone(FeatureSettings(backbone=f"torchvision:{name}", weights=tmp_path / "weights.pth", side=96))
    backbone.device = torch.device("cpu")
    (regions,) = backbone.extract([IMAGE])[:, 1:]
    # Random weights leave the scores nearly tied, so their order depends on the last bit of each product.
    with torch.no_grad(), fast_products():
        (found,) = network([to_tensor(IMAGE)])
    assert regions.shape == (36, 1024 + 6) and backbone.labels[1] == "person"
    assert regions[:, BOX] == pytest.approx(found["boxes"].numpy() / np.tile(IMAGE.size, 2), abs=1e-3)
    assert regions[:, LABEL].tolist() == found["labels"].tolist()


def test_a_federation_on_regions_reports_boxes_and_its_models_open(cli, detr, federation, tmp_path, tmp_path_factory):
    federation = shutil.copytree(federation.parent, tmp_path_factory.mktemp("circles") / "data") / federation.name
    for path in federation.parent.glob("site-a/captions_*.json"):  # as the detector sees them
        path.write_text(re.sub("square|triangle", "circle", path.read_text()))
    decoders = {
        "clients.site-a.decoder": "nbt",
        "clients.site-b.decoder": "transformer",
        "clients.site-c.decoder": "ban",
    }
    overrides = {**TINY, **decoders, "features.backbone": str(detr), "features.side": 64}
    fedaim.run(federation, tmp_path, overrides={**overrides, "training.steps": 12, "training.learning_rate": 0.02})
    saved = [row["caption"] for row in json.loads((tmp_path / "clients/site-a/predictions.json").read_text())]
    images = sorted(federation.parent.glob("site-a/images/*"))[-3:]
    assert [row["caption"] for row in cli("caption", tmp_path / "clients/site-a", *images, "--json").json] == saved
    pointed = re.findall(r'class="box" style="inset: [\d.% ]+"><b>(\w+)', (tmp_path / "report.html").read_text())
    assert pointed == re.findall(r"circles?", " ".join(saved)) != []
    assert (
        fedaim.load_model(tmp_path / "clients/site-c").look(images[0], "How many?").size == Image.open(images[0]).size
    )


def test_settings_that_need_a_detector_or_a_grid(cli, detr, federation, tmp_path):
    flags = as_flags({**TINY, "clients.site-a.decoder": "nbt"})
    assert "Set it to a detector" in cli("run", federation, "--out", tmp_path / "run", *flags).error
    assert not (tmp_path / "run").exists()
    flags = as_flags({**TINY, **NO_DOWNLOAD, "model.encoder": "mamba-nd", "features.backbone": str(detr)})
    assert "Mamba-ND scans the rows and columns" in cli("run", federation, "--out", tmp_path / "run", *flags).error
    with pytest.raises(FedaimError, match="regions, not a grid"):
        open_backbone(FeatureSettings(backbone=str(detr), grid=8))
