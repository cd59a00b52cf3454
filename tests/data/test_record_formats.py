"""Chats, exports, nested and keyed JSON, and tables without a header: each shape gives the same samples."""

import gzip
import json

import openpyxl
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from fedaim import FedaimError
from fedaim.data.annotations.readers import Reader
from fedaim.settings.data import Columns

words = st.text(st.sampled_from(list(" ,;\"'#[]0a")) | st.characters(categories=["L", "N"]), min_size=1, max_size=9)
texts = words.map(lambda text: " ".join(f"w{text}".split()))
# Each image's questions and answers.
sites = st.dictionaries(
    st.sampled_from(["a.jpg", "b/c.PNG", "é.dcm"]),
    st.lists(st.tuples(texts.map("{}?".format), texts), min_size=1, max_size=3, unique_by=lambda pair: pair[0]),
    min_size=2,
)


def rows(site):
    return [(image, question, answer) for image, pairs in site.items() for question, answer in pairs]


def records(site):
    return [dict(zip(("image", "question", "answer"), row, strict=True)) for row in rows(site)]


def llava(image, pairs):
    turns = [turn for q, a in pairs for turn in ({"from": "human", "value": q}, {"from": "gpt", "value": a})]
    turns[0]["value"] += "\n<image>"
    return {"id": 1, "image": image, "conversations": turns}


def openai(image, pairs):
    turns = [{"role": "system", "content": "Be brief."}]
    for question, answer in pairs:
        parts = [
            {"type": "text", "text": question},
            *[{"type": "image_url", "image_url": {"url": image}}] * (len(turns) == 1),
        ]
        turns += [{"role": "user", "content": parts}, {"role": "assistant", "content": answer}]
    return {"messages": turns}


def qwen(image, pairs):
    turns = llava(image, pairs)["conversations"]
    turns[0]["value"] = f"Picture 1: <img>{image}</img>\n{pairs[0][0]}"
    return {"conversations": turns}


def box(name, target, *texts):
    return {"from_name": name, "to_name": target, "type": "textarea", "value": {"text": list(texts)}}


def task(data, *boxes):
    return {"id": 1, "data": data, "annotations": [{"was_cancelled": False, "result": list(boxes)}], "predictions": []}


def vqa_template(image, pairs):
    data = {"image": image, **{f"q{n}": question for n, (question, _) in enumerate(pairs)}}
    return task(data, *(box(f"answer{n}", f"q{n}", answer) for n, (_, answer) in enumerate(pairs)))


def each(shape):
    return lambda site: [shape(image, pairs) for image, pairs in site.items()]


def as_objects(pairs, question="question", answer="answer"):
    return [{question: q, answer: a} for q, a in pairs]


VQA_SHAPES = {
    "llava": each(llava),
    "openai": each(openai),
    "qwen": each(qwen),
    "label studio's template": each(vqa_template),
    "label studio, asked in the task": lambda site: [
        task({"image": i, "question": q}, box("reply", "image", a)) for i, q, a in rows(site)
    ],
    "label studio, asked by the annotator": each(
        lambda i, pairs: task(
            {"scan": i}, *(box(n, "scan", *[p[k] for p in pairs]) for k, n in enumerate(["question", "answer"]))
        )
    ),
    "a list in each image": each(lambda image, pairs: {"image": image, "qa_pairs": as_objects(pairs)}),
    "visual7w": lambda site: {"images": [{"filename": i, "qa_pairs": as_objects(pairs)} for i, pairs in site.items()]},
    "the cauldron": each(lambda image, pairs: {"images": [image], "texts": as_objects(pairs, "user", "assistant")}),
    "lists side by side": each(
        lambda i, pairs: {"image": i, "questions": [q for q, _ in pairs], "answers": [a for _, a in pairs]}
    ),
    "nested": lambda site: [{"image": {"file_name": i}, "qa": {"question": q, "answer": a}} for i, q, a in rows(site)],
    "keyed by id": lambda site: {f"0{n}": record for n, record in enumerate(records(site))},
    "keyed by image": lambda site: {image: as_objects(pairs) for image, pairs in site.items()},
    "keyed by split": lambda site: {"Training": records(site)[:1], "val": [], "test_set": records(site)[1:], "v": 1},
    "under any key": lambda site: {"name": "ours", "licences": [{"name": "CC"}], "samples": records(site)},
    "columns as lists": lambda site: {key: [r[key] for r in records(site)] for key in records(site)[0]},
    "columns as mappings": lambda site: {k: dict(enumerate(r[k] for r in records(site))) for k in records(site)[0]},
    "columns apart from data": lambda site: {"columns": ["image", "question", "answer"], "data": rows(site)},
    "images by id": lambda site: {
        "images": [{"id": n, "file_name": image} for n, image in enumerate(site)],
        "questions": [
            {"question_id": n, "image_id": [*site].index(i), "question": q} for n, (i, q, _) in enumerate(rows(site))
        ],
        "annotations": [{"question_id": n, "answers": [{"answer": a}]} for n, (_, _, a) in enumerate(rows(site))],
    },
}
CAPTION_SHAPES = {
    "chat": lambda image, texts: [llava(image, [("Describe it.", text)]) for text in texts],
    "label studio": lambda image, texts: [task({"captioning": image}, box("words", "image", *texts))],
    "label studio, corrected": lambda i, texts: [task({"image": i, "caption": "old"}, box("caption", "image", *texts))],
    "nested": lambda image, texts: [{"image": image, "about": {"Caption": text, "plane": "x"}} for text in texts],
    "a list in each image": lambda image, texts: [{"image": image, "notes": [{"by": 1, "text": t} for t in texts]}],
}


def read(path, content, task="vqa", **columns):
    path.write_bytes(
        content
        if isinstance(content, bytes)
        else content.encode()
        if isinstance(content, str)
        else json.dumps(content).encode()
    )
    samples = Reader(task, Columns(**columns)).read([path])
    return [(s.image, s.question, *s.references) if task == "vqa" else (s.image, *s.references) for s in samples]


@settings(max_examples=20)
@given(sites)
def test_every_shape_of_json_holds_the_same(tmp_path, site):
    for name, shape in VQA_SHAPES.items():
        assert read(tmp_path / "t", shape(site)) == rows(site), name
    captions = {image: [answer for _, answer in pairs] for image, pairs in site.items()}
    for name, shape in CAPTION_SHAPES.items():
        lines = "\r\n".join(json.dumps(record) for item in captions.items() for record in shape(*item))
        assert read(tmp_path / "t", gzip.compress(lines.encode()), "captioning") == [
            (i, *t) for i, t in captions.items()
        ], name


@settings(max_examples=20)
@given(sites)
def test_paths_lead_to_any_field(tmp_path, site):
    document = each(lambda image, pairs: {"a": {"b": [image, "x"]}, "c": {"d": as_objects(pairs, "e", "f")}})(site)
    assert read(tmp_path / "t", document, image="a.b.0", question="c.d.e", answer="c.d.f") == rows(site)
    captions = [(image, *(answer for _, answer in pairs)) for image, pairs in site.items()]
    assert read(tmp_path / "t", document, "captioning", image="a.b.0", caption="c.d.f") == captions


@given(sites, st.sampled_from("\t|"), st.permutations(range(3)), st.sampled_from(["", "\ufeffOur survey\n\n"]))
def test_tables_without_a_header(tmp_path, site, separator, order, title):
    assert read(tmp_path / "t", title + "\r\n".join(map(separator.join, rows(site)))) == rows(site)
    lines = [separator.join(["0", *(row[i] for i in order)]) for row in rows(site)]
    positions = {name: order.index(i) + 2 for i, name in enumerate(("image", "question", "answer"))}
    assert read(tmp_path / "t", title + "\n".join(lines), **positions) == rows(site)
    as_typed = {name: str(position) for name, position in positions.items()}
    assert read(tmp_path / "t", "\n".join([separator.join("nabc"), *lines]), **as_typed) == rows(site)


def test_a_sheet_without_a_header_and_sheets_named_for_splits(tmp_path):
    book = openpyxl.Workbook()
    for row in [("a.jpg", "Q?", 2), ("b.jpg", "Q?", "no")]:
        book.active.append(row)
    book.save(tmp_path / "x")
    assert read(tmp_path / "t", (tmp_path / "x").read_bytes()) == [("a.jpg", "Q?", "2"), ("b.jpg", "Q?", "no")]
    for name in ("Train", "Test"):
        sheet = book.create_sheet(name)
        sheet.append(["qid", "image", "question"])
        sheet.append([1, f"{name}.jpg", "Q?"])
    book.save(tmp_path / "x")
    reader = Reader("vqa")
    assert [sample.split for sample in reader.read([tmp_path / "x"])] == ["train", "test"]
    assert [skip.item for skip in reader.set_aside] == ["x, sheet 'Sheet'"]


def test_quotes_do_not_swallow_the_lines_of_a_tsv_file(tmp_path):
    text = 'image\tcaption\na.jpg\t"Open\nb.jpg\ta nail of 2"\nc.jpg\t"Said ""hi"""\n'
    assert read(tmp_path / "t", text, "captioning") == [
        ("a.jpg", '"Open'),
        ("b.jpg", 'a nail of 2"'),
        ("c.jpg", 'Said "hi"'),
    ]


def test_what_is_left_out_of_a_chat_or_an_export_is_counted(tmp_path):
    cancelled = task({"image": "b.jpg"}, box("caption", "image", "junk"))
    cancelled["annotations"][0]["was_cancelled"] = True
    document = [llava("a.jpg", [("Describe.", "A dog"), ("Why?", "So.")]), llava(None, [("Hi", "Hello")]), cancelled]
    (tmp_path / "t").write_text(json.dumps(document))
    reader = Reader("captioning")
    assert [sample.references for sample in reader.read([tmp_path / "t"])] == [("A dog",)]
    assert [skip.item for skip in reader.set_aside] == [f"t, item {n}" for n in (1, 2, 3)] and not reader.skipped


@pytest.mark.parametrize(
    ("document", "message"),
    [
        ([{"image": "a.jpg", "en": {"caption": "x"}, "de": {"caption": "y"}}], "could be 'en.caption' or 'de.caption'"),
        ([task({"image": "a.jpg"}, box("left", "image", "x"), box("right", "image", "y"))], "under 'left' and 'right'"),
        ([{"image": "a.jpg", "messages": [{"role": "judge", "content": "x"}]}], "turn 1 is not from a user"),
        ({key: [{"image": "a.jpg", "caption": "x"}] for key in ("seen", "unseen")}, "under 'seen' and 'unseen'"),
        ({"image": ["a.jpg", "b.jpg"], "caption": ["x"]}, "differ in length"),
        ("Foto,Beschreibung\na.jpg,Ein Hund\n", "found no header"),
        (gzip.compress(b"image,caption\n" * 9)[:-9], "cannot be unpacked"),
        ("version https://git-lfs.github.com/spec/v1\n", "Git LFS pointer"),
    ],
)
def test_what_is_ambiguous_is_never_guessed(tmp_path, document, message):
    with pytest.raises(FedaimError, match=message):
        read(tmp_path / "t", document, "captioning")


def test_results_that_hold_the_truth_too_are_scored_by_their_predictions(cli, tmp_path):
    (tmp_path / "both.csv").write_text("image,question,answer,prediction\na.jpg,Q?,red,red\nb.jpg,Q?,red,blue\n")
    files = "--references", tmp_path / "both.csv", "--results", tmp_path / "both.csv"
    for options in ([], ["--column", "answer=prediction"], ["--column", "answer=answer"]):
        assert cli("score", "vqa", *files, *options, "--json").json["accuracy"] == 50
    assert "has no column 'guess'" in cli("score", "vqa", *files, "--column", "answer=guess").error


def test_an_id_in_the_results_is_not_believed_against_their_image(cli, tmp_path):
    (tmp_path / "a.csv").write_text("image,question,answer\na.jpg,Q?,red\nb.jpg,Q?,blue\n")
    (tmp_path / "b.csv").write_text("question_id,image,answer\n1,a.jpg,red\n2,b.jpg,blue\n")
    files = "--references", tmp_path / "a.csv", "--results", tmp_path / "b.csv"
    assert cli("score", "vqa", *files, "--json").json["accuracy"] == 100


keys = st.sampled_from(
    "image images caption question questions answer train test data annotations result value text from_name to_name "
    "conversations from role content columns url id".split()
)
documents = st.recursive(
    st.none() | st.booleans() | st.integers(0, 2) | st.sampled_from(["a.jpg", "human", "gpt", "<image>", "x", ""]),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(keys, inner, max_size=4),
    max_leaves=8,
)


def places(value):
    items = value.items() if isinstance(value, dict) else enumerate(value) if isinstance(value, list) else ()
    return [place for key, item in items for place in [(value, key), *places(item)]]


@settings(max_examples=300)
@given(st.sampled_from(list(VQA_SHAPES)), st.integers(0, 999), documents)
def test_any_part_of_any_shape_replaced_gives_samples_or_our_own_error(tmp_path, shape, where, replacement):
    document = json.loads(json.dumps(VQA_SHAPES[shape]({"a.jpg": [("Q?", "x"), ("R?", "y")], "b.jpg": [("Q?", "z")]})))
    holder, key = places(document)[where % len(places(document))]
    holder[key] = replacement
    for task in ("captioning", "vqa"):
        try:
            rows = read(tmp_path / "t", document, task)
        except FedaimError as error:
            assert str(error).startswith(str(tmp_path / "t"))
        else:
            assert rows and all(isinstance(text, str) for row in rows for text in row)
