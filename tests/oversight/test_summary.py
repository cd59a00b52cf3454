import json
import shutil

import fedaim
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

    files = "--images", data / "a/images", "--test", data / "a/questions_test.csv", "--out", tmp_path
    shown = cli("evaluate", run / "clients/a", *files).out
    assert "no image" in shown and f"<{MARKER}0>" in shown
    again, wards = json.loads((tmp_path / "assessment.json").read_text()), found["assessment"]["columns"]["ward"]
    assert [ward["score"] for ward in again["columns"]["ward"].values()] == [ward["score"] for ward in wards.values()]
