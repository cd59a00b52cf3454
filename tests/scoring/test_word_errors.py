"""The word error rate."""

import json

import pytest

from fedaim.eval.captions import score_captions


def test_it_counts_changed_added_and_removed_words_over_all_references():
    said = [["Bin red at two."], ["lay white now"], ["set blue"]]
    written = ["bin green at two", "lay now", "set the blue soon"]
    assert score_captions(said, written, ["WER"], exact=False).values == {"WER": pytest.approx(100 * 4 / 9)}


def test_it_needs_one_reference_for_each_image(cli, tmp_path):
    (tmp_path / "said.csv").write_text("image,caption\na.png,a cat\na.png,a pet\n")
    (tmp_path / "written.json").write_text(json.dumps([{"image_id": "a.png", "caption": "a cat"}]))
    files = "--references", tmp_path / "said.csv", "--results", tmp_path / "written.json"
    outcome = cli("score", "captions", *files, "--metrics", "wer")
    assert outcome.code and "exactly one reference" in outcome.err
