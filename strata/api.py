"""Notebooks and named results from a script, a test or another Jupyter notebook.

The cells run in the notebook's own environment and share its cache. Only loading a value happens in
the caller's process. In one of Strata's cells, `strata_kernel.strata_module` is used instead.
"""

from __future__ import annotations

import asyncio
import os
import tempfile
import threading
import warnings
from collections.abc import Awaitable, Callable, Iterator, Mapping, Sequence
from concurrent.futures import Future
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

from strata.cli import reports
from strata.cli.outcome import SetupError, describe
from strata.cli.sessions import open_session, prepare_to_run
from strata.interchange.export_model import ExportOptions, NotebookExport
from strata.interchange.run_report import RunRecord, RunRecorder
from strata.kernels.outputs import without_colours
from strata.named.location import StoreLocation
from strata.notebook.errors import NotebookError, NotFound
from strata.scheduler.statuses import CellResult
from strata.scheduler.values import FinalValues
from strata.session.errors import SessionError
from strata.session.session import Session
from strata.session.values import RunFailed, evaluate, first_failure
from strata.system import own_user
from strata_kernel.common.blobs import Blobs
from strata_kernel.common.parameters import checked
from strata_kernel.common.records import StoredValue, blobs_of
from strata_kernel.errors import EnvironmentDiffers as EnvironmentDiffers
from strata_kernel.errors import StrataError as StrataError

if TYPE_CHECKING:
    from strata.named.store import NamedStore
    from strata.notebook.protocol.named import NamedResult, ResultDetail, ResultEvent

_T = TypeVar("_T")
AnyPath = str | os.PathLike[str]


class CellFailed(StrataError):
    """A cell raised or was refused. From `strata.run`, `result` has all that did run."""

    def __init__(
        self, message: str, cell_id: str = "", traceback: str = "", result: RunResult | None = None
    ) -> None:
        super().__init__(message)
        self.cell_id, self.traceback, self.result = cell_id, traceback, result
        if traceback:
            self.add_note(traceback)


class UnknownVariable(StrataError, KeyError):
    """A name that the notebook does not leave bound, or a missing named result."""

    __str__ = StrataError.__str__  # A KeyError would put its message in quotes.


@dataclass(frozen=True)
class CellRun:
    """What one cell did in a run. `outputs` are in nbformat's shape."""

    id: str
    status: str  # "ok", "error" or "skipped".
    cache_hit: bool
    duration_ms: float
    stdout: str
    stderr: str
    error: str | None
    outputs: Sequence[Mapping[str, Any]] = field(repr=False)


class RunResult:
    """A finished run. `result[name]` loads a variable as the last cell left it, once."""

    def __init__(self, record: RunRecord, values: FinalValues) -> None:
        self._record, self._values = record, values
        self._loaded: dict[str, Any] = {}
        self.parameters = dict(record.parameters)
        export = NotebookExport(record.notebook, record.results, {}, ExportOptions())
        results = filter(None, map(record.results.get, record.order))
        self.cells = [_cell_run(result, export) for result in results]

    def __getitem__(self, name: str) -> Any:
        if name not in self._loaded:
            results = self._record.results
            if failed := first_failure({c: results[c] for c in self._writers(name)}):
                raise StrataError(f"{name} needs cell {failed.cell_id}, which did not succeed")
            with _own_errors():
                self._loaded[name] = _load_here(self._values.stored(name))
        return self._loaded[name]

    def __contains__(self, name: object) -> bool:
        return name in self.keys()

    def __iter__(self) -> Iterator[str]:
        return iter(self.keys())

    def keys(self) -> list[str]:
        """The names of the notebook's variables."""
        return self._values.symbols.variables()

    def export(self, path: AnyPath) -> None:
        """Write this run as .html, .ipynb or .md. `path` is as for `strata run --out`."""
        with _own_errors():
            [[target]] = reports.plan([os.fspath(path)], self._record.notebook, [self.parameters])
            notes = reports.write(self._record, target, ExportOptions())
        for note in notes:
            warnings.warn(note, stacklevel=2)

    def __repr__(self) -> str:
        return f"<RunResult of {self._record.notebook.path}: {len(self.cells)} cells>"

    def _writers(self, name: str) -> set[str]:
        return self._values.writers(name) & self._record.results.keys()


def load(
    path: AnyPath, name: str | None = None, *, parameters: Mapping[str, Any] | None = None
) -> Any:
    """The value of a variable at the end of a notebook. Only the cells that it needs are run.

    With one argument, a named result: `"NAME@alias"`, `"NAME@3"`, or `"NAME"` for the newest.
    Raises `CellFailed` if a cell fails, and `StrataError` for any other trouble.
    """
    if name is None:
        return _load_named(path, parameters)
    with _own_errors():
        stored = _in_session(path, parameters, lambda session: evaluate(session, name))
        try:
            return _load_here(stored)
        except StrataError:
            if not _is_missing(stored):
                raise
        # A damaged blob is deleted when it is read, so this makes it again.
        return _load_here(_in_session(path, parameters, lambda session: evaluate(session, name)))


def run(
    path: AnyPath, *, parameters: Mapping[str, Any] | None = None, force: bool = False
) -> RunResult:
    """Bring every cell up to date, or with `force` run them all. Raises as `load` does."""

    async def work(session: Session) -> tuple[RunRecord, FinalValues]:
        session.events.subscribe(recorder := RunRecorder())
        results = await session.runs.run_all(force)
        return recorder.record(session.runner, results, False), session.runner.final_values()

    with _own_errors():
        record, values = _in_session(path, parameters, work)
    result = RunResult(record, values)
    if failed := first_failure(record.results):
        raise _cell_failed(RunFailed(record.notebook.path, failed), result)
    return result


def save(
    path: AnyPath,
    variable: str,
    name: str,
    *,
    parameters: Mapping[str, Any] | None = None,
    aliases: Sequence[str] = (),
    note: str = "",
) -> ResultDetail:
    """Keep a notebook's variable as the next version of a named result. Raises as `load` does."""
    from strata.session import saving_results

    aliases = [aliases] if isinstance(aliases, str) else aliases
    request = saving_results.SaveRequest(variable, name, own_user(), aliases, note)
    with _own_errors():
        return _in_session(path, parameters, lambda session: saving_results.save(session, request))


def named_results() -> list[NamedResult]:
    """Every name, with its versions and aliases."""
    with _named_store() as store:
        return store.list().results


def result_details(reference: str) -> ResultDetail:
    """One version, with its lineage."""
    with _named_store() as store:
        return store.show(reference)


def result_log(name: str) -> list[ResultEvent]:
    """A name's saves, alias moves and deletions, oldest first."""
    with _named_store() as store:
        return store.log(name).events


def set_alias(reference: str, alias: str) -> None:
    """Point an alias at a version, as in `set_alias("churn@3", "champion")`."""
    with _named_store() as store:
        store.set_alias(reference, alias, own_user())


def remove_alias(name: str, alias: str) -> None:
    with _named_store() as store:
        store.remove_alias(name, alias, own_user())


def delete_result(reference: str) -> None:
    """Delete `"NAME@3"`, or every version of `"NAME"`, for good. An alias protects its version."""
    with _named_store() as store:
        store.delete(reference, own_user())


@contextmanager
def _named_store() -> Iterator[NamedStore]:
    from strata.named.store import store_at

    with _own_errors():
        yield store_at(StoreLocation.from_environment())


def _load_named(given: AnyPath, parameters: object) -> Any:
    from strata_kernel.loading import load_stored, reference_of

    # A large array is mapped from its file, which outlives the folder for as long as it is in use.
    with _named_store() as store, tempfile.TemporaryDirectory(prefix="strata-") as folder:
        found, blobs = store.resolve(reference_of(given, parameters)), Blobs(Path(folder), floor=0)
        return load_stored(store.fetch(*found, blobs), blobs)


def _in_session(
    path: AnyPath, parameters: Mapping[str, Any] | None, work: Callable[[Session], Awaitable[_T]]
) -> _T:
    try:
        values = checked({} if parameters is None else parameters)
    except ValueError as error:
        raise StrataError(str(error)) from None
    place = os.path.abspath(os.path.expanduser(path))

    unused: list[str] = []

    async def main() -> _T:
        async with open_session(place, is_detached=bool(values)) as session:
            session.runner.set_parameters(values)
            await prepare_to_run(session)
            if error := session.runner.dag().error:
                raise SetupError(error)
            unused.extend(session.runner.parameter_warnings())
            return await work(session)

    result = _in_thread(main)
    for warning in unused:
        warnings.warn(warning, stacklevel=3)
    return result


def _in_thread(main: Callable[[], Awaitable[_T]]) -> _T:
    """Run on a loop of its own, as the caller may be inside one. An interrupt stops the cells."""
    loop, outcome = asyncio.new_event_loop(), Future[_T]()
    task = asyncio.ensure_future(main(), loop=loop)

    def serve() -> None:
        try:
            with asyncio.Runner(loop_factory=lambda: loop):
                value = loop.run_until_complete(task)
        except BaseException as error:
            outcome.set_exception(error)
        else:
            outcome.set_result(value)

    threading.Thread(target=serve, name="strata", daemon=True).start()
    try:
        outcome.exception()
    except BaseException:
        with suppress(RuntimeError):  # The loop has closed already.
            loop.call_soon_threadsafe(task.cancel)
        outcome.exception()
        raise
    return outcome.result()


@contextmanager
def _own_errors() -> Iterator[None]:
    try:
        yield
    except RunFailed as failed:
        raise _cell_failed(failed) from None
    except NotFound as error:
        raise UnknownVariable(describe(error)) from None
    except (NotebookError, SessionError, SetupError) as error:
        raise StrataError(describe(error)) from None


def _cell_failed(failed: RunFailed, result: RunResult | None = None) -> CellFailed:
    failure = failed.result.failure
    traceback = without_colours(failure.traceback or "") if failure else ""
    return CellFailed(str(failed), failed.result.cell_id, traceback, result)


def _load_here(stored: StoredValue) -> Any:
    from strata_kernel.loading import load_stored

    if _is_missing(stored):
        raise StrataError(f"{stored['name']} is no longer in the store; strata.load makes it again")
    return load_stored(stored, Blobs(Path(stored["blobs"])))


def _is_missing(stored: StoredValue) -> bool:
    names = [name for group in stored["groups"].values() for name in blobs_of(group)]
    return bool(Blobs(Path(stored["blobs"])).missing(names))


def _cell_run(result: CellResult, export: NotebookExport) -> CellRun:
    return CellRun(
        result.cell_id,
        "error" if result.outcome == "cancelled" else result.outcome,
        result.cache_hit,
        result.duration_ms,
        result.console("stdout"),
        result.console("stderr"),
        result.failure.message if result.failure else None,
        export.outputs(result.cell_id),
    )
