"""A session as its frames tell it."""

from __future__ import annotations

from collections import deque
from collections.abc import Sequence

from msgspec import Struct

from strata.notebook import ws_payloads as frames
from strata.notebook.protocol.base import WireModel
from strata.notebook.protocol.cells import CellView, ConsoleSpan, Display, DisplaySpan

_MOST_NOTES = 3
_LONGEST_STREAM = 200_000  # The end of it is kept.


class Printed(Struct, frozen=True):
    stream: str
    text: str


class Cell(Struct, eq=False):
    view: CellView
    output: list[Printed | Display] = []
    progress: str = ""

    @classmethod
    def of(cls, view: CellView) -> Cell:
        cell = cls(view)
        cell.show(view.console_stdout, view.console_stderr, view.display_outputs, view.output_order)
        return cell

    def patch(self, source: WireModel, *names: str) -> None:
        self.view = self.view.model_copy(update={name: getattr(source, name) for name in names})

    def show(
        self,
        stdout: str,
        stderr: str,
        displays: Sequence[Display],
        order: Sequence[ConsoleSpan | DisplaySpan],
    ) -> None:
        texts, read = {"stdout": stdout, "stderr": stderr}, {"stdout": 0, "stderr": 0}
        self.output = []
        for span in order:
            if isinstance(span, DisplaySpan):
                self.output += displays[span.index : span.index + 1]
            else:
                start = read[span.kind]
                read[span.kind] += span.length
                self.write(span.kind, texts[span.kind][start : start + span.length])

    def write(self, stream: str, text: str) -> None:
        last = self.output[-1] if self.output else None
        if isinstance(last, Printed) and last.stream == stream:
            text = last.text + text
            self.output.pop()
        self.output.append(Printed(stream, text[-_LONGEST_STREAM:]))

    def display(self, index: int, display: Display) -> None:
        places = [at for at, item in enumerate(self.output) if isinstance(item, Display)]
        if index < len(places):
            self.output[places[index]] = display
        else:
            self.output.append(display)

    def hear(self, frame: WireModel) -> None:
        match frame:
            case frames.CellStatusPayload():
                if frame.status == "running" != self.view.status:
                    self.output, self.view.error, self.view.traceback = [], None, None
                self.progress = ""
                self.patch(frame, "status", "causality")
            case frames.CellConsolePayload():
                self.write(frame.stream, frame.text)
            case frames.CellOutputDeltaPayload():
                is_reply = frame.kind == "delta"
                self.write(*("stdout", frame.text) if is_reply else ("stderr", frame.text + "\n"))
            case frames.CellDisplayPayload():
                self.display(frame.index, frame.display)
            case frames.CellClearPayload():
                self.output = []
            case frames.CellOutputPayload():
                self.show(frame.stdout, frame.stderr, frame.displays or (), frame.output_order)
                self.patch(frame, "cache_hit", "duration_ms")
                self.view.error = self.view.traceback = None
            case frames.CellErrorPayload():
                self.show(frame.stdout, frame.stderr, frame.displays, frame.output_order)
                self.patch(frame, "error", "traceback", "duration_ms")
            case frames.CellIterationProgressPayload():
                self.progress = f"pass {frame.iteration + 1} of {frame.max_iter}"
            case frames.CellVariantProgressPayload():
                self.progress = f"variant {frame.variant} has ended"


class Mirror:
    def __init__(self) -> None:
        self.name = ""
        self.cells: dict[str, Cell] = {}
        self.notes: deque[frames.AgentNotePayload] = deque(maxlen=_MOST_NOTES)
        self.others: list[frames.PresenceEntry] = []
        self.faults: list[str] = []
        self.is_running = False
        self.job = ""

    def hear(self, frame: WireModel) -> None:
        match frame:
            case frames.NotebookStatePayload():
                self.name, self.is_running = frame.name, frame.running_cell_ids is not None
                self.cells = {view.id: Cell.of(view) for view in frame.cells}
            case frames.EnvironmentJobFinishedPayload():
                self.cells = {view.id: Cell.of(view) for view in frame.cells}
            case frames.CellRestoredPayload(cell=view) if view.id in self.cells:
                self.cells[view.id] = Cell.of(view)
            case frames.DagUpdatePayload():
                self._outline(frame)
            case frames.RunStartedPayload() | frames.RunFinishedPayload():
                self.is_running = isinstance(frame, frames.RunStartedPayload)
            case frames.AgentNotePayload():
                self.notes.append(frame)
            case frames.PresencePayload():
                self.others = [each for each in frame.principals if each.principal != frame.you]
            case _ if cell := self.cells.get(getattr(frame, "cell_id", "")):
                cell.hear(frame)
        if hasattr(frame, "diagnostics"):
            self.faults = [
                f"{each.file}{f':{each.line}' if each.line else ''}: {each.message}"
                for each in frame.diagnostics
            ]
        if job := getattr(frame, "environment_job", None):
            self.job = f"{job.action} {job.package or ''}".strip() * (job.status == "running")

    def _outline(self, update: frames.DagUpdatePayload) -> None:
        for outline in update.cells:
            if cell := self.cells.get(outline.id):
                edited = [n for n in ("source", "annotations") if getattr(outline, n) is not None]
                always = ("source_hash", "defines", "annotation_diagnostics", "variant_active")
                cell.patch(outline, *always, *edited)
