"""A cell, a run and a test run, as the command line's JSON has them."""

from __future__ import annotations

from typing import Any

from strata.notebook.protocol.cells import CellView, TestReport
from strata.notebook.protocol.replies import ExecuteReply

_BRIEF = ("language", "status", "staleness_reasons", "defines")
_MORE = ("source", "references", "upstream_ids", "downstream_ids", "console_stdout")
_MORE_STILL = ("console_stderr", "error", "created_by", "updated_by")
_OUTPUT = {"content_type", "preview", "rows", "columns", "artifact_uri", "bytes"}
_RUN = {"cell_id", "cache_hit", "execution_method", "duration_ms", "error", "stdout", "stderr"}


def brief(cell: CellView) -> dict[str, Any]:
    return {
        "id": cell.id,
        "name": cell.annotations.name or "",
        "file": cell.file,
        **{name: getattr(cell, name) for name in _BRIEF},
        "causality": cell.causality and cell.causality.model_dump(),
    }


def view(cell: CellView) -> dict[str, Any]:
    widget = cell.widget
    return {
        **brief(cell),
        **{name: getattr(cell, name) for name in (*_MORE, *_MORE_STILL)},
        "outputs": [each.model_dump(mode="json", include=_OUTPUT) for each in cell.display_outputs],
        "test": cell.test_result and tests_view(cell.test_result),
        "controls": [
            control.model_dump() | {"value": widget.values.get(control.name, control.default)}
            for control in widget.descriptors
        ]
        if widget
        else [],
    }


def run_view(reply: ExecuteReply) -> dict[str, Any]:
    status = "ok" if reply.status == "ready" else "error"
    return reply.model_dump(include=_RUN) | {"status": status, "error_code": reply.error_code}


def tests_view(tests: TestReport) -> dict[str, Any]:
    cases = [case.model_dump(include={"name", "outcome", "message"}) for case in tests.tests]
    return tests.model_dump(include={"passed", "failed", "errored", "skipped"}) | {"cases": cases}
