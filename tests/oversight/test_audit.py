import json
import shutil
from collections import Counter

import pytest

import fedaim
from fedaim.clients.audit import AuditLog
from fedaim.clients.privacy import epsilon
from fedaim.settings.schema import PrivacySettings
from fedaim.transport.local_grid import LocalGrid
from tests.federation.clinics import text_of
from tests.support import OPEN, as_flags

SETTINGS = {
    "shared": {"strategy.precision": "int8", "clients.a.share_decoder": True, "clients.b.share_decoder": True},
    "masked": {"privacy.secure_aggregation": True},
    "noised": {"privacy.clip": 0.1, "privacy.noise": 8},
}
DEPLOYED_OR_RARE = {"Blinded hashes of images", "Counts of images in common", "Empty replies", "Error codes"}
DEPLOYED_OR_RARE |= {"A request to start afresh", "Which site this is"}


def size_of(value):
    if isinstance(value, list):
        return sum(map(size_of, value))
    return len(value if isinstance(value, bytes) else str(value))


@pytest.mark.parametrize("name", SETTINGS)
def test_the_page_lists_what_the_kit_foretold_and_the_bytes_that_arrived(cli, clinics, monkeypatch, tmp_path, name):
    arrived, pull, overrides = Counter(), LocalGrid.pull_messages, {**OPEN, "rounds": 2, **SETTINGS[name]}

    def pull_and_measure(grid, ids):
        for reply in (replies := pull(grid, ids)):
            site = next(site for site, node in grid.nodes.items() if node == reply.metadata.src_node_id)
            arrived[site] += sum(len(a.data) for r in reply.content.array_records.values() for a in r.values())
            arrived[site] += sum(size_of(v) for r in reply.content.config_records.values() for v in r.values())
        return replies

    monkeypatch.setattr(LocalGrid, "pull_messages", pull_and_measure)
    fedaim.run(clinics, tmp_path / "run", overrides=overrides)
    assert cli("provision", clinics, "--address", "localhost", "--out", tmp_path, *as_flags(overrides)).code == 0
    found = cli("audit", tmp_path / "run", "--json", "--out", tmp_path / "page.html").json
    assert found["bytes"] == arrived.total() > 0
    for site, sent in found["sites"].items():
        assert sent["bytes"] == arrived[site] == sent["counted_by_server"]["bytes"]
        assert f"{arrived[site]:,}" in (tmp_path / "page.html").read_text()
        foretold = cli("audit", tmp_path / "sites" / site, "--json").json["sites"][site]
        left = {item["name"] for item in sent["items"] if item["messages"]}
        assert left - DEPLOYED_OR_RARE == {item["name"] for item in foretold["items"]} - DEPLOYED_OR_RARE
        assert any("decoder" in item for item in left) == (name == "shared" and site != "c")
        spent = epsilon(PrivacySettings(clip=0.1, noise=8), 2) if name == "noised" else None
        assert sent["epsilon"] == foretold["epsilon"] == spent

    curve = json.loads((tmp_path / "run/metrics.json").read_text())["clients"]["a"]["rounds"]
    losses = [values["numbers"]["loss"] for values in found["sites"]["a"]["values"] if values["round"]]
    assert losses == ([] if name == "noised" else [record["loss"] for record in curve])


@pytest.fixture
def run(finished_run, tmp_path):
    return shutil.copytree(finished_run, tmp_path / "run")


def test_an_edited_log_fails_the_command_and_marks_the_page(cli, run):
    assert cli("audit", run).code == 0 and "Do not sign" not in (run / "audit.html").read_text()
    log = run / "audit/site-b.jsonl"
    log.write_text(log.read_text().replace('"images": 24', '"images": 20'))
    assert "site-b: The chain breaks at line 2" in cli("audit", run).error
    assert "Do not sign" in (run / "audit.html").read_text()
    assert cli("audit", run, "--site", "site-a").code == 0

    shutil.rmtree(run / "audit")
    assert "the log does not list it" in cli("audit", run).error


def test_a_log_that_was_written_anew_fails_against_the_signed_seal(cli, run):
    signed = "--site", "site-a", "--signed", cli("audit", run, "--json").json["sites"]["site-a"]["seal"]
    AuditLog(log := run / "audit/site-a.jsonl").append({"type": "query.notice", "round": None})
    assert cli("audit", run, *signed).code == 0
    entries = [json.loads(line) for line in log.read_text().splitlines()]
    log.unlink(), log.with_suffix(".seal").unlink()
    for entry in entries[1:]:
        AuditLog(log).append({key: value for key, value in entry.items() if key != "previous"})
    assert cli("audit", run).code == 0 and "no longer holds what was signed" in cli("audit", run, *signed).error


def test_what_the_agreement_does_not_explain_is_counted_and_stays_text(cli, run):
    before = cli("audit", run, "--json").json["bytes"]
    entry = {"type": "train", "round": 3, "tensors": {"decoder.x": {"bytes": 9}}, "numbers": {"<script>": 1}}
    AuditLog(run / "audit/site-a.jsonl").append(entry)
    outcome = cli("audit", run, "--json", "--out", run / "page.html")
    assert "does not explain" in outcome.error and json.loads(outcome.out)["bytes"] == before + 9
    assert "&lt;script&gt;" in (run / "page.html").read_text()


@pytest.mark.parametrize("folder", ["finished", "half-finished", "half-self-critical", "deployed/a", "comparison"])
def test_a_released_log_is_added_up_whole(cli, released, folder):
    logs = (released / folder).glob("**/federated/audit/*" if folder == "comparison" else "audit/*")
    totals = {log.stem: sum(json.loads(line)["bytes"] for line in log.read_text().splitlines()) for log in logs}
    found = cli("audit", released / folder, "--json", "--out", released / "page.html").json
    assert {name: site["bytes"] for name, site in found["sites"].items()} == totals
    assert "would not show" in (released / "page.html").read_text()


def test_released_kits_and_servers_say_what_may_leave_and_other_folders_are_refused(cli, released):
    for folder in ("kits/server", "kits/sites/a", "secure-kits/sites/b", "deployed/server"):
        assert cli("audit", released / folder).code == 0
        page = (released / folder / "audit.html").read_text()
        assert ("concept predictor" in page) == (folder == "deployed/server")  # what a kit would send today
        assert (
            "aimNet" in page
            and "concept map" not in page.lower()
            and ("Masked changes" in page) == ("secure" in folder)
        )
    assert "holds no run" in cli("audit", released / "data").error
    assert "no site named" in cli("audit", released / "finished", "--site", "z").error
    assert "one site's log" in cli("audit", released / "finished", "--signed", "0").error


def test_the_page_names_other_readers_and_explains_its_words_and_its_total(cli, open_run, tmp_path):
    found = cli("audit", open_run, "--json", "--out", tmp_path / "page.html").json
    page = text_of(tmp_path / "page.html")
    assert "site-b can work out site-a's own changes" in page.partition("</section>")[0]
    assert all(f"<dt>{term}</dt>" in page for term in ("Concept", "CIDEr", "BLEU", "ROUGE-L", "accuracy"))
    assert "<dt>Concept map</dt>" in page and "predictor" not in page
    reported = json.loads((open_run / "metrics.json").read_text())["clients"]["site-a"]["bytes_sent"]
    assert f"The report's “Sent” is {reported:,} bytes" in page and reported < found["sites"]["site-a"]["bytes"]
