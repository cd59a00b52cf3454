import csv
import io
import json

import openpyxl
import pyarrow
from hypothesis import given, settings
from hypothesis import strategies as st
from pyarrow import parquet

from fedaim import FedaimError
from fedaim.data.annotations.readers import Reader

letters = st.one_of(st.sampled_from(list(" ,;|\t\n\"'#=0a")), st.characters(categories=["L", "N", "So"]))
texts = st.text(letters, min_size=1, max_size=12).filter(str.strip)
tables = st.lists(st.tuples(st.sampled_from(["a.jpg", "b c.PNG", "é,1.jpg"]), texts, texts), min_size=1, max_size=5)
HEADER = ("image", "question", "answer")


def assert_reads_as(path, rows):
    found = [(s.image, s.question, *s.references) for s in Reader("vqa").read([path])]
    assert found == [tuple(" ".join(cell.split()) for cell in row) for row in rows]


@given(
    tables,
    st.sampled_from(",;\t|"),
    st.sampled_from(["\n", "\r\n", "\r"]),
    st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
    st.sampled_from([str.lower, str.upper, " {} ".format]),
    st.permutations(range(3)),
    st.tuples(st.booleans(), st.booleans(), st.booleans()),
)
def test_delimited_text_however_it_was_saved(tmp_path, rows, separator, newline, quoting, case, order, extras):
    has_mark, has_title, has_gaps = extras
    lines = [["Survey 2026"]] * has_title
    for row in [[case(name) for name in HEADER], *rows]:
        lines += [[row[i] for i in order], *[["", "", ""]] * has_gaps]
    text = io.StringIO()
    csv.writer(text, delimiter=separator, quoting=quoting).writerows(lines)
    (tmp_path / "t").write_bytes(("\ufeff" * has_mark + text.getvalue().replace("\r\n", newline)).encode())
    assert_reads_as(tmp_path / "t", rows)


@settings(max_examples=25)
@given(tables)
def test_json_parquet_and_xlsx_hold_the_same(tmp_path, rows):
    records = [dict(zip(HEADER, row, strict=True)) for row in rows]
    (tmp_path / "json").write_text(json.dumps(records))
    (tmp_path / "lines").write_bytes("\n".join(json.dumps(r, ensure_ascii=False) for r in records).encode())
    parquet.write_table(pyarrow.Table.from_pylist(records), tmp_path / "parquet")
    book = openpyxl.Workbook()
    for row in [HEADER, *rows]:
        book.active.append(row)
        for cell in book.active[book.active.max_row]:
            cell.data_type = "s"
    book.save(tmp_path / "xlsx")
    for name in ("json", "lines", "parquet", "xlsx"):
        assert_reads_as(tmp_path / name, rows)


keys = st.sampled_from(["images", "annotations", "questions", "image", "image_id", "id", "caption", "answers", "x"])
documents = st.recursive(
    st.none() | st.booleans() | st.integers() | texts,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(keys, inner, max_size=4),
)


@settings(max_examples=300)
@given(documents.map(json.dumps) | st.text(letters).map("image,caption,answer\n{}".format))
def test_any_content_gives_samples_or_our_own_error(tmp_path, content):
    (tmp_path / "t").write_bytes(content.encode())
    for task in ("captioning", "vqa"):
        try:
            samples = Reader(task).read([tmp_path / "t"])
        except FedaimError as error:
            assert str(error).startswith(str(tmp_path / "t"))
        else:
            assert samples and all(isinstance(text, str) and text for sample in samples for text in sample.references)
