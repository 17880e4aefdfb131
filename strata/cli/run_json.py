"""A run as JSON."""

from __future__ import annotations

import hashlib
from collections.abc import Mapping
from typing import Any

from strata.interchange.run_report import RunRecord, as_json
from strata.kernels import outputs
from strata.languages.parameters import INJECTED
from strata.notebook.models import SKIP_EXECUTION
from strata.scheduler.statuses import CellResult

MAX_CONSOLE_CHARACTERS = 10_000


def describe(run: RunRecord) -> dict[str, Any]:
    parameters = {"parameters": as_json(dict(run.parameters))} if run.parameters else {}
    return {
        "notebook": str(run.notebook.path),
        **parameters,
        "success": run.success,
        "duration_ms": round((run.ended - run.began) * 1000),
        "cells": [_cell(cell_id, run) for cell_id in run.order],
    }


def _cell(cell_id: str, run: RunRecord) -> dict[str, Any]:
    result = run.results.get(cell_id) or CellResult(cell_id, "skipped")
    report: dict[str, Any] = {
        "id": cell_id,
        "status": "error" if result.outcome == "cancelled" else result.outcome,
        "duration_ms": round(result.duration_ms),
        "cache_hit": result.cache_hit,
    }
    cell = run.notebook.cell(cell_id)
    if cell.language == "markdown" or not cell.source.strip():
        return report | {"status": "ok", "reason": "nothing to run"}
    if SKIP_EXECUTION in cell.tags:
        return report | {"status": "skipped", "reason": f"tagged {SKIP_EXECUTION}"}
    if INJECTED in cell.tags and run.parameters:
        return report | {"status": "ok", "reason": "replaced by this run's parameters"}
    if cell_id not in run.results:
        return report | {"reason": "cancelled" if run.cancelled else "not part of this run"}
    if result.outcome == "skipped":
        return report | {"reason": "upstream failed"}
    report |= {stream: _truncate(result.console(stream)) for stream in ("stdout", "stderr")}
    if failure := result.failure:
        traceback = failure.traceback and outputs.without_colours(failure.traceback)
        report |= {"error": failure.message, "traceback": traceback, "error_code": failure.code}
    elif result.outcome == "ok":
        report |= {"provenance_hash": result.provenance, "outputs": _values(result.values)}
    return report


def _truncate(text: str) -> str:
    extra = len(text) - MAX_CONSOLE_CHARACTERS
    return text if extra <= 0 else f"{text[:MAX_CONSOLE_CHARACTERS]}\n[{extra:,} more characters]"


def _values(values: Mapping[str, str]) -> list[dict[str, Any]]:
    """`content_sha256` hashes the stored digest: that compares as well, and reads no value."""
    return [
        {
            "name": name,
            "artifact_id": digest,
            "version": 1,
            "content_sha256": hashlib.sha256(digest.encode()).hexdigest(),
        }
        for name, digest in values.items()
    ]
