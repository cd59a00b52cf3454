"""What our two Grids have in common."""

from flwr.app import Context, Message, RecordDict
from flwr.common.constant import SUPERLINK_NODE_ID
from flwr.serverapp import ServerApp
from flwr.supercore.run import Run
from flwr.supercore.task_identity import TaskIdentity

from fedaim.server.polling_grid import PollingGrid


def name_message(message: Message, message_id: str) -> str:
    message.metadata.__dict__["_message_id"] = message_id
    return message_id


class BaseGrid(PollingGrid):
    def serve(self, app: ServerApp) -> None:
        app(self, Context(self.run.run_id, SUPERLINK_NODE_ID, {}, RecordDict(), {}))

    def set_run(self, run: Run) -> None:
        self._run = run
        # Flower stamps each new message with these.
        TaskIdentity.task_id, TaskIdentity.run_id = run.primary_task_id or 1, run.run_id
        TaskIdentity.node_id = SUPERLINK_NODE_ID

    @property
    def run(self) -> Run:
        return self._run
