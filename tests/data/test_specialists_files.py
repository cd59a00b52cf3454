"""Small made-up files from hospitals, satellites and video sets, each with its right reading.

An odd picture is four vertical bands, beside one plain picture in each split.
"""

import json
import logging
from itertools import pairwise

import numpy as np
import pytest
from PIL import Image

import fedaim
from fedaim.data.dataset import load_dataset
from fedaim.data.history import History
from fedaim.data.images.decoding import Wanted
from fedaim.data.images.frames import read_frames
from fedaim.settings.file import load_federation
from fedaim.settings.view import EARLIER_VIEW
from tests.data.test_cases import ANSWERS, CAPTIONS, CASES, THINGS, contents, load, samples, sizes, skipped
from tests.support import STORED, TINY

for library in ("av", "nibabel", "pydicom", "SimpleITK"):
    pytest.importorskip(library)

RAMP, RED, GREEN, BLUE, WHITE = [0, 85, 170, 255], (220, 30, 30), (30, 200, 30), (30, 30, 220), (230, 230, 230)
PURE, PALE = [(255, 0, 0), (0, 255, 0), (0, 0, 255)], [(200, 40, 40), (40, 200, 40), (40, 40, 200)]
NAMED = {(colour, "What is it?", (thing,)) for thing, colour in THINGS.items()}
FINDINGS = {(c, "", (f"The {thing} is {c} and stands upright with no dent.",)) for thing, c in THINGS.items()}
# What release 0.2 made of each case that it could load: its content id, and each image's key and red levels.
RELEASED = json.loads((CASES / "0.2-readings.json").read_text())


def bands(frame, count=4):
    return np.asarray(frame, int)[frame.height // 2, frame.width // (2 * count) :: frame.width // count]


def colours(dataset, image):
    return [frame.getpixel((1, 1)) for frame in dataset.open_frames(image, 16)]


def near(found, expected, within=2):
    found, expected = np.array(found), np.array(expected)
    return len(found) == len(expected) and np.abs(found - expected.reshape(len(expected), -1)).max() <= within


@pytest.mark.parametrize(
    ("case", "expected"),
    [
        ("tiff-float", dict.fromkeys(["radar-db.tif", "over-one.tif", "index.tif"], RAMP)),
        ("tiff-signed", dict.fromkeys(["ct.tif", "mixed.tif", "int8.tif"], RAMP)),
        ("tiff-rgb16", {"scene.tif": PURE, "planar16.tif": PURE}),
        ("tiff-infrared", {"no-extra-tag.tif": PALE, "marked-alpha.tif": PALE, "grey-bands.tif": PURE}),
        ("tiff-nodata", dict.fromkeys(["uint16.tif", "float.tif"], (0, 0, 128, 255))),
        ("tiff-min-is-white", dict.fromkeys(["film16.tif", "film8.tif"], RAMP[::-1])),
        ("dicom-padding", {"padded.dcm": [0, 0, 128, 255]}),
        ("dicom-bare", dict.fromkeys(["IM0002", "IM0003", "IM0004"], RAMP)),
        ("nifti-8-bit", {"low.nii.gz": RAMP, "low16.nii.gz": RAMP}),
        ("nifti-outliers", {"spike.nii.gz": RAMP, "masked.nii.gz": [0, 0, 128, 255]}),
        ("nifti-vector", {"colour.nii.gz": [RED, GREEN, BLUE]}),
        ("volume-formats", dict.fromkeys(["a.mhd", "b.nrrd", "c.hdr"], RAMP)),
    ],
)
def test_pixels(case, expected):
    dataset = load(case)
    assert sizes(dataset) == [1 + len(expected), 1, 1] and not dataset.skipped
    assert ["`bands`" in note for note in dataset.notes] == [True] * (case == "tiff-infrared")
    for image, levels in expected.items():
        frames = dataset.open_frames(image, 16)
        assert len(frames) == (3 if case.startswith(("nifti", "volume")) else 1)
        assert all(near(bands(frame)[: len(levels)], levels) for frame in frames), image


def test_ct_without_a_window_shows_its_organs_and_takes_one():
    dataset = load("nifti-ct")
    levels = bands(dataset.open_frames("abdomen.nii.gz")[0], 8)[:, 0]
    assert levels[5] - levels[2] >= 20 and "`window`" in dataset.notes[0]
    for window in ([40, 400], "Soft-Tissue", {"center": 40, "width": 400}, "40/400"):
        windowed = load("nifti-ct", window=window)
        assert near(bands(windowed.open_frames("abdomen.nii.gz")[0], 8), [0, 0, 38, 102, 128, 153, 255, 255])
        assert not windowed.notes and windowed.key("abdomen.nii.gz") != dataset.key("abdomen.nii.gz")
        assert windowed.key("kettle.png") == dataset.digests["kettle.png"]
        assert windowed.content_id() != dataset.content_id()


def test_bands_are_picked_and_one_that_is_lacking_is_named():
    dataset = load("tiff-infrared", bands=[3, 2, 1])
    assert near(bands(dataset.open_frames("marked-alpha.tif")[0])[:3], PALE[::-1]) and not dataset.notes
    assert "has 4 bands, but `bands` asks for band 5" in skipped(load("tiff-infrared", bands=5))["grey-bands.tif"]


def test_series():
    gaps, thumbnail = load("series-gaps"), load("series-thumbnail")
    assert near(colours(gaps, "head"), range(20, 160, 20)) and near(colours(gaps, "ct"), [20, 40, 60, 100])
    assert near(colours(thumbnail, "preview"), [20, 40, 60]) and thumbnail.unnamed == ["preview/thumb.jpg"]


def test_videos():
    cut = skipped(load("video-truncated"))
    assert cut.keys() == {"cut.mkv", "cut.webm", "cut.avi"} and all("cut short" in why for why in cut.values())
    assert near(colours(load("video-edit-list"), "trimmed.mp4"), [GREEN] * 10, 5)
    assert near(colours(load("video-variable-rate"), "screen.mp4"), [RED] * 2 + [BLUE] * 14, 5)
    mirrored = load("video-mirrored")
    for name, quarters in ("mirrored", [GREEN, RED, WHITE, BLUE]), ("mirrored-turned", [RED, BLUE, GREEN, WHITE]):
        frame = mirrored.open_frames(f"{name}.mp4")[0]
        assert near(
            [frame.getpixel((x * frame.width // 4, y * frame.height // 4)) for y in (1, 3) for x in (1, 3)],
            quarters,
            12,
        )


def test_segments_of_a_video_are_samples_and_stay_in_one_split():
    for columns in ({}, {"split": ""}):
        dataset = load("video-segments", columns=columns)
        assert [len({image[:2] for image in dataset.images(split)}) for split in dataset.splits] == [1, 1, 1]
    assert sizes(dataset) == [3, 3, 3] and len(set(map(dataset.key, dataset.digests))) == 9
    for sample in samples(dataset):
        (caption,) = sample.references
        assert near(colours(dataset, sample.image), [{"red": RED, "green": GREEN, "blue": BLUE}[caption[14:]]] * 10, 5)


def test_frames_in_a_folder_follow_their_numbers():
    dataset = load("frame-folders")
    assert contents(dataset) == CAPTIONS
    assert all(sum(a) < sum(b) for thing in THINGS for a, b in pairwise(colours(dataset, thing)))


@pytest.mark.parametrize(
    ("case", "settings", "expected", "left_out"),
    [
        ("alpaca-input", {}, {(c, f"Answer in one word. What colour is the {t}?", (c,)) for t, c in THINGS.items()}, 0),
        ("alpaca-input", {"annotations": "history.json"}, ANSWERS | NAMED, 0),
        ("arrow-folder", {}, ANSWERS, 0),
        ("choices-letters", {}, ANSWERS, 0),
        ("choices-letters", {"columns": {"choices": "Choice*"}}, ANSWERS, 0),
        ("choices-letters", {"annotations": "indexed.csv"}, ANSWERS, 0),
        ("choices-letters", {"annotations": "keyed.json"}, ANSWERS, 0),
        ("choices-letters", {"annotations": "keyed.json", "columns": {"choices": "options"}}, ANSWERS, 0),
        ("label-false", {}, ANSWERS, 3),
        ("label-false", {"annotations": "captions.jsonl", "task": "captioning"}, CAPTIONS, 3),
        ("llava-mixed", {}, CAPTIONS, 3),
        ("parquet-class-label", {}, ANSWERS, 0),
        ("reports-several-columns", {}, FINDINGS, 0),
        ("reports-xml", {}, FINDINGS, 0),
        ("three-json-files", {}, ANSWERS, 0),
        ("tsv-base64", {}, ANSWERS | NAMED, 0),
        ("tsv-base64", {"annotations": "named.tsv"}, ANSWERS, 0),
        ("two-tables", {}, FINDINGS, 0),
        ("video-keys", {}, ANSWERS, 0),
        ("video-keys", {"annotations": "qa-by-name.json"}, ANSWERS, 0),
        ("video-keys", {"annotations": "videodatainfo.json", "task": "captioning"}, CAPTIONS, 0),
    ],
)
def test_each_text_is_on_its_own_image(case, settings, expected, left_out):
    dataset = load(case, **settings)
    assert contents(dataset) == expected and sizes(dataset) == [1, 1, 1] and len(dataset.skipped) == left_out
    assert set(dataset.lengths.values()) == {"two-tables": {2}, "video-keys": {3}}.get(case, set())


def test_splits_come_from_folders_and_from_a_joined_list():
    videos = load("video-keys", annotations="videodatainfo.json", task="captioning")
    assert [sample.image for sample in samples(videos)] == ["video0.mp4", "video1.mp4", "video2.mp4"]
    assert [sample.references[0] for sample in samples(load("arrow-folder"))] == list(THINGS.values())


def test_reports_are_one_caption_each():
    assert [[len(text.split()) for text in s.references] for s in samples(load("reports-wrapped"))] == [[38]] * 3
    assert {len(sample.references) for sample in samples(load("reports-wrapped", join_lines=False))} == {3}
    studies = load("study-folders")
    assert sizes(studies) == [1, 1, 1] and set(studies.lengths.values()) == {2} and not studies.skipped
    assert all(len(texts) == 1 and f"is {colour} and" in texts[0] for colour, _, texts in contents(studies))


def test_the_column_that_is_taken_is_named_and_two_can_be_joined():
    assert (
        "took 'findings' as the caption, and passed over 'impression', 'descr"
        in load("reports-several-columns").notes[0]
    )
    both = load("reports-several-columns", columns={"caption": ["findings", "impression"]})
    assert [len(sample.references[0].split()) for sample in samples(both)] == [13] * 3 and not both.notes


def test_a_test_list_of_bare_paths_and_an_export_with_two_lines():
    listed = load("datalist-test")
    assert sizes(listed) == [2, 1, 1] and not listed.splits["test"][0].references
    found = {sample.image: sample.references for sample in samples(load("label-studio-csv"))}
    assert found["kettle.png"] == ("a red kettle on a shelf", "one kettle") and sum(map(len, found.values())) == 4


@pytest.mark.parametrize(
    "case", "arrow-folder reports-several-columns reports-xml study-folders three-json-files two-tables".split()
)
def test_init_finds_what_the_written_settings_give(cli, tmp_path, case):
    outcome = cli("init", CASES / case, "--out", tmp_path / "f.toml")
    (client,) = load_federation(tmp_path / "f.toml").clients
    assert contents(load_dataset(client)) == contents(load(case))
    assert ("passed over" in outcome.err) == (case not in ("arrow-folder", "study-folders"))


def test_init_finds_a_table_that_holds_its_images(cli, tmp_path):
    assert cli("init", CASES / "tsv-base64", "--out", tmp_path / "f.toml").code == 0
    assert contents(load_dataset(load_federation(tmp_path / "f.toml").clients[0])) >= ANSWERS


@pytest.mark.parametrize("case", [case for case in RELEASED if RELEASED[case]["images"]])
def test_the_earlier_view_gives_release_0_2s_pixels_and_no_stale_key_is_used(case):
    dataset = load(case)
    for image, (key, levels) in RELEASED[case]["images"].items():
        if image in dataset.digests:
            then = read_frames(dataset.stored(image), Wanted(4, view=EARLIER_VIEW)).pictures
            now = dataset.open_frames(image, 4)
            assert near([np.asarray(f)[f.height // 4, f.width // 8 :: f.width // 4, 0] for f in then], levels, 3), image
            assert dataset.key(image) != key or [f.tobytes() for f in now] == [f.tobytes() for f in then]
    if case == "tiff-min-is-white":
        assert dataset.key("film8.tif") == dataset.digests["film8.tif"]


@pytest.mark.parametrize("case", ["nifti-ct", "tiff-float"])
def test_a_run_of_release_0_2_is_resumed_with_the_pixels_that_it_began_with(case):
    client, began = load_federation(CASES / case / "federation.toml").clients[0], RELEASED[case]["content_id"]
    assert load(case).content_id() != began == load_dataset(client, History(began)).content_id()


def frames_seen(model, picture, monkeypatch):
    seen, extract = [], model._backbone.extract
    with monkeypatch.context() as patch:
        patch.setattr(model._backbone, "extract", lambda frames: seen.extend(frames) or extract(frames))
        model.caption(picture)
    return seen


def test_a_model_sees_later_images_as_it_saw_its_own(tmp_path, monkeypatch, caplog):
    settings = TINY | {"rounds": 1, "clients.a.window": "abdomen"}
    monkeypatch.setenv("PATH", "")  # no Java
    fedaim.run(CASES / "nifti-ct/federation.toml", tmp_path, overrides=settings)
    new, old = fedaim.load_model(tmp_path / "clients/a"), fedaim.load_model(STORED / "format-1/run/clients/captioner")
    scan, gif = CASES / "nifti-ct/images/abdomen.nii.gz", CASES / "gif-animated/images/loop.gif"
    assert near(bands(frames_seen(new, scan, monkeypatch)[0], 8), [0, 0, 38, 102, 128, 153, 255, 255])
    assert near(bands(frames_seen(old, scan, monkeypatch)[0], 8), [0, 86, 124, 128, 130, 131, 145, 255])
    assert frames_seen(new, np.full((8, 8), 40, np.int16), monkeypatch)[0].getpixel((0, 0)) == (128, 128, 128)
    with Image.open(gif) as opened, caplog.at_level(logging.WARNING, "fedaim"):
        for picture in (gif, gif.read_bytes(), opened):
            caplog.clear()
            assert [frame.getpixel((0, 0)) for frame in frames_seen(new, picture, monkeypatch)] == [RED, GREEN, BLUE]
            assert len(frames_seen(old, picture, monkeypatch)) == 1
            assert caplog.text.count("Only the first frame") == 1
