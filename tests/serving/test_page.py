"""The page as a person uses it."""

import base64
import json
from contextlib import closing
from types import SimpleNamespace

import pytest

import fedaim
from tests.pages.chromium import Chromium
from tests.serving.running import QUESTION, TOKEN, serving
from tests.support import STORED

pytestmark = pytest.mark.browser
DROP = """{{
  const dataTransfer = new DataTransfer();
  dataTransfer.items.add(new File([Uint8Array.from(atob("{}"), letter => letter.charCodeAt(0))], "scan.png"));
  document.querySelector("#drop").dispatchEvent(new DragEvent("drop", {{dataTransfer, bubbles: true}}));
}}"""
UNTIL = "new Promise((done, fail) => {{ setInterval(() => ({}) && done(), 20); setTimeout(fail, 60000) }})"
IS_ANSWERED = "!document.querySelector('#result').hidden || document.querySelector('.failed')"


@pytest.fixture(scope="module")
def browser(tmp_path_factory):
    with closing(Chromium(tmp_path_factory.mktemp("profile"))) as chromium:
        yield chromium


def visit(browser, address, shows):
    browser.open(SimpleNamespace(as_uri=lambda: address), 360)
    browser.value(UNTIL.format(f"document.body.innerText.includes({json.dumps(shows)})"))


def send(browser, content, **typed):
    browser.value(DROP.format(base64.b64encode(content).decode()))
    for name, text in typed.items():
        browser.value(f"document.getElementById('{name}').value = {json.dumps(text)}")
    browser.value("document.querySelector('button').click()")
    browser.value(UNTIL.format(IS_ANSWERED))
    return browser.value("document.body.innerText")


def test_a_person_drops_an_image_and_asks(browser, answerer, scenes, tmp_path):
    expected = answerer.answer(scenes[0], QUESTION)
    with serving(answerer, TOKEN) as address:
        visit(browser, address, "needs its token")
        seen = send(browser, scenes[0].read_bytes(), token=TOKEN, question=QUESTION)
        assert browser.value("document.querySelector('#text').innerText").endswith(expected.text)
        assert f"Confidence: {expected.confidence:.0%} (the chance" in seen and "not calibrated" not in seen
        assert browser.value("document.images[0].decode().then(() => document.images[0].naturalWidth)") > 0
        assert browser.value("document.documentElement.scrollWidth") == 360
        (tmp_path / "page.png").write_bytes(browser.screenshot())

        seen = send(browser, scenes[0].read_bytes(), question="<b>Who</b> won?")
        assert seen.index("<b>Who</b> won?") < seen.index("I cannot say: the question") < seen.index("My guess: ")
        seen = send(browser, b"no image")
        assert "is not a JPEG" in seen and "Confidence" not in seen


def test_a_stored_captioner_needs_no_question_and_says_that_it_is_not_calibrated(browser, scenes):
    model = fedaim.load_model(STORED / "a137ab0/finished/clients/a")
    with serving(model) as address:
        visit(browser, address, "not calibrated")
        seen = send(browser, scenes[0].read_bytes())
    assert model.caption(scenes[0]) in seen and "Question" not in seen and "Confidence" not in seen
