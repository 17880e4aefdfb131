"""Opening a notebook for the length of one command."""

from __future__ import annotations

import asyncio
import os
import sys
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from pathlib import Path

from strata import system
from strata.cache.disk_space import DiskSpace
from strata.cache.store import DEFAULT_CAP_BYTES
from strata.cli.outcome import SetupError, describe, short_path
from strata.notebook.locations import real_notebook_path
from strata.notebook.secrets import is_never_saved
from strata.session.events import Event, JobStarted
from strata.session.session import Session, SessionOptions


@asynccontextmanager
async def open_session(
    directory: Path | str,
    *,
    timeout: float | None = None,
    long_lived: bool = False,
    runs_all: bool = False,
    is_detached: bool = False,
) -> AsyncIterator[Session]:
    """Open a session without syncing packages. Only a `long_lived` one starts kernels ahead.

    One that `runs_all` cells gets a spare for early cells, where that costs only a fork.
    """
    imports_on_demand = runs_all and not long_lived and system.CAN_FORK
    options = SessionOptions(
        pool_size=1 if long_lived or imports_on_demand else 0,
        imports_on_demand=imports_on_demand,
        warm=long_lived,
        default_timeout=timeout,
        uses_form=False,
        is_detached=is_detached,
        store_cap_bytes=_bytes_setting("STRATA_NOTEBOOK_STORE_CAP_MB", 1) or DEFAULT_CAP_BYTES,
        disk=disk_space(real_notebook_path(directory)),
    )
    session = Session(directory, options)
    secrets_on_disk = _literal_secrets(session)
    try:
        await session.open(sync=False)
        yield session
    finally:
        await session.close()
        if not long_lived and (blanked := sorted(secrets_on_disk - _literal_secrets(session))):
            name = session.notebook.storage.settings_file.name
            note = f"note: saving {name} blanked {', '.join(blanked)}"
            print(f"{note}; set secrets in the environment instead", file=sys.stderr)


async def prepare_to_run(session: Session, sync: bool = True) -> None:
    """Raises `SetupError` unless the notebook then has an environment and a folder to run in."""
    if not (folder := session.notebook.working_dir).is_dir():
        message = f"working_dir: {folder} is not a folder"
        raise SetupError(describe(session.notebook.storage.error_at(["working_dir"], message)))
    unsubscribe = session.events.subscribe(_announce_sync)
    try:
        await session.open(sync)
    finally:
        unsubscribe()
    if error := session.secrets.fetch_error:
        print(f"warning: secrets were not fetched. {error}", file=sys.stderr)
    for reason in session.environment.r_problems.values():
        print(f"warning: R cells cannot run. {reason}", file=sys.stderr)
    if problem := session.environment.problem:
        raise SetupError(problem.replace(str(session.folder), short_path(session.folder), 1))
    if session.environment.current is None:
        raise SetupError(f"{short_path(session.path)} has no environment yet; leave out --no-sync")


def _literal_secrets(session: Session) -> set[str]:
    manifest = session.notebook.manifest
    tables = (manifest.env, *(entry.env for entry in manifest.cells))
    names = {name for env in tables for name, value in env.items() if value}
    return {name for name in names if is_never_saved(name, manifest.secret_env)}


def _announce_sync(event: Event) -> None:
    if isinstance(event, JobStarted) and sys.stderr.isatty():
        print("Setting up the environment...", file=sys.stderr)


def disk_space(notebook: Path) -> DiskSpace:
    """The notebooks beside this one give way to it, and so do those that a server would list."""
    served = os.environ.get("STRATA_NOTEBOOK_STORAGE_DIR") or "~/.strata/notebooks"
    roots = {notebook.parent: 2, Path(os.path.expanduser(served)): 4}
    return DiskSpace(_bytes_setting("STRATA_NOTEBOOK_STORE_MIN_FREE_MB", 0), roots)


def _bytes_setting(variable: str, least: int) -> int | None:
    """Read here, since the server's settings take longer to import than a cached run takes."""
    megabytes = os.environ.get(variable, "").strip()
    if megabytes and not (megabytes.isdecimal() and int(megabytes) >= least):
        raise SetupError(f"{variable} must be a whole number{' above 0' if least else ''}")
    return int(megabytes) * 2**20 if megabytes else None


def sync_environment(path: Path) -> None:
    async def sync() -> None:
        async with open_session(path) as session:
            await prepare_to_run(session)

    asyncio.run(sync())
