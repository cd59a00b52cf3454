"""CoreNLP's jars are 400 MB, so these tests stop short of a real score."""

import http.server
import os
import subprocess
import threading
import zipfile
from functools import partial
from pathlib import Path
from shutil import which

import pycocoevalcap.spice
import pytest

from fedaim.eval import spice
from fedaim.eval.captions import score_captions, usual_metrics

CAPTIONS = [["a dog runs"], ["a cat sleeps"]], ["a dog", "a cat"]


@pytest.fixture
def archive(tmp_path, monkeypatch):
    monkeypatch.setenv("FEDAIM_CACHE", str(tmp_path / "cache"))
    monkeypatch.delenv("FEDAIM_CORENLP", raising=False)
    zipfile.ZipFile(tmp_path / "empty.jar", "w").close()
    with zipfile.ZipFile(tmp_path / "corenlp.zip", "w") as file:
        for name in (*spice.JARS, "../other.jar"):
            file.writestr(f"stanford-corenlp-full/{name}", (tmp_path / "empty.jar").read_bytes())
    return tmp_path / "corenlp.zip"


def test_spice_is_off_until_its_jars_are_fetched(cli, archive):
    assert "SPICE" not in usual_metrics()
    assert "fetch-spice" in score_captions(*CAPTIONS, ["SPICE"], exact=False).notes[0]
    handler = partial(http.server.SimpleHTTPRequestHandler, directory=archive.parent)
    with http.server.HTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever).start()
        missing, found = (
            cli("fetch-spice", "--from", f"http://127.0.0.1:{server.server_port}/{name}")
            for name in ("x", archive.name)
        )
        server.shutdown()
    assert "404" in missing.error and found.code == 0
    assert "SPICE" in usual_metrics() and {path.name for path in spice.jars_folder().iterdir()} == set(spice.JARS)
    assert "does not hold" in cli("fetch-spice", "--from", archive.with_name("empty.jar")).error
    assert "FEDAIM_CORENLP" in cli("fetch-spice", "--from", archive.parent).error


def test_when_the_real_program_fails_its_cause_is_shown_and_other_scores_stay(archive):
    spice.fetch_jars(str(archive))
    scores = score_captions(*CAPTIONS, ["BLEU-1", "SPICE"], exact=False)
    assert list(scores.values) == ["BLEU-1"]
    assert "SPICE is missing" in scores.notes[0] and "edu/stanford/nlp" in scores.notes[0]


@pytest.mark.skipif(not which("javac"), reason="needs a JDK")
def test_the_real_programs_summary_is_read(tmp_path):
    (tmp_path / "Show.java").write_text("""
        import edu.anu.spice.*;
        public class Show { public static void main(String[] none) throws Exception {
            java.net.URL words = Show.class.getResource("/synonym/english.exceptions");
            String stem = words.toString().replace("exceptions", "");
            var synonyms = new edu.cmu.meteor.aligner.SynonymDictionary(
                words, new java.net.URL(stem + "synsets"), new java.net.URL(stem + "relations"));
            SceneGraph said = new SceneGraph(synonyms), truth = new SceneGraph(synonyms);
            said.addObject("dog"); truth.addObject("dog"); truth.addObject("grass");
            SpiceStats stats = new SpiceStats(new java.util.HashMap<>(), false);
            stats.score(0, said, truth, false);
            System.out.println(stats);
        }}""")
    home = Path(pycocoevalcap.spice.__path__[0])  # the tokenizer's older CoreNLP has the few classes that this needs
    jars = os.pathsep.join(map(str, [home / "spice-1.0.jar", *home.parent.glob("tokenizer/*.jar")]))
    assert (
        spice.read_summary(subprocess.check_output(["java", "-cp", jars, tmp_path / "Show.java"], text=True)) == 0.667
    )
