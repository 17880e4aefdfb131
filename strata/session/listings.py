"""Listings of what cells can use: a database's tables, and the installed Jupyter kernels."""

from __future__ import annotations

from pydantic import ValidationError

from strata.kernels.choices import kind_of
from strata.kernels.specs import kernelspecs
from strata.notebook.errors import CellError, InvalidEdit, NotFound
from strata.notebook.models import DRIVERS
from strata.notebook.protocol.replies import InstalledKernel, SchemaReply
from strata.scheduler.scratch import ScratchFailed
from strata.session.errors import DatabaseFailed
from strata.session.session import Session

_SECONDS = 120


async def database_schema(session: Session, name: str) -> SchemaReply:
    from strata.languages import sql

    session.document.reload()
    notebook = session.notebook
    if (spec := notebook.manifest.connection(name)) is None:
        raise NotFound(f"no connection is named {name!r}")
    if spec.driver not in DRIVERS:
        raise InvalidEdit(f"driver {spec.driver!r} is not one of {', '.join(DRIVERS)}")
    session.runs.check_allowed()
    variables = {**session.options.inherited, **session.secrets.env(notebook.manifest)}
    dialect = sql.dialect_for(
        spec, lambda key: variables.get(key) or session.options.inherited.get(key)
    )
    try:
        async with session.runner.scratch() as scratch:
            folders = await session.runner.borrow(sql.packages_for(dialect))
            connection = sql.connection_of(spec, notebook)
            tables = await scratch.call(
                "sql.run.tables", _SECONDS, connection=connection, folders=folders
            )
        return SchemaReply(connection=name, driver=spec.driver, tables=tables)
    except (ScratchFailed, CellError, ValidationError) as error:
        raise DatabaseFailed(str(error)) from None


def installed_kernels() -> list[InstalledKernel]:
    """Blocks, since each Python is asked about itself the first time."""
    return [
        InstalledKernel(
            name=spec.name,
            display_name=spec.display_name,
            language=spec.language,
            support=kind_of(spec),
            path=str(spec.folder),
            problem=spec.problem,
        )
        for spec in kernelspecs()
    ]
