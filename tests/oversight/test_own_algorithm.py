"""An algorithm from outside the package: signSGD with a majority vote (Bernstein et al., ICLR 2019)."""

import numpy as np
import pytest

import fedaim
from fedaim import algorithms
from tests.support import TINY, server_weights

STEP = 0.01
SETTINGS = TINY | {"rounds": 1, "model.average_stages": True, "strategy.algorithm": "vote"}


class MajorityVote(algorithms.Algorithm):
    def contribution(self, local):
        return {name: np.where(a > local.received[name], 1, -1).astype("f4") for name, a in local.trained.items()}

    def step(self, weights, mean, memory):
        self.seen.append((self.part, weights, mean))
        return {name: array + STEP * np.sign(mean[name]) for name, array in weights.items()}


def test_it_runs_masked_and_audited(cli, clinics, monkeypatch, tmp_path):
    monkeypatch.setattr(algorithms, "ALGORITHMS", dict(algorithms.ALGORITHMS))
    monkeypatch.setattr(MajorityVote, "seen", [], raising=False)
    algorithms.register("vote", MajorityVote)
    fedaim.run(clinics, tmp_path, overrides=SETTINGS)

    final = server_weights(tmp_path)
    assert {part.name for part, _, _ in MajorityVote.seen} == {"aimNet", "mapping"}
    for part, start, mean in MajorityVote.seen:
        for name, array in start.items():
            # Three sites of one size, each with a vote of -1 or 1.
            assert np.isin(np.round(3 * mean[name], 3), [-3, -1, 1, 3]).all()
            assert np.allclose(final[f"{part.group}/{name}"] - array, STEP * np.sign(mean[name]), atol=1e-6)

    assert "aimnet." not in (tmp_path / "audit/a.jsonl").read_text()  # no tensor left under its own name
    for site in cli("audit", tmp_path, "--json").json["sites"].values():
        (masked,) = (item for item in site["items"] if item["name"].startswith("Masked") and "aimNet" in item["name"])
        assert masked["messages"] == 1 and site["bytes"] == site["counted_by_server"]["bytes"]


@pytest.mark.parametrize("name", ["vote", "os:system", "summed-gradients"])
def test_only_a_registered_one_can_be_named(clinics, tmp_path, name):
    with pytest.raises(fedaim.FedaimError, match=rf"strategy\.algorithm: .*{name}"):
        fedaim.run(clinics, tmp_path, overrides=SETTINGS | {"strategy.algorithm": name})
