"""Opening a notebook's folder for the length of one command."""

from __future__ import annotations

import os
import sys
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from pathlib import Path

from strata.cli.outcome import SetupError, shortest
from strata.notebook.limits import DEFAULT_TIMEOUT_SECONDS
from strata.session.events import Event, JobStarted
from strata.session.session import Session, SessionOptions
from strata.store.store import DEFAULT_CAP_BYTES


@asynccontextmanager
async def opened(
    directory: Path | str, *, timeout: float | None = None, lasting: bool = False
) -> AsyncIterator[Session]:
    """A session that has synced nothing. Only a `lasting` one keeps spare kernels."""
    options = SessionOptions(
        pool_size=1 if lasting else 0,
        warm=lasting,
        default_timeout=timeout or DEFAULT_TIMEOUT_SECONDS,
        store_cap_bytes=_store_cap_bytes(),
    )
    session = Session(directory, options)
    try:
        await session.open(sync=False)
        yield session
    finally:
        await session.close()


async def prepare_to_run(session: Session, sync: bool = True) -> None:
    """Raises `SetupError` unless the notebook then has an environment."""
    unsubscribe = session.subscribe(_announce_sync)
    try:
        await session.open(sync)
    finally:
        unsubscribe()
    if problem := session.environment.problem:
        raise SetupError(problem.replace(str(session.path), shortest(session.path), 1))
    if session.environment.current is None:
        raise SetupError(f"{shortest(session.path)} has no environment yet; leave out --no-sync")


def _announce_sync(event: Event) -> None:
    if isinstance(event, JobStarted) and sys.stderr.isatty():
        print("Setting up the environment...", file=sys.stderr)


def _store_cap_bytes() -> int:
    """Read here, since the server's settings take longer to import than a cached run takes."""
    megabytes = os.environ.get("STRATA_NOTEBOOK_STORE_CAP_MB", "").strip()
    if megabytes and not (megabytes.isdecimal() and int(megabytes)):
        raise SetupError("STRATA_NOTEBOOK_STORE_CAP_MB must be a whole number above 0")
    return int(megabytes) * 2**20 if megabytes else DEFAULT_CAP_BYTES
