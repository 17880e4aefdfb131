"""Tools that find, open and create notebooks."""

from __future__ import annotations

from msgspec.structs import replace
from pydantic import Field

from strata.notebook.protocol.requests import CreateRequest, Name, PathText, PythonVersion
from strata.server.routes import lifecycle
from strata.server.tools.reading import overview
from strata.server.tools.running import Waits, has_ended, unfinished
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
    call = use.call
    session = (await call.hub.attach(call.library.resolve(given.path), call.caller)).session
    use.call = replace(call, session_id=session.id)
    opening = session.spawn(session.open())  # It may have an environment to make.
    report: Data = {"session_id": session.id, "path": str(session.path)}
    if await has_ended(opening, Waits(session_id=session.id)):
        opening.result()
    else:
        report |= unfinished(use)
    return report | overview(use)


async def create_notebook(use: Use, given: Create) -> Data:
    """Create an empty notebook with an environment of its own, and open it."""
    created = await lifecycle.create(use.call, CreateRequest(**vars(given)))
    return await open_notebook(use, Open(path=created.path))
