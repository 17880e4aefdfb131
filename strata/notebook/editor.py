"""Every edit to notebook.toml and cells/. Nothing here touches .strata/.

Each edit starts from what is on disk now, under a lock that other processes respect, so changes
made by hand since the notebook was loaded survive. Load the notebook again afterwards.
"""

from __future__ import annotations

import os
import posixpath
from bisect import bisect_left
from collections.abc import Iterable, Mapping, Sequence
from itertools import count, pairwise
from pathlib import Path
from typing import Any

from msgspec.structs import replace
from pydantic import BaseModel

from strata import system
from strata.notebook import files, models
from strata.notebook.annotations import annotate
from strata.notebook.document import Cell, Notebook, language_of, tests_file
from strata.notebook.errors import AlreadyExists, InvalidEdit, NotebookError, NotFound
from strata.notebook.manifest import is_under_cells
from strata.notebook.saving import Data, ManifestDraft, SaveResult, editing, set_malformed_aside
from strata.notebook.scaffold import check_name, is_plain_id, new_cell_id
from strata.notebook.secrets import referenced_variable
from strata.notebook.sources import CellFile, SaveToHistory, checked_source

_NOT_COPIED = ("id", "file", "language", "order", "created_by", "updated_by")


class NotebookEditor:
    """The writer of one notebook's files. A text goes to `save_to_history` before it is lost."""

    def __init__(self, path: Path, save_to_history: SaveToHistory) -> None:
        self.path = Path(os.path.realpath(path))
        self._save_to_history = save_to_history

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
            file = self._cell_file(cell.id, cell.file)
            return file.write(text, cell.language, cell.source, base_hash, on_displaced)

    def write_tests(self, cell: Cell, text: str) -> None:
        """A blank text deletes the file."""
        if cell.language != "python":
            raise InvalidEdit(f"only Python cells have tests, and {cell.id} is {cell.language}")
        with files.locked(self.path):
            file = self._cell_file(cell.id, tests_file(cell.id))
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
                return self._create_cell(draft, position, source, language or "python", author)
            table = self._adopt_file(draft, posixpath.normpath(file), language)
            return _insert_cell(draft, position, table, author)

    def remove_cell(self, notebook: Notebook, cell_id: str) -> SaveResult:
        with editing(self.path) as draft:
            index = draft.index_of(cell_id)
            owned = {draft.manifest.cells[index].file, tests_file(cell_id)}
            owned -= {entry.file for entry in draft.manifest.cells if entry.id != cell_id}
            to_delete = [self._cell_file(cell_id, file) for file in sorted(owned)]
            del draft.data["cells"][index]
            _leave_group(draft, notebook, cell_id)
            saved = draft.save()
            for file in to_delete:
                file.delete()
            return saved

    def reorder(self, cell_ids: Iterable[str]) -> SaveResult:
        """Unknown ids are ignored, and the cells not named follow in their old order."""
        with editing(self.path) as draft:
            old = _cell_order(draft)
            index_of = {entry.id: index for index, entry in enumerate(draft.manifest.cells)}
            new = list(dict.fromkeys([index_of[c] for c in cell_ids if c in index_of] + old))
            if new != old:
                _renumber(draft.data["cells"], new, [draft.manifest.cells[i].order for i in new])
            return draft.save()

    def set_language(self, cell_id: str, language: str) -> SaveResult:
        """A file that we named gets the new language's extension; any other keeps its name."""
        _check_language(language)
        with editing(self.path) as draft:
            index = draft.index_of(cell_id)
            entry, table = draft.manifest.cells[index], draft.data["cells"][index]
            old = self._cell_file(cell_id, entry.file)
            checked_source(old.text() or "", language)
            table["language"] = language
            if entry.file != cell_id + models.EXTENSIONS[entry.language]:
                return draft.save()
            new = self._cell_file(cell_id, cell_id + models.EXTENSIONS[language])
            if new.exists():
                return draft.save()
            table["file"] = cell_id + models.EXTENSIONS[language]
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
        if mode not in (None, *models.VARIANT_MODES):
            raise InvalidEdit(f"a variant group's mode is switch or sweep, not {mode!r}")
        with editing(self.path) as draft:
            _set_variant_choice(draft, group, active, mode)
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
            _set_variant_choice(draft, group, name, None)
            position = _position(draft, list(variants.members)[-1], None)
            overrides = _without(draft.data["cells"][draft.index_of(cell.id)], _NOT_COPIED)
            return self._create_cell(draft, position, source, cell.language, author, overrides)

    # Settings. Each replaces the whole setting; None or an empty value removes it.

    def set_name(self, name: str) -> SaveResult:
        return self._set("name", check_name(name))

    def set_timeout(self, seconds: float | None) -> SaveResult:
        return self._set("timeout", int(seconds) if seconds and seconds % 1 == 0 else seconds)

    def set_optional(self, key: str, value: str | bool | Mapping[str, Any] | None) -> SaveResult:
        """Set a name, a switch or a table, such as `worker`, `run_on_save` or `ai`."""
        value = value.strip() if isinstance(value, str) else _without_nulls(value)
        return self._set(key, value or None)

    def set_env(self, env: Mapping[str, str]) -> SaveResult:
        """The values of secrets come back in `SaveResult.blanked`, and are not written."""
        with editing(self.path) as draft:
            draft.data["env"] = {
                name: draft.data["env"][name] if draft.manifest.env.get(name) == value else value
                for name, value in env.items()
            }
            return draft.save()

    def set_mounts(self, mounts: Sequence[models.MountSpec]) -> SaveResult:
        with editing(self.path) as draft:
            _put(draft.data, "mounts", _spec_tables(draft.data, "mount", mounts) or None)
            return draft.save()

    def set_workers(self, workers: Sequence[models.WorkerSpec]) -> SaveResult:
        if any(worker.name == "local" for worker in workers):
            raise InvalidEdit("the name 'local' belongs to the built-in worker")
        with editing(self.path) as draft:
            _put(draft.data, "workers", _spec_tables(draft.data, "worker", workers) or None)
            return draft.save()

    def set_connections(self, connections: Sequence[models.ConnectionSpec]) -> SaveResult:
        """An `auth` value that is not `${VAR}` is saved as ""."""
        with editing(self.path) as draft:
            tables = {t.pop("name"): t for t in _spec_tables(draft.data, "connection", connections)}
            for table in tables.values():
                for key, value in table.get("auth", {}).items():
                    table["auth"][key] = value if referenced_variable(value) else ""
            _put(draft.data, "connections", tables or None)
            return draft.save()

    def _set(self, key: str, value: object) -> SaveResult:
        with editing(self.path) as draft:
            _put(draft.data, key, value)
            return draft.save()

    def _cell_file(self, cell_id: str, file: str) -> CellFile:
        return CellFile(self.path, cell_id, file, self._save_to_history)

    def _create_cell(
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
        name = cell_id + models.EXTENSIONS[language]
        file = self._cell_file(cell_id, name)
        style = files.TextStyle(newline=draft.style.newline)
        file.create(style.encode(checked_source(source, language)))
        table = {"id": cell_id, "file": name, "language": language, "order": 0}
        try:
            return _insert_cell(draft, position, table | (overrides or {}), author)
        except NotebookError:
            file.delete()
            raise

    def _adopt_file(self, draft: ManifestDraft, file: str, language: str | None) -> Data:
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
        source = self._cell_file(cell_id, file).text()
        if source is None:
            raise InvalidEdit(f"cells/{file} does not exist")
        checked_source(source, language)
        return {"id": cell_id, "file": file, "language": language, "order": 0}


def _check_language(language: str) -> str:
    if language not in models.LANGUAGES:
        known = ", ".join(models.LANGUAGES)
        raise InvalidEdit(f"a cell's language is one of {known}, not {language!r}")
    return language


def _cell_order(draft: ManifestDraft) -> list[int]:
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
        position = _cell_order(draft).index(draft.index_of(neighbour))
    except NotFound as error:
        raise InvalidEdit(error.message) from None
    return position if after is None else position + 1


def _insert_cell(
    draft: ManifestDraft, position: int, table: Data, author: str | None
) -> SaveResult:
    if author:
        table |= {"created_by": author, "updated_by": author}
    cells = draft.data.setdefault("cells", [])
    sequence = _cell_order(draft)
    orders: list[float | None] = [draft.manifest.cells[index].order for index in sequence]
    orders.insert(position, None)
    _renumber([*cells, table], [*sequence[:position], len(cells), *sequence[position:]], orders)
    beside_neighbour = sequence[position - 1] + 1 if position else 0
    # Within an inline array, tomlkit would insert between a cell and its comment, so append.
    cells.insert(beside_neighbour if draft.has_cell_headers else len(cells), table)
    return replace(draft.save(), cell_id=table["id"])


def _renumber(cells: list[Data], sequence: list[int], orders: Sequence[float | None]) -> None:
    for index, old, new in zip(sequence, orders, assign_orders(orders), strict=True):
        if new != old:
            cells[index]["order"] = new


def _set_variant_choice(
    draft: ManifestDraft, group: str, active: str | None, mode: str | None
) -> None:
    tables = draft.data.setdefault("variant_group", [])
    table = next((t for t in reversed(tables) if str(t["group"]) == group), None)
    if table is None:
        tables.append(table := {"group": group, "active": ""})
    if active is not None:
        table["active"] = active
    if mode is not None:
        _put(table, "mode", None if mode == "switch" else mode)


def _leave_group(draft: ManifestDraft, notebook: Notebook, cell_id: str) -> None:
    """Keep a variant group's `active` valid when one of its cells is removed."""
    for group in notebook.variants.values():
        chosen = [c.active for c in draft.manifest.variant_groups if c.group == group.group]
        if cell_id not in group.members or not chosen:
            continue
        left = [name for member, name in group.members.items() if member != cell_id]
        if not left:
            rest = [t for t in draft.data["variant_group"] if str(t["group"]) != group.group]
            _put(draft.data, "variant_group", rest or None)
        elif chosen[-1] not in left:
            _set_variant_choice(draft, group.group, left[0], None)


def _spec_tables(data: Data, kind: str, specs: Sequence[Any]) -> list[Data]:
    """`specs` as TOML tables. Malformed blocks are kept, unless a spec takes their name."""
    names = [spec.name for spec in specs]
    if len(set(names)) < len(names):
        raise InvalidEdit(f"two {kind}s are named {max(names, key=names.count)!r}")
    set_malformed_aside(data)
    if isinstance(aside := data.get(f"malformed_{kind}"), list):
        kept = [table for name, table in models.named_blocks(aside) or [] if name not in names]
        _put(data, f"malformed_{kind}", kept or None)
    written = dict(models.named_blocks(data.get(f"{kind}s", [])) or [])
    return [_spec_table(spec, written.get(spec.name, {})) for spec in specs]


def _spec_table(spec: BaseModel, written: Data) -> Data:
    """Defaults are left out unless written by hand, and keys that the model lacks are kept."""
    wanted = spec.model_dump(exclude_defaults=True).keys() | written.keys()
    table = {key: value for key, value in spec.model_dump().items() if key in wanted}
    unknown = {} if spec.model_extra is not None else _without(written, type(spec).model_fields)
    return _without_nulls(table | unknown)


def _without(table: Data, keys: Iterable[str]) -> Data:
    return {key: value for key, value in table.items() if key not in keys}


def _put(table: Data, key: str, value: object) -> None:
    if value is None:
        table.pop(key, None)
    else:
        table[key] = value


def _without_nulls(value: Any) -> Any:
    """TOML has no null."""
    if isinstance(value, Mapping):
        return {key: _without_nulls(item) for key, item in value.items() if item is not None}
    if isinstance(value, list | tuple):
        return [_without_nulls(item) for item in value if item is not None]
    return value


def assign_orders(orders: Sequence[float | None]) -> list[float]:
    """Rising `order` values for cells in their new sequence, given the old (None for a new cell).

    As many old values as possible are kept, so that a move changes few lines.
    """
    kept = [-1, *_longest_rising(orders), len(orders)]
    result: list[float] = []
    for left, right in pairwise(kept):
        low = result[-1] if result else None
        high = orders[right] if right < len(orders) else None
        result += _between(low, high, right - left - 1)
        if high is not None:
            result.append(high)
    if all(a < b for a, b in pairwise(result)):
        return [int(value) if value % 1 == 0 and abs(value) < 2**53 else value for value in result]
    return [models.ORDER_STEP * number for number in range(1, len(orders) + 1)]  # No room was left.


def _between(low: float | None, high: float | None, count: int) -> list[float]:
    steps = range(1, count + 1)
    if high is None:
        return [(low or 0) + models.ORDER_STEP * step for step in steps]
    if low is None:
        low = 0 if high > count else high - models.ORDER_STEP * (count + 1)
    gap = (high - low) / (count + 1)
    return [round(low + gap * step, 0 if gap >= 2 else 4) for step in steps]


def _longest_rising(orders: Sequence[float | None]) -> list[int]:
    """The indexes of a longest strictly rising subsequence, by patience sorting."""
    tails: list[float] = []
    ends: list[int] = []
    before: dict[int, int] = {}
    for index, order in enumerate(orders):
        if order is None:
            continue
        length = bisect_left(tails, order)
        if tails[length : length + 1] == [order]:
            continue
        if length:
            before[index] = ends[length - 1]
        tails[length : length + 1] = [order]
        ends[length : length + 1] = [index]
    chain = ends[-1:]
    while chain and chain[-1] in before:
        chain.append(before[chain[-1]])
    return chain[::-1]
