"""Every edit to a notebook's files, whichever format they have.

Each edit starts from what is on disk now, under a lock that other processes respect, so changes
made by hand since the notebook was loaded survive. Load the notebook again afterwards.
"""

from __future__ import annotations

import posixpath
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from itertools import chain, count
from pathlib import Path
from typing import TypeVar

from msgspec.structs import replace

from strata import system
from strata.notebook import atomic, decoding, locations, locking, models
from strata.notebook.annotations import parse_annotations
from strata.notebook.cell_entries import (
    cell_order,
    insert_entry,
    leave_group,
    move_entry,
    position_beside,
    renumber,
    set_variant_choice,
)
from strata.notebook.document import Cell, Notebook, source_hash
from strata.notebook.errors import (
    AlreadyExists,
    ChangedMeanwhile,
    InvalidEdit,
    NotebookError,
    NotFound,
    WouldWait,
)
from strata.notebook.file_draft import FileDraft, sources_lost_in
from strata.notebook.file_names import is_generated, is_random_id, named_stem
from strata.notebook.folder import language_of, tests_file
from strata.notebook.formats.document import Outputs
from strata.notebook.manifest import is_under_cells
from strata.notebook.saving import Data, Draft, ManifestDraft, SaveResult, blank_secrets
from strata.notebook.scaffold import is_plain_id, new_cell_id
from strata.notebook.setting_tables import without_nulls
from strata.notebook.settings_editor import SettingsEditor
from strata.notebook.sources import CellText, SaveToHistory, checked_source
from strata.notebook.structure import (
    CellRecord,
    Change,
    Rewrite,
    inherited_settings,
    with_free_variant_name,
)

Result = TypeVar("Result")

_LOCK_SECONDS = 2
_RETRY_SECONDS = 10  # For an edit that keeps giving way to another program's saves.


class NotebookEditor:
    """The writer of one notebook's files. A text goes to `save_to_history` before it is lost."""

    def __init__(
        self, path: Path, save_to_history: SaveToHistory, root: Path | None = None
    ) -> None:
        self.path, self._root = locations.real_notebook_path(path), root
        self._save_to_history = save_to_history
        self._is_single_file = locations.is_single_file(self.path)
        self._last_draft: Draft | None = None  # Held so that a reload need not parse its save.

    @property
    def settings(self) -> SettingsEditor:
        return SettingsEditor(self.editing)

    @contextmanager
    def editing(self) -> Iterator[Draft]:
        """Lock the notebook and yield a draft. An invalid one raises, so it is never rewritten."""
        with self._drafting(timeout=30) as draft:  # Unlike a source edit, this is off the loop.
            assert draft.manifest
            yield draft

    # Sources and outputs. These leave the manifest alone.

    def write_source(
        self,
        cell: Cell,
        text: str,
        base_hash: str | None = None,
        on_displaced: atomic.OnDisplaced | None = None,
        may_wait: bool = True,
    ) -> bool:
        """Whether the file changed. Raises `SourceConflict` if it is not at `base_hash`.

        Unless it `may_wait`, for a lock or for the disk, it raises `WouldWait` instead.
        """
        if self._is_single_file and not may_wait:
            raise WouldWait("the whole file has to be written", self.path)
        return self._change_texts(
            lambda draft: draft.cell_text(cell.id, cell.file).write(
                text, cell.language, cell.source, base_hash, on_displaced
            ),
            _LOCK_SECONDS if may_wait else 0,
        )

    def start_writeback(self, file: str) -> None:
        """Have the system start writing a saved text to the disk, unless its save waited for it."""
        if not self._is_single_file:
            system.start_writeback(self.path / locations.CELLS / file)

    def write_tests(self, cell: Cell, text: str) -> None:
        """A blank text deletes the file."""
        cell.check_takes_tests()
        self._change_texts(lambda draft: self._write_tests(draft, cell.id, text, cell.test_source))

    def write_outputs(
        self, outputs: Sequence[tuple[Cell, Outputs]], even_if_stripped: bool
    ) -> None:
        """Save what cells showed, but for those whose source is by now another on disk."""

        def put(draft: Draft) -> None:
            for cell, shown in outputs:
                if draft.cell_text(cell.id, cell.file).text() == cell.source:
                    draft.put_outputs({cell.id: shown}, even_if_stripped)

        self._change_texts(put)

    def keep_displaced(self, cell: Cell, raw: bytes) -> None:
        """Keep what another program wrote to a file that a save of `cell` had replaced."""
        with suppress(NotebookError):
            if self._is_single_file:
                lost = sources_lost_in(raw, self.path, locations.file_behind(self.path, self._root))
            else:
                text = decoding.normalize(raw.decode(errors="backslashreplace"))
                lost = [(cell.id, cell.file, text)]
            for cell_id, file, text in lost:
                self._save_to_history(cell_id, file, text, "external")

    # Cells

    def add_cell(
        self,
        source: str = "",
        language: str | None = None,
        after: str | None = None,
        before: str | None = None,
        file: str | None = None,
        author: str | None = None,
    ) -> SaveResult:
        """Add a cell, by default last. With `file`, adopt that file of cells/ where it is."""
        with self.editing() as draft:
            position = position_beside(draft, after, before)
            if file is None:
                return self._create_cell(draft, position, source, language or "python", author)
            table = self._adopt_file(draft, posixpath.normpath(file), language)
            insert_entry(draft, position, table | _authors(author))
            return replace(draft.save(), cell_id=table["id"])

    def add_copy(
        self,
        notebook: Notebook,
        original: str,
        source: str,
        language: str,
        after: str | None = None,
        before: str | None = None,
        author: str | None = None,
    ) -> SaveResult:
        """Add a cell with the settings of `original`, if the notebook has that cell.

        A variant gets a name of its own, and becomes the active one.
        """
        settings = inherited_settings(notebook, original) if original in notebook.positions else {}
        with self.editing() as draft:
            if variant := parse_annotations(source, language).variant:
                source, name = with_free_variant_name(notebook, source, language, variant)
                set_variant_choice(draft, variant[0], name, None)
            position = position_beside(draft, after, before)
            return self._create_cell(draft, position, source, language, author, settings)

    def apply(self, notebook: Notebook, change: Change) -> SaveResult:
        """Make a change that was planned for `notebook`. If any part fails, all is put back."""
        with self.editing() as draft:
            position = 0 if change.after is None else position_beside(draft, change.after, None)
            to_delete: list[CellText] = []
            blanked = []
            with ExitStack() as rollback:
                if change.insert:
                    self._insert_record(draft, position, change.insert, rollback)
                if change.move:
                    move_entry(draft, change.move, position)
                if change.remove:
                    to_delete = self._files_of(draft, change.remove)
                    table = draft.data["cells"].pop(draft.index_of(change.remove))
                    marked = draft.manifest.secret_env
                    blanked = list(blank_secrets(table, change.remove, marked))  # For an undo.
                    leave_group(draft, notebook, change.remove)
                rewritten: dict[str, str] = {}
                for rewrite in change.rewrites:
                    rewritten |= self._rewrite(draft, rewrite, rollback)
                saved = draft.save()
                rollback.pop_all()
            for file in to_delete:
                file.delete()
            return replace(saved, blanked=(*saved.blanked, *blanked), rewritten=rewritten)

    def write_missing(self, record: CellRecord) -> bool:
        """Write a cell's texts if the manifest lists it and its file is missing. Says whether."""
        with self.editing() as draft:
            entry = next((each for each in draft.manifest.cells if each.id == record.id), None)
            if entry is None or (file := draft.cell_text(entry.id, entry.file)).exists():
                return False
            if record.tests:
                self._write_tests(draft, record.id, record.tests, "")
            file.create(_encoded(draft, record.source, entry.language))
            return True

    def reorder(self, cell_ids: Iterable[str]) -> SaveResult:
        """Unknown ids are ignored, and the cells not named follow in their old order."""
        with self.editing() as draft:
            old = cell_order(draft)
            index_of = {entry.id: index for index, entry in enumerate(draft.manifest.cells)}
            new = list(dict.fromkeys([index_of[c] for c in cell_ids if c in index_of] + old))
            if new != old:
                renumber(draft.data["cells"], new, [draft.manifest.cells[i].order for i in new])
            return draft.save()

    def set_language(self, cell_id: str, language: str) -> SaveResult:
        """A file that we named gets the new language's extension; any other keeps its name."""
        _check_language(language)
        with self.editing() as draft:
            index = draft.index_of(cell_id)
            entry, table = draft.manifest.cells[index], draft.data["cells"][index]
            old = draft.cell_text(cell_id, entry.file)
            checked_source(old.text() or "", language)
            table["language"] = language
            if language != entry.language:
                table.pop("raw", None)
            stem, suffix = posixpath.splitext(entry.file)
            is_ours = is_generated(stem, cell_id, old.text() or "", entry.language)
            if suffix != models.EXTENSIONS[entry.language] or not is_ours:
                return draft.save()
            return _save_with_names(draft, {index: stem + models.EXTENSIONS[language]})

    def tidy(self) -> SaveResult:
        """Put each named cell's name in its file's, if that is only a random id."""
        with self.editing() as draft:
            names = {}
            for index, entry in enumerate(() if self._is_single_file else draft.manifest.cells):
                stem, suffix = posixpath.splitext(entry.file)
                if stem == entry.id and is_random_id(stem):
                    source = draft.cell_text(entry.id, entry.file).text() or ""
                    names[index] = named_stem(stem, source, entry.language) + suffix
            return _save_with_names(draft, names)

    # Variants

    def set_variant(
        self, group: str, active: str | None = None, mode: str | None = None
    ) -> SaveResult:
        if active is None and mode is None:
            raise InvalidEdit("give the active variant, the mode, or both")
        if mode not in (None, *models.VARIANT_MODES):
            raise InvalidEdit(f"a variant group's mode is switch or sweep, not {mode!r}")
        with self.editing() as draft:
            set_variant_choice(draft, group, active, mode)
            return draft.save()

    def add_variant(self, notebook: Notebook, group: str, author: str | None = None) -> SaveResult:
        """Copy the active variant below the group's last one, and activate the copy."""
        if group not in notebook.variants:
            raise NotFound(f"no variant group is named {group!r}")
        variants = notebook.variants[group]
        cell = notebook.cell(variants.active_cell_id)
        last = list(variants.members)[-1]
        return self.add_copy(notebook, cell.id, cell.source, cell.language, last, author=author)

    @contextmanager
    def _drafting(self, timeout: float) -> Iterator[Draft]:
        file = locations.file_behind(self.path, self._root) if self._is_single_file else None
        with locking.locked_notebook(file or self.path, timeout):
            path, keep = self.path, self._save_to_history
            draft = FileDraft(path, file, keep) if file else ManifestDraft(path, keep)
            self._last_draft = draft
            yield draft

    def _change_texts(
        self, change: Callable[[Draft], Result], timeout: float = _LOCK_SECONDS
    ) -> Result:
        """If another program saves the same file meanwhile, start again from what it saved."""
        deadline = time.monotonic() + _RETRY_SECONDS
        while time.monotonic() < deadline:
            with suppress(ChangedMeanwhile), self._drafting(timeout) as draft:
                result = change(draft)
                draft.save_texts()
                return result
        raise ChangedMeanwhile(self.path)

    def _create_cell(
        self,
        draft: Draft,
        position: int,
        source: str,
        language: str,
        author: str | None,
        settings: Data | None = None,
    ) -> SaveResult:
        cell_id = new_cell_id({entry.id for entry in draft.manifest.cells})
        record = CellRecord(cell_id, language, source, settings=(settings or {}) | _authors(author))
        with ExitStack() as rollback:
            self._insert_record(draft, position, record, rollback)
            saved = draft.save()
            rollback.pop_all()
        return replace(saved, cell_id=cell_id)

    def _insert_record(
        self, draft: Draft, position: int, record: CellRecord, rollback: ExitStack
    ) -> None:
        content = _encoded(draft, record.source, _check_language(record.language))
        name = self._file_name_for(draft, record)
        if not (file := draft.cell_text(record.id, name)).exists():
            file.create(content)
            rollback.callback(file.unlink)
        draft.spell_as(record.id, record.text)
        if record.tests:
            tests = draft.cell_text(record.id, tests_file(record.id))
            if not tests.exists():
                rollback.callback(tests.unlink)
            self._write_tests(draft, record.id, record.tests, "")
        if choice := record.choice:
            is_known = any(each.group == choice.group for each in draft.manifest.variant_groups)
            set_variant_choice(
                draft, choice.group, choice.active, None if is_known else choice.mode
            )
        identity = {"id": record.id, "file": name, "language": record.language}
        insert_entry(draft, position, identity | without_nulls(record.settings) | identity)

    def _file_name_for(self, draft: Draft, record: CellRecord) -> str:
        """The record's own, unless another cell has it or it holds another text."""
        stem = record.id if is_plain_id(record.id) else new_cell_id()
        if not self._is_single_file:
            stem = named_stem(stem, record.source, record.language)
        suffix = models.EXTENSIONS[record.language]
        numbered = (f"{stem}-{number}{suffix}" for number in count(2))
        taken = {posixpath.normpath(entry.file) for entry in draft.manifest.cells}

        def is_free(name: str) -> bool:
            if not is_under_cells(normal := posixpath.normpath(name)) or normal in taken:
                return False
            file = draft.cell_text(record.id, name)
            return not file.exists() or file.text() == record.source

        return next(filter(is_free, chain([record.file or "", stem + suffix], numbered)))

    def _files_of(self, draft: Draft, cell_id: str) -> list[CellText]:
        """The files that go when a cell does, its source first."""
        owned = dict.fromkeys(
            [draft.manifest.cells[draft.index_of(cell_id)].file, tests_file(cell_id)]
        )
        others = {entry.file for entry in draft.manifest.cells if entry.id != cell_id}
        return [draft.cell_text(cell_id, file) for file in owned if file not in others]

    def _rewrite(self, draft: Draft, rewrite: Rewrite, rollback: ExitStack) -> dict[str, str]:
        """Returns the hash of the new source, by cell id."""
        cell, source = rewrite.cell, decoding.normalize(rewrite.source)
        file = draft.cell_text(cell.id, cell.file)
        file.write(source, cell.language, cell.source, cell.source_hash)
        rollback.callback(file.write, cell.source, cell.language, source)
        if rewrite.tests != cell.test_source:
            self._write_tests(draft, cell.id, rewrite.tests, cell.test_source)
            rollback.callback(self._write_tests, draft, cell.id, cell.test_source, rewrite.tests)
        return {cell.id: source_hash(source)}

    def _write_tests(self, draft: Draft, cell_id: str, text: str, last_seen: str) -> None:
        file = draft.cell_text(cell_id, tests_file(cell_id))
        if text.strip():
            file.write(text, "python", last_seen)
            self.start_writeback(tests_file(cell_id))
        else:
            file.delete()

    def _adopt_file(self, draft: Draft, file: str, language: str | None) -> Data:
        """The manifest entry for a file that is in cells/ already."""
        if not is_under_cells(file) or not file.isprintable():
            raise InvalidEdit(f"{file!r} is not a file in cells/")
        for entry in draft.manifest.cells:
            if file in (posixpath.normpath(entry.file), tests_file(entry.id)):
                raise AlreadyExists(f"cells/{file} belongs to cell {entry.id} already")
        language = _check_language(language or language_of(file) or "python")
        taken = {entry.id for entry in draft.manifest.cells}
        cell_id = posixpath.splitext(file)[0]
        if cell_id in taken or not is_plain_id(cell_id):
            cell_id = new_cell_id(taken)
        source = draft.cell_text(cell_id, file).text()
        if source is None:
            raise InvalidEdit(f"cells/{file} does not exist")
        checked_source(source, language)
        return {"id": cell_id, "file": file, "language": language}


def _check_language(language: str) -> str:
    if language not in models.LANGUAGES:
        known = ", ".join(models.LANGUAGES)
        raise InvalidEdit(f"a cell's language is one of {known}, not {language!r}")
    return language


def _encoded(draft: Draft, source: str, language: str) -> bytes:
    """A new cell file's content, with the manifest's line ends."""
    return decoding.TextStyle(newline=draft.newline).encode(checked_source(source, language))


def _authors(author: str | None) -> Data:
    return {"created_by": author, "updated_by": author} if author else {}


def _save_with_names(draft: Draft, names: Mapping[int, str]) -> SaveResult:
    """Rename the files of the cells at these indexes, where the name is free, and save."""
    with ExitStack() as rollback:
        for index, name in names.items():
            entry = draft.manifest.cells[index]
            old, new = (draft.cell_text(entry.id, each) for each in (entry.file, name))
            if not new.exists():
                draft.data["cells"][index]["file"] = name
                old.rename(new)
                rollback.callback(new.rename, old)
        saved = draft.save()
        rollback.pop_all()
    return saved
