"""Tools that find, open and create notebooks, and change their dependencies."""

from __future__ import annotations

from msgspec.structs import replace
from pydantic import Field

from strata.notebook.protocol.base import Package
from strata.notebook.protocol.requests import CreateRequest, Name, PathText, PythonVersion
from strata.server.routes import environment, lifecycle
from strata.server.tools import reports
from strata.server.tools.reading import overview
from strata.server.tools.running import WithWait, unfinished, wait_until_done
from strata.server.tools.tool import Arguments, Data, InSession, ToolContext
from strata.session.environment import EnvironmentChange
from strata.session.errors import SessionError


class OpenArguments(Arguments):
    path: PathText = Field(description="The notebook's folder, as list_notebooks gives it")


class CreateArguments(Arguments):
    name: Name
    parent_path: PathText = "."
    python_version: PythonVersion | None = Field(default=None, description="Such as 3.12")


async def list_notebooks(ctx: ToolContext, args: Arguments) -> Data:
    """List the notebooks, newest first. Those that you have open come with a session_id."""
    found = await lifecycle.discover(ctx.request)
    own = {
        str(session.path): session.id
        for session in ctx.request.server.sessions_of(ctx.request.caller)
    }
    names = {notebook.path: notebook.name for notebook in found.notebooks}
    notebooks = [
        {"path": path, "name": names.get(path), "session_id": own.get(path)} for path in names | own
    ]
    return {"root": found.root, "notebooks": notebooks}


async def open_notebook(ctx: ToolContext, args: OpenArguments) -> Data:
    """Open a notebook, or join the session that you have on it.

    Gives the session_id that the other tools take, and the cells.
    """
    request = ctx.request
    session = (
        await request.server.open_session(request.storage.resolve(args.path), request.caller)
    ).session
    ctx.request = replace(request, session_id=session.id)
    opening = session.tasks.start(session.open())  # It may have an environment to make.
    report: Data = {"session_id": session.id, "path": str(session.path)}
    if await wait_until_done(opening, WithWait(session_id=session.id)):
        opening.result()
    else:
        report |= unfinished(ctx)
    return report | overview(ctx)


async def create_notebook(ctx: ToolContext, args: CreateArguments) -> Data:
    """Create an empty notebook with an environment of its own, and open it."""
    created = await lifecycle.create(ctx.request, CreateRequest(**vars(args)))
    return await open_notebook(ctx, OpenArguments(path=created.path))


class OnPackage(WithWait):
    package: Package = Field(description="Such as pandas, or to add one, pandas>=2")


def list_dependencies(ctx: ToolContext, args: InSession) -> Data:
    """List the declared packages and the locked versions of all, with Python's own."""
    info = environment.info(ctx.request)
    return {
        "python": info.environment.python_version,
        "state": info.environment.sync_state,
        "declared": {each.name: each.specifier for each in info.dependencies},
        "locked": {each.name: each.version for each in info.resolved_dependencies},
    } | reports.without_blanks(problem=info.environment.sync_error)


async def add_dependency(ctx: ToolContext, args: OnPackage) -> Data:
    """Add a package to the notebook's pyproject.toml, and install it."""
    return await _change(ctx, EnvironmentChange("add", args.package), args)


async def remove_dependency(ctx: ToolContext, args: OnPackage) -> Data:
    """Remove a package from the notebook's pyproject.toml and its environment."""
    return await _change(ctx, EnvironmentChange("remove", args.package), args)


async def _change(ctx: ToolContext, change: EnvironmentChange, args: WithWait) -> Data:
    environments = ctx.session.environment
    task = environments.start(change)

    async def stop() -> None:
        if environments.task is task:
            await environments.cancel()

    ctx.cancellers.append(stop)
    if not await wait_until_done(task, args):
        return unfinished(ctx)
    report = reports.job(ctx, task.result())
    if report["status"] == "failed":
        raise SessionError(report.get("error", "the change failed"))
    return {"finished": True} | report
