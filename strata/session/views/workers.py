"""The catalog of places where a notebook's cells can run."""

from __future__ import annotations

import time
from typing import TYPE_CHECKING, Any

from strata.notebook.wire_state import CatalogWorker
from strata.session.masking import mask_specs

if TYPE_CHECKING:
    from strata.session.session import Session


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
                health="healthy" if spec.backend == "local" else "unknown",
                transport=spec.config.transport,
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
