"""A run as text in a terminal: each cell's mark, output and error, and a summary."""

from __future__ import annotations

import asyncio
import os
import re
import shlex
import time
from collections import Counter
from typing import TYPE_CHECKING

from msgspec import Struct, field

from strata.cache.trace import Failure
from strata.cli import outcome
from strata.cli.cell_names import first_line, is_generated, renamed
from strata.cli.displays import display_text
from strata.cli.outcome import coloured, duration, short_path
from strata.environments.selection import PYTHON_VARIABLE
from strata.interchange.run_report import RunRecord
from strata.kernels import outputs
from strata.kernels.choices import has_own_kernel
from strata.notebook import locations
from strata.notebook.document import Notebook
from strata.scheduler.statuses import CellFinished, CellResult, CellStarted
from strata.session import events
from strata.session.session import Session
from strata.wording import plural

if TYPE_CHECKING:
    from rich.live import Live


_STREAM_AFTER_SECONDS = 0.4  # A quicker cell is printed once, when it ends.
_TICK_SECONDS = 0.1
_SPINNER = "⠋⠙⠹⠸⠼⠴⠦⠧⠇⠏"
_COLOURS = r"(?:\x1b\[[\d;]*m)*"
_FRAME = re.compile(
    rf"File{_COLOURS} {_COLOURS}(cells/[^\x1b\n]+?){_COLOURS}(?::|, line ){_COLOURS}(\d+)"
)


class TextReporter:
    """A subscriber that prints a run as it goes. With `quiet`, only failures and the summary."""

    def __init__(self, session: Session, quiet: bool) -> None:
        self._session = session
        self._quiet = quiet
        self._cells: dict[str, _PendingOutput] = {}
        self._streaming_cell: str | None = None  # The cell whose output was printed last.
        self._started = time.monotonic()
        self._timer: asyncio.TimerHandle | None = None
        self._live: Live | None = None

    def __call__(self, event: events.Event) -> None:
        match event:
            case events.RunStarted():
                self._started = time.monotonic()
                self._tick()
            case CellStarted() if not self._quiet:
                self._cells[event.cell_id] = _PendingOutput(f"{event.done + 1}/{event.total}")
            case outputs.ConsoleWritten() if event.cell_id in self._cells:
                self._cells[event.cell_id].add(event.text)
            case outputs.Displayed() if event.cell_id in self._cells:
                self._cells[event.cell_id].display(event.index, event.output)
            case outputs.OutputCleared() if event.cell_id in self._cells:
                self._cells[event.cell_id].clear()
            case outputs.Progressed(frame) if cell := self._cells.get(
                getattr(frame, "cell_id", "")
            ):
                cell.stage = _stage(dict(frame)) or cell.stage
            case CellFinished():
                self._finish(event.result)
            case events.RunFinished():
                self._summarize(event, time.monotonic() - self._started)

    def print_whole(self, run: RunRecord, heading: str) -> None:
        """Print a run that has ended, and that this subscriber did not follow."""
        self._write(f"{heading}\n")
        for result in filter(None, map(run.results.get, run.order)):
            self._finish(result)
        self._summarize(run, run.ended - run.began)

    def _tick(self) -> None:
        self._timer = asyncio.get_running_loop().call_later(_TICK_SECONDS, self._tick)
        for cell_id, cell in self._cells.items():
            if time.monotonic() - cell.started < _STREAM_AFTER_SECONDS:
                continue
            if text := cell.take_lines():
                if self._streaming_cell != cell_id:
                    self._write(f"{coloured('…', 'dim')} {self._title(cell_id)}\n")
                self._write(_indented(text))
                self._streaming_cell, cell.streamed = cell_id, True
            if outcome.is_terminal():
                self._show_spinner(cell_id, cell)

    def _show_spinner(self, cell_id: str, cell: _PendingOutput) -> None:
        from rich.live import Live
        from rich.text import Text

        elapsed = duration((time.monotonic() - cell.started) * 1000)
        # The line that is still being written, most often a progress bar.
        unfinished = outputs.without_colours(outputs.overwritten(cell.text))
        title = f"{outputs.without_colours(self._title(cell_id))}  {cell.stage}".rstrip()
        frame = _SPINNER[int(time.monotonic() / _TICK_SECONDS) % len(_SPINNER)]
        label = Text(
            f"{frame} {cell.position}  {title}  {elapsed}  {unfinished[:200]}", no_wrap=True
        )
        if self._live is None:
            self._live = Live(auto_refresh=False, transient=True)
            self._live.start()
        self._live.update(label, refresh=True)

    def _finish(self, result: CellResult) -> None:
        cell = self._cells.pop(result.cell_id, None)
        if self._quiet and result.outcome != "error":
            return
        text = cell.text if cell and cell.streamed else _whole_output(result)
        line = f"{_mark(result)} {self._title(result.cell_id)}  {_note(result)}\n"
        if result.repeat_reason:
            line += f"  {coloured(renamed(result.repeat_reason, self._located), 'dim')}\n"
        was_streaming = self._streaming_cell == result.cell_id
        self._write(_indented(text) + line if was_streaming else line + _indented(text))
        self._streaming_cell = None
        if result.outcome == "error" and result.failure:
            self._write(_failure_text(self._session.notebook, result.cell_id, result.failure))

    def _summarize(self, run: events.RunFinished | RunRecord, seconds: float) -> None:
        if self._timer:
            self._timer.cancel()
        self._cells.clear()
        kinds = Counter("cached" if r.cache_hit else r.outcome for r in run.results.values())
        names = {"ok": "ran", "cached": "cached", "error": "failed", "skipped": "skipped"}
        tally = ", ".join(f"{kinds[kind]} {name}" for kind, name in names.items() if kinds[kind])
        took = duration(seconds * 1000)
        start = "Cancelled after" if run.cancelled else f"{plural(len(run.results), 'cell')} in"
        summary = f"{start} {took}: {tally}".removesuffix(": ")
        self._write(coloured(summary, "green" if run.success else "red") + "\n")

    def _title(self, cell_id: str) -> str:
        notebook = self._session.notebook
        if cell_id not in notebook.positions:
            return cell_id  # It was deleted while it ran.
        cell = notebook.cell(cell_id)
        path = outcome.short_location(notebook.locate(cell))
        name = cell.annotations.name
        if not name and path.endswith(f"#{cell_id}") and is_generated(cell_id):
            name = first_line(self._session.runner.redactor.text(cell.source))
        return f"{name}  {coloured(path, 'dim')}" if name else path

    def _located(self, cell_id: str) -> str:
        """A cell's place, if its id is no part of that, as in a script."""
        notebook = self._session.notebook
        if cell_id not in notebook.positions:
            return cell_id
        place = outcome.short_location(notebook.locate(notebook.cell(cell_id)))
        return cell_id if cell_id in place else place

    def _write(self, text: str) -> None:
        if self._live:
            self._live.stop()
            self._live = None
        outcome.write_flushed(text if outcome.has_colour() else outputs.without_colours(text))


class _PendingOutput(Struct, eq=False):
    """The output of a running cell that has not been shown yet."""

    position: str
    started: float = field(default_factory=time.monotonic)
    streamed: bool = False
    stage: str = ""
    _pieces: list[str] = []
    _displays: int = 0

    @property
    def text(self) -> str:
        return "".join(self._pieces)

    def add(self, text: str) -> None:
        self._pieces.append(text)

    def display(self, index: int, output: outputs.Output) -> None:
        if index >= self._displays:  # Updates are skipped: they may come many times a second.
            self._displays = index + 1
            self.add(display_text(output.get("data", {})))

    def clear(self) -> None:
        self._pieces, self._displays = [], 0

    def take_lines(self) -> str:
        lines, newline, rest = self.text.rpartition("\n")
        self._pieces = [rest[rest.rstrip("\r").rfind("\r") + 1 :]]
        return lines + newline


def _failure_text(notebook: Notebook, cell_id: str, failure: Failure) -> str:
    """The traceback, then `path:line: message` for the last frame that is in a cell."""
    traceback = failure.traceback or ""
    location = cell_id
    by_file = {f"{locations.CELLS}/{cell.file}": cell for cell in notebook.cells}

    def locate(frame: re.Match[str]) -> str:
        nonlocal location
        if frame[1] not in by_file:
            return frame[0]
        location = outcome.short_location(notebook.locate(by_file[frame[1]], int(frame[2])))
        return frame[0] if notebook.path == notebook.folder else f"File {location}"

    if cell_id in notebook.positions:
        location = outcome.short_location(notebook.locate(notebook.cell(cell_id), 1))
    traceback = _FRAME.sub(locate, traceback)
    text = f"{_indented(traceback)}{coloured(f'{location}: {failure.message}', 'red')}\n"
    if failure.missing_module:
        from strata.interchange.packages import distribution_for

        package = distribution_for(failure.missing_module) or "PACKAGE"
        command = ["strata", "dep", "add", short_path(notebook.path), package]
        if python := os.environ.get(PYTHON_VARIABLE):
            command += ["--python", python]
        if cell_id in notebook.positions and has_own_kernel(notebook, cell_id):
            command += ["--cell", cell_id]
        text += f"To install it: {shlex.join(command)}\n"
    return text


def _stage(frame: dict[str, object]) -> str:
    match frame:
        case {"iteration": int(index), "max_iter": most}:
            return f"pass {index + 1}/{most}"
        case {"variant": _, "index": int(index), "total": total}:
            return f"variant {index + 1}/{total}"
        case {"kind": "retry", "attempt": attempt}:
            return f"attempt {attempt}"
    return ""


def _whole_output(result: CellResult) -> str:
    parts = (
        display_text(output["data"]) if "data" in output else output.get("text", "")
        for output in result.outputs
    )
    return "".join(parts)


def _indented(text: str) -> str:
    lines = outputs.overwritten(text).removesuffix("\n").split("\n") if text else []
    return "".join(f"    {line}\n" for line in lines)


def _mark(result: CellResult) -> str:
    marks = {"ok": ("✓", "green"), "error": ("✗", "red")}
    return coloured(*marks.get(result.outcome, ("-", "yellow")))


def _note(result: CellResult) -> str:
    if result.outcome == "skipped":
        return coloured("skipped: a cell that it needs failed", "dim")
    if result.outcome == "cancelled":
        return coloured("cancelled", "yellow")
    return coloured("cached" if result.cache_hit else duration(result.duration_ms), "dim")
