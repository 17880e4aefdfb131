"""`strata run`: the whole notebook, once or after every save, reported as text or as JSON."""

from __future__ import annotations

import asyncio
import hashlib
import os
import re
import shlex
import sys
import time
from argparse import Namespace
from collections import Counter
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from msgspec import Struct, field

from strata import system
from strata.cache.trace import Failure
from strata.cli import outcome
from strata.cli.outcome import SetupError, coloured, duration, plural, short_path
from strata.cli.sessions import open_session, prepare_to_run
from strata.environments.selection import PYTHON_VARIABLE
from strata.kernels import outputs
from strata.kernels.choices import has_own_kernel
from strata.notebook import files
from strata.notebook.document import Notebook
from strata.scheduler.statuses import CellFinished, CellResult, CellStarted
from strata.session import events
from strata.session.errors import SessionError
from strata.session.session import Session

if TYPE_CHECKING:
    from rich.live import Live

MAX_CONSOLE_CHARACTERS = 10_000
_STREAM_AFTER_SECONDS = 0.4  # A quicker cell is printed once, when it ends.
_TICK_SECONDS = 0.1
_SPINNER = "⠋⠙⠹⠸⠼⠴⠦⠧⠇⠏"
_COLOURS = r"(?:\x1b\[[\d;]*m)*"
_FRAME = re.compile(rf"File {_COLOURS}(cells/[^\x1b\n]+?){_COLOURS}(?::|, line ){_COLOURS}(\d+)")


def run(args: Namespace) -> int:
    try:
        return asyncio.run(_run(args))
    except SessionError as error:
        raise SetupError(str(error)) from None


async def _run(args: Namespace) -> int:
    async with open_session(args.directory, timeout=args.timeout, long_lived=args.watch) as session:
        await prepare_to_run(session, sync=not args.no_sync)
        if error := session.runner.dag().error:
            raise SetupError(error)
        as_text = args.format == "human"
        reporter = _TextReporter(session, args.quiet) if as_text else _JsonReporter(session)
        session.events.subscribe(reporter)
        stop = _stop_on_signals(session)
        if args.watch:
            await _run_on_every_save(session, stop, args.force)
            return outcome.OK
        results = await session.runs.run_all(rerun=args.force)
        if stop.is_set():
            return outcome.INTERRUPTED
        return (
            outcome.OK
            if all(result.outcome == "ok" for result in results.values())
            else outcome.FAILED
        )


def _stop_on_signals(session: Session) -> asyncio.Event:
    """Ctrl-C cancels the run, so that what finished is still stored and reported."""
    stop = asyncio.Event()

    def cancel() -> None:
        stop.set()
        session.tasks.start(session.runs.cancel(reason="It was stopped from the command line."))

    system.on_interrupt(cancel, or_terminate=True)
    return stop


class _JsonReporter:
    """A subscriber that prints one JSON document when a run ends."""

    def __init__(self, session: Session) -> None:
        self._session = session
        self._started = time.perf_counter()

    def __call__(self, event: events.Event) -> None:
        if isinstance(event, events.RunStarted):
            self._started = time.perf_counter()
        elif isinstance(event, events.RunFinished):
            order = self._session.runner.dag().topological_order
            outcome.print_json(
                {
                    "notebook": str(self._session.path),
                    "success": event.success,
                    "duration_ms": round((time.perf_counter() - self._started) * 1000),
                    "cells": [self._cell(cell_id, event) for cell_id in order],
                }
            )

    def _cell(self, cell_id: str, run: events.RunFinished) -> dict[str, Any]:
        result = run.results.get(cell_id) or CellResult(cell_id, "skipped")
        report: dict[str, Any] = {
            "id": cell_id,
            "status": "error" if result.outcome == "cancelled" else result.outcome,
            "duration_ms": round(result.duration_ms),
            "cache_hit": result.cache_hit,
        }
        cell = self._session.notebook.cell(cell_id)
        if cell.language == "markdown" or not cell.source.strip():
            return report | {"status": "ok", "reason": "nothing to run"}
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


async def _run_on_every_save(session: Session, stop: asyncio.Event, rerun: bool) -> None:
    from strata.session.watching.watcher import SessionWatcher  # Too slow for a cached run.

    autorun = session.feature(SessionWatcher).autorun
    with autorun.forced():
        autorun.supervise(first := session.runs.start_all(rerun))
        session.events.subscribe(_WatchReporter(session))
        await asyncio.shield(first.task)
        if not stop.is_set():
            _log(coloured("Watching for saves. Ctrl-C stops.", "dim"))
        await stop.wait()


class _WatchReporter:
    """A subscriber that reports events between runs on stderr, so that stdout holds only runs."""

    def __init__(self, session: Session) -> None:
        self._session = session
        self._last_error: str | None = None
        self._unlisted = set(session.document.unlisted_files)

    def __call__(self, event: events.Event) -> None:
        match event:
            case events.RunStarted():
                _log(_timestamped(""))
            case events.NothingToRun():
                _log(_timestamped("nothing to run"))
            case events.DiagnosticsChanged():
                self._report_files()
            case events.JobStarted():
                _log(_timestamped("syncing the environment"))
            case events.JobFinished(job) if job.error:
                folder = self._session.folder
                problem = job.error.replace(str(folder), short_path(folder), 1)
                _log(coloured(f"error: {problem}", "red"))

    def _report_files(self) -> None:
        disk, folder = self._session.document, self._session.path
        fault = outcome.describe(disk.fault) if disk.fault else None
        if fault and fault != self._last_error:
            _log(coloured(f"error: {fault}", "red"))
        elif self._last_error and not fault:
            _log(_timestamped("the notebook is valid again"))
        for name in sorted(set(disk.unlisted_files) - self._unlisted):
            path = short_path(folder / files.CELLS / name)
            command = shlex.join(["strata", "cell", "add", short_path(folder), "--file", path])
            _log(f"{path} is not a cell yet. To add it: {command}")
        self._last_error, self._unlisted = fault, set(disk.unlisted_files)


def _timestamped(text: str) -> str:
    return coloured(f"\n[{time.strftime('%X')}] {text}".rstrip(), "dim")


def _log(text: str) -> None:
    print(text, file=sys.stderr, flush=True)


class _TextReporter:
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
            if outcome.is_terminal():
                self._show_spinner(cell_id, cell)

    def _show_spinner(self, cell_id: str, cell: _PendingOutput) -> None:
        from rich.live import Live
        from rich.text import Text

        elapsed = duration((time.monotonic() - cell.started) * 1000)
        unfinished = outputs.without_colours(
            outputs.overwritten(cell.text)
        )  # Most often a progress bar.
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
        was_streaming = self._streaming_cell == result.cell_id
        self._write(_indented(text) + line if was_streaming else line + _indented(text))
        self._streaming_cell = None
        if result.outcome == "error" and result.failure:
            self._write(_failure_text(self._session.notebook, result.cell_id, result.failure))

    def _summarize(self, run: events.RunFinished) -> None:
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
        path = outcome.short_location(notebook.locate(cell))
        name = cell.annotations.name
        return f"{name}  {coloured(path, 'dim')}" if name else path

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
            self.add(outcome.display_text(output.get("data", {})))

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
    by_file = {f"{files.CELLS}/{cell.file}": cell for cell in notebook.cells}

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
        outcome.display_text(output["data"]) if "data" in output else output.get("text", "")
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
