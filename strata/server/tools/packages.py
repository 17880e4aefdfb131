"""Tools for the notebook's dependencies."""

from __future__ import annotations

from pydantic import Field

from strata.notebook.protocol.base import Package
from strata.server.routes import environment
from strata.server.tools import reports
from strata.server.tools.running import Waits, has_ended, unfinished
from strata.server.tools.tool import Data, InSession, Use
from strata.session.environment import EnvironmentChange
from strata.session.errors import SessionError


class OnPackage(Waits):
    package: Package = Field(description="Such as pandas, or to add one, pandas>=2")


def list_dependencies(use: Use, given: InSession) -> Data:
    """List the declared packages and the locked versions of all, with Python's own."""
    info = environment.info(use.call)
    return {
        "python": info.environment.python_version,
        "state": info.environment.sync_state,
        "declared": {each.name: each.specifier for each in info.dependencies},
        "locked": {each.name: each.version for each in info.resolved_dependencies},
    } | reports.without_blanks(problem=info.environment.sync_error)


async def add_dependency(use: Use, given: OnPackage) -> Data:
    """Add a package to the notebook's pyproject.toml, and install it."""
    return await _change(use, EnvironmentChange("add", given.package), given)


async def remove_dependency(use: Use, given: OnPackage) -> Data:
    """Remove a package from the notebook's pyproject.toml and its environment."""
    return await _change(use, EnvironmentChange("remove", given.package), given)


async def _change(use: Use, change: EnvironmentChange, given: Waits) -> Data:
    environments = use.session.environment
    task = environments.start(change)

    async def stop() -> None:
        if environments.task is task:
            await environments.cancel()

    use.stoppers.append(stop)
    if not await has_ended(task, given):
        return unfinished(use)
    report = reports.job(use, task.result())
    if report["status"] == "failed":
        raise SessionError(report.get("error", "the change failed"))
    return {"finished": True} | report
