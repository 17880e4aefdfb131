"""Listings of what cells can use: a database's tables, Jupyter kernels and workers."""

from __future__ import annotations

import time
from typing import Any

from pydantic import ValidationError

from strata.backends.remote.config import WorkerError
from strata.backends.remote.health import WorkerHealth
from strata.kernels.choices import kind_of, worker_transport
from strata.kernels.specs import kernelspecs
from strata.notebook.errors import CellError, InvalidEdit, NotFound
from strata.notebook.models import DRIVERS, WorkerSpec
from strata.notebook.protocol.replies import InstalledKernel, SchemaReply
from strata.notebook.protocol.state import CatalogWorker, HealthCheck
from strata.scheduler.scratch import ScratchFailed
from strata.session.errors import DatabaseFailed
from strata.session.secrets import mask_specs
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
        async with session.runner.kernels.scratch() as scratch:
            folders = await session.runner.kernels.borrow(sql.packages_for(dialect))
            login = session.runner.credential(spec.credential)
            connection = sql.connection_of(spec, notebook, login)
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


async def probe_workers(session: Session, again: bool) -> None:
    """Check the workers that were not checked lately, or with `again` all of them."""
    await session.feature(_health).check(session.notebook.manifest.workers, again)


def catalog_fields(session: Session) -> dict[str, Any]:
    """The fields of `Catalog`: the built-in worker, those declared, then those only named."""
    notebook = session.notebook
    workers = {
        "local": CatalogWorker(name="local", backend="local", source="builtin", health="healthy")
    }
    for spec in mask_specs(notebook.manifest.workers):
        if spec.name not in workers:
            workers[spec.name] = CatalogWorker(
                name=spec.name,
                backend=spec.backend,
                runtime_id=spec.runtime_id,
                config=spec.config.model_dump(exclude={"token"}, exclude_none=True),
                source="notebook",
                **_health_fields(spec, session.feature(_health)),
            )
    named = (notebook.settings(cell).worker for cell in notebook.cells)
    for name in (notebook.manifest.worker, *named):
        if name and name not in workers:
            workers[name] = CatalogWorker(
                name=name,
                backend=None,
                source="referenced",
                health="unavailable",
                allowed=False,
                last_error="no worker of this name is declared",
            )
    return {
        "workers": list(workers.values()),
        "definitions_editable": session.options.workers_editable,
        "health_checked_at": int(time.time() * 1000),
    }


def _health(session: Session) -> WorkerHealth:
    return WorkerHealth(session.options.remote)


def _health_fields(spec: WorkerSpec, health: WorkerHealth) -> dict[str, Any]:
    if spec.backend == "local":
        return {"health": "healthy"}
    fields: dict[str, Any] = {"health": "unknown", "transport": worker_transport(spec)}
    try:
        fields["health_url"] = url = health.url_of(spec)
    except WorkerError as error:
        allowed = error.code != "worker_not_allowed"
        return fields | {"health": "unavailable", "allowed": allowed, "last_error": str(error)}
    checks = [
        HealthCheck(
            checked_at=int(probe.checked_at * 1000),
            health="unavailable" if probe.error else "healthy",
            error=probe.error,
            duration_ms=round(probe.seconds * 1000),
        )
        for probe in (health.history(url) if url else ())
    ]
    if checks:
        last = checks[0]
        fields |= {"health": last.health, "health_checked_at": last.checked_at}
        fields |= {"last_error": last.error, "health_history": checks}
    return fields
