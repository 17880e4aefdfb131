"""The catalog of places where a notebook's cells can run."""

from __future__ import annotations

import time
from typing import Any

from strata.backends.remote.config import WorkerError
from strata.backends.remote.health import WorkerHealth
from strata.kernels.choices import worker_transport
from strata.notebook.models import WorkerSpec
from strata.notebook.protocol.state import CatalogWorker, HealthCheck
from strata.session.secrets import mask_specs
from strata.session.session import Session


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
        workers.setdefault(
            spec.name,
            CatalogWorker(
                name=spec.name,
                backend=spec.backend,
                runtime_id=spec.runtime_id,
                config=spec.config.model_dump(exclude={"token"}, exclude_none=True),
                source="notebook",
                **_health_fields(spec, session.feature(_health)),
            ),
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
        for probe in health.history(url)
    ]
    if checks:
        last = checks[0]
        fields |= {"health": last.health, "health_checked_at": last.checked_at}
        fields |= {"last_error": last.error, "health_history": checks}
    return fields
