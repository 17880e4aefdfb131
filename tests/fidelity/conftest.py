import pytest

from tests.support.oracle import Oracle
from tests.support.server import server_factory


@pytest.fixture(scope="session")
def oracle():
    oracle = Oracle()
    yield oracle
    oracle.close()


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with server_factory(tmp_path_factory) as start:
        yield start(STRATA_NOTEBOOK_WARM_POOL_SIZE=1)
