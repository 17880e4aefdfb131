"""A real server watches; the tests change its notebooks' files from outside."""

import pytest

from tests.support.folders import write_folder
from tests.support.server import server_factory


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with server_factory(tmp_path_factory) as start:
        yield start(STRATA_NOTEBOOK_CELL_LOCK_SECONDS=0)


@pytest.fixture
def folder(server, tmp_path):
    """Below a .strata, as in the default storage folder."""
    return server.storage / ".strata" / tmp_path.name / "café studies"


@pytest.fixture
def open_tab(server, folder):
    """Open the test's notebook, writing it first if given cells. Returns it and a socket."""
    opened = []

    def open_(cells=None, top="", entries=None):
        if cells:
            write_folder(folder, cells, top, entries)
        opened.append(notebook := server.open(folder))
        socket = notebook.connect()
        socket.sync()
        return notebook, socket

    yield open_
    for notebook in opened:
        notebook.disconnect()
        notebook.close()
