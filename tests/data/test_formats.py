"""Each format, written by hand, gives the same samples."""

import datetime
import json

import openpyxl
import pyarrow
import pytest
from pyarrow import parquet

from fedaim import FedaimError
from fedaim.data.annotations.readers import Reader
from fedaim.settings.data import Columns
from tests.support import write_images

CAPTIONS = {"a.jpg": ("A dog, running.", 'A "good" dog'), "b.jpg": ("A cat",)}
ROWS = [(image, caption) for image, captions in CAPTIONS.items() for caption in captions]
COCO = {
    "info": {},
    "images": [{"id": 7, "file_name": "a.jpg"}, {"id": 9, "file_name": "b.jpg"}],
    "annotations": [{"id": i, "image_id": 7 if n == "a.jpg" else 9, "caption": c} for i, (n, c) in enumerate(ROWS)],
}
CSV = 'image,caption\na.jpg,"A dog, running."\na.jpg,"A ""good"" dog"\nb.jpg,A cat\n'
CAPTION_FILES = {
    "coco": json.dumps(COCO),
    "coco, indented": json.dumps(COCO, indent=2),
    "karpathy": json.dumps(
        {"images": [{"filename": n, "sentences": [{"raw": c} for c in cs]} for n, cs in CAPTIONS.items()]}
    ),
    "blip, strings": json.dumps([{"image": n, "caption": c} for n, c in ROWS]),
    "blip, lists": json.dumps([{"image": n, "caption": cs} for n, cs in CAPTIONS.items()]),
    "mapping": json.dumps(CAPTIONS),
    "json lines": "\n\n".join(json.dumps({"file_name": n, "text": c}) for n, c in ROWS),
    "flickr tokens": "".join(f"{n}#{i}\t{c}\n" for i, (n, c) in enumerate(ROWS)),
    "kaggle": CSV,
    "flickr30k": "image_name| comment_number| comment\n" + "".join(f"{n}| 0| {c}\n" for n, c in ROWS),
    "tsv": "image_name\ttext\n" + "".join(f"{n}\t{c}\n" for n, c in ROWS),
    "wide": 'image,caption_1,caption_2\na.jpg,"A dog, running.","A ""good"" dog"\nb.jpg,A cat,\n',
    "lists in cells": "file;captions\n" + "".join(f"{n};{list(cs)}\n" for n, cs in CAPTIONS.items()),
    "byte-order mark and CRLF": "\ufeff" + CSV.replace("\n", "\r\n"),
    "semicolons": 'sep=;\nimage;caption\na.jpg;A dog, running.\na.jpg;"A ""good"" dog"\nb.jpg;A cat\n',
    "title, case and empty rows": "Our photos, 2026\n\n" + CSV.replace("image,caption", " File Name ,CAPTION\n,\n"),
    "line break in a caption": CSV.replace("A dog, running.", "A dog,\r\nrunning."),
    "header repeated": CSV.replace("b.jpg", "image,caption\nb.jpg"),
}


def read(path, task="captioning", **options):
    return Reader(task, **options).read([path])


def captions(path, **options):
    return {sample.image: sample.references for sample in read(path, **options)}


def answers(path):
    return [(sample.image, sample.question, sample.references) for sample in read(path, "vqa")]


@pytest.fixture
def file(tmp_path):
    def write(content, name="data"):
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return tmp_path / name

    return write


def workbook(path, rows):
    book = openpyxl.Workbook()
    book.active.append(["Notes on another sheet"])
    sheet = book.create_sheet("Data")
    for row in rows:
        sheet.append(row)
    book.save(path)
    return book


@pytest.mark.parametrize("name", CAPTION_FILES)
def test_caption_formats_are_told_apart_by_content(file, name):
    assert captions(file(CAPTION_FILES[name])) == CAPTIONS


def test_parquet_and_xlsx(tmp_path):
    columns = {"image": [{"path": n, "bytes": b""} for n in CAPTIONS], "caption": list(CAPTIONS.values())}
    parquet.write_table(pyarrow.table(columns), tmp_path / "one")
    workbook(tmp_path / "two", [["Our photos"], [], [None, "Image", "Caption"], *[(None, *row) for row in ROWS]])
    assert captions(tmp_path / "one") == captions(tmp_path / "two") == CAPTIONS


def test_imagefolder_metadata_takes_splits_from_folders(tmp_path):
    write_images(tmp_path, ["train/a.jpg", "validation/b.jpg"])
    (tmp_path / "train/metadata.csv").write_text("file_name,text\na.jpg,A dog\n")
    (tmp_path / "validation/metadata.jsonl").write_text('{"file_name": "b.jpg", "text": "A cat"}\n')
    found = [(sample.image, sample.references, sample.split) for sample in read(tmp_path)]
    assert found == [("train/a.jpg", ("A dog",), "train"), ("validation/b.jpg", ("A cat",), "val")]


def test_a_text_file_beside_each_image(tmp_path):
    write_images(tmp_path, CAPTIONS)
    (tmp_path / "a.txt").write_text("\r\n".join(CAPTIONS["a.jpg"]) + "\r\n\r\n")
    (tmp_path / "b.jpg.TXT").write_text("A cat")
    assert captions(tmp_path) == CAPTIONS


def test_karpathy_restval_is_training_and_ids_are_cocos(file):
    image = {"filepath": "val2014", "filename": "a.jpg", "imgid": 0, "cocoid": 42, "split": "restval"}
    (sample,) = read(file(json.dumps({"images": [{**image, "sentences": [{"raw": "A dog"}]}]})))
    assert (sample.id, sample.image, sample.split) == (42, "val2014/a.jpg", "train")


def test_flickr30k_row_without_its_second_separator(file):
    text = 'image_name| comment_number| comment\na.jpg| 3| " Open quote .\na.jpg| 4   A dog runs .\n'
    assert captions(file(text)) == {"a.jpg": ('" Open quote .', "A dog runs .")}


def test_columns_that_the_user_names(file):
    path = file("Foto,Text,Beschreibung\nsub\\a.jpg,ignored,Ein Hund\n")
    assert captions(path, columns=Columns(image="foto", caption="Beschreibung")) == {"sub/a.jpg": ("Ein Hund",)}
    with pytest.raises(FedaimError, match="`columns`"):
        read(path)


@pytest.mark.parametrize("prefix", ["v2_", ""])
def test_official_vqa_finds_its_other_half(file, prefix):
    votes = [{"answer": a, "answer_confidence": "yes", "answer_id": i} for i, a in enumerate(["2"] * 9 + ["two"])]
    ids = {"question_id": 420, "image_id": 42}
    annotation = {**ids, "answer_type": "number", "multiple_choice_answer": "2", "answers": votes}
    halves = [
        file(json.dumps({"questions": [{**ids, "question": "How many?"}]}), f"{prefix}OpenEnded_val_questions.json"),
        file(json.dumps({"annotations": [annotation]}), f"{prefix}val_annotations.json"),
    ]
    for half in halves:
        (sample,) = read(half, "vqa")
        assert (sample.id, sample.image, sample.question, sample.answer_type) == (420, "42", "How many?", "number")
        assert sample.references == ("2",) * 9 + ("two",)


def test_vizwiz_has_string_ids_and_no_question_ids(file):
    votes = [{"answer_confidence": "yes", "answer": "tea"}] * 10
    records = [{"image": f"VizWiz_val_{i}.jpg", "question": "What is it?", "answers": votes} for i in (0, 1)]
    assert answers(file(json.dumps(records))) == [(r["image"], "What is it?", ("tea",) * 10) for r in records]


def test_answers_stay_what_they_were(file, tmp_path):
    typed = ["None", "NA", "null", "007", "2", "2.50"]
    as_csv = file("image,question,answer\n" + "".join(f"a.jpg,Q?,{text}\n" for text in typed))
    values = ['"None"', '"NA"', '"null"', '"007"', "2", "2.50"]
    as_json = file("\n".join(f'{{"image": "a.jpg", "question": "Q?", "answer": {v}}}' for v in values), "json")
    rows = [["a.jpg", "Q?", value] for value in ("None", "NA", "null", 7, 2.0, "2.50")]
    book = workbook(tmp_path / "book", [["image", "question", "answer"], *rows])
    book["Data"]["C5"].number_format = "000"
    book.save(tmp_path / "book")
    for path in (as_csv, as_json, tmp_path / "book"):
        assert [references for _, _, references in answers(path)] == [(text,) for text in typed]
    assert answers(file('[{"image": "a.jpg", "question": "Q?", "answer": 0}]'))[0][2] == ("0",)


def test_an_answer_that_excel_made_a_date_is_refused(tmp_path):
    workbook(tmp_path / "book", [["image", "question", "answer"], ["a.jpg", "Q?", datetime.date(2026, 1, 2)]])
    with pytest.raises(FedaimError, match=r"sheet 'Data', row 2: .* Format the column as text"):
        answers(tmp_path / "book")


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16", "utf-16-le"])
def test_other_encodings_need_the_setting(file, encoding):
    path = file("image,caption\na.jpg,Un café\n".encode(encoding), "latin.csv")
    with pytest.raises(FedaimError, match=r"latin\.csv.*`encoding`"):
        read(path)
    assert captions(path, encoding=encoding) == {"a.jpg": ("Un café",)}


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("image,caption\na.jpg,A dog\nb.jpg,A cat, asleep\n", "line 3: has more cells"),
        ('image,caption\na.jpg,"A dog\nb.jpg,A cat\n', "line 2: a quotation mark is not closed"),
        ("a.jpg,A dog\n", "found no header"),
        ("", "is empty"),
        ("image,caption\n", "holds no captioning samples"),
        ("image,image,caption\na.jpg,b.jpg,A dog\n", "two columns are named 'image'"),
        ("image,caption,split\na.jpg,A dog,unseen\n", "line 2: 'unseen' is not a split"),
        ("image,caption,split\na.jpg,A dog,train\na.jpg,A pup,test\n", "line 3: gives 'a.jpg' the split 'test'"),
        ("a.jpg#0\tA dog\nb.jpg A cat\n", "line 2: expected"),
        ('[{"image": "a.jpg",\n "caption": }]', "line 2, column 13: is not valid JSON"),
        ('{"image": "a.jpg", "caption": "x"}\n{"image"\n', "line 2"),
        ('[{"image": "a.jpg", "caption": [["x"]]}]', "item 1: holds a list"),
        ('[{"image": "a.jpg", "caption": "\\ud83d"}]', "surrogate"),
        (b"PK\x03\x04 cut short", "not a readable xlsx"),
        (b"PAR1 cut short", "not readable Parquet"),
    ],
)
def test_what_cannot_be_read_is_named_with_its_place(file, content, message):
    with pytest.raises(FedaimError, match=f"data.*{message}"):
        read(file(content))


def test_rows_with_an_empty_cell_are_counted(file):
    reader = Reader("vqa")
    samples = reader.read([file("image,question,answer\na.jpg,Q?,yes\na.jpg,Q?,\n,Q?,no\na.jpg,,no\n")])
    assert len(samples) == 1 and [skip.item for skip in reader.skipped] == [f"data, line {n}" for n in (3, 4, 5)]


def test_other_columns_stay_on_the_sample(file):
    rows = "image,Category,caption,writer\na.jpg,pets,A dog,1\na.jpg,pets,A pup,2\n"
    assert read(file(rows))[0].columns == {"Category": "pets", "writer": ""}
    record = {"image": "a.jpg", "question": "Q?", "answer": "no", "modality": "CT", "year": 2020}
    assert read(file(json.dumps([record])), "vqa")[0].columns == {"modality": "CT", "year": "2020"}
