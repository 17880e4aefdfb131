"""The report of one run: the notebook with its parameters as a cell, and that run's outputs."""

from __future__ import annotations

import io
import json
import math
import time
from collections.abc import Mapping, Sequence
from datetime import UTC, datetime
from typing import Any

from msgspec import Struct
from msgspec.structs import replace

from strata.interchange.export_model import ExportContext, ExportOptions
from strata.kernels.outputs import Output
from strata.languages.parameters import INJECTED, anchor, defaults, tagged
from strata.notebook.annotations import NO_ANNOTATIONS
from strata.notebook.document import Cell, Notebook, source_hash
from strata.notebook.models import PARAMETERS, CellEntry
from strata.notebook.redaction import Redactor
from strata.scheduler.runner import Runner
from strata.scheduler.statuses import CellFinished, CellResult
from strata_kernel.common.parameters import literal
from strata_kernel.common.variables import is_secret_name

FORMATS = {".html": "html", ".htm": "html", ".md": "markdown", ".ipynb": "ipynb"}
_ERROR_BANNER = "papermill-error-cell-tag"  # On the cells that papermill adds after a failure.


class RunRecord(Struct, frozen=True):
    """One finished run of a whole notebook. Times are seconds since the epoch."""

    notebook: Notebook
    parameters: Mapping[str, Any]
    order: Sequence[str]  # The active cells, in running order.
    results: Mapping[str, CellResult]
    finished_at: Mapping[str, float]  # By cell.
    began: float
    ended: float
    cancelled: bool
    redactor: Redactor
    context: ExportContext
    parameter_warnings: Sequence[str]

    @property
    def success(self) -> bool:
        return not self.cancelled and all(each.outcome == "ok" for each in self.results.values())


class RunRecorder:
    """A runner's listener, which keeps the times for a `RunRecord`."""

    def __init__(self) -> None:
        self.begin()

    def begin(self) -> None:
        self._began, self._finished_at = time.time(), dict[str, float]()

    def __call__(self, event: object) -> None:
        if isinstance(event, CellFinished):
            self._finished_at[event.result.cell_id] = time.time()

    def record(
        self, runner: Runner, results: Mapping[str, CellResult], cancelled: bool
    ) -> RunRecord:
        shown = dict(results)
        for cell_id in shown.keys() & runner.notebook.positions.keys():
            now = runner.state(cell_id).result  # A later cell may have updated its displays.
            if now and now.revision and now.provenance == shown[cell_id].provenance:
                shown[cell_id] = replace(shown[cell_id], outputs=now.outputs)
        order, times = runner.dag().topological_order, (self._began, time.time())
        return RunRecord(
            runner.notebook,
            runner.parameters,
            order,
            shown,
            self._finished_at,
            *times,
            cancelled,
            runner.redactor,
            ExportContext.of(runner),
            runner.parameter_warnings(),
        )


def render(
    run: RunRecord, fmt: str, options: ExportOptions, input_path: str, output_path: str
) -> tuple[bytes, list[str]]:
    """The report in one of `FORMATS`, and its warnings. The paths are only recorded in it."""
    from strata.interchange import converting, exporting

    parameters = run.redactor.data(dict(run.parameters))
    notebook, results = with_injected_cell(
        run.notebook, parameters, run.results, options, run.parameter_warnings
    )
    kept = (cell for cell in notebook.cells if cell.has_code or _ERROR_BANNER not in cell.tags)
    notebook = replace(notebook, cells=tuple(kept))
    out = io.BytesIO()
    options = replace(options, redactor=run.redactor)
    warnings = exporting.export(notebook, results, fmt, out, options, context=run.context)
    warnings += run.parameter_warnings
    if fmt != "ipynb":
        return out.getvalue(), warnings
    document = json.loads(out.getvalue())
    cells = [cell for cell in notebook.cells if cell.active]
    for cell, written in zip(cells, document["cells"], strict=True):
        written["metadata"]["tags"] = converting.ipynb_tags(cell.tags)
        written["metadata"]["papermill"] = _cell_metadata(run, cell, results.get(cell.id))
    declared = defaults(tagged(run.notebook, PARAMETERS)).items()
    document["metadata"]["papermill"] = {
        "default_parameters": as_json({name: d.value for name, d in declared if d.is_literal}),
        "parameters": as_json(dict(run.parameters)),
        "environment_variables": {},
        "input_path": input_path,
        "output_path": output_path,
        "exception": None if run.success else True,
        **_times(run.began, run.ended),
    }
    document["metadata"]["papermill"] = run.redactor.data(document["metadata"]["papermill"])
    text = json.dumps(document, indent=1, ensure_ascii=False)
    return f"{text}\n".encode(errors="replace"), warnings


def with_injected_cell(
    notebook: Notebook,
    parameters: Mapping[str, Any],
    results: Mapping[str, CellResult | None],
    options: ExportOptions,
    warnings: Sequence[str] = (),
) -> tuple[Notebook, Mapping[str, CellResult | None]]:
    """A notebook and its results with a cell for the parameters, so that its code explains them.

    That cell shows the `warnings`, as a reader would otherwise take its values for the ones used.
    Where code is left out it shows the values too, unless the parameters cell is hidden.
    """
    if not parameters:
        return notebook, results
    cells, after = list(notebook.cells), anchor(notebook)
    index = notebook.positions[after.id] + 1 if after else 0
    if after and INJECTED in after.tags:
        del cells[(index := index - 1)]
    cell_id = INJECTED
    while any(cell.id == cell_id for cell in cells):
        cell_id += "_"
    lines = (f"{name} = {literal(value)}\n" for name, value in parameters.items())
    source = "# Parameters\n" + "".join(lines)
    entry = CellEntry(id=cell_id, file=f"{cell_id}.py", tags=[INJECTED])
    injected = Cell(
        id=cell_id,
        file=entry.file,
        language="python",
        order=after.order if after else 0,
        source=source,
        source_hash=source_hash(source),
        test_source="",
        entry=entry,
        annotations=NO_ANNOTATIONS,
    )
    cells.insert(index, injected)
    shown: list[Output] = [
        {"output_type": "stream", "name": "stderr", "text": f"Warning: {warning}\n"}
        for warning in warnings
    ]
    declared = tagged(notebook, PARAMETERS)
    if options.app_view and not (declared and declared.annotations.app_hidden):
        shown.insert(0, _listing(parameters))
    results = {**results, cell_id: CellResult(cell_id, "ok", shown)}
    return replace(notebook, cells=tuple(cells)), results


def _listing(parameters: Mapping[str, Any]) -> Output:
    lines = (
        f"{name} = {'***' if is_secret_name(name) else literal(value)}"
        for name, value in parameters.items()
    )
    text = "\n".join(["Parameters", *lines])
    return {"output_type": "display_data", "data": {"text/plain": text}, "metadata": {}}


def _cell_metadata(run: RunRecord, cell: Cell, result: CellResult | None) -> dict[str, Any]:
    if result.outcome == "skipped" if result else cell.has_code:
        unset = dict.fromkeys(("exception", "start_time", "end_time", "duration"))
        return {**unset, "status": "pending"}
    has_failed = result is not None and result.outcome != "ok"
    ended = run.finished_at.get(cell.id, run.began)
    return {
        "exception": has_failed,
        "status": "failed" if has_failed else "completed",
        **_times(ended - (result.duration_ms / 1000 if result else 0), ended),
    }


def _times(began: float, ended: float) -> dict[str, Any]:
    start, end = (datetime.fromtimestamp(each, UTC).isoformat() for each in (began, ended))
    return {"start_time": start, "end_time": end, "duration": round(ended - began, 6)}


def as_json(value: Any) -> Any:
    """Plain data, with text for what JSON cannot hold."""
    if isinstance(value, dict):
        return {str(key): as_json(each) for key, each in value.items()}
    if isinstance(value, list | tuple):
        return [as_json(each) for each in value]
    return str(value) if isinstance(value, float) and not math.isfinite(value) else value
