import pytest

from fedaim.data.samples import Sample
from fedaim.data.word_lists import read_concepts
from fedaim.models.vocabulary import ConceptIndex
from fedaim.settings.member import Member
from fedaim.settings.model import FeatureSettings
from tests.models.tiny import untrained


@pytest.mark.parametrize(
    "text",
    [
        "Pleural  effusion\nlung # the organ\nx-ray\n",
        "\ufeffpleural effusion\r\n\r\nlung\r\nx-ray",
        '"pleural effusion", "lung";x-ray, lung',
    ],
)
def test_a_phrase_stays_whole(tmp_path, text):
    (path := tmp_path / "concepts.txt").write_bytes(text.encode())
    assert read_concepts(path) == ["pleural effusion", "lung", "x-ray"]
    assert read_concepts(path, phrases=False) == ["pleural", "effusion", "lung", "x-ray"]


@pytest.mark.parametrize("text", ["red green blue", "one two three four five six seven\ncat dog"])
def test_words_that_run_together_are_read_one_by_one_with_a_warning(tmp_path, caplog, text):
    (path := tmp_path / "concepts.txt").write_text(text)
    assert read_concepts(path) == text.split() and "is read as single words" in caplog.text


def test_a_text_has_the_longest_phrase_that_fits():
    index = ConceptIndex(["tennis court", "court", "tennis", "tennis court fence"])
    assert index.find_all("Two Tennis Courts, a court, a tennis court fence, and tennis") == [0, 1, 3, 2]


@pytest.mark.parametrize(
    ("name", "answer"), [("medicine", "left pleural effusion"), ("remote-sensing", "storage tanks by a runway")]
)
def test_a_site_is_told_which_list_would_fit_its_texts(tmp_path, name, answer):
    def notes(text):
        return untrained(tmp_path, Member(name="a", task="vqa"), [Sample(0, "0.png", (text,), "what?")], 1).model.notes

    (note,) = notes(answer)
    assert "only 0% of their main words" in note and f'features.concepts = "{name}" it would be 100%' in note
    assert notes("a red dog") == notes("yes") == ()
    assert ConceptIndex(read_concepts(FeatureSettings(concepts=name).concepts)).find_all(answer)
