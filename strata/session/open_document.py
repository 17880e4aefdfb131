"""A session's notebook: reading it again, and saving edits to it.

The files on disk are the truth. They are written only while no quiesce hold forbids it.
"""

from __future__ import annotations

import asyncio
import os
import time
from collections.abc import AsyncIterator, Callable, Iterable, Iterator
from contextlib import asynccontextmanager, contextmanager, suppress
from functools import cached_property

from strata.cache.disk_space import Saved
from strata.notebook import decoding, files, locations, merge_conflicts
from strata.notebook.deleted import DeletedCells
from strata.notebook.document import Cell, Notebook
from strata.notebook.editor import NotebookEditor
from strata.notebook.errors import NotebookError, WouldWait
from strata.notebook.folder import tests_file
from strata.notebook.saving import SaveResult
from strata.notebook.single_file import read_ahead
from strata.notebook.sources import SourceHistory
from strata.notebook.structure import record_of
from strata.scheduler.runner import Runner
from strata.scheduler.statuses import CELLS_PER_STEP, CellChanged
from strata.session import events
from strata.session.confinement import check_confined, load_confined
from strata.session.errors import SessionGone
from strata.session.event_bus import EventBus
from strata.session.holds import QuiesceHolds
from strata.session.options import SessionOptions
from strata.session.secrets import Secrets

_TURNS_PER_REQUEST = 10  # Of the event loop. With one, a request would wait for several steps.

_Reading = tuple[Notebook, list[str], float] | NotebookError
"""A notebook, its unlisted files and when reading began, or why the files cannot be used."""


class OpenDocument:
    """A session's notebook, kept in step with its files and passed on to the runner.

    While the files cannot be used, `notebook` is their last good state and `fault` says why.
    With `root`, no path of the notebook's may lead outside that folder.
    """

    def __init__(
        self,
        notebook: Notebook,
        runner: Runner,
        bus: EventBus,
        secrets: Secrets,
        options: SessionOptions,
    ) -> None:
        self._runner, self._events, self._secrets = runner, bus, secrets
        self._holds, self._root, self._disk = options.holds, options.root, options.disk
        self._saving, self._saves_outputs = asyncio.Lock(), False
        self._is_just_read = False
        self._loaded_at = time.time()  # When all the files were last read.
        self.notebook, self.path, self.folder = notebook, notebook.path, notebook.folder
        self.history = SourceHistory(self.path)
        self.deleted = DeletedCells(self.path, self.history)
        self.editor = NotebookEditor(self.path, self.history.keep, options.root)
        self.fault: NotebookError | None = None
        self.closed = False
        self.last_used = time.monotonic()

    @cached_property
    def unlisted_files(self) -> list[str]:
        return self.notebook.storage.unlisted_files()

    @property
    def is_saving(self) -> bool:
        """Whether a save is changing cells or settings."""
        return self._saving.locked() and not self._saves_outputs

    @property
    def is_long(self) -> bool:
        """Whether `adopt` may take several turns of the event loop."""
        return len(self.notebook.cells) > CELLS_PER_STEP

    def touch(self) -> None:
        """Keep the session from being closed as idle."""
        self.last_used = time.monotonic()

    def check_open(self) -> None:
        if self.closed:
            raise SessionGone("this session has been closed")

    def check_writable(self) -> None:
        self.check_open()
        self._holds.check_writable(self.path)

    def check_not_saving(self) -> None:
        if self._saving.locked():
            raise WouldWait("another save is in progress", self.path)

    def check_confined(self) -> None:
        """Call before reading a file of the notebook's on a client's behalf."""
        if self._root:
            check_confined(self.notebook, self._root)

    def find_cell(self, cell_id: str) -> Cell:
        """A cell by id, even one that was added on disk a moment ago. Raises `NotFound`."""
        if cell_id not in self.notebook.positions:
            self.reload()
        return self.notebook.cell(cell_id)

    def reload(self) -> NotebookError | None:
        """Read the files again, and return `fault`. Our own writes do not count as changes."""
        if self.is_saving:
            return self.fault  # The files are mid-change, and the save ends by reading them.
        if self._is_just_read:
            return self.fault
        return self._take(self._load())

    @contextmanager
    def just_read(self) -> Iterator[None]:
        """Skip `reload` in a block that follows one at once, and that awaits nothing."""
        self._is_just_read = True
        try:
            yield
        finally:
            self._is_just_read = False

    def reload_file(self, path: str) -> None:
        """`reload`, when only `path` may have changed. For a cell's file, no other is read."""
        file = os.path.relpath(path, self.path / locations.CELLS)
        cell = next((cell for cell in self.notebook.cells if cell.file == file), None)
        if cell and not self.fault and not self.is_saving:
            with suppress(OSError, NotebookError):
                text = decoding.decode(files.read_bytes(locations.inside(self.path, path)), path)
                if text == cell.source:
                    return
                if not merge_conflicts.conflict_line(text, cell.language):
                    self._adopt_external(self.notebook.with_source(cell.id, text))
                    return
        self.reload()

    def write(self, edit: Callable[[NotebookEditor], Saved]) -> Saved:
        """Make an edit, for which stored results give way if the disk is full."""
        return self._disk.saving(self.path, lambda: edit(self.editor))

    async def save(
        self,
        edit: Callable[[NotebookEditor], SaveResult],
        announcement: events.Event | None = None,
        *,
        repairs: bool = False,
    ) -> SaveResult:
        """Make one structural edit on top of what is on disk now.

        It runs in a thread, since rewriting a long manifest with its comments takes a while.
        An edit that `repairs` is tried even while there is a `fault`, and may leave another.
        """
        async with self.saving():
            was_broken = self._take(await self._load_in_thread())
            if was_broken and not repairs:
                raise was_broken
            saved = await asyncio.to_thread(self.write, edit)
            reading, before = await self._load_in_thread(), self.notebook
            self._secrets.remember(saved.blanked)
            if was_broken:  # What other programs changed meanwhile can be read only now.
                self._take(reading)
            else:
                with self._taking(reading) as changed:
                    if changed:
                        await self._adopt_own_save(saved, announcement, changed)
                if self.fault:
                    raise self.fault
            if announcement and self.notebook is before:
                self._events.emit(announcement)  # Nothing changed, but the client waits for this.
        self._secrets.note_save(before.manifest, self.notebook.manifest)
        return saved

    @asynccontextmanager
    async def saving(self) -> AsyncIterator[None]:
        """Keep reloads and other saves waiting, while a thread writes the files."""
        async with self._saving:
            self.check_writable()
            yield

    async def save_outputs(self, write: Callable[[NotebookEditor], None]) -> None:
        """Write outputs, even as the session closes. No cell changes, so reloads and runs go on."""
        async with self._saving:
            self._holds.check_writable(self.path)
            self._saves_outputs = True
            try:
                await asyncio.to_thread(self.write, write)
            finally:
                self._saves_outputs = False

    async def read_ahead(self) -> object:
        """Parse the file in a thread. While the result is held, `reload` need not parse it."""
        is_slow = locations.is_single_file(self.path)
        return await asyncio.to_thread(read_ahead, self.path) if is_slow else None

    async def wait_for_saves(self) -> None:
        async with self._saving:
            pass

    async def adopt(self, notebook: Notebook, announcement: events.Event | None) -> None:
        """Make `notebook` current. `announcement` is emitted before the statuses that change.

        Only for the holder of `saving`, which this session's requests wait for. If many cells
        change, other sessions are served meanwhile.
        """
        steps = self._adopt_in_steps(notebook, announcement)
        try:
            for _ in steps:
                for _ in range(_TURNS_PER_REQUEST):
                    await asyncio.sleep(0)
                self.check_open()
        except asyncio.CancelledError:
            for _ in () if self.closed else steps:  # The edit is saved, so clients must hear of it.
                pass
            raise

    def adopt_at_once(self, notebook: Notebook, announcement: events.Event | None) -> None:
        for _ in self._adopt_in_steps(notebook, announcement):
            pass

    def announce_statuses(self, cell_ids: Iterable[str]) -> None:
        """Emit these cells' statuses, changed or not, where the protocol promises them."""
        for cell_id in cell_ids:
            self._events.emit(CellChanged.of(cell_id, self._runner.state(cell_id)))

    def _adopt_in_steps(
        self, notebook: Notebook, announcement: events.Event | None
    ) -> Iterator[None]:
        has_new_manifest = notebook.manifest is not self.notebook.manifest
        self.notebook = notebook
        keep_state(notebook, self._holds)
        yield from self._runner.prepare_in_steps(notebook)
        with self._events.preceded_by(announcement):
            if has_new_manifest:
                self._secrets.update_runner(notebook.manifest)
        yield from self._runner.announce_in_steps()
        if has_new_manifest and self.is_long:
            yield  # The announcement lists every cell, and so may the caller's reply.

    def _load(self) -> _Reading:
        began = time.time()
        try:
            notebook = load_confined(self.path, self._root, self.notebook)
        except NotebookError as error:
            return error
        return notebook, notebook.storage.unlisted_files(), began

    async def _load_in_thread(self) -> _Reading:
        """Only for the holder of `saving`, during which `notebook` cannot change."""

        def load() -> _Reading:
            _parsed = read_ahead(self.path)  # Held, so that `_load` need not parse it again.
            return self._load()

        reading = await asyncio.to_thread(load)
        self.check_open()
        return reading

    def _take(self, reading: _Reading) -> NotebookError | None:
        """Adopt what other programs have changed. Returns `fault`."""
        with self._taking(reading) as changed:
            if changed:
                self._adopt_external(changed)
        return self.fault

    @contextmanager
    def _taking(self, reading: _Reading) -> Iterator[Notebook | None]:
        """Gives the notebook to adopt, if the files held a usable one that has changed."""
        before = str(self.fault), self.unlisted_files
        if isinstance(reading, NotebookError):
            self.fault = reading
            yield None
        else:
            self.fault, (notebook, self.unlisted_files, began) = None, reading
            if notebook is self.notebook:
                keep_state(notebook, self._holds)  # The state folder may have been deleted.
            yield None if notebook is self.notebook else notebook
            self._loaded_at = began
        if before != (str(self.fault), self.unlisted_files):
            self._events.emit(events.DiagnosticsChanged())

    async def _adopt_own_save(
        self, saved: SaveResult, announcement: events.Event | None, new: Notebook
    ) -> None:
        changed = _rewritten(self.notebook, new)
        # Any source that the edit did not write was saved by another program meanwhile.
        if rewritten := [c for c in changed if saved.rewritten.get(c) != new.cell(c).source_hash]:
            for cell in map(self.notebook.cell, rewritten):
                self.keep_in_history(cell.id, cell.file, cell.source)
            self._events.emit(events.SavedOutside(rewritten))
            announcement = events.NotebookChanged()
        await self.adopt(new, announcement)

    def _adopt_external(self, new: Notebook) -> None:
        old = self.notebook
        tests_changed = False
        for cell in old.cells:
            now = new.cell(cell.id) if cell.id in new.positions else None
            if now is None or now.source != cell.source:
                self.keep_in_history(cell.id, cell.file, cell.source)
            if now is None or now.test_source != cell.test_source:
                self.keep_in_history(cell.id, tests_file(cell.id), cell.test_source)
                tests_changed = True
        self._keep_deleted(old, [cell.id for cell in old.cells if cell.id not in new.positions])
        rewritten = _rewritten(old, new)
        announcement: events.Event | None = events.GraphChanged(rewritten) if rewritten else None
        if old.manifest is not new.manifest or tests_changed or self._shows_others(old, new):
            announcement = events.NotebookChanged()
        if rewritten or old.manifest is not new.manifest:
            was_active = {cell.id for cell in old.cells if cell.active}
            activated = (cell.id for cell in new.cells if cell.active and cell.id not in was_active)
            self._events.emit(events.SavedOutside([*rewritten, *activated]))
        self.adopt_at_once(new, announcement)
        if old.manifest.secret_manager != new.manifest.secret_manager:
            self._events.emit(events.SecretManagerChanged())

    def _shows_others(self, old: Notebook, new: Notebook) -> bool:
        """Whether the file has other outputs for a cell that shows the file's."""
        before, after = old.storage.output_digests, new.storage.output_digests
        changed = {cell_id for cell_id, _ in before.items() ^ after.items()} & old.positions.keys()
        return any(self._runner.state(cell_id).result is None for cell_id in changed)

    def _keep_deleted(self, notebook: Notebook, cell_ids: list[str]) -> None:
        """Another session that deleted a cell has kept a record, which may be newer than ours."""
        if cell_ids and not self._holds.forbids_writes(self.path):
            with suppress(NotebookError):
                unkept = [
                    c for c in cell_ids if not self.deleted.was_kept_since(c, self._loaded_at)
                ]
                self.deleted.keep(record_of(notebook, cell_id) for cell_id in unkept)

    def keep_in_history(self, cell_id: str, file: str, text: str, reason: str = "reload") -> None:
        """Keep a text if that is possible. It never raises."""
        if text and not self._holds.forbids_writes(self.path):
            with suppress(NotebookError):  # A read-only folder must still reload.
                self.history.keep(cell_id, file, text, reason)


def keep_state(notebook: Notebook, holds: QuiesceHolds) -> None:
    if not holds.forbids_writes(notebook.path):
        notebook.storage.keep_state(notebook.python_files())


def _rewritten(old: Notebook, new: Notebook) -> list[str]:
    """The cells that both notebooks have, with different sources."""
    sources = {cell.id: cell.source for cell in old.cells}
    return [cell.id for cell in new.cells if sources.get(cell.id, cell.source) != cell.source]
