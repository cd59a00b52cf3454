import json

import numpy as np
import pytest
import tomli_w
from hypothesis import assume, given
from hypothesis import strategies as st
from scipy.stats import mannwhitneyu

import fedaim
from fedaim.data.samples import Sample
from fedaim.eval.labels import Chosen, auroc_terms
from fedaim.eval.predictions import score
from tests.data.sites import all_samples, load_site, png, write_files
from tests.federation.clinics import text_of
from tests.support import as_flags
from tests.tasks.sites import SETTINGS, federation_of

LABELS = [("Mass", "Hernia"), ("(none)",), ("Mass",)] * 4
ROWS = "0.png,{}\n1.png,\n2.png,mass\n"


@pytest.mark.parametrize(
    "table",
    [
        "image,labels\n" + ROWS.format("Mass|Hernia"),
        "Image Index,Finding Labels\n" + ROWS.format("Mass ; Hernia"),
        "image,labels\n" + ROWS.format('"Mass, Hernia"'),
        "image,labels\n" + ROWS.format("\"['Mass', 'Hernia']\"").replace("1.png,", "1.png,[]"),
        "Our films\n\nIMAGE;LABEL\n0.png;Mass\n0.png;Hernia\n\n1.png;\n2.png;MASS\n",
        '{"image": "0.png", "labels": ["Mass", "Hernia"]}\n'
        '{"image": "1.png", "labels": []}\n{"image": "2.png", "labels": "mass"}',
    ],
)
def test_labels_are_read_however_they_are_listed(tmp_path, table):
    write_files(tmp_path, {"a.txt": table} | {f"images/{n}.png": png(n) for n in range(3)})
    found = {
        sample.image: sample.references for sample in all_samples(load_site(tmp_path, "labels", annotations="a.txt"))
    }
    assert found == {"0.png": ("Mass", "Hernia"), "1.png": ("(none)",), "2.png": ("Mass",)}


def test_a_comma_is_part_of_a_label_where_something_else_parts_them(tmp_path):
    table = 'image,found\n0.png,"Hernia, Hiatal"\n1.png,A|B\n2.png,A\n'
    write_files(tmp_path, {"a.csv": table} | {f"images/{n}.png": png(n) for n in range(3)})
    dataset = load_site(tmp_path, "labels", annotations="a.csv", columns={"labels": "found"})
    assert ("Hernia, Hiatal",) in [sample.references for sample in all_samples(dataset)]
    with pytest.raises(fedaim.FedaimError, match="labels"):
        load_site(tmp_path, "labels", annotations="a.csv")


@given(st.lists(st.tuples(st.booleans(), st.integers(0, 5)), min_size=2, max_size=40))
def test_the_mean_of_the_terms_is_the_area_under_the_curve(rows):
    true, chances = (np.array(column) for column in zip(*rows, strict=True))
    assume(true.any() and not true.all())
    area = mannwhitneyu(chances[true], chances[~true]).statistic / true.sum() / (~true).sum()
    assert auroc_terms(true, chances.astype(float)).mean() == pytest.approx(100 * area)


def test_a_worked_example_in_which_the_model_lacks_one_label():
    samples = [Sample(n, "", labels) for n, labels in enumerate([("A", "B"), ("A",), ("(none)",), ("(none)",)])]
    said = [Chosen(text, {"a": chance}) for text, chance in (("a", 0.9), ("(none)", 0.4), ("a", 0.6), ("(none)", 0.1))]
    scores = score("labels", samples, said)
    assert scores.values == pytest.approx({"AUROC": (75 + 50) / 2, "F1": (50 + 0) / 2})
    assert scores.floor.values == pytest.approx({"AUROC": 50, "F1": (200 / 3 + 40) / 2})


def test_from_a_comparison_to_an_export(cli, hospitals, tmp_path):
    (file := tmp_path / "federation.toml").write_text(tomli_w.dumps(federation_of(hospitals, "labels")))
    assert "Commonest labels: " in cli("data", "check", file).out
    outcome = cli("compare", file, "--out", tmp_path / "out", "--seeds", 1, "--jobs", 1, *as_flags(SETTINGS))
    assert outcome.code == 0, outcome.err
    found = json.loads((tmp_path / "out/compare.json").read_text())["clients"]["a"]
    assert found["metric"] == "AUROC" and found["floor"] == 50 and min(found["federated"], found["pooled"]) > 95
    assert found["assessments"]["federated"]["labels"]["Cardiomegaly"]["F1"] > 80
    assert "F1 if always stated" in text_of(tmp_path / "out/report.html")
    assert "Cardiomegaly" not in text_of(tmp_path / "out/summary.html")

    model = tmp_path / "out/runs/seed-0/federated/clients/a"
    assert cli("export", model, "--out", tmp_path / "export").code == 0
    assert "Rare0" in (model / "model.json").read_text() and "Rare" not in (tmp_path / "export/model.json").read_text()
    row = next(row for row in json.loads((model / "predictions.json").read_text()) if row["labels"] == ["Cardiomegaly"])
    views = [f"{hospitals[0]['images']}/{name}" for name in row["image_id"].split(" | ")]
    result = fedaim.load_model(tmp_path / "export").describe(views)
    assert result.text == "Cardiomegaly"
    assert result.labels["Cardiomegaly"] == pytest.approx(row["probabilities"]["Cardiomegaly"], abs=1e-4)


def test_init_finds_labels(cli, tmp_path):
    table = "image,labels\n" + "".join(f"{n}.png,{'|'.join(labels)}\n" for n, labels in enumerate(LABELS))
    write_files(tmp_path / "site", {"labels.csv": table} | {f"images/{n}.png": png(n) for n in range(12)})
    assert cli("init", tmp_path / "site", "--out", tmp_path / "f.toml").code == 0
    assert 'task = "labels"' in (tmp_path / "f.toml").read_text()


def test_backbones_are_compared_by_a_linear_model(cli, hospitals, federation, tmp_path):
    (file := tmp_path / "federation.toml").write_text(tomli_w.dumps(federation_of(hospitals[:1], "labels")))
    found = cli("data", "check", file, "--backbones", "pixels", "--json").json["backbones"]["a"]["pixels"]
    assert found["metric"] == "AUROC" and found["score"] > 90 and found["seconds_an_image"] > 0
    assert {"CIDEr", "accuracy"} <= set(cli("data", "check", federation, "--backbones", "pixels").out.split())
    assert "names none" in cli("data", "check", file, "--backbones", " ,").error
