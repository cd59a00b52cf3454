"""Files and groups keep their splits, from run to run and over a site's two tasks."""

from fedaim.clients.record import open_record, score_warnings
from fedaim.data.history import History
from fedaim.settings.base import SPLITS
from fedaim.storage.files import write_json
from fedaim.storage.run_folder import RunFolder
from tests.data.sites import load_site
from tests.federation.clinics import rows_from, write_site

FILES = {"images": "a", "annotations": "a/texts.jsonl"}


def load(folder, rows, earlier=None, **settings):
    write_site(folder, "a", rows)
    history = earlier and History(splits=earlier.splits_by_content(), groups=earlier.groups)
    return load_site(folder, "vqa", history, **FILES | settings)


def groups_in(dataset):
    return [{sample.group for sample in dataset.of_both_tasks(split)} for split in SPLITS]


def test_a_group_keeps_its_split_when_all_its_earlier_files_have_gone(tmp_path):
    first = load(tmp_path, [row | {"group": f"p{n}"} for n, row in enumerate(rows_from(0))])
    later = load(tmp_path, [row | {"group": f"p{n}"} for n, row in enumerate(rows_from(102))], first)
    assert groups_in(later) == groups_in(first)


def test_rows_that_a_new_group_column_leaves_out_still_count_as_trained_on(tmp_path):
    rows = [row | {"case": f"c{n if n != 2 else 0}"} for n, row in enumerate(rows_from(0))]
    folder, first = RunFolder(tmp_path / "run"), load(tmp_path, rows)
    assert score_warnings(folder, "a", first, open_record(folder, "a", first, {})) == []
    later = load(tmp_path, rows, first, columns={"group": "case"})
    (warning,) = score_warnings(folder, "a", later, open_record(folder, "a", later, {}))
    assert "2.png" not in later.images("train") and warning.startswith("1 of a's 2 test images belong to a patient")


def test_a_record_of_0_2_that_cannot_place_a_list_of_files_says_so(tmp_path):
    studies = [row | {"image": [row["image"], row["image"] + 100]} for row in rows_from(0)]
    then = load(tmp_path, studies)
    for grows in (False, True):
        folder = RunFolder(tmp_path / str(grows))
        write_json(
            folder.record("a"),
            {
                "format": 1,
                "splits": {then.digests[image]: split for split in SPLITS for image in then.images(split)},
                "model": None,
            },
        )
        now = load(tmp_path, [row | {"image": row["image"] + [row["image"][0] + 200] * grows} for row in studies])
        record = open_record(folder, "a", now, {})
        assert record.gaps == ["splits"] * grows and now.splits_by_content().items() <= record.files.items()
