"""The rows that `exclude` names count as deleted, however the list writes them."""

import json
import shutil

import pytest

from fedaim import FedaimError
from fedaim.data.dataset import load_dataset
from fedaim.data.history import History, digests_by_name
from fedaim.settings.data import DataSettings
from tests.federation.clinics import rows_from, write_site

ROWS = [row | {"group": f"P{row['image']}"} for row in rows_from(0, 12)] + [{"image": 20, "group": "P2"}]


def load(folder, listed=None, rows=ROWS, history=None, **more):
    if rows:
        write_site(folder, "a", rows)
    if listed is not None:
        (folder / "gone.txt").write_bytes(listed.encode())
        more["exclude"] = folder / "gone.txt"
    return load_dataset(
        DataSettings(task="vqa", images=folder / "a", annotations=folder / "a/texts.jsonl", **more), history
    )


@pytest.mark.parametrize(
    "listed", ["P2", '\ufeff# asked in May\r\n"p2",\r\n\r\n', "2.png\n20", "./2.PNG  # by letter\nC:\\scans\\a\\20.png"]
)
def test_a_listed_patient_is_as_if_never_there(tmp_path, listed):
    never = load(tmp_path, rows=[row for row in ROWS if row["group"] != "P2"])
    dataset = load(tmp_path, listed)
    assert (dataset.content_id(), dataset.groups) == (never.content_id(), never.groups)
    assert len(dataset.withdrawn.files) == 2 and not (dataset.skipped or dataset.unnamed)
    assert dataset.notes == never.notes


def test_a_group_is_not_taken_for_the_file_of_its_number(tmp_path):
    dataset = load(tmp_path, "3", [row | {"group": str(row["image"] + 1)} for row in rows_from(0, 12)])
    assert "3.png" in dataset.digests and "2.png" not in dataset.digests


def test_a_column_of_patients_counts_though_it_is_not_the_group(tmp_path):
    rows = [row | {"patient_id": f"P{row['image']}"} for row in rows_from(0, 12)]
    assert load(tmp_path, rows=rows).digests.keys() - load(tmp_path, "P2", rows).digests.keys() == {"2.png"}


def test_a_copy_and_a_list_that_holds_the_file_go_too(tmp_path):
    write_site(tmp_path, "a", [*rows_from(0, 12), {"image": 30}, {"image": [30, 31]}])
    shutil.copy(tmp_path / "a/2.png", tmp_path / "a/30.png")
    assert set(load(tmp_path, "2.png", rows=None).digests) == {f"{n}.png" for n in range(12) if n != 2}


def test_a_group_that_only_the_other_task_names_leaves_both(tmp_path):
    write_site(tmp_path, "a", [row | {"caption": "red"} for row in ROWS[:12]], "captions.jsonl")
    dataset = load(tmp_path, "P2", rows_from(0, 12), also={"annotations": tmp_path / "a/captions.jsonl"})
    assert "2.png" not in dataset.digests and len(dataset.digests) == 11


def test_a_file_that_is_already_deleted_is_known_from_the_record_and_never_named(tmp_path):
    before = load(tmp_path)
    (tmp_path / "a/3.png").unlink()
    history = History(None, before.splits_by_content(), before.groups, digests_by_name(before))
    dataset = load(tmp_path, "3.png", None, history)
    assert dataset.withdrawn.files == {before.digests["3.png"]} and not dataset.skipped
    assert not any("3.png" in note or "gone.txt" in note for note in dataset.notes)


def test_a_line_that_names_nothing_is_reported_by_its_number(tmp_path):
    note = load(tmp_path, "P2\n\nOkonkwo").notes[-1]
    assert "gone.txt, line 3: names no file or group" in note and "Okonkwo" not in note


def test_withdrawn_files_do_not_come_back_in_silence(tmp_path):
    history = History(withdrawn=load(tmp_path, "P2").withdrawn.files)
    with pytest.raises(FedaimError, match="has 2 files that were withdrawn in an earlier run"):
        load(tmp_path, history=history)
    assert "so they are used again" in json.dumps(load(tmp_path, "", history=history).notes)


@pytest.mark.parametrize(
    ("listed", "complaint"),
    [("../x.png", "gone.txt, line 1: .* leads out"), ("P1\nP5\nP9\nP2\nP3\nP6\nP7\nP10\nP11", "`exclude`|groups")],
)
def test_a_list_that_cannot_be_followed_is_refused(tmp_path, listed, complaint):
    with pytest.raises(FedaimError, match=complaint):
        load(tmp_path, listed)
