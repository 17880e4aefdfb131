"""`strata run`: the whole notebook, once or after every save."""

from __future__ import annotations

import asyncio
import hashlib
import time
from argparse import Namespace
from collections.abc import Mapping
from typing import Any

from strata import system
from strata.cli.outcome import FAILED, INTERRUPTED, OK, SetupError, print_json
from strata.cli.progress import Progress
from strata.cli.sessions import opened, prepare_to_run
from strata.kernels.outputs import without_colours
from strata.scheduler.statuses import CellResult
from strata.session.errors import SessionError
from strata.session.events import Event, RunFinished, RunStarted
from strata.session.session import Session

MAX_CONSOLE_CHARACTERS = 10_000


def run(args: Namespace) -> int:
    try:
        return asyncio.run(_run(args))
    except SessionError as error:
        raise SetupError(str(error)) from None


async def _run(args: Namespace) -> int:
    async with opened(args.directory, timeout=args.timeout, lasting=args.watch) as session:
        await prepare_to_run(session, sync=not args.no_sync)
        if error := session.runner.dag().error:
            raise SetupError(error)
        session.subscribe(
            Progress(session, args.quiet) if args.format == "human" else _Json(session)
        )
        stop = _stop_on_signals(session)
        if args.watch:
            from strata.cli.watch import run_on_every_save

            await run_on_every_save(session, stop, args.force)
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
        session.spawn(session.runs.cancel())

    system.on_interrupt(cancel, or_terminate=True)
    return stop


class _Json:
    """Prints one document when a run ends."""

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
        report |= {stream: _cut(result.console(stream)) for stream in ("stdout", "stderr")}
        if failure := result.failure:
            traceback = failure.traceback and without_colours(failure.traceback)
            report |= {"error": failure.message, "traceback": traceback, "error_code": failure.code}
        elif result.outcome == "ok":
            report |= {"provenance_hash": result.provenance, "outputs": _values(result.values)}
        return report


def _cut(text: str) -> str:
    extra = len(text) - MAX_CONSOLE_CHARACTERS
    return text if extra <= 0 else f"{text[:MAX_CONSOLE_CHARACTERS]}\n[{extra:,} more characters]"


def _values(values: Mapping[str, str]) -> list[dict[str, Any]]:
    """The SHA-256 is of the store's own hash: as good for comparing runs, and no value is read."""
    return [
        {
            "name": name,
            "artifact_id": digest,
            "version": 1,
            "content_sha256": hashlib.sha256(digest.encode()).hexdigest(),
        }
        for name, digest in values.items()
    ]
