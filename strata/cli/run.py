"""`strata run`: the whole notebook, once or after every save."""

from __future__ import annotations

import asyncio
import hashlib
import shlex
import sys
import time
from argparse import Namespace
from collections.abc import Mapping
from typing import Any

from strata import system
from strata.cli.outcome import (
    FAILED,
    INTERRUPTED,
    OK,
    SetupError,
    coloured,
    describe,
    print_json,
    short_path,
)
from strata.cli.progress import ProgressReporter
from strata.cli.sessions import open_session, prepare_to_run
from strata.kernels.outputs import without_colours
from strata.notebook import files
from strata.scheduler.statuses import CellResult
from strata.session.errors import SessionError
from strata.session.events import (
    DiagnosticsChanged,
    Event,
    JobFinished,
    JobStarted,
    NothingToRun,
    RunFinished,
    RunStarted,
)
from strata.session.session import Session

MAX_CONSOLE_CHARACTERS = 10_000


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
        session.events.subscribe(
            ProgressReporter(session, args.quiet)
            if args.format == "human"
            else _JsonReporter(session)
        )
        stop = _stop_on_signals(session)
        if args.watch:
            await _run_on_every_save(session, stop, args.force)
            return OK
        results = await session.runs.run_all(rerun=args.force)
        if stop.is_set():
            return INTERRUPTED
        return OK if all(result.outcome == "ok" for result in results.values()) else FAILED


def _stop_on_signals(session: Session) -> asyncio.Event:
    """Ctrl-C cancels the run, so that what finished is still stored and reported."""
    stop = asyncio.Event()

    def cancel() -> None:
        stop.set()
        session.tasks.start(session.runs.cancel())

    system.on_interrupt(cancel, or_terminate=True)
    return stop


class _JsonReporter:
    """A subscriber that prints one JSON document when a run ends."""

    def __init__(self, session: Session) -> None:
        self._session = session
        self._started = time.perf_counter()

    def __call__(self, event: Event) -> None:
        if isinstance(event, RunStarted):
            self._started = time.perf_counter()
        elif isinstance(event, RunFinished):
            order = self._session.runner.dag().topological_order
            print_json(
                {
                    "notebook": str(self._session.path),
                    "success": event.success,
                    "duration_ms": round((time.perf_counter() - self._started) * 1000),
                    "cells": [self._cell(cell_id, event) for cell_id in order],
                }
            )

    def _cell(self, cell_id: str, run: RunFinished) -> dict[str, Any]:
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
            traceback = failure.traceback and without_colours(failure.traceback)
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
    from strata.session.watching.watcher import (
        SessionWatcher,  # Too slow to import for a cached run.
    )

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

    def __call__(self, event: Event) -> None:
        match event:
            case RunStarted():
                _log(_timestamped(""))
            case NothingToRun():
                _log(_timestamped("nothing to run"))
            case DiagnosticsChanged():
                self._report_files()
            case JobStarted():
                _log(_timestamped("syncing the environment"))
            case JobFinished(job) if job.error:
                folder = self._session.path
                problem = job.error.replace(str(folder), short_path(folder), 1)
                _log(coloured(f"error: {problem}", "red"))

    def _report_files(self) -> None:
        disk, folder = self._session.document, self._session.path
        fault = describe(disk.fault) if disk.fault else None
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
