"""Images in archives and Parquet files."""

import gzip
import json
import pickle
import tarfile

import pyarrow
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pyarrow import parquet

import fedaim
from fedaim import FedaimError
from fedaim.settings.base import SPLITS
from fedaim.settings.file import load_federation
from tests.data.sites import all_samples, load_site, number_of, png, write_files
from tests.support import TINY

ARCHIVES = ["a.zip", "a.tar", "a.tar.gz", "a.tar.bz2", "a.tar.xz"]
stems = st.lists(
    st.from_regex(r"([a-c]{1,2}/)?[xyzé ]{0,2}[0-9]", fullmatch=True).filter(lambda s: s == s.strip()),
    min_size=3,
    max_size=6,
    unique=True,
)


def assert_texts_are_on_their_images(dataset, count):
    assert sorted((number_of(dataset, s), s.references) for s in all_samples(dataset)) == [
        (n, (f"n{n}",)) for n in range(count)
    ]


def write_parquet(path, numbers, name=lambda number: None, **options):
    rows = [{"image": {"bytes": png(n), "path": name(n)}, "question": "Which?", "answer": f"n{n}"} for n in numbers]
    path.parent.mkdir(exist_ok=True)
    parquet.write_table(pyarrow.Table.from_pylist(rows), path, **options)


@settings(max_examples=30)
@given(stems, st.sampled_from(ARCHIVES), st.sampled_from(["txt", "json", "metadata", "table", "outside"]), st.randoms())
def test_an_archive_however_its_texts_are_kept(tmp_path_factory, stems, name, kind, random):
    folder, files = tmp_path_factory.mktemp("site"), {f"{stem}.png": png(n) for n, stem in enumerate(stems)}
    table = "file_name,text\n" + "".join(f"{image},n{n}\n" for n, image in enumerate(files))
    files |= {
        "txt": {f"{stem}.txt": f"n{n}\r\n" for n, stem in enumerate(stems)},
        "json": {f"{stem}.json": json.dumps({"caption": f"n{n}", "width": 4}) for n, stem in enumerate(stems)},
        "metadata": {"metadata.csv": table},
        "table": {"labels.csv": table, "__MACOSX/._labels.csv": b"\0", "README.txt": "Ours"},
        "outside": {},
    }[kind]
    write_files(folder / name, dict(random.sample(list(files.items()), len(files))))
    (folder / "t.csv.gz").write_bytes(gzip.compress(table.encode()))
    dataset = load_site(folder, images=name, **{"annotations": "t.csv.gz"} if kind == "outside" else {})
    assert_texts_are_on_their_images(dataset, len(stems))
    assert not dataset.skipped


@settings(max_examples=20)
@given(
    st.integers(3, 9),
    st.integers(1, 4),
    st.sampled_from([lambda n: None, "{}.png".format, lambda n: "image.png", "/home/x/../{}.jpg".format]),
    st.sampled_from(["none", "snappy", "zstd"]),
)
def test_parquet_whatever_its_paths_and_row_groups(tmp_path_factory, count, rows, name, compression):
    folder = tmp_path_factory.mktemp("site")
    write_parquet(folder / "data.parquet", range(count), name, row_group_size=rows, compression=compression)
    dataset = load_site(folder, "vqa", images="data.parquet")
    assert_texts_are_on_their_images(pickle.loads(pickle.dumps(dataset)), count)


@settings(max_examples=100)
@given(
    st.sampled_from([*ARCHIVES[:3], "a.parquet"]), st.lists(st.integers(0, 10**6), max_size=3), st.integers(0, 10**6)
)
def test_damage_anywhere_gives_samples_or_our_own_error(tmp_path, name, places, length):
    if name == "a.parquet":
        write_parquet(tmp_path / name, range(3))
    else:
        write_files(
            tmp_path / name,
            {f"{n}.{kind}": png(n) if kind == "png" else f"n{n}" for n in range(3) for kind in ("png", "txt")},
        )
    content = bytearray((tmp_path / name).read_bytes())
    for place in places:
        content[place % len(content)] ^= 0xFF
    (tmp_path / name).write_bytes(content if places else content[: length % len(content)])
    try:
        dataset = load_site(tmp_path, "vqa" if name == "a.parquet" else "captioning", images=name)
    except FedaimError as error:
        assert str(error).startswith(str(tmp_path / name))
    else:
        assert sorted(number_of(dataset, sample) for sample in all_samples(dataset)) == [0, 1, 2]


def test_a_tar_file_that_is_cut_between_two_members_is_not_taken_for_whole(tmp_path):
    path = write_files(tmp_path / "a.tar", {f"{n // 2}.{'txt' if n % 2 else 'png'}": png(n) for n in range(10)})
    path.write_bytes(path.read_bytes()[: 8 * 1024])
    with pytest.raises(FedaimError, match=r"a\.tar: .*cut short"):
        load_site(tmp_path, images="a.tar")


def test_shards_that_repeat_their_keys_and_name_their_splits(tmp_path):
    for shard, split in enumerate(["train/0", "train/1", "validation/0", "test/0"]):
        files = {f"{key}.image.png": png(2 * shard + key) for key in (0, 1)}
        write_files(tmp_path / f"images/{split}.tar", files | {f"{key}.txt": f"n{2 * shard + key}" for key in (0, 1)})
    dataset = load_site(tmp_path)
    assert_texts_are_on_their_images(dataset, 8)
    assert [{number_of(dataset, s) for s in dataset.splits[split]} for split in SPLITS] == [
        {0, 1, 2, 3},
        {4, 5},
        {6, 7},
    ]


def test_a_path_may_lead_into_an_archive(tmp_path):
    rows = "image,caption\n" + "".join(f"{n}.png,n{n}\n" for n in range(3))
    write_files(tmp_path / "a.zip", {"x/one.csv": rows, "x/two.csv": "", **{f"p/{n}.png": png(n) for n in range(3)}})
    with pytest.raises(FedaimError, match=r'several annotation files\. Name one, as in "a\.zip/x/one\.csv"'):
        load_site(tmp_path, images="a.zip")
    assert_texts_are_on_their_images(load_site(tmp_path, images="a.zip", annotations="a.zip/x/one.csv"), 3)


@pytest.mark.parametrize("archive", ARCHIVES[:2])
@pytest.mark.parametrize("name", ["../1.png", "/etc/1.png", "a/../../1.png", "..\\1.png", "C:\\1.png"])
def test_a_path_that_leads_out_of_an_archive_is_refused(tmp_path, archive, name):
    write_files(tmp_path / archive, {"0.png": png(0), "0.txt": "n0", name: png(1)})
    with pytest.raises(FedaimError, match="leads out of the archive"):
        load_site(tmp_path, images=archive)


def test_a_link_that_leads_out_of_an_archive_is_refused(tmp_path):
    link = tarfile.TarInfo("0.png")
    link.type, link.linkname = tarfile.SYMTYPE, "../secret.png"
    with tarfile.open(tmp_path / "a.tar", "w") as archive:
        archive.addfile(link)
    with pytest.raises(FedaimError, match="leads out of the archive"):
        load_site(tmp_path, images="a.tar")


def test_an_image_that_recurs_for_each_question_is_one_image(tmp_path):
    write_parquet(tmp_path / "a.parquet", [*range(30)] * 3)
    dataset = load_site(tmp_path, "vqa", images="a.parquet")
    assert len(all_samples(dataset)) == 90 and sum(len(dataset.images(split)) for split in SPLITS) == 30


def test_a_hugging_face_download_trains_as_its_images_do_in_a_folder(cli, tmp_path):
    shards = {
        "train-00000-of-00002": range(4),
        "train-00001-of-00002": range(4, 8),
        "test-00000-of-00001": range(8, 11),
    }
    (tmp_path / "hub").mkdir()
    for name, numbers in shards.items():
        write_parquet(tmp_path / f"hub/data/{name}.parquet", numbers, "{}.png".format)
    tables = {"train.csv": range(8), "test.csv": range(8, 11)}
    files = {
        name: "image,question,answer\n" + "".join(f"{n}.png,Which?,n{n}\n" for n in ns) for name, ns in tables.items()
    }
    write_files(tmp_path / "plain", files | {f"{n}.png": png(n) for n in range(11)})
    runs = []
    for name in ("hub", "plain"):
        assert cli("init", tmp_path / name, "--out", tmp_path / f"{name}.toml").code == 0
        overrides = {**TINY, "rounds": 1, "features.backbone": "pixels", f"clients.{name}.name": "a"}
        fedaim.run(tmp_path / f"{name}.toml", tmp_path / f"{name}-run", overrides=overrides)
        runs.append(json.loads((tmp_path / f"{name}-run/state/a.json").read_text()))
    assert len(load_federation(tmp_path / "hub.toml").clients[0].train) == 2
    assert runs[0]["rounds"] == runs[1]["rounds"]
    assert (
        [example["jpeg"] for example in runs[0]["examples"]]
        == [example["jpeg"] for example in runs[1]["examples"]]
        != []
    )
