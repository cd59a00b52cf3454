import json
import shutil

import fedaim
from fedaim.eval.report import write_run_report
from fedaim.eval.results import ClientResult
from fedaim.settings.file import load_agreement
from fedaim.storage.run_folder import RunFolder
from fedaim.storage.site_record import Sent
from tests.support import TINY, plant_marker

MARKER = "zqxjmarker"


def test_the_summary_has_the_scores_and_warnings_but_nothing_from_a_sites_files(cli, clinics, tmp_path):
    data, run = shutil.copytree(clinics.parent, tmp_path / "data"), tmp_path / "run"
    shutil.copy(data / "a/images/scene_0001.png", data / "a/images/scene_0019.png")
    plant_marker(data, MARKER)
    header, *rows = (data / "a/questions_test.csv").read_text().splitlines()
    rows = [f"{row},<{MARKER}{i % 2}>" for i, row in enumerate(rows)]
    (data / "a/questions_test.csv").write_text("\n".join([f"{header},ward", *rows]))
    fedaim.run(data / clinics.name, run, overrides={**TINY, "rounds": 1})

    report, summary = (run / "report.html").read_text(), (run / "summary.html").read_text()
    assert "<img" in report and f"&lt;{MARKER}1&gt;" in report
    assert "<img" not in summary and MARKER not in summary
    found = json.loads((run / "metrics.json").read_text())["clients"]["a"]
    floor = f'data-label="No image">{found["assessment"]["floor"]:.1f}'
    for text in (floor, "are among a&#39;s training images", "test split is small", "can leak the data"):
        assert text in report and text in summary

    metrics = json.loads((run / "metrics.json").read_text())
    assert cli("export", run / "clients/a", "--out", tmp_path / "model").code == 0
    card = (tmp_path / "model/README.md").read_text()
    for text in (" ".join(metrics["warnings"]), card):
        assert text.count("are among a's training images") == 1 and MARKER not in text

    files = "--images", data / "a/images", "--test", data / "a/questions_test.csv", "--out", tmp_path
    shown = cli("evaluate", run / "clients/a", *files).out
    assert "no image" in shown and f"<{MARKER}0>" in shown
    again, wards = json.loads((tmp_path / "assessment.json").read_text()), found["assessment"]["columns"]["ward"]
    assert [ward["score"] for ward in again["columns"]["ward"].values()] == [ward["score"] for ward in wards.values()]


def test_a_sites_warnings_and_its_past_stand_on_every_page_and_in_its_card(cli, released_0_2, tmp_path):
    run = RunFolder(released_0_2 / "comparison/runs/seed-0/federated")
    warnings = [f"Patient leak number {number} at a." for number in range(12)]
    past = {"warnings": warnings, "earlier_runs": [Sent(run="first", noise=0, updates=3)] * 2}
    first = ClientResult.load(run.result("a")).model_copy(update=past)
    first.save(run.result("a"))
    second = ClientResult.load(run.result("b")).model_copy(update={"epsilon": 2.5})
    noised = load_agreement(released_0_2 / "shared.toml", {"privacy.clip": 1, "privacy.noise": 5})
    write_run_report(run, noised, [first, second], [])
    assert json.loads(run.metrics.read_text())["warnings"] == warnings
    assert "no epsilon is known to hold for a." in run.summary.read_text()

    as_stored = "1 of a's 2 test images (50%) are among b's training images, such as jane.png. Its test scores may be"
    run.metrics.write_text(json.dumps({"warnings": [as_stored, as_stored.replace("of a's", "of d's")]}))
    assert cli("export", run.model("a"), "--out", tmp_path / "model").code == 0
    card = (tmp_path / "model/README.md").read_text()
    assert card.count("among b's training images. Its") == 1 and "jane" not in card
    for text in (run.report.read_text(), run.summary.read_text(), card):
        assert all(warning in text for warning in warnings) and "a had sent 6 updates in 2 earlier runs" in text
