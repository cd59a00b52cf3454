"""The app that `fedaim flower-app` writes, on Flower's own programs and on a stand-in for them."""

import json
import runpy
import shutil
from functools import partial

import pytest
from flwr.app import Context, RecordDict

import fedaim
from benchmarks import stock_flower
from fedaim.data.demo import write_demo
from fedaim.transport.local_grid import LocalGrid
from tests.deployment.processes import wait_until
from tests.support import TINY, as_flags

SETTINGS = TINY | {"topology": "hfl", "rounds": 1, "model.average_stages": True}


@pytest.fixture(scope="module")
def file(tmp_path_factory):
    return write_demo(tmp_path_factory.mktemp("data"), dict.fromkeys("abc", "vqa"), scene_count=10)


@pytest.fixture
def app(cli, file, tmp_path):
    def write(**overrides):
        outcome = cli("flower-app", file, "--out", tmp_path / "app", *as_flags(SETTINGS | overrides))
        assert outcome.code == 0, outcome.err
        return tmp_path / "app"

    return write


def node_config(file, folder, name):
    return {"site": str(file.parent / name / "site.toml"), "name": name, "out": str(folder / name)}


def submit(app, run_config, node_configs):
    """As Flower does: a node's app is loaded anew for each message. Returns the replies."""
    replies = []

    def answer(config, message, context):
        context.node_config = config
        replies.append(runpy.run_path(app / "fedaim_app/__init__.py")["client"](message, context))
        return replies[-1]

    grid = LocalGrid({place: partial(answer, config) for place, config in enumerate(node_configs)})
    server = runpy.run_path(app / "fedaim_app/__init__.py")["server"]
    server(grid, Context(1, 1, {}, RecordDict(), run_config))
    return replies


def assert_ends_as_fedaim_run(cli, file, folder):
    expected = fedaim.run(file, folder / "local", overrides=SETTINGS)
    served = json.loads((folder / "server/metrics.json").read_text())["clients"]
    assert {name: own["test"] for name, own in served.items()} == expected
    counted = cli("audit", folder / "server", "--json").json["sites"]
    for name in "abc":
        model = f"clients/{name}/model.safetensors"
        assert (folder / name / model).read_bytes() == (folder / "local" / model).read_bytes()
        audit = cli("audit", folder / name, "--json").json["sites"][name]
        assert not audit["problems"] and (folder / name / "report.html").exists()
        assert counted[name]["counted_by_server"] == {"messages": audit["messages"], "bytes": audit["bytes"]}
        assert any(item["name"].startswith("Masked") and item["messages"] for item in audit["items"])


def test_sites_that_start_anew_for_each_message_end_as_fedaim_run(cli, app, file, tmp_path):
    submit(app(), {"out": str(tmp_path / "server")}, [node_config(file, tmp_path, name) for name in "cab"])
    assert_ends_as_fedaim_run(cli, file, tmp_path)


@pytest.mark.slow
def test_a_submitted_app_goes_on_from_an_earlier_one_and_a_site_keeps_its_record(app, file, tmp_path):
    first, second = tmp_path / "first", tmp_path / "second"
    submit(app(), {"out": str(first / "server")}, [node_config(file, first, name) for name in "abc"])
    nodes = [node_config(file, second, name) | {"from": str(first / name)} for name in "abc"]
    submit(app(), {"out": str(second / "server"), "from": str(first / "server")}, nodes)
    (earlier,) = json.loads((second / "a/metrics.json").read_text())["clients"]["a"]["earlier_runs"]
    assert earlier["updates"] == 1


def test_why_a_site_failed_stays_at_the_site(app, file, caplog, tmp_path):
    (broken := tmp_path / "site.toml").write_text('name = "c"\nimages = "secret-ward"\n')
    nodes = [node_config(file, tmp_path, "a"), node_config(file, tmp_path, "b"), {"site": str(broken)}, {}]
    written = app(**{"faults.wait": 0, "privacy.secure_aggregation": False})
    replies = submit(written, {"out": str(tmp_path / "server")}, nodes)
    assert [reply.error.reason for reply in replies if reply.has_error()] == ["failed; its own log says why"] * 2
    assert "secret-ward" in caplog.text and "names no site file" in caplog.text and "c was away" in caplog.text


@pytest.mark.parametrize(("names", "message"), [("aa", "both say that they are a"), ("a", "No node answered for b, c")])
def test_the_server_stops_if_the_nodes_are_not_the_sites(app, file, tmp_path, names, message):
    nodes = [node_config(file, tmp_path, name) for name in names]
    with pytest.raises(fedaim.FedaimError, match=message):
        submit(app(**{"faults.wait": 0}), {"out": str(tmp_path / "server")}, nodes)


def test_the_app_holds_no_data_path_and_overwrites_nothing_else(cli, app, file, tmp_path):
    assert not any(str(file.parent) in path.read_text() for path in app().rglob("*") if path.is_file())
    assert "Choose another --out" in cli("flower-app", file, "--out", file.parent, *as_flags(SETTINGS)).error


@pytest.mark.slow
def test_flwr_run_on_a_stock_superlink_and_three_supernodes(cli, app, file, processes, tmp_path):
    address, environment = f"127.0.0.1:{stock_flower.free_port()}", stock_flower.environment(tmp_path / "flwr")
    (tmp_path / "flwr").mkdir()
    connection = f'[superlink]\ndefault = "test"\n[superlink.test]\naddress = "{address}"\ninsecure = true\n'
    (tmp_path / "flwr/config.toml").write_text(connection)
    listen = "--host", "127.0.0.1", "--port"
    link = "flower-superlink", "--insecure", "--disable-runtime-dependency-installation", *listen, address.split(":")[1]
    processes.start("link", *link, env=environment)
    wait_until(partial(stock_flower.is_listening, address), processes.all_logs)
    for name in "abc":
        config = " ".join(f'{key}="{value}"' for key, value in node_config(file, tmp_path, name).items())
        node = "flower-supernode", "--insecure", "--superlink", address, *listen, stock_flower.free_port()
        processes.start(name, *node, "--node-config", config, env=stock_flower.environment(tmp_path / f"flwr-{name}"))
    processes.start("run", "flwr", "run", app(), "test", "-c", f'out="{tmp_path / "server"}"', env=environment)
    assert processes.exit_code("run") == 0, processes.all_logs()
    shutil.rmtree(tmp_path / "app")  # every party has only the bundle
    wait_until((tmp_path / "server/summary.html").exists, processes.all_logs, seconds=900)
    assert_ends_as_fedaim_run(cli, file, tmp_path)
