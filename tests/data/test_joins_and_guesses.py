"""Tables that share a key, columns that change a row's meaning, and text files that are reports."""

import json
import random
import textwrap

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from fedaim import FedaimError
from fedaim.data.annotations.readers import Reader
from fedaim.data.annotations.wrapped import are_reports
from fedaim.eval.assessment import assess
from fedaim.eval.scores import Scores
from fedaim.settings.data import Columns
from tests.data.sites import all_samples, load_site, number_of, png, write_files
from tests.data.test_published_layouts import as_parquet


def read(folder, files, task="captioning", **columns):
    write_files(
        folder, {name: file if isinstance(file, str | bytes) else json.dumps(file) for name, file in files.items()}
    )
    reader = Reader(task, Columns(**columns))
    samples = reader.read([folder / name for name in files], splits_by_name=True)
    return [(s.image, *filter(None, (s.question, *s.references, s.split))) for s in samples], reader


def as_csv(rows):
    return "\n".join(";".join(map(str, cells)) for cells in [rows[0], *(row.values() for row in rows)])


FORMS = st.sampled_from([as_csv, as_parquet, json.dumps, lambda rows: json.dumps({"entries": rows})])


@settings(max_examples=25)
@given(st.lists(st.integers(1, 3), min_size=2, max_size=4), st.randoms(), FORMS, FORMS, FORMS)
def test_three_tables_join_in_any_order_and_format(tmp_path, views, rng, a, b, c):
    """One patient has all the studies, and the splits are given by image."""
    reports = [{"subject_id": 7, "study_id": 50 + n, "findings": f"text {n}"} for n in range(len(views))]
    images = [
        {"dicom_id": f"d{n}-{view}", "Study ID": 50 + n, "subject_id": 7}
        for n, count in enumerate(views)
        for view in range(count)
    ]
    splits = [
        {"dicom_id": image["dicom_id"], "split": "test" if image["Study ID"] == 50 else "train"} for image in images
    ]
    rng.shuffle(reports)
    files = rng.sample([("reports", a(reports)), ("metadata", b(images)), ("parts", c(splits))], 3)
    assert sorted(read(tmp_path, dict(files))[0]) == [
        (" | ".join(f"d{n}-{view}" for view in range(count)), f"text {n}", "train" if n else "test")
        for n, count in enumerate(views)
    ]


@pytest.mark.parametrize(
    ("files", "task", "expected"),
    [
        (
            {"q.csv": "study_id,question,answer\n1,Q?,no\n1,R?,yes", "i.csv": "study_id,file\n1,a.png\n1,b.png"},
            "vqa",
            [("a.png | b.png", "Q?", "no"), ("a.png | b.png", "R?", "yes")],
        ),
        (
            {
                "q.csv": "id,image_id,question\n1,2,Q?",
                "a.csv": "id,question_id,answer\n9,1,no\n1,1,yes",
                "i.csv": "id,file\n1,a.png\n2,b.png",
            },
            "vqa",
            [("b.png", "Q?", "no", "yes")],
        ),
        (  # ids start again in each split
            {
                f"{split}_{name}.csv": text
                for split in ("train", "test")
                for name, text in (("r", f"uid,report\n1,{split} text"), ("i", f"uid,file\n1,{split}.png"))
            },
            "captioning",
            [("train.png", "train text", "train"), ("test.png", "test text", "test")],
        ),
        (  # an id that only numbers the rows joins nothing
            {"a.csv": "id,image,caption\n0,dog,text", "b.csv": "id,image\n0,cat"},
            "captioning",
            [("dog", "text"), ("cat",)],
        ),
        (
            {
                "a.json": {
                    "videos": [{"id": 5, "file_name": "a.mp4"}],
                    "captions": [{"id": 0, "video_id": 5, "caption": "text"}],
                }
            },
            "captioning",
            [("a.mp4", "text")],
        ),
        (
            {"a.json": {"v_x": {"duration": 9, "timestamps": [[0, 1.5], [1, 9]], "sentences": ["first", "second"]}}},
            "captioning",
            [("v_x#t=0,1.5", "first"), ("v_x#t=1,9", "second")],
        ),
        (
            {"a.json": {"database": {"v": {"annotations": [{"segment": [2, 3], "id": 0, "sentence": "text"}]}}}},
            "captioning",
            [("v#t=2,3", "text")],
        ),
        ({"a.csv": "video,start,duration,caption\na.mp4,2,1.5,text"}, "captioning", [("a.mp4#t=2,3.5", "text")]),
        ({"a.csv": "video,clip_start,clip_end,caption\na.mp4,2,3,text"}, "captioning", [("a.mp4#t=2,3", "text")]),
        ({"r.csv": "study,findings\ns50,text", "i.csv": "study_id,dicom_id\n50,a"}, "captioning", [("a", "text")]),
        (  # a spreadsheet has dropped the zeros
            {"r.csv": "Accession No.,report\n007,text", "i.csv": "accession,file\n7,a.png"},
            "captioning",
            [("a.png", "text")],
        ),
        (
            {"r.csv": "uid,report\n07,x\n7,y", "i.csv": "uid,file\n7,a.png"},
            "captioning",
            [("a.png", "y")],
        ),
        (
            {"r.csv": "uid,report\n1,x\n2,y", "train.csv": "uid,file\n1,a.png", "test.csv": "uid,file\n2,b.png"},
            "captioning",
            [("a.png", "x", "train"), ("b.png", "y", "test")],
        ),
        (
            {"r.csv": "Identifier,dc:description\nA1,text", "i.csv": "Identifier,File\nA1,a.jp2"},
            "captioning",
            [("a.jp2", "text")],
        ),
        ({"a.csv": "image,caption,start,end\na.png,text,3,9"}, "captioning", [("a.png", "text")]),
        ({"a.csv": "image,caption,label\na.png,x,0\nb.png,y,1"}, "captioning", [("a.png", "x"), ("b.png", "y")]),
        (
            {
                "a.json": [
                    {"image": "a.png", "instruction": "Q?", "output": o, "label": o == "red"} for o in ("red", "no")
                ]
            },
            "vqa",
            [("a.png", "Q?", "red")],
        ),
        ({"a.json": [{"image": "a.png", "question": "Q?", "label": False}]}, "vqa", [("a.png", "Q?", "false")]),
        ({"a.csv": "image,question,answer,history\na.png,Q?,no,A cough"}, "vqa", [("a.png", "Q?", "no")]),
        ({"a.csv": "image,question,A,B,C,answer\na.png,Q?,x,y,,B"}, "vqa", [("a.png", "Q?", "y")]),
        ({"a.csv": "image,question,option1,option2,answer\na.png,Q?,x,y,2"}, "vqa", [("a.png", "Q?", "y")]),
        (
            {"a.csv": "image,question,option1,option2,answer\na.png,How many?,2,5,2"},
            "vqa",
            [("a.png", "How many?", "2")],
        ),
        (
            {"a.xml": "<all><row><image>a.png</image><caption>A <i>b</i></caption></row></all>"},
            "captioning",
            [("a.png", "A b")],
        ),
    ],
)
def test_what_is_plain_is_read(tmp_path, files, task, expected):
    assert read(tmp_path, files, task)[0] == expected


@pytest.mark.parametrize(
    ("files", "message", "columns", "expected"),
    [
        (
            {"r.csv": "patient,report\n1,x\n1,y", "i.csv": "patient,file\n1,a.png\n1,b.png"},
            'key = "patient"',
            {"key": "patient"},
            [("a.png | b.png", "x", "y")],
        ),
        ({"a.csv": "image,caption,label\na.png,x,0\na.png,y,1"}, 'keep = "label"', {"keep": "label"}, [("a.png", "y")]),
        (
            {"r.csv": "patient,report\n1,x", "i.csv": "patient,study,file\n1,8,a.png\n1,9,b.png"},
            'key = "patient"',
            {"key": "patient"},
            [("a.png | b.png", "x")],
        ),
        (
            {"r.csv": "patient,date,report\n1,2020,x\n1,2021,y", "i.csv": "patient,file\n1,a.png"},
            'key = "patient"',
            {"key": "patient"},
            [("a.png", "x", "y")],
        ),
        (
            {"r.csv": "uid,box,report\nA,1,x", "i.csv": "uid,box,file\nB,1,a.png"},
            "no row of i.csv has the 'uid' of any of its rows.* key =",
            {"key": "box"},
            [("a.png", "x")],
        ),
        (
            {"a.csv": "file,TC In,TC Out,description\na.mov,00:00:01:00,00:00:02:12,x"},
            'start = ""',
            {"start": ""},
            [("a.mov", "x")],
        ),
        ({"a.csv": "video,caption,start,end\na.mp4,x,9,3"}, 'start = ""', {"start": ""}, [("a.mp4", "x")]),
    ],
)
def test_what_is_unsafe_stops_and_names_the_setting(tmp_path, files, message, columns, expected):
    with pytest.raises(FedaimError, match=message):
        read(tmp_path, files)
    assert read(tmp_path, files, **columns)[0] == expected


def test_rows_that_find_no_partner_are_counted(tmp_path):
    found, reader = read(tmp_path, {"r.csv": "uid,report\n1,x\n2,y", "i.csv": "uid,file\n1.0,a.png\n3,c.png"})
    assert found == [("a.png", "x")]
    assert [skip.item for skip in reader.skipped + reader.set_aside] == ["r.csv, line 3", "i.csv, line 3"]


def test_one_question_id_on_two_images_is_refused(tmp_path):
    with pytest.raises(FedaimError, match="the image '7', but it had '5'"):
        read(tmp_path, {"a.csv": "question_id,image_id,question,answer\n1,5,Q?,red\n1,7,Q?,blue"}, "vqa")


@given(st.integers(0, 999), st.integers(60, 100))
def test_wrapped_reports_are_told_from_a_caption_a_line(seed, width):
    rng, words = random.Random(seed), "a the lungs are clear of effusion or consolidation".split()
    files = [[" ".join(rng.choices(words, k=rng.randint(5, 16))) for _ in range(5)] for _ in range(3)]
    assert are_reports([textwrap.fill(". ".join(sentences) + ".", width) for sentences in files])
    for end in ("", "."):
        assert not are_reports(["".join(f"{caption}{end}\r\n" for caption in captions) for captions in files])


def test_a_report_inside_each_folder_and_a_patients_studies_stay_together(tmp_path):
    studies = {n: f"images/patient{n // 3}/study{n}" for n in range(30)}
    write_files(
        tmp_path,
        {
            f"{at}/{name}": file
            for n, at in studies.items()
            for name, file in (("1.png", png(n)), ("report.txt", f"text\n{n}"))
        },
    )
    dataset = load_site(tmp_path)
    assert [s.references for s in all_samples(dataset)] == [
        (f"text {number_of(dataset, s)}",) for s in all_samples(dataset)
    ]
    assert sum(len({image.partition("/")[0] for image in dataset.images(split)}) for split in dataset.splits) == 10


def test_a_tree_of_reports_is_joined_with_a_table_of_images_and_splits(tmp_path):
    splits = {1: "test", 2: "validate", 3: "train"}
    files = {f"images/p10/p10{n}/s50{n}/{view}{n}.png": png(n) for n in splits for view in "ab"}
    files |= {f"reports/p10/p10{n}/s50{n}.txt": f" FINDINGS:\n text {n}" for n in splits}
    rows = "".join(f"\n{view}{n},50{n},10{n},{split}" for n, split in splits.items() for view in "ab")
    write_files(tmp_path, files | {"split.csv": f"dicom_id,study_id,subject_id,split{rows}"})
    dataset = load_site(tmp_path, annotations=["reports", "split.csv"])
    found = [(number_of(dataset, s), dataset.lengths[s.image], *s.references) for s in all_samples(dataset)]
    assert found == [(n, 2, f"FINDINGS: text {n}") for n in (3, 2, 1)]


def test_a_title_that_is_passed_over_is_named(tmp_path):
    found, reader = read(tmp_path, {"a.csv": "file,Title,Description\na.png,x,y"})
    assert found == [("a.png", "y")] and "passed over 'Title'" in next(iter(reader.findings.notes))


def test_rows_with_an_empty_report_are_counted_and_stop_a_run_only_if_they_are_most(tmp_path):
    def site(every):
        rows = "".join(f"\n{n}.png,{'text' * (n % every == 0)}" for n in range(30))
        write_files(tmp_path, {"a.csv": f"image,report{rows}"} | {f"images/{n}.png": png(n) for n in range(30)})
        return load_site(tmp_path, annotations="a.csv")

    assert len(site(2).skipped) == 15
    with pytest.raises(FedaimError, match=r"20 of 30 .* empty cell.* the right column"):
        site(3)


@pytest.mark.parametrize("form", [json.dumps, as_parquet, as_csv])
def test_a_column_of_lists_breaks_a_score_down_by_its_items(tmp_path, form):
    rows = [{"image": f"{n}.png", "caption": "x", "tags": ["chest", "old"][: 1 + n % 2]} for n in range(4)]
    samples = Reader("captioning").read([write_files(tmp_path, {"a": form(rows)}) / "a"])
    slices = assess("captioning", samples, Scores(each=[0, 100, 0, 100])).columns["tags"]
    assert {tag: (part.samples, part.score) for tag, part in slices.items()} == {"chest": (4, 50), "old": (2, 100)}
