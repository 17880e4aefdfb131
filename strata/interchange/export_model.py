"""The cells and outputs that an export contains, whatever its format."""

from __future__ import annotations

import json
import re
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, Literal

from msgspec import Struct
from msgspec.structs import asdict

from strata.cache.trace import Failure
from strata.environments.environment import Environment
from strata.interchange.bundles import PRIVATE_MIME_PREFIX, as_nbformat
from strata.interchange.markup import prose_of
from strata.interchange.saved_widgets import captured_outputs, saved_models
from strata.kernels.comms import STATE_MIME
from strata.kernels.outputs import ALLOWED_ERROR, Output, overwritten, without_colours
from strata.languages import widget
from strata.notebook.document import Cell, Notebook
from strata.notebook.redaction import Redactor
from strata.scheduler.runner import Runner
from strata.scheduler.statuses import CellResult
from strata_kernel.common.packed import unpack

DEFAULT_MAX_BYTES = 2**20
CONTROLS_MIME = "application/vnd.strata.controls+json"

_OUT_OF_DATE = "Out of date: this ran before a change."
_SAVED = "Saved in the notebook's file: the cell has not run here."
_PARTIAL = "Partial: this comes from a run that was stopped, or that a widget or thread added to.\n"
_WARNING_WITH_SOURCE = re.compile(r"^(.+:\d+: \w*Warning: .*\n(?:(?!  ).*\n)*?)  \S.*\n?", re.M)
# As Python or IPython prints it, for a thread or a callback. Only its last line is kept.
_TRACEBACK = re.compile(
    r"^(?:-{20,}\n)?.*Traceback \(most recent call last\).*\n(?s:.*?)(^[A-Za-z_][\w.]*(?:: |$)|\Z)",
    re.M,
)


class ExportOptions(Struct, frozen=True):
    """What the user chose to have in an export."""

    include_inactive_variants: bool = False
    app_view: bool = False  # No code, and no cell marked `@app hide`.
    console: bool = True
    scripts: bool = True  # Whether HTML draws its outputs as the web UI does.
    # For each output in HTML and Markdown; 0 lifts the cap. By default HTML caps only text.
    max_output_bytes: int | None = None
    include: Literal["selected", "all", "none"] = "selected"  # Which results a snapshot carries.
    cells: Sequence[str] = ()  # The selected ones; none means all.
    redactor: Redactor = Redactor()  # The session's, which knows its secrets.


class ExportContext(Struct, frozen=True):
    """What an export needs from a notebook's runner, in a form that another thread can read."""

    control_values: Mapping[str, Mapping[str, Any]] = {}  # By widget cell.
    environments: Sequence[Environment] = ()  # Where the code of widgets and plots is installed.
    root: Path | None = None  # The folder that cells are confined to.
    is_foreign: bool = False  # Its outputs may be someone else's, and get no file but pictures.

    @classmethod
    def of(
        cls, runner: Runner, root: Path | None = None, is_foreign: bool = False
    ) -> ExportContext:
        return cls(runner.control_values, runner.kernels.environments, root, is_foreign)


class NotebookExport(Struct, frozen=True):
    """A notebook with its results and the export's options: the input of every writer."""

    notebook: Notebook
    results: Mapping[str, CellResult | None]
    statuses: Mapping[str, str]
    options: ExportOptions
    context: ExportContext = ExportContext()
    saved: Collection[str] = ()  # The cells whose result is what the notebook's file holds.
    warnings: list[str] = []  # What the writer could not show.

    def warn(self, cell: Cell, notes: Iterable[str]) -> None:
        """Report to the caller the notes that stand in for parts of a cell."""
        for note in notes:
            if (warning := f"cell {cell.id}: {note}") not in self.warnings:
                self.warnings.append(warning)

    def is_current(self, cell_id: str) -> bool:
        """False when the cell's outputs are from before a change."""
        return self.statuses.get(cell_id, "ready") in ("ready", "partial", "error")

    def caveat(self, cell: Cell) -> str:
        """Why a cell's outputs may not be what its source gives now, if they may not."""
        result = self.results.get(cell.id)
        if cell.id in self.saved:
            return _SAVED
        has_output = result and (result.outputs or result.failure)
        return _OUT_OF_DATE if has_output and not self.is_current(cell.id) else ""

    def cells(self) -> Iterator[Cell]:
        for cell in self.notebook.cells:
            hidden = self.options.app_view and cell.annotations.app_hidden
            if not hidden and (cell.active or self.options.include_inactive_variants):
                yield cell

    def source(self, cell: Cell) -> str:
        """The source to show, which is empty for code that is left out."""
        if cell.language == "markdown":
            return prose_of(cell)
        return "" if self.options.app_view else cell.source

    def outputs(self, cell_id: str) -> list[Output]:
        """A cell's outputs as nbformat allows them, with its failure, if any, as the last."""
        return list(map(as_nbformat, self._result_outputs(cell_id)))

    def shown(self, cell: Cell) -> list[Output]:
        """All that is shown under a cell. The bundles still hold Strata's own items."""
        controls = _controls(cell, self.context.control_values.get(cell.id, {}))
        outputs = [*self.options.redactor.data(controls), *self._result_outputs(cell.id)]
        return list(map(_without_code, outputs)) if self.options.app_view else outputs

    def _result_outputs(self, cell_id: str) -> list[Output]:
        result = self.results.get(cell_id)
        if result is None:
            return []
        outputs: list[Output] = []
        for output in result.outputs:
            if output["output_type"] != "stream":
                if output.get("data") != {}:  # As a closed widget leaves.
                    outputs.append(_plain(output))
            elif not self.options.console:
                continue
            elif outputs and outputs[-1].get("name") == output["name"]:
                outputs[-1]["text"] += output["text"]
            else:
                outputs.append(dict(output))
        reported = any(output["output_type"] == "error" for output in outputs)
        if result.outcome == "error" and result.failure and not reported:
            outputs.append(_error_output(result.failure))
        if self.statuses.get(cell_id) == "partial":
            outputs.insert(0, {"output_type": "stream", "name": "stderr", "text": _PARTIAL})
        return outputs

    def truncate(self, text: str, notes: list[str]) -> str:
        """`text` within the size limit: its start and end, and a line on what is missing."""
        limit = self.options.max_output_bytes
        limit = DEFAULT_MAX_BYTES if limit is None else limit
        raw = text.encode(errors="replace")
        if not 0 < limit < len(raw):
            return text
        half = limit // 2
        start, end = (part.decode(errors="ignore") for part in (raw[:half], raw[len(raw) - half :]))
        notes.append(f"Text over {limit:,} bytes is cut. --max-output-bytes 0 keeps all of it.")
        return f"{start}\n[{len(raw) - 2 * half:,} bytes left out]\n{end}"

    def within_limit(self, bundle: Mapping[str, Any], notes: list[str]) -> dict[str, Any]:
        """A display's MIME items that fit the limit, with its plain text cut to fit."""
        limit, kept = self.options.max_output_bytes, {}
        for mime, item in bundle.items():
            if mime == "text/plain":
                kept[mime] = self.truncate(as_text(item), notes)
            elif not limit or len(as_text(item).encode(errors="replace")) <= limit:
                kept[mime] = item
            elif not mime.startswith(PRIVATE_MIME_PREFIX):
                notes.append(
                    f"{mime} left out: over {limit:,} bytes. --max-output-bytes 0 keeps it."
                )
        return kept


def as_text(data: Any) -> str:
    return data if isinstance(data, str) else json.dumps(data, indent=1, ensure_ascii=False)


def terminal_text(output: Output) -> str:
    """A stream or an error as a terminal leaves it, with each progress bar in its last state."""
    if output["output_type"] == "error":
        return "\n".join(output["traceback"]) or f"{output['ename']}: {output['evalue']}"
    return overwritten(output["text"])


def _plain(output: Output) -> Output:
    match output.get("metadata", {}).get(ALLOWED_ERROR):
        case {"ename": str(name), "evalue": str(value), "traceback": list(lines)}:
            traceback = list(map(str, lines))
            return {"output_type": "error", "ename": name, "evalue": value, "traceback": traceback}
    plain = {key: value for key, value in output.items() if key != "transient"}
    return {"metadata": {}, **plain, "data": unpack(plain["data"])} if "data" in plain else plain


def _without_code(output: Output) -> Output:
    """An output without the lines of source that tracebacks and Python's warnings quote."""
    if output["output_type"] == "error":
        return output | {"traceback": [f"{output['ename']}: {output['evalue']}"]}
    if output["output_type"] == "stream":
        plain = without_colours(output["text"])
        text = _TRACEBACK.sub(r"\1", _WARNING_WITH_SOURCE.sub(r"\1", plain))
        return output if text == plain else output | {"text": text}
    if models := saved_models(output.get("data", {})):
        models = {model_id: _model_without_code(model) for model_id, model in models.items()}
        state = output["data"][STATE_MIME] | {"state": models}
        return output | {"data": output["data"] | {STATE_MIME: state}}
    return output


def _model_without_code(model: dict[str, Any]) -> dict[str, Any]:
    if not (captured := captured_outputs(model)):
        return model
    return model | {"state": model["state"] | {"outputs": list(map(_without_code, captured))}}


def _controls(cell: Cell, chosen: Mapping[str, Any]) -> list[Output]:
    """A widget cell's controls and their values, as a display."""
    controls = widget.read_controls(cell.source)[0] if cell.language == "widget" else {}
    if not controls:
        return []
    values = widget.current_values(controls, chosen)
    descriptors = [{"name": name, **asdict(control)} for name, control in controls.items()]
    data = {
        "text/plain": "\n".join(f"{name} = {value!r}" for name, value in values.items()),
        CONTROLS_MIME: {"descriptors": descriptors, "values": values},
    }
    return [{"output_type": "display_data", "data": data, "metadata": {}}]


def _error_output(failure: Failure) -> Output:
    return {
        "output_type": "error",
        "ename": failure.code or "Error",
        "evalue": failure.message,
        "traceback": (failure.traceback or failure.message).split("\n"),
    }
