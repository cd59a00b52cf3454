import pytest

import fedaim


@pytest.fixture(scope="module")
def answerer(finished_run):
    return fedaim.load_model(finished_run / "clients/site-c")


@pytest.fixture(scope="module")
def scenes(federation):
    return sorted((federation.parent / "site-c/images").glob("*.png"))
