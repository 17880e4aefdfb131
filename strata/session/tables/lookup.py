"""From an artifact's URI to a table. A scratch kernel converts each stored value once."""

from __future__ import annotations

import asyncio
import importlib
import re
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, nullcontext, suppress
from functools import partial
from pathlib import Path
from typing import IO, TYPE_CHECKING, TypeVar

from msgspec import Struct

from strata.cache.store import Store, artifact_uri
from strata.cache.trace import Trace
from strata.kernels.display_views import display_view
from strata.kernels.outputs import Output
from strata.notebook.errors import InvalidEdit, NotFound
from strata.scheduler.scratch import ScratchFailed, ScratchKernel
from strata.session.errors import SessionError
from strata.session.session import Session
from strata_kernel.common.records import VALUE_MIME, digest

if TYPE_CHECKING:
    from strata.session.tables.table import Table

ARROW_STREAM = "application/vnd.apache.arrow.stream"

_FORMAT = 2  # Of the Arrow files. Another number makes kernels convert again.
_URI = re.compile(r"strata://artifact/([^@/]+)@v=[0-9]+")
_OPEN_TABLES = 4
_IDLE_SECONDS = 300.0
_GONE = "this value is no longer in the store; rerun its cell"

_THREADS = ThreadPoolExecutor(4, "tables")

Result = TypeVar("Result")


async def in_thread(work: Callable[..., Result], *arguments: object) -> Result:
    """Run in a pool of its own, so that slow queries do not hold up saves and downloads."""
    return await asyncio.get_running_loop().run_in_executor(_THREADS, work, *arguments)


class _Stored(Struct, frozen=True):
    """A stored value: a variable, or else a displayed table whose handle is `id`."""

    id: str
    cell_id: str
    trace: Trace | None
    variable: str | None = None

    @property
    def blob(self) -> str:
        """The Arrow file's name. It follows from the value's, so that any session finds it."""
        return digest("table", _FORMAT, self.id)


class TableLookup:
    """A session's finder of stored tables, which keeps the last few open."""

    def __init__(self, session: Session) -> None:
        self._session = session
        self._open: dict[str, asyncio.Task[Table | None]] = {}  # The least recently used first.
        self._converting = asyncio.Lock()
        self._idle: asyncio.TimerHandle | None = None

    async def find(self, cell_id: str, uri: str) -> Table | None:
        """None if the artifact is not a table."""
        self._session.document.find_cell(cell_id)
        if not (match := _URI.fullmatch(uri)):
            raise InvalidEdit("artifact_uri must look like strata://artifact/ID@v=1")
        others = (cell.id for cell in self._session.notebook.cells if cell.id != cell_id)
        for each in (cell_id, *others):
            if stored := next((s for s in self._stored_by(each) if s.id == match[1]), None):
                return await self._table(stored)
        for output in self._displays(cell_id):
            display = display_view(output, None)
            if display.artifact_uri == artifact_uri(match[1]):
                if display.content_type == "arrow/ipc":
                    raise NotFound(
                        "this table was not stored, so there is only its preview: it holds a"
                        " secret, or objects that are slow or impossible to store on their own"
                    )
                return None
        for trace in await asyncio.to_thread(_traces_holding, self._session.path, match[1]):
            if trace.cell == cell_id:
                for stored in _held_by(cell_id, trace, trace.outputs):
                    if stored.id == match[1]:
                        return await self._table(stored)
        raise NotFound("this artifact is not in the store")

    async def get(self, cell_id: str, uri: str) -> Table:
        if (table := await self.find(cell_id, uri)) is None:
            raise InvalidEdit("this artifact is not a table")
        return table

    async def of_run(
        self, trace: Trace, value: str, variable: str | None, scratch: ScratchKernel
    ) -> Table | None:
        """A run's variable by its hash, or its display by its handle. `scratch` stays open."""
        return await self._load(_Stored(value, trace.cell, trace, variable), scratch)

    async def arrow_stream(self, cell_id: str, index: int) -> tuple[IO[bytes], str, int] | None:
        """If a display is a stored table: its bytes, their type, and its index from the start."""
        self._session.document.find_cell(cell_id)
        displays = self._displays(cell_id)
        handle = -len(displays) <= index < len(displays) and _handle(displays[index])
        if not handle or not (table := await self.find(cell_id, artifact_uri(handle))):
            return None
        return table.export("arrow", index=False), ARROW_STREAM, index % len(displays)

    def name_of(self, cell_id: str, uri: str) -> str:
        """What to call a table's download: after its variable, else its cell, else the notebook."""
        cell, trace = (
            self._session.notebook.cell(cell_id),
            self._session.runner.stored_runs.last_success(cell_id),
        )
        variables = trace.stored_variables if trace else {}
        shown = cell.source.rstrip().rpartition("\n")[2]
        names = (
            *(name for name, value in variables.items() if artifact_uri(value) == uri),
            cell.annotations.name,
            cell.annotations.loop.carry if cell.annotations.loop else None,
            shown if shown.isidentifier() else None,
            *(variables if cell.language == "sql" else ()),
            self._session.notebook.manifest.name,
        )
        return re.sub(r"[^\w-]+", "-", next(filter(None, names), ""))[:80].strip("-") or "table"

    async def close(self) -> None:
        if self._idle:
            self._idle.cancel()
        self._open.clear()

    def _displays(self, cell_id: str) -> list[Output]:
        result = self._session.runner.state(cell_id).result
        return result.displays if result else []

    def _stored_by(self, cell_id: str) -> Iterator[_Stored]:
        trace = self._session.runner.stored_runs.last_success(cell_id)
        yield from _held_by(cell_id, trace, self._displays(cell_id))
        if loop := self._session.notebook.cell(cell_id).annotations.loop:
            for each in self._session.runner.stored_runs.passes(cell_id, loop.carry):
                if carried := each.trace.notes.get("table"):
                    yield _Stored(carried, cell_id, each.trace)
                yield from _variables(cell_id, each.trace)

    async def _table(self, stored: _Stored) -> Table | None:
        task = self._open.pop(stored.id, None)
        if task is None or (task.done() and (task.cancelled() or task.exception())):
            task = self._session.tasks.start(self._load(stored))
        self._open[stored.id] = task
        for old in list(self._open)[:-_OPEN_TABLES]:
            del self._open[old]
        if self._idle:
            self._idle.cancel()
        self._idle = asyncio.get_running_loop().call_later(_IDLE_SECONDS, self._open.clear)
        await asyncio.wait([task])
        self._session.document.check_open()
        return task.result()

    async def _load(self, stored: _Stored, scratch: ScratchKernel | None = None) -> Table | None:
        store = self._session.runner.store
        module = await asyncio.to_thread(importlib.import_module, "strata.session.tables.table")
        # A tenant's cell could rewrite a mapped file after it was checked.
        mapped = self._session.options.root is None
        read = partial(
            module.read_table, self._session.folder, store.blobs.path(stored.blob), mapped
        )
        table = None
        with suppress(OSError):
            table = await in_thread(read)
        if self._session.options.warm:  # Queries will follow, and need not wait for this.
            self._session.tasks.start(in_thread(module.warm_up))
        if table is None:
            async with self._converting:
                if not await self._convert(stored, scratch):
                    return None
            table = await in_thread(read)
        if stored.trace and not self._session.options.holds.forbids_writes(self._session.path):
            store.attach(stored.trace, stored.blob)
        return table

    async def _convert(self, stored: _Stored, given: ScratchKernel | None) -> bool:
        session = self._session
        session.runs.check_allowed(stored.cell_id)
        session.environment.check_usable()
        blobs = session.runner.store.blobs
        handle = None if stored.variable else stored.id
        if handle and blobs.size(handle) is None:
            raise NotFound(_GONE)
        try:
            async with (
                nullcontext(given)
                if given
                else session.runner.kernels.scratch(stored.cell_id) as scratch
            ):
                await scratch.provide("pyarrow")
                trace, variable = stored.trace, stored.variable
                if trace and not await scratch.arrange_stored(stored.cell_id, trace, variable):
                    raise NotFound(_GONE)
                return await scratch.call(
                    "inspection.tables.convert",
                    session.options.default_timeout,
                    folder=str(blobs.folder),
                    blob=stored.blob,
                    handle=handle,
                    variable=variable,
                )
        except ScratchFailed as error:
            raise SessionError(f"this table cannot be read: {error}", stored.cell_id) from None


def _traces_holding(notebook: Path, value: str) -> list[Trace]:
    with closing(Store(notebook)) as store:  # A connection for this thread.
        return store.holding(value)


def _held_by(cell_id: str, trace: Trace | None, outputs: list[Output]) -> Iterator[_Stored]:
    for output in outputs:
        if "data" in output and (handle := _handle(output)):
            yield _Stored(handle, cell_id, trace)
    if trace:
        yield from _variables(cell_id, trace)


def _variables(cell_id: str, trace: Trace) -> Iterator[_Stored]:
    for name, value in trace.stored_variables.items():
        yield _Stored(value, cell_id, trace, name)


def _handle(output: Output) -> str | None:
    described = output["data"].get(VALUE_MIME)
    handle = described.get("table") if isinstance(described, dict) else None
    return handle if isinstance(handle, str) and handle.isalnum() else None
