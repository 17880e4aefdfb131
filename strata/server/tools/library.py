"""Tools that find, open and create notebooks."""

from __future__ import annotations

from pydantic import Field

from strata.notebook.rest_requests import CreateRequest, Name, PathRequest, PathText, PythonVersion
from strata.server.routes import lifecycle
from strata.server.routing import Call
from strata.server.tools.reading import overview
from strata.server.tools.tool import Arguments, Data, Use


class Open(Arguments):
    path: PathText = Field(description="The notebook's folder, as list_notebooks gives it")


class Create(Arguments):
    name: Name
    parent_path: PathText = "."
    python_version: PythonVersion | None = Field(default=None, description="Such as 3.12")


async def list_notebooks(use: Use, given: Arguments) -> Data:
    """List the notebooks, newest first. Those that you have open come with a session_id."""
    found = await lifecycle.discover(use.call)
    own = {str(session.path): session.id for session in use.call.hub.sessions_of(use.call.caller)}
    names = {notebook.path: notebook.name for notebook in found.notebooks}
    notebooks = [
        {"path": path, "name": names.get(path), "session_id": own.get(path)} for path in names | own
    ]
    return {"root": found.root, "notebooks": notebooks}


async def open_notebook(use: Use, given: Open) -> Data:
    """Open a notebook, or join the session that you have on it.

    Gives the session_id that the other tools take, and the cells.
    """
    opened = await lifecycle.open_notebook(use.call, PathRequest(path=given.path))
    return _joined(use, opened.session_id)


async def create_notebook(use: Use, given: Create) -> Data:
    """Create an empty notebook with an environment of its own, and open it."""
    created = await lifecycle.create(use.call, CreateRequest(**vars(given)))
    return await open_notebook(use, Open(path=created.path))


def _joined(use: Use, session_id: str) -> Data:
    call = use.call
    use.call = Call(call.hub, call.caller, call.headers, session_id)
    return {"session_id": session_id, "path": str(use.session.path)} | overview(use)
