"""Folders laid out as published data sets and common tools lay them out. Image N is rightly described by "text N"."""

import base64
import gzip
import io
import json

import numpy as np
import pyarrow
import pytest
from hypothesis import given
from hypothesis import strategies as st
from pyarrow import parquet

from fedaim import FedaimError
from fedaim.data.annotations.name_lists import read_name_lists
from fedaim.data.annotations.readers import Reader
from fedaim.data.dataset import load_dataset
from fedaim.data.images.loading import UnreadableImage, load_image
from fedaim.settings.file import load_federation
from tests.data.sites import all_samples, load_site, number_of, png, write_files, write_scan

ALL = range(1, 7)
PARTS = {"train": [1, 2, 3, 4], "val": [5], "test": [6]}
SPLIT = {n: split for split, numbers in PARTS.items() for n in numbers}
ASKED = "What is it?"


def images(pattern="images/{n}.png"):
    return {pattern.format(n=n, split=SPLIT[n]): png(n) for n in ALL}


def table(header, row, numbers=ALL):
    return header + "".join("\n" + row.format(n=n, split=SPLIT[n], held=n == 6) for n in numbers)


def lines(record):
    return "\n".join(json.dumps(record(n)) for n in ALL)


def captions(numbers=ALL):
    return table("image,caption", "{n}.png,text {n}", numbers)


def asked(numbers):
    return [{"image": f"{n}.png", "question": ASKED, "answer": f"text {n}"} for n in numbers]


def as_parquet(rows):
    parquet.write_table(pyarrow.Table.from_pylist(rows), content := io.BytesIO())
    return content.getvalue()


def encoded(n):
    return base64.b64encode(png(n) + bytes(200_000)).decode()


def chat(n, image):
    question = [{"type": "text", "text": ASKED}, image]
    return {"messages": [{"role": "user", "content": question}, {"role": "assistant", "content": f"text {n}"}]}


def gemini_chat(n):
    question = [{"fileData": {"fileUri": f"gs://bucket/images/{n}.png"}}, {"text": ASKED}]
    return {"contents": [{"role": "user", "parts": question}, {"role": "model", "parts": [{"text": f"text {n}"}]}]}


def numbers_by_split(dataset):
    """Having checked that each text is on its own image."""
    samples = all_samples(dataset)
    assert [s.references for s in samples] == [(f"text {number_of(dataset, s)}",) for s in samples]
    assert {sample.question for sample in samples} in ({""}, {ASKED}) and len(samples) == 6
    return {split: sorted(number_of(dataset, s) for s in found) for split, found in dataset.splits.items()}


@pytest.fixture
def init(cli, tmp_path):
    def init(files):
        outcome = cli("init", write_files(tmp_path / "site", files), "--out", tmp_path / "f.toml")
        assert outcome.code == 0, outcome.err
        (client,) = load_federation(tmp_path / "f.toml").clients
        return client, outcome.err

    return init


LAYOUTS = {
    "the image comes last": {"a.tsv": table("", "text {n}\t{n}.png")},
    "lists in JSON": {"a.json": json.dumps([[f"{n}.png", f"text {n}"] for n in ALL])},
    "a list for each class": {
        "a.json": json.dumps({f"c{n}": [{"image": f"{n}.png", "raw": f"text {n}"}] for n in ALL})
    },
    "a folder of texts": {f"captions/{n}.txt": f"text {n}" for n in ALL},
    "a folder of JSON": {f"labels/{n}.json": json.dumps({"caption": f"text {n}"}) for n in ALL},
    "a prompt": {
        "a.jsonl": lines(lambda n: {"images": [f"{n}.png"], "query": f"<image>\n{ASKED}", "output": f"text {n}"})
    },
    "PaliGemma": {"a.jsonl": lines(lambda n: {"image": f"{n}.png", "prefix": ASKED, "suffix": f"text {n}"})},
    "Gemini": {"a.jsonl": lines(gemini_chat)},
    "a small file sorts first": {"a.csv": captions([1, 2]), "b.csv": captions()},
    "another table sorts first": {"a.csv": table("", "Peru{n},{n}", range(1, 7)) * 2, "b.csv": captions()},
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_init_reads(init, layout):
    assert numbers_by_split(load_dataset(init({**images(), **LAYOUTS[layout]})[0]))


SPLIT_LAYOUTS = {
    "ROCO": {
        **images("{split}/ROCO_{n}.jpg"),
        **{f"{split}_captions.csv": table("ID,Caption", "ROCO_{n},text {n}", ns) for split, ns in PARTS.items()},
        **{f"{split}_a_concepts.csv": table("ID,CUIs", "ROCO_{n},C01", ns) for split, ns in PARTS.items()},
    },
    "names that run together": {
        **images(),
        **{f"radiology{split}data.csv": captions(ns) for split, ns in PARTS.items()},
    },
    "files that say what they are": {
        **images(),
        **{f"{9 - ns[0]}.json": json.dumps({"dataset_type": split, "data": asked(ns)}) for split, ns in PARTS.items()},
    },
    "held out": {
        **images(),
        "all.csv": captions([1, 2, 3, 4]),
        "dev.csv": captions([5]),
        "held_out.csv": captions([6]),
    },
    "flags": {
        **images(),
        "a.csv": "fname,caption,is_valid,is_test" + "".join(f"\n{n},text {n},{n == 5},{int(n == 6)}" for n in ALL),
    },
    "lists in JSON": {**images(), "a.csv": captions(), "splits.json": json.dumps(PARTS)},
    "a table of splits": {**images(), "a.csv": captions(), "parts.csv": table("image,split", "{n}.png,{split}")},
    "folders of images": {**images("images/{split}/{n}.png"), "a.csv": captions()},
}


@pytest.mark.parametrize("layout", SPLIT_LAYOUTS)
def test_init_keeps_the_published_splits(init, layout):
    assert numbers_by_split(load_dataset(init(SPLIT_LAYOUTS[layout])[0])) == PARTS


def test_init_does_not_train_on_texts_beside_test_images(init):
    client, said = init({**images("test/{n}.png"), **{f"test/{n}.txt": f"text {n}" for n in ALL}})
    assert "only files that call themselves test" in said
    with pytest.raises(FedaimError, match="leaves no train images"):
        load_dataset(client)


def test_init_counts_what_it_cannot_all_name_and_does_not_disown_the_images(init, tmp_path):
    packed = write_files(tmp_path / "images.zip", images()).read_bytes()
    client, said = init({"images.zip": packed, "a.csv": captions(), **{f"notes/n{n}.json": "[]" for n in range(25)}})
    assert client.images.name == "images.zip" and "images.zip" not in said and "Left out 5 more files" in said


@pytest.mark.parametrize(
    "content",
    [
        lines(lambda n: chat(n, {"type": "image_url", "image_url": {"url": f"data:image/png;base64,{encoded(n)}"}})),
        "question\tanswer\timage" + "".join(f"\n{ASKED}\ttext {n}\t{encoded(n)}" for n in ALL),
    ],
    ids=["data URLs", "TSV"],
)
def test_images_as_base64(tmp_path, content):
    assert numbers_by_split(load_site(write_files(tmp_path, {"a": content}), "vqa", images=".", annotations="a"))


def test_patterns_for_shards(tmp_path):
    for n in ALL:
        write_files(tmp_path / f"0{n}.tar", {"0.jpg": png(n), "0.txt": f"text {n}"})
        write_files(tmp_path, {f"0{n}.parquet": as_parquet([{"url": "x", "caption": "as img2dataset writes"}])})
    for files in ({"train": "*.tar"}, {"annotations": "{01..06}.tar"}, {}):
        assert numbers_by_split(load_site(tmp_path, images=".", **files))
    with pytest.raises(FedaimError, match=r"07\.tar: is missing from"):
        load_site(tmp_path, images=".", annotations="{01..999999999}.tar")


def test_gzipped_dicom(tmp_path):
    pytest.importorskip("pydicom")
    scans = {n: write_scan(tmp_path / "scan", np.full((4, 4, 3), (n, 0, 0), np.uint8), "RGB").read_bytes() for n in ALL}
    files = {f"images/{n}.dcm.gz": gzip.compress(scan) for n, scan in scans.items()}
    write_files(tmp_path, {**files, "a.csv": table("dicom_id,report", "{n},text {n}")})
    assert numbers_by_split(load_site(tmp_path, annotations="a.csv"))


def test_a_name_with_another_suffix_is_pointed_out_and_not_guessed(tmp_path):
    with pytest.raises(FedaimError, match=r"\d\.png is not in the images folder \(\d\.tif is"):
        load_site(write_files(tmp_path, {**images("images/{n}.tif"), "a.csv": captions()}), annotations="a.csv")


@pytest.mark.parametrize("answer", [1, "B", "(b)"])
def test_an_answer_that_points_into_its_choices(tmp_path, answer):
    records = lines(
        lambda n: {"image": f"{n}.png", "question": ASKED, "options": ["no", f"text {n}"], "answer": answer}
    )
    write_files(tmp_path, {**images(), "a": records})
    if answer == 1:
        with pytest.raises(FedaimError, match=r'from 0 or from 1. If from 0, set columns = { choices = "options" }'):
            load_site(tmp_path, "vqa", annotations="a")
    else:
        assert numbers_by_split(load_site(tmp_path, "vqa", annotations="a"))
    assert numbers_by_split(load_site(tmp_path, "vqa", annotations="a", columns={"choices": "options"}))
    write_files(tmp_path, {"a": records.replace('"no", ', "")})
    with pytest.raises(FedaimError, match=r"line 1: .* not a letter or a position from 0 in its 1 choices"):
        load_site(tmp_path, "vqa", annotations="a", columns={"choices": "options"})


@pytest.mark.parametrize("blank", ALL)
def test_a_record_without_its_text_never_makes_the_test_split_blind(tmp_path, blank):
    records = lines(lambda n: {"image": f"{n}.png", **({} if n == blank else {"caption": "A photo"})})
    dataset = load_site(write_files(tmp_path, {**images(), "a": records}), annotations="a")
    assert dataset.splits["test"][0].references and [skip.item for skip in dataset.skipped] == [f"{blank}.png"]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (" \n", "is empty"),
        ('```json\n[{"image": "a.png"}]\n```', "line 1: is a comment or a Markdown fence"),
        ("path,befund,urteil\na.png,b,c", "it starts with 'path', 'befund', 'urteil'"),
    ],
)
def test_the_true_cause_is_named(tmp_path, content, message):
    with pytest.raises(FedaimError, match=message):
        Reader("captioning").read([write_files(tmp_path, {"a": content}) / "a"])


NAMES = st.lists(st.from_regex(r"[a-z0-9_/-]{1,9}\.png", fullmatch=True), min_size=1, max_size=4)


@given(st.fixed_dictionaries({"train": NAMES, "test": NAMES}), st.sampled_from(",;\t"), st.sampled_from(["\n", "\r\n"]))
def test_lists_of_names_in_any_form(tmp_path, lists, separator, newline):
    def read(content):
        return read_name_lists(write_files(tmp_path, {"a": content}) / "a", "utf-8")

    rows = [("Image", "Split"), *((name, split) for split, names in lists.items() for name in names)]
    assert read(json.dumps(lists)) == read(newline.join(map(separator.join, rows))) == lists
    assert read(json.dumps(lists["test"])) == read(newline.join(lists["test"])) == {"": lists["test"]}


def embedded(folder, text):
    record = {"image": f"data:image/png;base64,{text}", "caption": "A photo"}
    reader = Reader("captioning")
    (sample,) = reader.read([write_files(folder, {"a": json.dumps([record])}) / "a"])
    return reader.packed.places[sample.image]


@given(st.binary(max_size=60), st.integers(0, 80), st.text(" \r\n", max_size=2))
def test_any_base64_gives_its_bytes_however_it_is_wrapped(tmp_path, content, place, space):
    text = base64.b64encode(content).decode()
    assert embedded(tmp_path, text[:place] + space + text[place:]).open(99).read() == content


@given(st.integers(0, 255), st.integers(0, 110), st.text("= \n%é", min_size=1, max_size=4), st.booleans())
def test_damaged_base64_gives_the_same_picture_or_one_that_is_skipped(tmp_path, number, place, damage, is_cut):
    text = base64.b64encode(png(number)).decode()
    try:
        picture = load_image(embedded(tmp_path, text[:place] + damage + ("" if is_cut else text[place:])))
    except UnreadableImage as error:
        assert error.reason.startswith(("is empty", "is not a JPEG", "cannot be read"))
    else:
        assert picture.getcolors() == [(16, (number, 0, 0))]


@pytest.mark.parametrize(
    "results",
    [
        lines(lambda n: {"question_id": n, "prompt": f"{ASKED} Be brief.", "text": f"word {n}"}),
        lines(lambda n: {"id": n, "answer": f"word {n}"}),
        table("id,answer", "{n},word {n}", [1, 2]),  # these are row numbers too
        table("", "{n}\tword {n}"),
        table("", "{n}.png|word {n}"),
        lines(lambda n: {"question_id": n - 1, "answer": f"word {n}"}),  # by row, as fedaim writes them
    ],
)
def test_results_find_references_that_have_an_id_column(cli, tmp_path, results):
    write_files(tmp_path, {"r": table("id,image,question,answer", f"{{n}},{{n}}.png,{ASKED},word {{n}}"), "p": results})
    assert (
        cli("score", "vqa", "--references", tmp_path / "r", "--results", tmp_path / "p", "--json").json["accuracy"]
        == 100
    )
