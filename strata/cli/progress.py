"""The text of `strata run`: a line for each cell, its output below, and errors by file."""

from __future__ import annotations

import asyncio
import re
import shlex
import time
from collections import Counter
from typing import TYPE_CHECKING

from strata.cache.trace import Failure
from strata.cli.outcome import (
    coloured,
    duration,
    has_colour,
    is_terminal,
    plural,
    short_path,
    write_flushed,
)
from strata.kernels.outputs import (
    ConsoleWritten,
    Displayed,
    Output,
    OutputCleared,
    Progressed,
    overwritten,
    without_colours,
)
from strata.notebook.document import Notebook
from strata.scheduler.statuses import CellFinished, CellResult, CellStarted
from strata.session.events import Event, RunFinished, RunStarted
from strata.session.session import Session

if TYPE_CHECKING:
    from rich.live import Live

_STREAM_AFTER_SECONDS = 0.4  # A quicker cell is printed once, when it ends.
_TICK_SECONDS = 0.1
_MAX_DISPLAY_LINES = 40
_SPINNER = "⠋⠙⠹⠸⠼⠴⠦⠧⠇⠏"
_ESCAPED = re.compile(r"\\([!-/:-@\[-`{-~])")
_FRAME = re.compile(r"File (cells/.+?)(?::|, line )(\d+)")


class ProgressReporter:
    """A subscriber that prints a run as it goes. With `quiet`, only failures and the summary."""

    def __init__(self, session: Session, quiet: bool) -> None:
        self._session = session
        self._quiet = quiet
        self._cells: dict[str, _PendingOutput] = {}
        self._streaming_cell: str | None = None  # The cell whose output was printed last.
        self._started = time.monotonic()
        self._timer: asyncio.TimerHandle | None = None
        self._live: Live | None = None

    def __call__(self, event: Event) -> None:
        match event:
            case RunStarted():
                self._started = time.monotonic()
                self._tick()
            case CellStarted() if not self._quiet:
                self._cells[event.cell_id] = _PendingOutput(f"{event.done + 1}/{event.total}")
            case ConsoleWritten() if event.cell_id in self._cells:
                self._cells[event.cell_id].add(event.text)
            case Displayed() if event.cell_id in self._cells:
                self._cells[event.cell_id].display(event.index, event.output)
            case OutputCleared() if event.cell_id in self._cells:
                self._cells[event.cell_id].clear()
            case Progressed(frame) if cell := self._cells.get(getattr(frame, "cell_id", "")):
                cell.stage = _stage(dict(frame)) or cell.stage
            case CellFinished():
                self._finish(event.result)
            case RunFinished():
                self._summarize(event)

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
            if is_terminal():
                self._show_spinner(cell_id, cell)

    def _show_spinner(self, cell_id: str, cell: _PendingOutput) -> None:
        from rich.live import Live
        from rich.text import Text

        elapsed = duration((time.monotonic() - cell.started) * 1000)
        unfinished = without_colours(overwritten(cell.text))  # Most often a progress bar.
        title = f"{without_colours(self._title(cell_id))}  {cell.stage}".rstrip()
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
        was_streaming = self._streaming_cell == result.cell_id
        self._write(_indented(text) + line if was_streaming else line + _indented(text))
        self._streaming_cell = None
        if result.outcome == "error" and result.failure:
            self._write(_failure_text(self._session.notebook, result.cell_id, result.failure))

    def _summarize(self, run: RunFinished) -> None:
        if self._timer:
            self._timer.cancel()
        self._cells.clear()
        kinds = Counter("cached" if r.cache_hit else r.outcome for r in run.results.values())
        names = {"ok": "ran", "cached": "cached", "error": "failed", "skipped": "skipped"}
        tally = ", ".join(f"{kinds[kind]} {name}" for kind, name in names.items() if kinds[kind])
        took = duration((time.monotonic() - self._started) * 1000)
        start = "Cancelled after" if run.cancelled else f"{plural(len(run.results), 'cell')} in"
        summary = f"{start} {took}: {tally}".removesuffix(": ")
        self._write(coloured(summary, "green" if run.success else "red") + "\n")

    def _title(self, cell_id: str) -> str:
        notebook = self._session.notebook
        if cell_id not in notebook.positions:
            return cell_id  # It was deleted while it ran.
        cell = notebook.cell(cell_id)
        path = short_path(notebook.cell_path(cell))
        return (
            f"{cell.annotations.name}  {coloured(path, 'dim')}" if cell.annotations.name else path
        )

    def _write(self, text: str) -> None:
        if self._live:
            self._live.stop()
            self._live = None
        write_flushed(text if has_colour() else without_colours(text))


class _PendingOutput:
    """The output of a running cell that has not been shown yet."""

    def __init__(self, position: str) -> None:
        self.position = position
        self.started = time.monotonic()
        self.streamed = False
        self.stage = ""
        self._pieces: list[str] = []
        self._displays = 0

    @property
    def text(self) -> str:
        return "".join(self._pieces)

    def add(self, text: str) -> None:
        self._pieces.append(text)

    def display(self, index: int, output: Output) -> None:
        if index >= self._displays:  # Updates are skipped: they may come many times a second.
            self._displays = index + 1
            self.add(display_text(output.get("data", {})))

    def clear(self) -> None:
        self._pieces, self._displays = [], 0

    def take_lines(self) -> str:
        lines, newline, rest = self.text.rpartition("\n")
        self._pieces = [rest[rest.rstrip("\r").rfind("\r") + 1 :]]
        return lines + newline


def display_text(bundle: dict[str, str]) -> str:
    text = bundle.get("text/markdown") or bundle.get("text/plain") or f"[{', '.join(bundle)}]"
    if "text/markdown" in bundle and str(text).startswith("|"):  # Such as a query's result.
        text = _ESCAPED.sub(r"\1", text)
    lines = str(text).split("\n")
    if (extra := len(lines) - _MAX_DISPLAY_LINES) > 0:
        lines[_MAX_DISPLAY_LINES:] = [f"[{plural(extra, 'more line')}]"]
    return "".join(f"{line[:2000]}\n" for line in lines)


def _failure_text(notebook: Notebook, cell_id: str, failure: Failure) -> str:
    """The traceback, then `path:line: message` for the last frame that is in a cell."""
    traceback = failure.traceback or ""
    location = cell_id
    if frames := _FRAME.findall(without_colours(traceback)):
        file, line = frames[-1]
        location = f"{short_path(notebook.path / file)}:{line}"
    elif cell_id in notebook.positions:
        location = f"{short_path(notebook.cell_path(notebook.cell(cell_id)))}:1"
    text = f"{_indented(traceback)}{coloured(f'{location}: {failure.message}', 'red')}\n"
    if failure.missing_module:
        from strata.interchange.packages import distribution_for

        package = distribution_for(failure.missing_module) or "PACKAGE"
        text += (
            f"To install it: strata dep add {shlex.join([short_path(notebook.path), package])}\n"
        )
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
    lines = overwritten(text).removesuffix("\n").split("\n") if text else []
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
