"""What counts as the same answer or word, beyond plain English."""

import shutil

import pytest
from hypothesis import given
from hypothesis import strategies as st

from fedaim.eval.captions import score_captions
from fedaim.eval.java import ptb_tokenize
from fedaim.eval.vqa import accuracy, normalise

needs_java = pytest.mark.skipif(not shutil.which("java"), reason="Java is not installed")
# The answers on a line all differ. Those between two bars are spellings of one.
ANSWERS = """
    ER+ ~ er+ ~ ER + ~ ER(+) ~ ＥＲ＋ | ER- ~ er-. ~ ER− ~ ER (-) | ER | ER++
    ER- PR+ ~ ER-, PR+ ~ ER-/PR+ | ER+ PR- | ER PR+ | ER- PR-
    -5 ~ -5. ~ −5 ~ －５ | 5 ~ five ~ ５ ~ ٥ | +5 | ±5 | -.5 | .5
    <5 mm ~ < 5 mm. | >5 mm | 5 mm ~ 5-mm | <=5 mm ~ ≤5 mm | =5 mm
    3+4 ~ 3 + 4 | 3-4 ~ 3–4 ~ 3 - 4 | 3/4 | 3:4 | 3,4 | 34 | 3 4 | 3.4 | 4+3
    1,500 ~ 1500 | 1,5 | 15 | 0,150 | 0150 | 1,00,000 ~ 100,000
    A+ ~ a+ | A- | A ~ a. | + | - | O+ | B
    是 ~ 是。 ~ 「是」！ | 左边,右边 ~ 左边，右边 ~ 左边、右边 | نعم ~ نعم؟ | हाँ ~ हाँ। | sí ~ ¡Sí!
    x-ray ~ an X ray ~ “x–ray” | left - right ~ left/right | don't ~ don’t | 10² | 102
"""


@pytest.mark.parametrize("line", ANSWERS.strip().splitlines())
def test_signs_tell_answers_apart_and_spelling_does_not(line):
    spelled = [(kind, text) for kind, answer in enumerate(line.split(" | ")) for text in answer.split(" ~ ")]
    assert [(a, b) for one, a in spelled for other, b in spelled if accuracy([a], b) != (one == other)] == []


WORD = st.sampled_from("the red Two x-ray left/right (dog) cat's T2-weighted covid-19 yes, no. 1,000 big?".split())
PHRASE = st.lists(WORD, min_size=1, max_size=3).map(" ".join)


@given(PHRASE)
def test_ordinary_english_matches_as_by_the_official_rule(answer):
    if normalise(answer) and (answer == "1,000" or "1,000" not in answer):
        assert accuracy([answer], normalise(answer)) == 1


def test_the_official_rule_stays_as_published():
    assert accuracy(["ER+"] * 9 + ["x"], "ER-") == 1 and accuracy(["是"] * 9 + ["x"], "是。") == 0


@needs_java
def test_the_tokenizer_loses_no_letter_or_sign_of_any_script_and_treats_english_as_published():
    words = "ಕಾಲು កា ଓଡ଼ିଆ සිංහල ශ්‍රී မြန်မာ བོད മലയാളം ൻ हिंदी ꭰꮝ ꆈꌠ 𠮷 𞤀𞤣 ẹ̀kọ́ می‌خواهم".lower()
    english = "A café’s “α-helix” (5 µm) — ½ off… 😀❤️ for £5."
    assert ptb_tokenize([words, english]) == [words, "a café 's α-helix -lrb- 5 µm -rrb- 1/2 off ❤ for # 5"]


@pytest.mark.parametrize("exact", [pytest.param(True, marks=needs_java), False])
def test_captions_differ_by_their_vowel_signs_and_not_by_their_punctuation(exact):
    same = {"架子上有红色水壶": "架子上，有「红色」水壶。", "3 個 x": "３個・ｘ！", "लाल केतली": "लाल केतली।"}
    other = {"កា តា មា": "កី តី មី", "ಕಾಲು ಮನೆ": "ಕೀಲು ಮೀನು", "ကာ မာ": "ကီ မီ", "ཀི་མི": "ཀུ་མུ"}
    pairs = same | other
    found = score_captions([[text] for text in pairs], list(pairs.values()), ["CIDEr"], exact).each
    itself = score_captions([[text] for text in pairs], list(pairs), ["CIDEr"], exact).each
    assert found == pytest.approx(itself[: len(same)] + [0] * len(other)) and min(itself) >= 500
