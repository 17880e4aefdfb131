"""A session's debugger. A run under it holds the session as any run does, and is never stored.

It has a scratch kernel with copies of the cell's inputs. So nothing that is evaluated or changed
there, and nothing that debugpy imports or reads, can reach a result.
"""

from __future__ import annotations

import asyncio
from collections.abc import Mapping, Sequence
from functools import partial

from strata.environments.environment import SyncError
from strata.notebook.document import Cell
from strata.notebook.protocol.server_frames import DebugStatePayload
from strata.scheduler.runner import Results
from strata.scheduler.scratch import ScratchFailed
from strata.session.debugging.run import DebugRun
from strata.session.errors import SessionError
from strata.session.events import Broadcast
from strata.session.queue import RunRequest, Submission
from strata.session.runs import Run
from strata.session.session import Session

_ANNOUNCE_SECONDS = 0.03  # A step that ends within this is never shown as running.

Breakpoints = Mapping[str, Sequence[int]]


class Debugger:
    """The starter of runs under debugpy. All of a session's clients see the same one."""

    def __init__(self, session: Session) -> None:
        self._session = session
        self._announcing: asyncio.TimerHandle | None = None
        self.current: DebugRun | None = None

    @property
    def state(self) -> DebugStatePayload | None:
        return self.current.state if self.current else None

    def submit(self, request: RunRequest, breakpoints: Breakpoints, replay: bool) -> Submission:
        """With `replay`, cells that have side effects may be replayed for the cell's inputs."""
        start = partial(self._start, request.cell_id or "", breakpoints, replay)
        return self._session.queue.submit(request, start, covers=(), options="debug")

    def _start(self, cell_id: str, breakpoints: Breakpoints, replay: bool) -> Run:
        session = self._session
        session.runs.prepare(cell_id)
        self._checked(cell_id)
        work = partial(self._debug, cell_id, breakpoints, replay)
        return session.runs.start_custom(
            cell_id, work, expected=session.runner.planner.blockers(cell_id)
        )

    def _checked(self, cell_id: str) -> Cell:
        cell, runner = self._session.notebook.cell(cell_id), self._session.runner
        if (
            cell.language != "python"
            or runner.kernels.other_kernel(cell_id)
            or runner.kernels.worker_of(cell_id)
        ):
            raise SessionError("Only a Python cell in the notebook's own kernel can be debugged.")
        if not cell.active or cell.annotations.per_variant:
            raise SessionError("An inactive variant or a @per_variant cell cannot be debugged.")
        return cell

    async def _debug(self, cell_id: str, breakpoints: Breakpoints, replay: bool) -> Results:
        session, runner, run = self._session, self._session.runner, self._session.runs.current
        assert run is not None
        results: Results = {}
        if blockers := runner.planner.blockers(cell_id):
            results = await runner.run_all(continue_on_error=False, only=blockers)
        if run.cancelled or any(result.outcome != "ok" for result in results.values()):
            return results
        run.cell_ids = ()  # Or a client that connects now would show them as still to run.
        cell, error = self._checked(cell_id), None
        async with runner.kernels.scratch(cell_id) as scratch:
            scratch.approved = session.notebook.positions if replay else ()
            self.current = DebugRun(session.notebook, cell, scratch, breakpoints, self._changed)
            run.interrupt = self.current.stop
            self._changed()
            try:
                error = await self.current.execute()
            except (ScratchFailed, SessionError, SyncError, OSError) as failure:
                error = None if run.cancelled else str(failure)
            finally:
                self.current.end(error)
                self._announce()
                self.current = None
        await runner.check_files()
        runner.update()  # It may have written files that cells read.
        return results

    def _changed(self) -> None:
        loop = asyncio.get_running_loop()
        self._announcing = self._announcing or loop.call_later(_ANNOUNCE_SECONDS, self._announce)

    def _announce(self) -> None:
        if self._announcing:
            self._announcing.cancel()
            self._announcing = None
        if self.state:
            self._session.events.emit(Broadcast(self.state, needs_execute_scope=True))
