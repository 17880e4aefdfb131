import os

import pytest

from tests.support.api import Api
from tests.support.models import Models
from tests.support.studies import entries_for, study  # noqa: F401


@pytest.fixture(autouse=True)
def models(monkeypatch):
    """Every provider is this loopback server, whatever the machine's own variables say."""
    ours = ("STRATA_", "OPENAI_", "ANTHROPIC_", "GEMINI_")
    for name in [name for name in os.environ if name.startswith(ours)]:
        monkeypatch.delenv(name)
    server = Models()
    for name, value in server.variables.items():
        monkeypatch.setenv(name, value)
    yield server
    server.stop()


@pytest.fixture
def served(io_loop, tmp_path):
    """The same, behind a server."""
    servers = []

    async def write(cells, top="", **kinds):
        servers.append(Api(tmp_path / "notebooks"))
        return await servers[-1].notebook(cells, top, entries=entries_for(kinds))

    yield write
    for api in servers:
        io_loop.run_sync(api.stop)
