"""The structural writer: every edit to notebook.toml and cells/. It never touches .strata/.

Each edit starts from what is on disk now, under a lock that other processes respect, so changes
made by hand since the notebook was loaded survive. Load the notebook again afterwards.
"""

from __future__ import annotations

import os
import posixpath
from collections.abc import Iterable, Mapping, Sequence
from itertools import count
from pathlib import Path
from typing import Any

from msgspec.structs import replace
from pydantic import BaseModel

from strata import system
from strata.notebook import files
from strata.notebook.annotations import annotate
from strata.notebook.document import Cell, Notebook, language_of, tests_file
from strata.notebook.errors import AlreadyExists, InvalidEdit, NotebookError, NotFound
from strata.notebook.manifest import is_under_cells
from strata.notebook.models import (
    EXTENSIONS,
    LANGUAGES,
    VARIANT_MODES,
    ConnectionSpec,
    MountSpec,
    WorkerSpec,
    named_blocks,
)
from strata.notebook.ordering import assign_orders
from strata.notebook.saving import Data, ManifestDraft, SaveResult, editing, set_malformed_aside
from strata.notebook.scaffold import check_name, is_plain_id, new_cell_id
from strata.notebook.secrets import indirection
from strata.notebook.sources import CellFile, Keep, checked_source


class NotebookEditor:
    """`keep` is handed each text before it is overwritten or deleted; see `SourceHistory`."""

    def __init__(self, path: Path, keep: Keep) -> None:
        self.path = Path(os.path.realpath(path))
        self._keep = keep

    # Sources. These leave notebook.toml alone.

    def write_source(
        self,
        cell: Cell,
        text: str,
        base_hash: str | None = None,
        on_displaced: files.OnDisplaced | None = None,
    ) -> bool:
        """Whether the file changed. Raises `SourceConflict` if it is not at `base_hash`."""
        with files.locked(self.path):
            file = self._file(cell.id, cell.file)
            return file.write(text, cell.language, cell.source, base_hash, on_displaced)

    def write_tests(self, cell: Cell, text: str) -> None:
        """A blank text deletes the file."""
        if cell.language != "python":
            raise InvalidEdit(f"only Python cells have tests, and {cell.id} is {cell.language}")
        with files.locked(self.path):
            file = self._file(cell.id, tests_file(cell.id))
            if text.strip():
                file.write(text, "python", cell.test_source)
                system.start_writeback(self.path / files.CELLS / tests_file(cell.id))
            else:
                file.delete()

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
        with editing(self.path) as draft:
            position = _position(draft, after, before)
            if file is None:
                return self._create(draft, position, source, language or "python", author)
            return self._adopt(draft, position, posixpath.normpath(file), language, author)

    def remove_cell(self, notebook: Notebook, cell_id: str) -> SaveResult:
        with editing(self.path) as draft:
            index = draft.index_of(cell_id)
            owned = {draft.manifest.cells[index].file, tests_file(cell_id)}
            owned -= {entry.file for entry in draft.manifest.cells if entry.id != cell_id}
            doomed = [self._file(cell_id, file) for file in sorted(owned)]
            del draft.data["cells"][index]
            _leave_group(draft, notebook, cell_id)
            saved = draft.save()
            for file in doomed:
                file.delete()
            return saved

    def reorder(self, cell_ids: Iterable[str]) -> SaveResult:
        """Unknown ids are ignored, and the cells not named follow in their old order."""
        with editing(self.path) as draft:
            old = _sequence(draft)
            index_of = {entry.id: index for index, entry in enumerate(draft.manifest.cells)}
            new = list(dict.fromkeys([index_of[c] for c in cell_ids if c in index_of] + old))
            if new != old:
                _number(draft.data["cells"], new, [draft.manifest.cells[i].order for i in new])
            return draft.save()

    def set_language(self, cell_id: str, language: str) -> SaveResult:
        """A file that we named gets the new language's extension; any other keeps its name."""
        _check_language(language)
        with editing(self.path) as draft:
            index = draft.index_of(cell_id)
            entry, table = draft.manifest.cells[index], draft.data["cells"][index]
            old = self._file(cell_id, entry.file)
            checked_source(old.text() or "", language)
            table["language"] = language
            if entry.file != cell_id + EXTENSIONS[entry.language]:
                return draft.save()
            new = self._file(cell_id, cell_id + EXTENSIONS[language])
            if new.exists():
                return draft.save()
            table["file"] = cell_id + EXTENSIONS[language]
            old.rename(new)
            try:
                return draft.save()
            except NotebookError:
                new.rename(old)
                raise

    # Variants

    def set_variant(
        self, group: str, active: str | None = None, mode: str | None = None
    ) -> SaveResult:
        if active is None and mode is None:
            raise InvalidEdit("give the active variant, the mode, or both")
        if mode not in (None, *VARIANT_MODES):
            raise InvalidEdit(f"a variant group's mode is switch or sweep, not {mode!r}")
        with editing(self.path) as draft:
            _choose(draft, group, active, mode)
            return draft.save()

    def add_variant(self, notebook: Notebook, group: str, author: str | None = None) -> SaveResult:
        """Copy the active variant below the group's last one, and activate the copy."""
        if group not in notebook.variants:
            raise NotFound(f"no variant group is named {group!r}")
        variants = notebook.variants[group]
        cell = notebook.cell(variants.active_cell_id)
        copies = (f"{variants.active_name}_copy{n if n > 1 else ''}" for n in count(1))
        name = next(name for name in copies if name not in variants.members.values())
        source = annotate(cell.source, cell.language, [("variant", f"{group} {name}")])
        with editing(self.path) as draft:
            _choose(draft, group, name, None)
            position = _position(draft, list(variants.members)[-1], None)
            overrides = _without(draft.data["cells"][draft.index_of(cell.id)], _NOT_COPIED)
            return self._create(draft, position, source, cell.language, author, overrides)

    # Settings. Each replaces the whole setting; None or an empty value removes it.

    def set_name(self, name: str) -> SaveResult:
        return self._set("name", check_name(name))

    def set_timeout(self, seconds: float | None) -> SaveResult:
        return self._set("timeout", int(seconds) if seconds and seconds % 1 == 0 else seconds)

    def set_worker(self, name: str | None) -> SaveResult:
        return self._set("worker", (name or "").strip() or None)

    def set_kernel(self, name: str | None) -> SaveResult:
        return self._set("kernel", (name or "").strip() or None)

    def set_run_on_save(self, enabled: bool) -> SaveResult:
        return self._set("run_on_save", enabled or None)

    def set_secret_manager(self, routing: Mapping[str, Any]) -> SaveResult:
        return self._set("secret_manager", _plain(routing) or None)

    def set_ai(self, table: Mapping[str, Any]) -> SaveResult:
        return self._set("ai", _plain(table) or None)

    def set_env(self, env: Mapping[str, str]) -> SaveResult:
        """The values of secrets come back in `Saved.blanked`, and are not written."""
        with editing(self.path) as draft:
            draft.data["env"] = {
                name: draft.data["env"][name] if draft.manifest.env.get(name) == value else value
                for name, value in env.items()
            }
            return draft.save()

    def set_mounts(self, mounts: Sequence[MountSpec]) -> SaveResult:
        with editing(self.path) as draft:
            _put(draft.data, "mounts", _tables(draft.data, "mount", mounts) or None)
            return draft.save()

    def set_workers(self, workers: Sequence[WorkerSpec]) -> SaveResult:
        if any(worker.name == "local" for worker in workers):
            raise InvalidEdit("the name 'local' belongs to the built-in worker")
        with editing(self.path) as draft:
            _put(draft.data, "workers", _tables(draft.data, "worker", workers) or None)
            return draft.save()

    def set_connections(self, connections: Sequence[ConnectionSpec]) -> SaveResult:
        """An `auth` value that is not `${VAR}` is saved as ""."""
        with editing(self.path) as draft:
            tables = {t.pop("name"): t for t in _tables(draft.data, "connection", connections)}
            for table in tables.values():
                for key, value in table.get("auth", {}).items():
                    table["auth"][key] = value if indirection(value) else ""
            _put(draft.data, "connections", tables or None)
            return draft.save()

    def _set(self, key: str, value: object) -> SaveResult:
        with editing(self.path) as draft:
            _put(draft.data, key, value)
            return draft.save()

    def _file(self, cell_id: str, file: str) -> CellFile:
        return CellFile(self.path, cell_id, file, self._keep)

    def _create(
        self,
        draft: ManifestDraft,
        position: int,
        source: str,
        language: str,
        author: str | None,
        overrides: Data | None = None,
    ) -> SaveResult:
        _check_language(language)
        cell_id = new_cell_id({entry.id for entry in draft.manifest.cells})
        name = cell_id + EXTENSIONS[language]
        file = self._file(cell_id, name)
        style = files.TextStyle(newline=draft.style.newline)
        file.create(style.encode(checked_source(source, language)))
        table = {"id": cell_id, "file": name, "language": language, "order": 0}
        try:
            return _insert(draft, position, table | (overrides or {}), author)
        except NotebookError:
            file.delete()
            raise

    def _adopt(
        self,
        draft: ManifestDraft,
        position: int,
        file: str,
        language: str | None,
        author: str | None,
    ) -> SaveResult:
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
        source = self._file(cell_id, file).text()
        if source is None:
            raise InvalidEdit(f"cells/{file} does not exist")
        checked_source(source, language)
        table = {"id": cell_id, "file": file, "language": language, "order": 0}
        return _insert(draft, position, table, author)


_NOT_COPIED = ("id", "file", "language", "order", "created_by", "updated_by")


def _check_language(language: str) -> str:
    if language not in LANGUAGES:
        raise InvalidEdit(f"a cell's language is one of {', '.join(LANGUAGES)}, not {language!r}")
    return language


def _sequence(draft: ManifestDraft) -> list[int]:
    """The indexes of the manifest's cells, in notebook order."""
    cells = draft.manifest.cells
    return sorted(range(len(cells)), key=lambda index: cells[index].order)


def _position(draft: ManifestDraft, after: str | None, before: str | None) -> int:
    if after is not None and before is not None:
        raise InvalidEdit("a new cell goes after one cell or before one, not both")
    neighbour = before if after is None else after
    if neighbour is None:
        return len(draft.manifest.cells)
    try:
        return _sequence(draft).index(draft.index_of(neighbour)) + (after is not None)
    except NotFound as error:
        raise InvalidEdit(error.message) from None


def _insert(draft: ManifestDraft, position: int, table: Data, author: str | None) -> SaveResult:
    if author:
        table |= {"created_by": author, "updated_by": author}
    cells = draft.data.setdefault("cells", [])
    sequence = _sequence(draft)
    orders: list[float | None] = [draft.manifest.cells[index].order for index in sequence]
    orders.insert(position, None)
    _number([*cells, table], [*sequence[:position], len(cells), *sequence[position:]], orders)
    beside_neighbour = sequence[position - 1] + 1 if position else 0
    # Within an inline array, tomlkit would put it between a cell and the comment above that.
    cells.insert(beside_neighbour if draft.has_cell_headers else len(cells), table)
    return replace(draft.save(), cell_id=table["id"])


def _number(cells: list[Data], sequence: list[int], orders: Sequence[float | None]) -> None:
    for index, old, new in zip(sequence, orders, assign_orders(orders), strict=True):
        if new != old:
            cells[index]["order"] = new


def _choose(draft: ManifestDraft, group: str, active: str | None, mode: str | None) -> None:
    tables = draft.data.setdefault("variant_group", [])
    table = next((t for t in reversed(tables) if str(t["group"]) == group), None)
    if table is None:
        tables.append(table := {"group": group, "active": ""})
    if active is not None:
        table["active"] = active
    if mode is not None:
        _put(table, "mode", None if mode == "switch" else mode)


def _leave_group(draft: ManifestDraft, notebook: Notebook, cell_id: str) -> None:
    """Keep a variant group's pointer valid when one of its cells goes."""
    for group in notebook.variants.values():
        chosen = [c.active for c in draft.manifest.variant_groups if c.group == group.group]
        if cell_id not in group.members or not chosen:
            continue
        left = [name for member, name in group.members.items() if member != cell_id]
        if not left:
            rest = [t for t in draft.data["variant_group"] if str(t["group"]) != group.group]
            _put(draft.data, "variant_group", rest or None)
        elif chosen[-1] not in left:
            _choose(draft, group.group, left[0], None)


def _tables(data: Data, kind: str, specs: Sequence[Any]) -> list[Data]:
    """`specs` as TOML tables. Malformed blocks are kept, unless a spec takes their name."""
    names = [spec.name for spec in specs]
    if len(set(names)) < len(names):
        raise InvalidEdit(f"two {kind}s are named {max(names, key=names.count)!r}")
    set_malformed_aside(data)
    if isinstance(aside := data.get(f"malformed_{kind}"), list):
        kept = [table for name, table in named_blocks(aside) or [] if name not in names]
        _put(data, f"malformed_{kind}", kept or None)
    written = dict(named_blocks(data.get(f"{kind}s", [])) or [])
    return [_table(spec, written.get(spec.name, {})) for spec in specs]


def _table(spec: BaseModel, written: Data) -> Data:
    """Defaults are left out unless written by hand, and keys that the model lacks are kept."""
    wanted = spec.model_dump(exclude_defaults=True).keys() | written.keys()
    table = {key: value for key, value in spec.model_dump().items() if key in wanted}
    unknown = {} if spec.model_extra is not None else _without(written, type(spec).model_fields)
    return _plain(table | unknown)


def _without(table: Data, keys: Iterable[str]) -> Data:
    return {key: value for key, value in table.items() if key not in keys}


def _put(table: Data, key: str, value: object) -> None:
    if value is None:
        table.pop(key, None)
    else:
        table[key] = value


def _plain(value: Any) -> Any:
    """`value` without the nulls that TOML cannot hold."""
    if isinstance(value, Mapping):
        return {key: _plain(item) for key, item in value.items() if item is not None}
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value if item is not None]
    return value
