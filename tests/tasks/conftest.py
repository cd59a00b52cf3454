import pytest

from tests.tasks.sites import write_films


@pytest.fixture(scope="session")
def hospitals(tmp_path_factory):
    folder = tmp_path_factory.mktemp("films")
    return [write_films(folder / name, first, 120) for name, first in (("a", 0), ("b", 200))]
