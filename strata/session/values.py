"""Bringing one variable of a notebook up to date, for `strata.load` in a script or in a cell."""

from __future__ import annotations

import asyncio
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Protocol

from msgspec.structs import replace

from strata.cache.dependencies import NotebookValue
from strata.notebook.errors import CellError, NotebookError
from strata.notebook.locations import real_notebook_path
from strata.scheduler.runner import Runner
from strata.scheduler.statuses import CellResult
from strata.session.environment import EnvironmentManager
from strata.session.errors import SessionError
from strata.session.named_values import NamedValues
from strata.session.open_document import OpenDocument
from strata.session.options import SessionOptions
from strata.session.runs import RunManager
from strata_kernel.common.parameters import checked, parse_literal
from strata_kernel.common.records import StoredValue, blobs_of

_MOST_NESTED = 20


class RunFailed(SessionError):
    """A run in which a cell failed. `result` is that of the first such cell."""

    def __init__(self, notebook: Path, result: CellResult) -> None:
        reason = result.failure.message if result.failure else "it did not run"
        super().__init__(f"cell {result.cell_id} of {notebook} failed: {reason}", result.cell_id)
        self.result = result


class OpenNotebook(Protocol):
    """The parts of a `Session` that are needed here."""

    path: Path
    runner: Runner
    runs: RunManager
    document: OpenDocument
    environment: EnvironmentManager
    others: OtherNotebooks

    async def open(self, sync: bool = True) -> None: ...

    async def close(self) -> None: ...


def first_failure(results: Mapping[str, CellResult]) -> CellResult | None:
    failed = [result for result in results.values() if result.outcome != "ok"]
    return next((result for result in failed if result.failure), next(iter(failed), None))


async def evaluate(session: OpenNotebook, name: str) -> StoredValue:
    """Run what a variable needs, as Run All would. Raises `NotebookError` or `SessionError`."""
    runner, asked = session.runner, set[str]()
    results: dict[str, CellResult] = {}
    session.runs.prepare()
    if error := runner.dag().error:
        raise SessionError(error)
    # A cell's run can show that further cells are needed.
    while (
        due := (needed := runner.planner.with_ancestors(runner.final_values().writers(name)))
        - asked
    ):
        asked |= due
        results |= await asyncio.shield(session.runs.start_all(only=due).task)
    if failed := first_failure({cell: each for cell, each in results.items() if cell in needed}):
        raise RunFailed(session.path, failed)
    values = runner.final_values()
    stored = values.stored(name)
    blobs = [blob for group in stored["groups"].values() for blob in blobs_of(group)]
    await runner.wait_for_blobs()  # Some may be read from the kernel, which is about to end.
    if runner.store.blobs.missing(blobs):  # They were damaged or deleted.
        run = session.runs.start_all(rerun=True, only=values.writers(name))
        if failed := first_failure(await asyncio.shield(run.task)):
            raise RunFailed(session.path, failed)
        await runner.wait_for_blobs()
        return runner.final_values().stored(name)
    return stored


class OtherNotebooks:
    """The notebooks that one session's cells load values from, each in a session of its own.

    Those have this session's options, and so its confinement. They keep no kernel between loads.
    """

    def __init__(
        self,
        path: Path,
        options: SessionOptions,
        new_session: Callable[[Path, SessionOptions], OpenNotebook],
    ) -> None:
        self._new_session = new_session
        self.named = options.named_values or NamedValues(options.named_results)
        self.working_dir = path  # Paths are relative to this. The runner keeps it current.
        self._options = replace(
            options.detached(), named_values=self.named, loaded_by=(*options.loaded_by, path)
        )
        self._sessions: dict[Path, OpenNotebook] = {}
        self._known: dict[NotebookValue, str | None] = {}
        self._lock = asyncio.Lock()

    def fingerprint(self, wanted: NotebookValue) -> str | None:
        if self._lock.locked():  # A session is busy, perhaps with other parameters.
            return self._known.get(wanted)
        self._known[wanted] = None
        with suppress(NotebookError, SessionError, ValueError, OSError):
            runner = self._session_for(wanted).runner
            values = runner.final_values()
            if all(runner.state(cell).label == "ready" for cell in values.writers(wanted.name)):
                self._known[wanted] = values.stored(wanted.name)["fingerprint"]
        return self._known[wanted]

    async def evaluate(self, wanted: NotebookValue) -> StoredValue:
        async with self._lock:
            self._known[wanted], session = None, None
            try:
                session = self._session_for(wanted)
                await session.open()
                value = await evaluate(session, wanted.name)
            except (NotebookError, SessionError, ValueError, OSError) as error:
                raise CellError(str(error)) from None
            finally:
                if session:
                    await session.runs.cancel(reason="The cell that was loading from it ended.")
                    session.runner.kernels.restart()
            self._known[wanted] = value["fingerprint"]
            return value

    def paths(self, wanted: NotebookValue) -> Iterable[tuple[str, bool]]:
        with suppress(NotebookError, SessionError, ValueError, OSError):
            yield str(path := self._resolve(wanted)), True
            if session := self._sessions.get(path):
                yield from ((use.path, use.is_deep) for use in session.runner.used_files.uses())

    async def close(self) -> None:
        sessions, self._sessions = self._sessions, {}
        await asyncio.gather(*(session.close() for session in sessions.values()))

    def _resolve(self, wanted: NotebookValue) -> Path:
        path = real_notebook_path(self.working_dir / wanted.path)
        root, chain = self._options.root, self._options.loaded_by
        if root and not path.is_relative_to(root):
            raise SessionError(f"{wanted.path} is outside the permitted folder")
        if path in chain:
            names = " -> ".join(each.name for each in (*chain[chain.index(path) :], path))
            raise SessionError(f"these notebooks load from each other: {names}")
        if len(chain) > _MOST_NESTED:
            raise SessionError(f"notebooks load from each other over {_MOST_NESTED} levels deep")
        return path

    def _session_for(self, wanted: NotebookValue) -> OpenNotebook:
        """The notebook as it is on disk now, with these parameters."""
        if (path := self._resolve(wanted)) not in self._sessions:
            self._sessions[path] = self._new_session(path, self._options)
        session = self._sessions[path]
        if fault := session.document.reload():
            raise fault
        session.environment.refresh()
        session.runner.set_parameters(checked(parse_literal(wanted.parameters)))
        session.runner.update()
        return session
