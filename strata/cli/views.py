"""Cells, runs and test results as commands print them: as JSON, and as lines of text."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

from strata.cli.outcome import columns, duration, plural
from strata.cli.progress import display_text
from strata.notebook.protocol.cells import CellView, TestReport
from strata.notebook.protocol.replies import ExecuteReply
from strata.notebook.protocol.state import DagView

_BRIEF = ("language", "status", "staleness_reasons", "defines")
_INPUTS = ("source", "references", "upstream_ids", "downstream_ids")
_LAST_RUN = ("console_stdout", "console_stderr", "error")
_OUTPUT = {"content_type", "preview", "rows", "columns", "artifact_uri", "bytes"}
_RUN = {"cell_id", "cache_hit", "execution_method", "duration_ms", "error", "stdout", "stderr"}


def summary_json(cell: CellView) -> dict[str, Any]:
    return {
        "id": cell.id,
        "name": cell.annotations.name or "",
        "file": cell.file,
        **{name: getattr(cell, name) for name in _BRIEF},
        "causality": cell.causality and cell.causality.model_dump(),
    }


def cell_json(cell: CellView) -> dict[str, Any]:
    controls = []
    if widget := cell.widget:
        for control in widget.descriptors:
            value = widget.values.get(control.name, control.default)
            controls.append(control.model_dump() | {"value": value})
    return {
        **summary_json(cell),
        **{
            name: getattr(cell, name) for name in (*_INPUTS, *_LAST_RUN, "created_by", "updated_by")
        },
        "outputs": [each.model_dump(mode="json", include=_OUTPUT) for each in cell.display_outputs],
        "test": cell.test_result and tests_json(cell.test_result),
        "controls": controls,
    }


def run_json(reply: ExecuteReply) -> dict[str, Any]:
    status = "ok" if reply.status == "ready" else "error"
    return reply.model_dump(include=_RUN) | {"status": status, "error_code": reply.error_code}


def tests_json(tests: TestReport) -> dict[str, Any]:
    cases = [case.model_dump(include={"name", "outcome", "message"}) for case in tests.tests]
    return tests.model_dump(include={"passed", "failed", "errored", "skipped"}) | {"cases": cases}


def status_lines(cells: Sequence[CellView]) -> Iterator[str]:
    """A line for each cell, and below it why it is not ready."""
    for cell, line in zip(cells, columns(map(_status_row, cells)), strict=True):
        yield line
        if cell.causality:
            yield from (f"    {detail.message}" for detail in cell.causality.details)
        if cell.error:
            yield f"    {cell.error.splitlines()[0]}"


def _status_row(cell: CellView) -> tuple[str, ...]:
    first_line = cell.source.strip().partition("\n")[0]
    label = cell.annotations.name or ", ".join(cell.defines) or first_line
    return cell.id, cell.status if cell.variant_active else "inactive", cell.language, label[:60]


def dag_lines(graph: DagView) -> list[str]:
    needs: defaultdict[str, defaultdict[str, list[str]]] = defaultdict(lambda: defaultdict(list))
    for edge in graph.edges:
        needs[edge.to_cell_id][edge.from_cell_id].append(edge.variable or "@after")
    rows = []
    for cell_id in graph.topological_order:
        inputs = ", ".join(
            f"{other} ({', '.join(names)})" for other, names in needs[cell_id].items()
        )
        rows.append((cell_id, inputs and f"<- {inputs}"))
    return [f"error: {graph.error}"] if graph.error else columns(rows)


def cell_lines(cell: CellView) -> Iterator[str]:
    yield from status_lines([cell])
    yield f"--- cells/{cell.file}"
    yield cell.source.rstrip("\n")
    displays = (display_text(each.data) for each in cell.display_outputs)
    if output := cell.console_stdout + cell.console_stderr + "".join(displays):
        yield "--- output"
        yield output.rstrip("\n")


def run_lines(reply: ExecuteReply) -> Iterator[str]:
    displays = "".join(display_text(each.data) for each in reply.displays)
    texts = (reply.stdout, reply.stderr, displays, reply.traceback)
    yield from (text.rstrip("\n") for text in texts if text)
    took = "cached" if reply.cache_hit else duration(reply.duration_ms)
    yield f"✗ {reply.cell_id}: {reply.error}" if reply.error else f"✓ {reply.cell_id}  {took}"


def test_lines(tests: TestReport) -> Iterator[str]:
    if tests.pytest_unavailable:
        yield "pytest could not be provided; add it with `strata dep add`."
    for case in tests.tests:
        yield f"{case.outcome:8}{case.name}"
        yield from (f"    {line}" for line in case.message.splitlines())
    errors = plural(tests.errored, "error")
    yield f"{tests.passed} passed, {tests.failed} failed, {errors}, {tests.skipped} skipped"
