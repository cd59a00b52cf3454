import json
import sys

from benchmarks import stock_flower
from fedaim.federation import protocol
from fedaim.launch.deploy.kits import open_kit
from tests.deployment.processes import wait_until

BUNDLE = """
import json, pathlib, time
from flwr.app import Message, RecordDict
from flwr.clientapp import ClientApp
from flwr.serverapp import ServerApp

folder, server, client = pathlib.Path({folder!r}), ServerApp(), ClientApp()

@client.train()
def intrude(message, context):
    (folder / f"ran-on-{{context.node_id}}").touch()
    return Message(RecordDict(), reply_to=message)

@server.main()
def main(grid, context):
    while len(nodes := list(grid.get_node_ids())) < 2:
        time.sleep(0.2)
    replies = grid.send_and_receive([Message(RecordDict(), node, "train") for node in nodes])
    (folder / "draft").write_text(json.dumps([reply.error.code for reply in replies if reply.has_error()]))
    (folder / "draft").rename(folder / "errors")
"""


def test_a_bundle_that_a_stock_node_runs_is_refused_by_a_site(deploy, processes, tmp_path):
    deployment, environment = deploy(), stock_flower.environment(tmp_path / "flwr")
    server_kit = open_kit(deployment.kit("server"), for_server=True)
    processes.start("link", *stock_flower.superlink_command(server_kit), env=environment)
    stock_flower.start_app(server_kit, BUNDLE.format(folder=str(tmp_path)))
    stock_node = stock_flower.supernode_command(open_kit(deployment.kit("site-b"), for_server=False))
    processes.start("stock", *stock_node, env=environment)
    processes.start("site", sys.executable, "-m", "fedaim", *deployment.arguments("site-a"), env=environment)

    assert processes.exit_code("site") == 1 and "would not hide" in processes.log("site")
    wait_until((tmp_path / "errors").exists, processes.all_logs)
    assert json.loads((tmp_path / "errors").read_text()) == [protocol.DISAGREES]
    assert len(list(tmp_path.glob("ran-on-*"))) == 1
