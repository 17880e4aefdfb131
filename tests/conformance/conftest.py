"""Fixtures for the black-box protocol tests, which tests/support/server.py explains."""

import contextlib
import getpass

import httpx
import pytest

from tests.support.server import LISTED_ORIGIN, PROXY_TOKEN, Server, server_factory


@pytest.fixture(scope="session")
def server(tmp_path_factory):
    """The shared personal server. Its soft locks outlast any test."""
    server = Server(
        tmp_path_factory.mktemp("personal"),
        STRATA_CORS_ALLOW_ORIGINS=f'["{LISTED_ORIGIN}"]',
        STRATA_NOTEBOOK_CELL_LOCK_SECONDS=600,
        STRATA_NOTEBOOK_WARM_POOL_SIZE=1,
        STRATA_PERSONAL_MODE_USER_HEADER="X-Test-User",
        SERVER_SIDE_TOKEN="from-the-server",
    ).start()
    try:
        # Hand-written notebooks borrow the project files this server gives a new notebook.
        seed = server.create("template")
        files = [seed.path / "pyproject.toml", seed.path / "uv.lock"]
        server.template = {file.name: file.read_text() for file in files if file.exists()}
        seed.close()
        yield server
    finally:
        server.stop()


@pytest.fixture
def start_server(server, tmp_path_factory):
    """Start a further server with the given environment variables, for one test."""
    with server_factory(tmp_path_factory, server.template) as start:
        yield start


@pytest.fixture(scope="module")
def start_module_server(server, tmp_path_factory):
    with server_factory(tmp_path_factory, server.template) as start:
        yield start


@pytest.fixture(scope="module")
def service(start_module_server):
    """A multi-tenant server behind a trusted proxy."""
    return start_module_server(
        STRATA_DEPLOYMENT_MODE="service",
        STRATA_AUTH_MODE="trusted_proxy",
        STRATA_PROXY_TOKEN=PROXY_TOKEN,
        STRATA_MULTI_TENANT_ENABLED="true",
        STRATA_NOTEBOOK_HARNESS_USER=getpass.getuser(),
        STRATA_NOTEBOOK_CELL_LOCK_SECONDS=600,
    )


@contextlib.contextmanager
def _notebook_factory(server):
    opened = []

    def open_notebook(cells=None, **config):
        opened.append(server.open(server.write(cells, **config)))
        return opened[-1]

    yield open_notebook
    for notebook in opened:
        notebook.disconnect()
        with contextlib.suppress(httpx.TransportError):
            server.request("POST", "/delete-by-path", {"path": str(notebook.path)})


@pytest.fixture
def notebook(server):
    """Write a notebook on the shared server and open it: notebook(cells, **toml_keys)."""
    with _notebook_factory(server) as open_notebook:
        yield open_notebook


@pytest.fixture(scope="module")
def module_notebook(server):
    with _notebook_factory(server) as open_notebook:
        yield open_notebook


@pytest.fixture(scope="module")
def _scratch(module_notebook):
    return module_notebook()


@pytest.fixture
def nb(_scratch):
    """A notebook shared by a module's tests. Each adds its own cells, with its own names."""
    yield _scratch
    _scratch.disconnect()
    for cell in _scratch.get("/cells")["cells"]:
        if cell["status"] == "running":
            _scratch.post(f"/cells/{cell['id']}/cancel")
