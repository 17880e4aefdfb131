"""The cells and outputs that an export contains, whatever its format."""

from __future__ import annotations

import json
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Literal

from msgspec import Struct

from strata.cache.trace import Failure
from strata.kernels.outputs import ALLOWED_ERROR, Output, overwritten
from strata.notebook.document import Cell, Notebook
from strata.notebook.redaction import Redactor
from strata.scheduler.statuses import CellResult
from strata_kernel.common.packed import unpack

_PARTIAL = "Partial: this comes from a run that was stopped before its end.\n"
_PRIVATE_MIME_PREFIX = "application/vnd.strata."


class ExportOptions(Struct, frozen=True):
    """What the user chose to have in an export."""

    include_inactive_variants: bool = False
    app_view: bool = False  # No code, and no cell marked `@app hide`.
    console: bool = True
    max_output_bytes: int = 2**20  # For each output in HTML and Markdown; 0 lifts the cap.
    include: Literal["selected", "all", "none"] = "selected"  # Which results a snapshot carries.
    cells: Sequence[str] = ()  # The selected ones; none means all.
    redactor: Redactor = Redactor()  # The session's, which knows its secrets.


class NotebookExport(Struct, frozen=True):
    """A notebook with its results and the export's options: the input of every writer."""

    notebook: Notebook
    results: Mapping[str, CellResult | None]
    statuses: Mapping[str, str]
    options: ExportOptions

    def is_current(self, cell_id: str) -> bool:
        """False when the cell's outputs are from before a change."""
        return self.statuses.get(cell_id, "ready") in ("ready", "partial", "error")

    def cells(self) -> Iterator[Cell]:
        for cell in self.notebook.cells:
            hidden = self.options.app_view and cell.annotations.app_hidden
            if not hidden and (cell.active or self.options.include_inactive_variants):
                yield cell

    def outputs(self, cell_id: str) -> list[Output]:
        """A cell's outputs in nbformat's shape, with its failure, if any, as the last."""
        result = self.results.get(cell_id)
        if result is None:
            return []
        outputs: list[Output] = []
        for output in result.outputs:
            if output["output_type"] != "stream":
                outputs.append(_as_nbformat(output))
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

    def too_large(self, content: Any) -> bool:
        return 0 < self.options.max_output_bytes < len(as_text(content).encode(errors="replace"))

    def truncate(self, text: str) -> str:
        """`text` within the size limit: its start and end, and a line on what is missing."""
        if not self.too_large(text):
            return text
        raw = text.encode(errors="replace")
        half = self.options.max_output_bytes // 2
        start, end = (part.decode(errors="ignore") for part in (raw[:half], raw[len(raw) - half :]))
        return f"{start}\n[{len(raw) - 2 * half:,} bytes left out]\n{end}"

    def within_limit(self, output: Output) -> tuple[dict[str, str], str]:
        """A display's MIME items that fit the limit, and its plain text, noting any left out."""
        bundle = {mime: as_text(data) for mime, data in output["data"].items()}
        text = self.truncate(bundle.pop("text/plain", "") or bundle.get("application/json", ""))
        too_big = [mime for mime, data in bundle.items() if self.too_large(data)]
        if too_big:
            text += f"\n[{too_big[0]} left out: over {self.options.max_output_bytes:,} bytes]"
        return {mime: data for mime, data in bundle.items() if mime not in too_big}, text


def as_text(data: Any) -> str:
    return data if isinstance(data, str) else json.dumps(data, indent=1, ensure_ascii=False)


def terminal_text(output: Output) -> str:
    """A stream or an error as a terminal leaves it, with each progress bar in its last state."""
    if output["output_type"] == "error":
        return "\n".join(output["traceback"]) or f"{output['ename']}: {output['evalue']}"
    return overwritten(output["text"])


def _as_nbformat(output: Output) -> Output:
    match output.get("metadata", {}).get(ALLOWED_ERROR):
        case {"ename": str(name), "evalue": str(value), "traceback": list(lines)}:
            traceback = list(map(str, lines))
            return {"output_type": "error", "ename": name, "evalue": value, "traceback": traceback}
    plain = {key: value for key, value in output.items() if key != "transient"}
    if "data" in plain:
        plain["data"] = {
            m: d for m, d in unpack(plain["data"]).items() if not m.startswith(_PRIVATE_MIME_PREFIX)
        }
        plain.setdefault("metadata", {})
    return plain


def _error_output(failure: Failure) -> Output:
    return {
        "output_type": "error",
        "ename": failure.code or "Error",
        "evalue": failure.message,
        "traceback": (failure.traceback or failure.message).split("\n"),
    }
