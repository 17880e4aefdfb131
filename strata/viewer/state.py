"""The viewer's copy of a session's state, kept up to date from its frames."""

from __future__ import annotations

from collections import deque
from collections.abc import Sequence

from msgspec import Struct

from strata.notebook import ws_payloads as frames
from strata.notebook.protocol.base import WireModel
from strata.notebook.protocol.cells import CellView, ConsoleSpan, Display, DisplaySpan
from strata.notebook.protocol.state import RunQueueView

_MAX_NOTES = 3
_MAX_STREAM_CHARACTERS = 200_000  # The end of it is kept.


class StreamText(Struct, frozen=True):
    """Consecutive text that a cell wrote to one stream."""

    stream: str
    text: str


class ViewerCell(Struct, eq=False):
    """One cell: the server's view of it, and its output in order."""

    view: CellView
    output: list[StreamText | Display] = []
    progress: str = ""

    @classmethod
    def of(cls, view: CellView) -> ViewerCell:
        cell = cls(view)
        cell.set_output(
            view.console_stdout,
            view.console_stderr,
            view.displays_before_failure or view.display_outputs,
            view.output_order,
        )
        return cell

    def patch(self, source: WireModel, *names: str) -> None:
        self.view = self.view.model_copy(update={name: getattr(source, name) for name in names})

    def set_output(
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
        if isinstance(last, StreamText) and last.stream == stream:
            text = last.text + text
            self.output.pop()
        self.output.append(StreamText(stream, text[-_MAX_STREAM_CHARACTERS:]))

    def display(self, index: int, display: Display) -> None:
        positions = [at for at, item in enumerate(self.output) if isinstance(item, Display)]
        if index < len(positions):
            self.output[positions[index]] = display
        else:
            self.output.append(display)

    def apply(self, frame: WireModel) -> None:
        match frame:
            case frames.CellStatusPayload():
                if frame.status == "running" and self.view.status != "running":
                    self.output, self.view.error, self.view.traceback = [], None, None
                self.progress = ""
                self.patch(frame, "status", "causality", "partial", "interruption")
            case frames.CellConsolePayload():
                self.write(frame.stream, frame.text)
            case frames.CellOutputDeltaPayload(kind="delta"):
                self.write("stdout", frame.text)
            case frames.CellOutputDeltaPayload():
                self.write("stderr", frame.text + "\n")
            case frames.CellDisplayPayload():
                self.display(frame.index, frame.display)
            case frames.CellClearPayload():
                self.output = []
            case frames.CellOutputPayload():
                self.set_output(
                    frame.stdout, frame.stderr, frame.displays or (), frame.output_order
                )
                self.patch(frame, "cache_hit", "duration_ms")
                self.view.error = self.view.traceback = None
            case frames.CellErrorPayload():
                self.set_output(frame.stdout, frame.stderr, frame.displays, frame.output_order)
                self.patch(frame, "error", "traceback", "duration_ms")
            case frames.CellIterationProgressPayload():
                self.progress = f"pass {frame.iteration + 1} of {frame.max_iter}"
            case frames.CellVariantProgressPayload():
                self.progress = f"variant {frame.variant} has ended"


class ViewerState:
    """A notebook's cells, and the facts that the top bar shows."""

    def __init__(self) -> None:
        self.name = ""
        self.cells: dict[str, ViewerCell] = {}
        self.notes: deque[frames.AgentNotePayload] = deque(maxlen=_MAX_NOTES)
        self.collaborators: list[frames.PresenceEntry] = []
        self.file_errors: list[str] = []
        self.is_running = self.is_stopping = False
        self.queued: list[str | None] = []  # The cell of each queued run, if it is for one.
        self.job = ""

    def apply(self, frame: WireModel) -> None:
        match frame:
            case frames.NotebookStatePayload():
                self.name, self.is_running = frame.name, frame.running_cell_ids is not None
                self.cells = {view.id: ViewerCell.of(view) for view in frame.cells}
                self._apply_queue(frame.run_queue)
            case frames.RunQueuePayload():
                self._apply_queue(frame)
            case frames.EnvironmentJobFinishedPayload():
                self.cells = {view.id: ViewerCell.of(view) for view in frame.cells}
            case frames.CellRestoredPayload(cell=view) if view.id in self.cells:
                self.cells[view.id] = ViewerCell.of(view)
            case frames.DagUpdatePayload():
                self._apply_dag(frame)
            case frames.RunStartedPayload() | frames.RunFinishedPayload():
                self.is_running = isinstance(frame, frames.RunStartedPayload)
                self.is_stopping = False
            case frames.AgentNotePayload():
                self.notes.append(frame)
            case frames.PresencePayload():
                self.collaborators = [p for p in frame.principals if p.principal != frame.you]
            case _ if cell := self.cells.get(getattr(frame, "cell_id", "")):
                cell.apply(frame)
        if hasattr(frame, "diagnostics"):
            self.file_errors = [
                f"{each.file}{f':{each.line}' if each.line else ''}: {each.message}"
                for each in frame.diagnostics
            ]
        if job := getattr(frame, "environment_job", None):
            label = f"{job.action} {job.package or ''}".strip()
            self.job = label if job.status == "running" else ""

    def _apply_queue(self, queue: RunQueueView) -> None:
        self.queued, self.is_stopping = [each.cell_id for each in queue.waiting], queue.is_stopping

    def _apply_dag(self, update: frames.DagUpdatePayload) -> None:
        for outline in update.cells:
            if cell := self.cells.get(outline.id):
                edited = [n for n in ("source", "annotations") if getattr(outline, n) is not None]
                always = ("source_hash", "defines", "annotation_diagnostics", "variant_active")
                cell.patch(outline, *always, *edited)
