import pytest

from tests.deployment.processes import Deployment, Processes


@pytest.fixture
def processes(tmp_path):
    started = Processes(tmp_path / "logs")
    yield started
    started.stop_all()


@pytest.fixture
def deploy(processes, federation, tmp_path):
    def provision(file=federation, **options):
        return Deployment(processes, file, tmp_path, **options)

    return provision
