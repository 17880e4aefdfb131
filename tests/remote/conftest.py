import pytest

from tests.support.server import server_factory
from tests.support.workers import TOKEN, TOKEN_ENV, Executor, Gateway


@pytest.fixture(scope="session")
def executor(tmp_path_factory):
    with Executor(
        tmp_path_factory.mktemp("executor"), SIGN="there", ITS_API_KEY="dummy-key"
    ) as started:
        yield started


@pytest.fixture(scope="session")
def gateway(tmp_path_factory):
    with Gateway(tmp_path_factory.mktemp("gateway"), SIGN="there") as started:
        yield started


@pytest.fixture(params=["executor", "gateway"])
def machine(request):
    return request.getfixturevalue(request.param)


@pytest.fixture(scope="session")
def server(tmp_path_factory):
    with server_factory(tmp_path_factory) as start:
        yield start(SIGN="here", **{TOKEN_ENV: TOKEN})


@pytest.fixture
def open_notebook(server):
    """Opens a notebook whose cells run on the first of `workers`, unless `worker` says not."""
    opened = []

    def open_one(cells, *workers, **config):
        config = {"worker": workers[0]["name"], "workers": list(workers)} | config
        opened.append(server.open(server.write(cells, **config)))
        return opened[-1]

    yield open_one
    for notebook in opened:
        notebook.disconnect()
        if notebook.is_open():
            notebook.close()
