"""What a cell command acts on: a folder, or a session on a server. Both answer in wire models."""

from __future__ import annotations

import asyncio
import os
from argparse import Namespace
from collections.abc import Iterator, Sequence
from contextlib import AsyncExitStack, contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Literal

from msgspec.structs import asdict

from strata.cli.outcome import CommandFailed, SetupError, describe
from strata.cli.sessions import open_session, prepare_to_run
from strata.environments.environment import SyncError
from strata.notebook import locations
from strata.notebook.deleted import DeletedCells
from strata.notebook.editor import NotebookEditor
from strata.notebook.errors import NotebookError, no_cell
from strata.notebook.protocol.base import RunMode
from strata.notebook.protocol.cells import CellView, TestReport
from strata.notebook.protocol.environment import EnvironmentView
from strata.notebook.protocol.state import DagView
from strata.notebook.sources import SourceHistory
from strata.session.cell_tests import CellTests
from strata.session.environment import EnvironmentChange
from strata.session.errors import SessionError
from strata.session.session import Session
from strata.session.tables.lookup import TableLookup
from strata.session.views import Views

if TYPE_CHECKING:
    from strata.cli.remote import RemoteTarget
    from strata.notebook.protocol import result_history as wire
    from strata.notebook.protocol.replies import CancelReply, ExecuteReply, SourceVersion
    from strata.session.result_history.history import ResultHistory


@contextmanager
def open_target(args: Namespace) -> Iterator[LocalTarget | RemoteTarget]:
    """Failing to open the notebook raises `SetupError`, and any later failure `CommandFailed`."""
    if args.server:
        from strata.cli.remote import RemoteTarget, client_of

        with client_of(args.server) as client:
            yield RemoteTarget(client, args.session, args.author)
        return
    with asyncio.Runner() as loop:
        stack = AsyncExitStack()
        session = loop.run(stack.enter_async_context(open_session(args.directory)))
        try:
            yield LocalTarget(loop, session, args.author, sync=not getattr(args, "no_sync", False))
        except (NotebookError, SessionError, SyncError) as error:
            raise CommandFailed(describe(error)) from None
        finally:
            loop.run(stack.aclose())


def find_cell(cells: Sequence[CellView], cell_id: str) -> CellView:
    for cell in cells:
        if cell.id == cell_id:
            return cell
    named = [cell.id for cell in cells if cell_id in (cell.annotations.name, cell.file)]
    if named:
        raise CommandFailed(f"no cell has the id {cell_id!r}; did you mean {named[0]}?")
    raise CommandFailed(no_cell(cell_id, (cell.id for cell in cells)).message)


def kept_versions(folder: Path, cell_id: str | None) -> list[SourceVersion]:
    from strata.notebook.protocol.replies import SourceVersion

    return [SourceVersion(**asdict(each)) for each in SourceHistory(folder).versions(cell_id)]


def write_missing_file(folder: Path, name: str) -> bool:
    """Give back the file of a cell that the manifest lists, without which no session can open.

    `name` is the id of the cell, or of one of its versions. Returns whether it was missing.
    """
    history = SourceHistory(folder)
    cell_id = next((each.cell_id for each in history.versions() if each.id == name), name)
    with suppress(NotebookError):  # Opening the notebook reports what is wrong.
        record = DeletedCells(folder, history).get(cell_id)
        return NotebookEditor(folder, history.keep).write_missing(record)
    return False


class LocalTarget:
    """A session in this process, with the methods of the client's `RemoteSession`."""

    def __init__(
        self, loop: asyncio.Runner, session: Session, author: str | None, sync: bool
    ) -> None:
        self._run = loop.run
        self._session = session
        self._views = Views(session)
        self._author = author
        self._sync = sync

    def identity(self) -> tuple[str, str]:
        manifest = self._session.notebook.manifest
        return manifest.notebook_id, manifest.name

    def name_in_cells(self, file: str) -> str | None:
        """The name of `file` in cells/, if that is where it is."""
        folder = Path(os.path.realpath(self._session.path / locations.CELLS))
        path = Path(os.path.realpath(Path(file).parent), Path(file).name)
        return str(path.relative_to(folder)) if path.is_relative_to(folder) else None

    def cells(self) -> list[CellView]:
        return self._views.cells()

    def dag(self) -> DagView:
        return self._views.dag()

    def add_cell(
        self,
        source: str = "",
        language: str | None = None,
        *,
        after: str | None = None,
        file: str | None = None,
    ) -> CellView:
        add = self._session.cells.add(source, language, after=after, file=file, author=self._author)
        return self._views.cell(self._run(add).id)

    def edit_cell(self, cell_id: str, source: str, *, base_hash: str | None = None) -> CellView:
        author = self._author or "local"
        self._run(self._session.cells.edit(cell_id, source, author, base_hash=base_hash))
        return self._views.cell(cell_id)

    def delete_cell(self, cell_id: str) -> None:
        self._run(self._session.structure.delete(cell_id))

    def restore_cell(self, cell_id: str) -> None:
        self._run(self._session.structure.restore(cell_id))

    def reorder(self, cell_ids: Sequence[str]) -> list[CellView]:
        self._run(self._session.cells.reorder(cell_ids))
        return self.cells()

    def set_tests(self, cell_id: str, source: str) -> CellView:
        self._run(self._session.cells.set_tests(cell_id, source))
        return self._views.cell(cell_id)

    def run_cell(
        self, cell_id: str, mode: RunMode = "normal", replay: bool = False
    ) -> ExecuteReply:
        self._run(prepare_to_run(self._session, self._sync))
        results = self._run(self._session.runs.run_cell(cell_id, mode, replay))
        return self._views.results.execution(cell_id, results)

    def test_cell(self, cell_id: str) -> TestReport:
        self._run(prepare_to_run(self._session, self._sync))
        return self._run(self._session.feature(CellTests).run(cell_id))

    def keep(self, cell_id: str) -> CellView:
        async def keep() -> None:  # Async only so that it runs on the loop, for the timers.
            self._session.runs.keep(cell_id)

        self._run(keep())
        return self._views.cell(cell_id)

    def cancel(self, cell_id: str) -> CancelReply:
        raise SetupError("only a server's run can be cancelled: give --server and --session")

    def output(self, cell_id: str, index: int = -1) -> tuple[bytes, str, int]:
        if table := self._run(self._session.feature(TableLookup).arrow_stream(cell_id, index)):
            return table[0].read(), table[1], table[2]
        return self._run(self._views.output_item(cell_id, index))

    def history(self, cell_id: str | None = None) -> list[SourceVersion]:
        return kept_versions(self._session.path, cell_id)

    def notebook_results(self, limit: int) -> wire.NotebookResultsReply:
        return self._run(self._result_history().of_notebook(limit))

    def cell_results(self, cell: str, limit: int) -> wire.CellResultsReply:
        return self._run(self._result_history().of_cell(cell, limit))

    def compare_results(self, cell: str, query: wire.ComparisonQuery) -> wire.ComparisonReply:
        return self._run(self._result_history().compare(cell, query))

    def _result_history(self) -> ResultHistory:
        from strata.session.result_history.history import ResultHistory  # Few commands need it.

        return ResultHistory(self._session)

    def python(self) -> EnvironmentView:
        return self._views.environment.status()["environment"]

    def change_dependency(
        self, action: Literal["add", "remove"], package: str, cell_id: str | None
    ) -> bool:
        """Whether the lock file changed."""
        change = EnvironmentChange(action, package, cell_id=cell_id)
        return self._run(self._session.environment.run(change)).lockfile_changed
