"""One server for these tests, whose notebooks run in its own Python."""

import pytest

from tests.support.server import server_factory


@pytest.fixture(scope="session")
def server(tmp_path_factory):
    with server_factory(tmp_path_factory) as start:
        yield start(STRATA_NOTEBOOK_WARM_POOL_SIZE=1, STRATA_NOTEBOOK_CELL_LOCK_SECONDS=0)


@pytest.fixture
def notebook(server):
    opened = []

    def open_notebook(cells, **config):
        opened.append(server.open(server.write(cells, **config)))
        return opened[-1]

    yield open_notebook
    for each in opened:
        each.disconnect()
        server.request("POST", "/delete-by-path", {"path": str(each.path)})
