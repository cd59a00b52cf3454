"""The pages as a reader gets them: on a phone, on a desk and on paper. Each is kept as a picture in pytest's folder."""

import json
import shutil
from contextlib import closing
from dataclasses import replace

import pytest

import fedaim
from fedaim.data.demo import write_demo
from fedaim.eval.comparison import Comparison
from fedaim.eval.report import write_page
from fedaim.eval.results import ClientResult, RoundRecord
from fedaim.oversight.audit import audit
from fedaim.oversight.audit_page import audit_page
from fedaim.settings.file import load_agreement
from fedaim.storage.run_folder import RunFolder
from tests.pages.chromium import Chromium, sheets_of
from tests.support import TINY

pytestmark = pytest.mark.browser
PHONE, DESK = 360, 1280
SITES = ["university-hospital-of-the-northern-lakes", *(f"clinic-{number}" for number in range(2, 21))]
PRIVATE = {"privacy.secure_aggregation": True, "privacy.clip": 1, "privacy.noise": 5}
ODD_NAME = 'Zürich\'s "trial" <b>&amp; \\ 2'
# By page, what a reader must find on it.
SAID = {
    "private/report": ["with noise added", "Masked, so that", "epsilon = ", "has no interval: its test split has only"],
    "private/summary": ["with noise added", "Masked, so that", "epsilon = ", "The total in fedaim audit is larger"],
    "private/audit": ["Epsilon", "Masking Masked, so that", "this chain is intact"],
    "broken/audit": ["Do not sign yet", "The chain breaks at line"],
    "twenty/report": ["20 sites trained", *SITES[1:]],
    "twenty/audit": ["20 sites sent", *SITES[1:]],
    "three/report": [
        "Joining paid off for a, harmed b and made no clear difference to c",
        "✗ Wrong",
        "The ring marks round 2, with 43.8. The 55.0 above is on other images",
    ],
    "three/summary": ["a gained", "b lost", "c unclear", "all their images and texts were trained on together"],
    "many/summary": [
        "Joining paid off for 6 of 20 sites, harmed 6 of 20 sites",
        "No verdict for clinic-19: its test split has 40 images from only 2 groups",
        "clinic-20 kept the model that it trained alone",
    ],
}
OVERFLOWING = """[...document.querySelectorAll("body *")].filter(element => {
    const box = element.getBoundingClientRect(), frame = element.closest("section") ?? document.documentElement;
    const edges = frame.getBoundingClientRect();
    return box.width && !element.closest(".scroll *") && (box.left < edges.left - 1 || box.right > edges.right + 1);
}).map(element => element.outerHTML.slice(0, 80))"""
LABEL_SIZES = """[...document.querySelectorAll("svg text")].map(
    label => parseFloat(getComputedStyle(label).fontSize) * Math.min(label.getScreenCTM().a, label.getScreenCTM().d))"""


def run(folder, out, sites, **settings):
    file, settings = write_demo(folder, dict.fromkeys(sites, "vqa"), scene_count=20), {**TINY, **settings}
    fedaim.run(file, out, overrides=settings | {"topology": "hfl"})
    return load_agreement(file, settings | {"topology": "hfl"})


def scored(result, right):
    """The first `right` of 40 test images are answered rightly. So is one of two examples."""
    first, second = result.examples[:2]
    examples = [first.model_copy(update={"prediction": "a walrus"})]
    examples += [second.model_copy(update={"prediction": second.references[0]})]
    rounds = [RoundRecord(round=n, loss=3 / n, val=val, sent=10**6) for n, val in enumerate([20, 43.8, 40], 1)]
    changed = {"test": {"accuracy": 2.5 * right}, "by_image": [(100 * (i < right), 1) for i in range(40)]}
    return result.model_copy(update=changed | {"examples": examples, "rounds": rounds, "best_round": 2})


def write_comparison(source, out, agreement):
    """The sites gain, lose and see no difference, in turn. A 19th has two patients, and a 20th kept its own model."""
    folder, results, comparisons = RunFolder(out), [], []
    for place, member in enumerate(agreement.clients):
        real = ClientResult.load(RunFolder(source).result(member.name))
        odd = {18: {"groups": [0, 1] * 20}, 19: {"kept_alone": True}}.get(place, {})
        results.append(scored(real, [22, 4, 13][place % 3]).model_copy(update=odd))
        arms = {"alone": [scored(real, 12)], "federated": results[-1:], "pooled": [scored(real, 30)]}
        elsewhere = {other.name: (7.0 * place + 13 * i) % 100 for i, other in enumerate(agreement.clients)}
        comparisons.append(replace(Comparison.of(arms), on_test_sets={"alone": elsewhere, "federated": elsewhere}))
    with folder.claim({"kind": "comparison"}):
        shutil.copytree(source, out / "runs/seed-0/federated")
        write_page(folder, agreement, results, [], comparisons)


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    top = tmp_path_factory.mktemp("pages")
    found = {name: top / name for name in ("private", "broken", "twenty", "many")} | {"three": top / ODD_NAME}
    three = run(top / "data-3", found["private"], "abc", **PRIVATE)
    twenty = run(top / "data-20", found["twenty"], SITES, rounds=1)
    write_comparison(found["private"], found["three"], three)
    write_comparison(found["twenty"], found["many"], twenty)
    log = shutil.copytree(found["private"], found["broken"]) / "audit/a.jsonl"
    first, _, *rest = log.read_text().splitlines(keepends=True)
    log.write_text("".join([first, *rest]))
    for name in ("private", "broken", "twenty"):
        (found[name] / "audit.html").write_text(audit_page(audit(found[name])), encoding="utf-8")
    return found


@pytest.fixture(scope="module")
def browser(tmp_path_factory):
    with closing(Chromium(tmp_path_factory.mktemp("profile"))) as chromium:
        yield chromium


@pytest.fixture(params=SAID)
def page(request, folders):
    """Its file, what it must say, and the heading that names its run."""
    folder, _, name = request.param.partition("/")
    log = next(folders[folder].rglob("audit/*.jsonl")).read_text()
    heading = f"Run “{folders[folder].name}”, begun on {json.loads(log.splitlines()[0])['time'][:10]}"
    return folders[folder] / f"{name}.html", SAID[request.param], heading


@pytest.mark.parametrize("width", [PHONE, DESK])
def test_a_page_says_what_is_so_and_fits_the_screen(browser, page, width):
    path, said, heading = page
    browser.open(path, width)
    path.with_suffix(f".{width}.png").write_bytes(browser.screenshot())
    browser.value("document.querySelectorAll('details').forEach(folded => folded.open = true)")
    text = " ".join(browser.value("document.body.innerText").split())
    assert [words for words in [heading, *said] if words not in text] == []
    assert "left a site." not in text  # all these ran on one machine
    assert browser.value("document.documentElement.scrollWidth") <= width and browser.value(OVERFLOWING) == []
    labels, pictures = browser.value(LABEL_SIZES), browser.value("[...document.images].map(i => i.naturalWidth)")
    assert bool(labels) == bool(pictures) == (path.stem == "report")
    assert min(labels, default=12) >= 11 and all(pictures)


def test_each_printed_sheet_has_the_running_title_and_nothing_stays_folded(browser, page):
    path, said, heading = page
    browser.open(path, DESK)
    path.with_suffix(".pdf").write_bytes(pdf := browser.printed())
    sheets, title = sheets_of(pdf), browser.value("document.title")
    assert sheets and said[0] in " ".join(sheets)
    for number, sheet in enumerate(sheets, 1):
        assert sheet.startswith(f"{title}. {heading}") and sheet.replace(" ", "").endswith(f"{number}/{len(sheets)}")
    if path.stem == "report":
        assert " ".join(sheets).count("Validation accuracy, by round") == browser.value(
            "document.querySelectorAll('.site').length"
        )


def test_only_wrong_answers_are_marked_and_a_gain_and_a_loss_differ_in_colour(browser, folders):
    browser.open(folders["three"] / "report.html", DESK)
    examples = browser.value("""[...document.querySelectorAll(".examples figure")].map(figure => [
        [...figure.querySelectorAll("li")].some(answer => answer.innerText == figure.querySelector("p b").innerText),
        figure.innerText.includes("✗")])""")
    assert {tuple(example) for example in examples} == {(True, False), (False, True)}
    colours = browser.value("[...document.querySelectorAll('td.verdict')].map(cell => getComputedStyle(cell).color)")
    assert len(set(colours)) == 3
