"""The open sessions of a server, and the rules that end them."""

from __future__ import annotations

import asyncio
import time
from collections import Counter
from collections.abc import Awaitable, Callable, Hashable
from pathlib import Path
from weakref import WeakValueDictionary

from msgspec import Struct, field

from strata.notebook import locations
from strata.notebook.discovery import is_notebook
from strata.notebook.errors import InvalidEdit, NotANotebook
from strata.notebook.protocol.base import CloseReason
from strata.session.errors import Quiesced
from strata.session.holds import QuiesceHolds
from strata.session.session import Session
from strata.tasks import BackgroundTasks


class SessionRegistry(Struct, eq=False):
    """The open sessions of a server. An owner has at most one on each notebook."""

    _idle_seconds: float
    _max_sessions: int  # For each tenant.
    _min_available_mb: int | None
    _keep_disk_floor: Callable[[], Awaitable[object]]
    _sessions: dict[tuple[Path, Hashable], Session] = {}
    _tenants: dict[Session, str] = {}
    _closing: BackgroundTasks = field(default_factory=BackgroundTasks)
    _sweeper: asyncio.Task[None] | None = None
    _deleting: set[Path] = set()
    _locks: WeakValueDictionary[Path, asyncio.Lock] = field(default_factory=WeakValueDictionary)
    holds: QuiesceHolds = field(default_factory=QuiesceHolds)

    def sessions(self, folder: Path | None = None) -> list[Session]:
        """The open sessions, or those on `folder` and below it."""
        sessions = [session for session in self._sessions.values() if not session.document.closed]
        return [s for s in sessions if folder is None or s.path.is_relative_to(folder)]

    def owned_by(self, owner: Hashable) -> list[Session]:
        return [session for (_, whose), session in self._sessions.items() if whose == owner]

    async def session_for(
        self, path: Path, owner: Hashable, make: Callable[[], Awaitable[Session]], tenant: str = ""
    ) -> Session:
        """The owner's session on `path`, read from disk again, or else a new one from `make`."""
        if (path, owner) not in self._sessions:
            await self._relieve_memory()
        async with self._lock_for(path):
            if path in self._deleting:
                raise NotANotebook("it is being deleted", path)
            if session := self._sessions.get((path, owner)):
                if isinstance(fault := session.document.reload(), NotANotebook):
                    raise fault
                session.document.touch()
                return session
            session = self._sessions[path, owner] = await make()
            self._tenants[session] = tenant
            self._sweeper = self._sweeper or asyncio.create_task(self._sweep_forever())
            self._trim(keep=session)
            return session

    async def close(self, session: Session) -> None:
        """Raises while a cell runs or the environment is changing."""
        session.runs.check_idle()
        await asyncio.shield(self._end(session, "closed"))

    async def delete(self, path: Path) -> None:
        """Close every session on a notebook, and remove it. A file goes with its state alone."""
        async with self._lock_for(path):
            pass  # A session that is being made must be among those closed.
        if not is_notebook(path):
            raise NotANotebook("there is no notebook here", path)
        if self.holds.overlaps(path):
            raise Quiesced("the notebook is quiesced, so it cannot be deleted until it is released")
        if path in self._deleting:
            raise InvalidEdit("it is being deleted already", path)
        sessions = self.sessions(path)
        for session in sessions:
            session.runs.check_idle()
        self._deleting.add(path)
        try:
            await asyncio.gather(*(self._end(session, "deleted") for session in sessions))
            await asyncio.to_thread(locations.delete_notebook, path)
        finally:
            self._deleting.discard(path)

    async def quiesce(self, path: Path, timeout: float, max_hold: float) -> dict[Path, list[str]]:
        """Bring every notebook under `path` to rest, and return the cells that were stopped."""
        hold = self.holds.take(path)
        try:
            sessions = self.sessions(path)
            stopped = await asyncio.gather(*(_drain(session, timeout) for session in sessions))
        finally:
            hold.forbids_writes, hold.expires_at = True, time.monotonic() + max_hold
        cancelled: dict[Path, list[str]] = {}
        for session, cell_id in zip(sessions, stopped, strict=True):
            await session.document.wait_for_saves()
            if cell_id:
                cancelled.setdefault(session.path, []).append(cell_id)
        return cancelled

    async def sweep(self) -> None:
        """Close the sessions that are idle, too many, or short of memory."""
        deadline = time.monotonic() - self._idle_seconds
        for session in self._evictable():
            if session.document.last_used < deadline:
                self._end(session, "idle")
        self._trim()
        await self._relieve_memory()

    async def shut_down(self) -> None:
        if self._sweeper:
            self._sweeper.cancel()
        for session in self.sessions():
            self._end(session, "shutdown")
        await self._closing.wait()

    def _lock_for(self, path: Path) -> asyncio.Lock:
        return self._locks.setdefault(path, asyncio.Lock())

    async def _sweep_forever(self) -> None:
        while True:
            await asyncio.sleep(min(60.0, self._idle_seconds / 4))
            await self.sweep()
            await self._keep_disk_floor()

    def _evictable(self) -> list[Session]:
        """Least recently used first."""
        evictable = (session for session in self.sessions() if session.is_evictable)
        return sorted(evictable, key=lambda session: session.document.last_used)

    def _trim(self, keep: Session | None = None) -> None:
        counts = Counter(self._tenants.values())
        for session in self._evictable():
            if (
                session is not keep
                and counts[tenant := self._tenants[session]] > self._max_sessions
            ):
                counts[tenant] -= 1
                self._end(session, "session_limit")

    async def _relieve_memory(self) -> None:
        if (floor := self._min_available_mb) is None:
            return
        import psutil

        while psutil.virtual_memory().available < floor * 2**20 and (idle := self._evictable()):
            counts = Counter(self._tenants.values())
            oldest_of_largest = max(idle, key=lambda session: counts[self._tenants[session]])
            await asyncio.wait([self._end(oldest_of_largest, "memory")])

    def _end(self, session: Session, reason: CloseReason) -> asyncio.Task[None]:
        self._sessions = {key: s for key, s in self._sessions.items() if s is not session}
        self._tenants.pop(session, None)
        session.end(reason)
        return self._closing.start(session.close())


async def _drain(session: Session, timeout: float) -> str | None:
    """Let a session's work end, or stop it after `timeout`. Returns the cell that was stopped."""
    run, job = session.runs.current, session.environment.task
    if work := [task for task in (run and run.task, job) if task]:
        await asyncio.wait(work, timeout=timeout)
    stopped = session.runner.running
    await session.runs.cancel(reason="It was stopped because the notebook was quiesced.")
    await session.environment.cancel()
    await session.runner.wait_for_blobs()
    session.notes.flush()
    return stopped
