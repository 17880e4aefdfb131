"""`strata run --watch`: after each save, run what the save made out of date."""

from __future__ import annotations

import asyncio
import sys
from collections.abc import Collection
from contextlib import aclosing, suppress
from pathlib import Path

from watchfiles import awatch

from strata.cli.outcome import describe, tinted
from strata.notebook import files
from strata.notebook.errors import NotebookError
from strata.session.errors import SessionError
from strata.session.session import Session

_POLL_SECONDS = 1  # Files are also read this often, for disks that send no events.
_QUIET_MS = 30


async def run_on_every_save(session: Session, stop: asyncio.Event) -> None:
    print(tinted("Watching for saves. Ctrl-C stops.", "dim"), file=sys.stderr, flush=True)
    settled = _outstanding(session)
    trouble = None
    while not stop.is_set():
        try:
            session.runs.admit()
            trouble = None
            due = [c for c, state in _outstanding(session).items() if settled.get(c) != state]
            if due or session.environment.needs_sync:
                await session.runs.run_all(only=_with_dependants(session, due))
                settled = _outstanding(session)
                continue  # There may have been another save meanwhile.
            settled = _outstanding(session)
        except (NotebookError, SessionError) as error:
            if describe(error) != trouble:
                trouble = describe(error)
                print(f"error: {trouble}", file=sys.stderr, flush=True)
                continue
        await _next_change(_folders(session), stop)


def _outstanding(session: Session) -> dict[str, object]:
    """The cells that are not ready, and why. One that failed waits until its why changes."""
    states = {cell_id: session.runner.state(cell_id) for cell_id in session.runs.not_ready()}
    return {
        cell_id: (session.notebook.cell(cell_id).source_hash, state.status, state.causes)
        for cell_id, state in states.items()
    }


def _with_dependants(session: Session, cell_ids: Collection[str]) -> set[str]:
    return set(cell_ids).union(*map(session.runner.descendants, cell_ids))


def _folders(session: Session) -> set[Path]:
    paths = {session.notebook.cell_path(cell) for cell in session.notebook.cells}
    paths |= {session.path / files.MANIFEST, *session.runner.watched_paths()}
    return {folder for folder in {path.parent for path in paths} if folder.is_dir()}


async def _next_change(folders: Collection[Path], stop: asyncio.Event) -> None:
    """Returns when something in `folders` may have changed. Watches do not outlive a checkout."""
    changes = awatch(
        *folders,
        recursive=False,
        step=_QUIET_MS,
        stop_event=stop,
        rust_timeout=_POLL_SECONDS * 1000,
        yield_on_timeout=True,
    )
    try:
        async with aclosing(changes):
            await anext(changes, None)
    except (OSError, RuntimeError):  # Out of watches, or a folder has just gone.
        with suppress(TimeoutError):
            await asyncio.wait_for(stop.wait(), _POLL_SECONDS)
