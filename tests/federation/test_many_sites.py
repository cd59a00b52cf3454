"""One data set among eight sites, of which three train in each round."""

import json
import math
import subprocess
import sys
from collections import Counter
from pathlib import Path
from statistics import fmean

import numpy as np
import pytest
import tomli_w
from flwr.app import Message
from hypothesis import given
from hypothesis import strategies as st

import fedaim
from fedaim.data.demo import write_demo
from fedaim.federation.parts import Parts
from fedaim.federation.protocol import Reply
from fedaim.server.link import Request
from fedaim.server.sampling import Sampler
from fedaim.settings.schema import Agreement
from fedaim.transport import masked_sum
from fedaim.transport.grid_link import GridLink
from fedaim.transport.local_grid import LocalGrid
from fedaim.transport.masking import masking_mod, to_be_masked
from tests.support import TINY, as_flags, scores_and_models

BRIEF = TINY | {"rounds": 4, "training.steps": 1}


@pytest.fixture(scope="module")
def settings(tmp_path_factory):
    folder = write_demo(tmp_path_factory.mktemp("whole"), {"whole": "vqa"}, scene_count=30).parent
    files = {split: str(folder / f"whole/questions_{split}.csv") for split in ("train", "val", "test")}
    return {
        "topology": "hfl",
        "features": {"backbone": "pixels", "concepts": str(folder / "concepts.txt")},
        "partition": {"sites": 8, "by": "answer"},
        "strategy": {"fraction": 0.25},
        "clients": [{"name": "site", "task": "vqa", "images": str(folder / "whole/images"), **files}],
    }


@pytest.fixture(scope="module")
def run(settings, tmp_path_factory):
    out, rounds = tmp_path_factory.mktemp("run"), {}
    fedaim.run(settings, out, overrides=BRIEF, on_round=rounds.__setitem__)
    return out, rounds


@given(st.integers(1, 40), st.integers(0, 12), st.floats(0.01, 1), st.integers(0, 99))
def test_all_sites_get_turns_and_no_masked_sum_has_too_few(askers, writers, fraction, seed):
    clients = [{"name": f"s{i}", "task": "vqa" if i < askers else "captioning"} for i in range(askers + writers)]
    plan = {"topology": "ftl" if writers else "hfl", "model": {"average_stages": True}, "seed": seed}
    agreement = Agreement(**plan, strategy={"fraction": fraction}, clients=clients)
    parts, names = Parts(agreement), {client["name"] for client in clients}
    sampler = Sampler(agreement, parts)
    rounds = [sampler.chosen(number + 1, names) for number in range(sampler.rounds_for_all)]
    assert set().union(*rounds) == names and {len(chosen) for chosen in rounds} == {sampler.size}
    assert sampler.size <= math.ceil(fraction * len(names)) + 6
    assert all(len(chosen & part.trainers) >= 3 for chosen in rounds for part in parts if part.is_masked)


def test_the_next_in_line_stands_in_for_a_site_that_is_away():
    clients = [{"name": name, "task": "vqa"} for name in "abcdefghij"]
    agreement = Agreement(topology="hfl", strategy={"fraction": 0.4}, clients=clients)
    sampler = Sampler(agreement, Parts(agreement))
    away, *stay = sampler.chosen(1, set("abcdefghij"))
    chosen = sampler.chosen(1, set("abcdefghij") - {away})
    assert len(chosen) == 4 and chosen > set(stay) and away not in chosen


def test_only_the_sampled_sites_train_and_the_callback_hears_of_each_round(run):
    out, rounds = run
    assert [len(sites) for sites in rounds.values()] == [3] * 4  # not 2, as the sum is masked
    clients = json.loads((out / "metrics.json").read_text())["clients"]
    heard = {(number, site, own["loss"]) for number, sites in rounds.items() for site, own in sites.items()}
    assert heard == {(one["round"], site, one["loss"]) for site, own in clients.items() for one in own["rounds"]}
    assert all(own["rounds"] for own in clients.values())


def test_it_resumes_to_the_same_bits_and_prints_one_table(cli, settings, run, tmp_path):
    with pytest.raises(ZeroDivisionError):
        fedaim.run(settings, tmp_path / "run", overrides=BRIEF, on_round=lambda number, _: 1 / (number - 2))
    (file := tmp_path / "federation.toml").write_text(tomli_w.dumps(settings))
    outcome = cli("run", file, "--out", tmp_path / "run", *as_flags(BRIEF))
    assert scores_and_models(tmp_path / "run") == scores_and_models(run[0])
    assert "worst tenth" in outcome.out and "site-1" not in outcome.out
    assert outcome.err.count("too few for its scores") == 1 and "The like holds for 7 more sites" in outcome.err


def test_the_summary_comes_first_and_only_the_full_report_names_the_values(run):
    metrics = json.loads((run[0] / "metrics.json").read_text())
    scores = [own["test"]["accuracy"] for own in metrics["clients"].values()]
    spread = {"mean": fmean(scores), "worst_tenth": min(scores), "std": np.std(scores), "highest": max(scores)}
    assert metrics["summary"]["accuracy"] == pytest.approx(spread | {"sites": 8, "lowest": min(scores)})
    report, summary = ((run[0] / name).read_text() for name in ("report.html", "summary.html"))
    assert report.index("Over all sites") < report.index("Scores and traffic") < report.index("Who got what")
    assert 'class="key"' in report and "Who got what" in summary and 'class="value-' not in summary


def test_a_comparison_is_summed_up_and_a_site_without_a_turn_is_still_tested(settings, caplog, tmp_path):
    few = BRIEF | {"rounds": 1, "partition.sites": 2, "strategy.fraction": 0.5}
    clients = fedaim.compare(settings, tmp_path, overrides=few, seeds=1, quick=True)
    summary = json.loads((tmp_path / "compare.json").read_text())["summary"]["accuracy"]
    assert summary["gain"]["mean"] == pytest.approx(fmean(own["federated"] - own["alone"] for own in clients.values()))
    assert summary["alone"]["sites"] == 2 and "Some sites will never train" in caplog.text


def test_what_is_neither_a_file_nor_a_dictionary_is_refused(settings, tmp_path):
    with pytest.raises(fedaim.FedaimError, match="a file or a dictionary, not a list"):
        fedaim.run([settings], tmp_path)
    with pytest.raises(fedaim.FedaimError, match=r"The settings: unknown key 'round'\. Did you mean 'rounds'"):
        fedaim.run({**settings, "round": 1}, tmp_path)


def test_a_sum_is_exact_when_each_site_masks_with_only_some_others(monkeypatch):
    monkeypatch.setattr(masked_sum, "MAX_HOLDERS", 5)
    values, partners = {f"s{i}": np.float32([i / 16, -0.5]) for i in range(8)}, Counter()

    def site_with(name):
        def answer(message, context):
            content = to_be_masked(Reply({"w": values[name]}), message.content["config"])
            return Message(content, reply_to=message)

        def app(message, context):
            partners[name] += sum(len(record.get("srcs", ())) for record in message.content.config_records.values())
            return masking_mod(message, context, answer)

        return app

    grid = LocalGrid({name: site_with(name) for name in values})
    link = GridLink(grid, grid.nodes, Agreement(topology="hfl", clients=[{"name": n, "task": "vqa"} for n in values]))
    requests = {name: Request(config={"size": 2, "slots": [0], "shares": [1.0]}) for name in values}
    total, _ = link.masked_sum(requests, lambda sites: None)
    assert total == pytest.approx(sum(values.values()), abs=1e-6) and set(partners.values()) == {4}


@pytest.mark.slow
def test_the_example_notebook_runs_to_its_plot(monkeypatch, tmp_path):
    cells = json.loads((Path(__file__).parents[2] / "examples/strategies.ipynb").read_text())["cells"]
    code = "\n".join("".join(cell["source"]) for cell in cells if cell["cell_type"] == "code")
    check = "first, second = (list(line.get_ydata()) for line in axes.lines)\nassert first and first != second"
    monkeypatch.setenv("MPLBACKEND", "agg")
    monkeypatch.setenv("PYTHONPATH", str(Path(fedaim.__file__).parents[1]))
    subprocess.run([sys.executable, "-c", f"{code}\n{check}"], cwd=tmp_path, check=True)
