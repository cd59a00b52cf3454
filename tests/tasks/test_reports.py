import json
import sys

import numpy as np
import pytest

import fedaim
from fedaim.data import negation
from fedaim.data.findings import chest_list, findings_in, parse_list, sentences_of
from fedaim.data.samples import Sample
from fedaim.eval.comparison import Comparison, headline
from fedaim.eval.constant_text import best_constant
from fedaim.eval.labels import as_table, label_scores, mean_of
from fedaim.eval.predictions import score
from fedaim.eval.results import ClientResult
from fedaim.eval.task import Scoring
from tests.data.sites import all_samples, load_site, png, write_files
from tests.federation.clinics import text_of
from tests.support import SHARED, needs_real_data
from tests.tasks.sites import NORMAL, SETTINGS, federation_of


@pytest.mark.parametrize(
    ("text", "stated", "denied"),
    [
        ("Pneumothorax? No. Effusion, left > right.", {"pleural effusion"}, {"pneumothorax"}),
        (
            "No focal consolidation, effusion or pneumothorax.",
            set(),
            {"consolidation", "pleural effusion", "pneumothorax"},
        ),
        ("The heart is mildly enlarged.", {"cardiomegaly"}, set()),
        ("The heart is not enlarged.", set(), {"cardiomegaly"}),
        ("HEART SIZE IS NORMAL", set(), {"cardiomegaly"}),
        ("No pneumothorax, but a small effusion.", {"pleural effusion"}, {"pneumothorax"}),
        ("The effusion has resolved. No change in the nodule.", {"nodule"}, {"pleural effusion"}),
        ("Pneumonia cannot be excluded. This may be atelectasis.", set(), set()),
        ("No left effusion. There is a right effusion.", {"pleural effusion"}, set()),
    ],
)
def test_stated_denied_and_doubted_findings(text, stated, denied):
    assert tuple(map(set, findings_in(chest_list(), text))) == (stated, denied)


@needs_real_data
@pytest.mark.slow
def test_the_reader_agrees_with_the_people_who_indexed_the_chest_reports():
    samples = load_site(SHARED / "data/chest", annotations="sites/hospital1.jsonl").splits["train"]
    names = list(parse_list(chest_list()).terms)
    tables = (as_table(names, [getattr(s.report, kind) for s in samples]) for kind in ("labelled", "stated"))
    assert mean_of(label_scores(names, *tables), "F1") > 70


def site_of(folder, texts, **settings):
    table = "image\tcaption\n" + "".join(f"{n}.png\t{text}\n" for n, text in enumerate(texts))
    write_files(folder, {"a.tsv": table} | {f"images/{n}.png": png(n) for n in range(len(texts))})
    return sorted(all_samples(load_site(folder, annotations="a.tsv", **settings)), key=lambda sample: sample.image)


def test_a_report_that_says_the_opposite_keeps_its_words_and_loses_its_findings(tmp_path):
    samples = site_of(tmp_path, [NORMAL, "There is an effusion. The lungs are clear. There is no pneumothorax."] * 3)
    opposite = [s.references[0].replace(" no ", " a ").replace(" an ", " no ") for s in samples]
    how = Scoring(["BLEU-1"], exact=True)
    right, wrong = (
        score("captioning", samples, texts, how) for texts in ([s.references[0] for s in samples], opposite)
    )
    assert right.values["findings F1"] == 100 and right.labels["pneumothorax"].denied == 100
    assert wrong.values["BLEU-1"] > 80 and wrong.values["findings F1"] == 0 and wrong.labels["pneumothorax"].denied == 0


def test_a_users_own_list_and_its_faults(tmp_path):
    (tmp_path / "mine.txt").write_text("# knees\r\nTear: torn, ruptur*\r\nnot tear: ligament + intact\r\n")
    samples = site_of(tmp_path, ["The ligament is ruptured", "It is not torn", "A cat"], findings="mine.txt")
    assert [sample.report.stated for sample in samples] == [("tear",), (), ()]
    (tmp_path / "mine.txt").write_text("tear\nnot tare: intact\n")
    with pytest.raises(fedaim.FedaimError, match=r"mine\.txt, line 2: names no finding"):
        site_of(tmp_path, ["a", "b", "c"], findings="mine.txt")


def test_only_reports_need_the_extra(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "spacy", None)
    negation._readers.cache_clear()
    reports = ["Tiny pneumothorax. Both lungs expand."] * 3
    assert not any(sample.report for sample in site_of(tmp_path, ["A mass of people. A dog."] * 3))
    assert not any(sample.report for sample in site_of(tmp_path, reports, findings=False))
    with pytest.raises(fedaim.FedaimError, match=r"fedaim\[reports\]"):
        site_of(tmp_path, reports)


def test_the_constant_text_is_the_one_that_scores_best_and_not_the_commonest():
    texts = ["xray"] * 2 + [f"the heart is normal and both lungs are clear {n}" for n in range(6)] + list("abcdefgh")
    assert "heart is normal" in best_constant([Sample(n, "", (text,)) for n, text in enumerate(texts)])


@pytest.fixture(scope="module")
def run(hospitals, tmp_path_factory):
    fedaim.run(federation_of(hospitals, "captioning"), out := tmp_path_factory.mktemp("run"), overrides=SETTINGS)
    return out


def test_reports_follow_the_image_in_sentences_that_patients_share(run):
    found = json.loads((run / "metrics.json").read_text())["clients"]["a"]
    floors = found["assessment"]["floors"]
    assert found["test"]["findings F1"] > 85 and floors["findings F1"] == 0 and found["test"]["CIDEr"] > floors["CIDEr"]
    written = {row["caption"] for row in json.loads((run / "clients/a/predictions.json").read_text())}
    assert {NORMAL, NORMAL.replace("normal in size", "enlarged")} < written
    assert found["assessment"]["different_texts"] == len(written)
    assert "Doctor" not in (run / "clients/a/model.json").read_text()
    assert all(len(set(sentences_of(text))) == 3 for text in written)
    assert (run / "clients/a/reports-written.csv").read_text().startswith("Report Impression\n")
    assert "Recall" in text_of(run / "report.html") and "different texts for 30 test images" in text_of(
        run / "report.html"
    )


def test_the_map_learns_stated_findings_and_no_denied_one(run):
    model = fedaim.load_model(run / "clients/a")._model
    words = [*model.listed.words, "none"]
    assert {words[entry] for entry in model.concept_map.columns} == {"cardiomegaly", "pleural effusion", "none"}


def test_each_view_is_drawn_and_its_own_finding_lights_it(run, hospitals):
    rows = json.loads((run / "clients/a/predictions.json").read_text())
    row = next(row for row in rows if row["caption"] == NORMAL.replace("normal in size", "enlarged"))
    views = [f"{hospitals[0]['images']}/{name}" for name in row["image_id"].split(" | ")]
    picture = np.asarray(fedaim.load_model(run / "clients/a").look(views))
    assert picture.shape == (24, 48, 3) and picture[:, :12].mean() > 2 * picture[:, 24:].mean()


def test_a_verdict_on_reports_gives_their_findings_too(run):
    federated = ClientResult.load(run / "state/a.json")
    alone = federated.model_copy(update={"test": federated.test | {"findings F1": 12.5}})
    comparison = Comparison.of({"alone": [alone], "federated": [federated]})
    said = f"findings was 12.5 alone and {federated.test['findings F1']:.1f} federated"
    assert said in comparison.sentence and said in headline([comparison])
