"""A later release, with one more setting and other defaults, meets what a137ab0 stored."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import fedaim
from fedaim import FedaimError
from fedaim.federation.protocol import fingerprint
from fedaim.launch.deploy.kits import open_kit
from fedaim.settings.file import load_federation
from tests.support import assert_goes_on_from_released

# Each is (file, text, its replacement).
LATER_RELEASE = [
    ("settings/member.py", "    share_decoder: bool = False\n",
     "    share_decoder: bool = False\n    share_all: Annotated[bool, Earlier(False)] = True\n"),
    ("settings/member.py", "from fedaim.settings.base import ", "from fedaim.settings.base import Earlier, "),
    ("settings/member.py", "if self.share_decoder or not", "if self.share_all or self.share_decoder or not"),
    ("settings/model.py", "learning_rate: float = Field(default=2e-3", "learning_rate: float = Field(default=9e-3"),
    ("settings/model.py", "mapping: bool = True", "mapping: bool = False"),
]  # fmt: skip
SCRIPT = """
import json, sys
from pathlib import Path
import fedaim
from fedaim.federation.parts import Parts
from fedaim.federation.protocol import fingerprint
from fedaim.launch.deploy.kits import open_kit
from fedaim.settings.file import load_federation

def shared(agreement):
    return sorted((part.name, sorted(part.trainers)) for part in Parts(agreement))

released = Path(sys.argv[1])
fedaim.run(released / "shared.toml", released / "half-finished")
kit = open_kit(released / "secure-kits/sites/a", for_server=False)
new = load_federation(released / "shared.toml", {"clients.*.share_decoder": False})
print(json.dumps({"kit": shared(kit.agreement), "fingerprint": fingerprint(kit.agreement), "new": shared(new)}))
"""


def test_a_new_default_that_shares_more_changes_no_old_run_or_kit(released, tmp_path):
    package = shutil.copytree(Path(fedaim.__file__).parent, tmp_path / "later/fedaim")
    for name, old, new in LATER_RELEASE:
        text = (package / name).read_text()
        assert text.count(old) == 1, old
        (package / name).write_text(text.replace(old, new))
    ended = subprocess.run([sys.executable, "-c", SCRIPT, released], cwd=package.parent, capture_output=True, text=True)
    assert ended.returncode == 0, ended.stderr
    found = json.loads(ended.stdout)

    assert "decoder" in dict(found["new"]) and "mapping" not in dict(found["new"])
    assert "decoder" not in dict(found["kit"]) and "mapping" in dict(found["kit"])
    assert found["fingerprint"] == fingerprint(open_kit(released / "secure-kits/sites/a", for_server=False).agreement)
    assert_goes_on_from_released(
        json.loads((released / "half-finished/metrics.json").read_text())["clients"], "half-finished"
    )
    sent = [json.loads(line)["tensors"] for line in (released / "half-finished/audit/d.jsonl").read_text().splitlines()]
    assert set().union(*sent) == set(next(tensors for tensors in sent if tensors))


@pytest.mark.parametrize(
    ("change", "complaint"),
    [
        (lambda kit: kit["agreement"]["privacy"].pop("secure_aggregation"), "'secure_aggregation' is missing"),
        (lambda kit: kit["agreement"]["privacy"].update(later=1), "If a newer fedaim wrote it"),
        (lambda kit: kit.update(format=99), "which a newer fedaim wrote"),
    ],
)
def test_no_default_fills_a_gap_in_a_kit(released, change, complaint):
    path = released / "secure-kits/sites/a/kit.json"
    change(kit := json.loads(path.read_text()))
    path.write_text(json.dumps(kit))
    with pytest.raises(FedaimError, match=complaint):
        open_kit(path.parent, for_server=False)


def test_a_setting_that_was_given_and_is_now_left_out_is_a_change(federation, finished_run):
    with pytest.raises(FedaimError, match="holds a different run"):
        fedaim.run(federation, finished_run)


@pytest.mark.parametrize(
    ("overrides", "warning"),
    [
        ({"strategy.proximal": 1}, 'strategy.proximal has no effect with the strategy "fedavg"'),
        ({"privacy.delta": 0.1}, "privacy.delta has no effect without privacy.noise"),
        ({"model.encoder_depth": 2}, "model.encoder_depth has no effect"),
        ({"strategy": "trimmed-mean"}, "trims no one"),
        ({"clients.site-c.share_decoder": True}, "share_decoder gains site-c nothing"),
        ({"strategy.name": "fedprox", "strategy.proximal": 1, "model.average_stages": True}, None),
        ({"strategy": "fedadam"}, "fedadam has no effect, as no weights are averaged"),
        ({"training.home_rounds": 2}, "training.home_rounds"),
    ],
)
def test_a_setting_with_no_effect_is_named(federation, caplog, overrides, warning):
    load_federation(federation, overrides)
    assert [warning in message for message in caplog.messages] == ([True] if warning else [])


def test_set_reaches_a_client_whose_name_has_dots(federation, tmp_path):
    text = federation.read_text().replace('name = "site-a"', 'name = "st"').replace('"site-b"', '"st.mary.org"')
    (tmp_path / "dots.toml").write_text(text)
    clients = load_federation(tmp_path / "dots.toml", {"clients.st.mary.org.limit": 7, "clients.st.limit": 5}).clients
    assert [client.limit for client in clients] == [5, 7, None]
