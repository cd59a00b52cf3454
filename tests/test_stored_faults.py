"""Stored files that do not fit, or were saved by another editor."""

import json
import shutil

import pytest

from fedaim.federation.protocol import fingerprint, terms
from fedaim.launch.deploy.consent import on_servers_terms
from fedaim.launch.deploy.kits import about_this_party, open_kit
from fedaim.settings.file import load_agreement
from fedaim.storage.run_folder import RunFolder
from tests.support import STORED


def test_a_kept_default_that_does_not_fit_the_file_gives_one_message(cli, released):
    head, site, _ = (released / "plain.toml").read_text().replace('"ftl"', '"hfl"').split("[[clients]]")
    others = [site.replace('name = "a"', f'name = "{name}"\ndecoder = "subword"') for name in "bc"]
    first = site + "[privacy]\nsecure_aggregation = true\n"
    tables = (f"[[clients]]\nshare_decoder = true{one}" for one in (first, *others))
    (released / "new.toml").write_text(head + "".join(tables))
    assert (
        "which the file leaves out"
        in cli("run", released / "new.toml", "--from", released / "finished", "--out", released / "new").error
    )


@pytest.mark.parametrize("command", ["status", "audit", "export"])
def test_a_result_that_lacks_a_key_gives_one_message(cli, released, command):
    path = released / "finished/state/d.json"
    path.write_text(json.dumps({key: value for key, value in json.loads(path.read_text()).items() if key != "decoder"}))
    place = [released / "finished/clients/d", "--out", released / "out"] if command == "export" else [path.parents[1]]
    assert "d.json: is damaged (decoder" in cli(command, *place).error


@pytest.mark.parametrize("mark", [b"", b"\xef\xbb\xbf"])
def test_line_ends_of_a_kits_concepts_do_not_count_and_its_words_do(tmp_path, mark):
    server = about_this_party(open_kit(STORED / "0.2/kits/sites/a", for_server=False))
    folder = shutil.copytree(STORED / "0.2/kits/sites/a", tmp_path / "kit")
    kit, words = open_kit(folder, for_server=False), (folder / "concepts.txt").read_bytes()
    (folder / "concepts.txt").write_bytes(mark + words.replace(b"\n", b"\r\n"))
    assert b"\n" in words and on_servers_terms(kit, server) is kit
    (folder / "concepts.txt").write_bytes(words + b"\nzebra")
    assert fingerprint(kit.agreement) != server["agreement"]


@pytest.mark.parametrize("end", [b"\r\n", b"\n"])
def test_a_run_that_0_2_began_with_windows_line_ends_is_still_the_same_run(tmp_path, end):
    folder = STORED / "0.2-histories"
    (tmp_path / "concepts.txt").write_bytes(b"red" + end + b"black" + end)
    agreement = load_agreement(folder / "federation.toml", {"features.concepts": str(tmp_path / "concepts.txt")})
    assert (
        RunFolder(folder / "r3").description()["settings"]["features"]["concepts"]
        == terms(agreement)["features"]["concepts"]
    )
