"""The in-memory notebook, and loading it from its files."""

from __future__ import annotations

import copy
import os
from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from operator import attrgetter, is_
from pathlib import Path
from typing import Any

import xxhash
from msgspec import Struct
from msgspec.structs import replace

from strata.notebook import decoding, locations, merge_conflicts
from strata.notebook.annotations import Annotations, parse_annotations
from strata.notebook.errors import InvalidEdit, SourceConflict, no_cell
from strata.notebook.folder import FolderStorage, tests_file
from strata.notebook.models import SKIP_EXECUTION, CellEntry, MountSpec, NotebookToml
from strata.notebook.secrets import Confidential
from strata.notebook.single_file import read_file
from strata.notebook.storage import Location, Storage


class Cell(Struct, frozen=True):
    """One cell: its manifest entry, its source and its annotations."""

    id: str
    file: str  # Relative to cells/. In a notebook that is one file, made from its id.
    language: str
    order: float
    source: str  # With LF line ends and no BOM.
    source_hash: str
    test_source: str
    entry: CellEntry
    annotations: Annotations
    active: bool = True  # False for a variant that is switched off.

    @property
    def tags(self) -> tuple[str, ...]:
        """The tags of its entry, then those that its annotations add."""
        return tuple(dict.fromkeys((*self.entry.tags, *self.annotations.tags)))

    @property
    def has_code(self) -> bool:
        """Whether a run of the whole notebook includes it."""
        is_code = self.active and self.language != "markdown" and bool(self.source.strip())
        return is_code and SKIP_EXECUTION not in self.tags

    def check_unchanged(self, base_hash: str | None) -> None:
        """Raise `SourceConflict` if an edit began from another source than this one."""
        if base_hash not in (None, self.source_hash):
            raise SourceConflict(self.id, self.source, self.source_hash)

    def check_takes_tests(self) -> None:
        if self.language != "python":
            raise InvalidEdit(f"only Python cells have tests, and {self.id} is {self.language}")


class CellSettings(Struct, frozen=True):
    """A cell's effective settings. Annotations override its entry, which overrides the notebook."""

    worker: str | None
    timeout: float | None
    env: Mapping[str, str]
    mounts: tuple[MountSpec, ...]
    kernel: str | None


class VariantCells(Struct, frozen=True):
    """The cells of one variant group. In sweep mode all of them run, not just the active one."""

    group: str
    mode: str
    members: Mapping[str, str]  # Cell id to variant name, in notebook order.
    active_cell_id: str

    @property
    def active_name(self) -> str:
        return self.members[self.active_cell_id]


class Notebook(Confidential, frozen=True, eq=False, dict=True):
    """An immutable snapshot of a notebook's manifest and cells."""

    path: Path  # Its folder or its file. See `locations.real_notebook_path`.
    manifest: NotebookToml
    cells: tuple[Cell, ...]  # By order.
    storage: Storage

    @cached_property
    def folder(self) -> Path:
        """Its own folder, or the one that its file is in."""
        return locations.folder_of(self.path)

    @cached_property
    def positions(self) -> Mapping[str, int]:
        """Each cell's index in `cells`, by id."""
        return {cell.id: index for index, cell in enumerate(self.cells)}

    @cached_property
    def variants(self) -> Mapping[str, VariantCells]:
        return _group_variants(self.manifest, self.cells)

    @cached_property
    def working_dir(self) -> Path:
        """Where cells run. It may lie outside the notebook: a server must check it."""
        return Path(os.path.realpath(self.folder / (self.manifest.working_dir or "")))

    def cell(self, cell_id: str) -> Cell:
        """Raises `NotFound`."""
        if cell_id not in self.positions:
            raise no_cell(cell_id, self.positions)
        return self.cells[self.positions[cell_id]]

    def locate(self, cell: Cell, line: int | None = None) -> Location:
        """Where a person finds a cell, or one line of it."""
        return self.storage.locate(cell.entry, line)

    def label(self, cell: Cell) -> str:
        """A short name for where a cell is, which stays true as other cells change."""
        if self.path == self.folder:
            return f"{locations.CELLS}/{cell.file}"
        return f"{self.path.name}#{cell.id}"

    def python_files(self) -> Iterator[tuple[str, str]]:
        """The name in cells/ and the text of each Python source, and of each cell's tests."""
        for cell in self.cells:
            if cell.language == "python":
                yield cell.file, cell.source
            if cell.test_source:
                yield tests_file(cell.id), cell.test_source

    def settings(self, cell: Cell, *, annotations: bool = True) -> CellSettings:
        """The cell's effective settings. Without `annotations`, only the manifest's count."""
        levels: list[NotebookToml | CellEntry | Annotations] = [self.manifest, cell.entry]
        if annotations:
            levels.append(cell.annotations)
        worker = timeout = kernel = None
        env: dict[str, str] = {}
        mounts: dict[str, MountSpec] = {}
        for level in levels:
            worker = level.worker or worker
            timeout = level.timeout or timeout
            kernel = level.kernel or kernel
            env.update(level.env)
            mounts.update((mount.name, mount) for mount in level.mounts)
        return CellSettings(worker, timeout, env, tuple(mounts.values()), kernel)

    def written_settings(self, cell_id: str) -> dict[str, Any]:
        """A cell's own settings as they were written, with any keys that Strata does not know."""
        table = copy.deepcopy(self._entries[self.cell(cell_id).id])
        return {key: value for key, value in table.items() if key not in ("id", "file", "language")}

    @cached_property
    def _entries(self) -> Mapping[str, dict[str, Any]]:
        tables = self.storage.data.get("cells", [])
        return {entry.id: table for entry, table in zip(self.manifest.cells, tables, strict=True)}

    def with_source(self, cell_id: str, text: str) -> Notebook:
        """This notebook after one edit, with every other cell shared. It writes nothing."""
        old = self.cell(cell_id)
        text = decoding.normalize(text)
        if text == old.source:
            return self
        new = _make_cell(old.entry, text, old.test_source, old.active)
        index = self.positions[cell_id]
        cells = (*self.cells[:index], new, *self.cells[index + 1 :])
        if new.annotations.variant != old.annotations.variant:
            return replace(self, cells=_with_active_flags(self.manifest, cells))
        edited = replace(self, cells=cells)
        # Nothing that the cached properties depend on has changed.
        edited.__dict__.update(
            positions=self.positions, variants=self.variants, working_dir=self.working_dir
        )
        return edited


def source_hash(source: str) -> str:
    return xxhash.xxh3_128_hexdigest(source.encode(errors="surrogatepass"))


def load_notebook(
    path: Path | str, previous: Notebook | None = None, root: Path | None = None
) -> Notebook:
    """Read a folder, an .ipynb or a script. Raises `NotebookError`, with the file and line.

    Whatever is equal to its counterpart in `previous` is reused, so callers can compare with `is`:
    each cell, the manifest, and the whole notebook. It writes nothing. A file that is a link must
    lead into `root`, if that is set.
    """
    real = locations.real_notebook_path(path)
    path = previous.path if previous and previous.path == real else real
    last = previous.storage if previous and previous.path is path else None
    if locations.is_single_file(path):
        storage: Storage = read_file(path, locations.file_behind(path, root))
    else:
        storage = FolderStorage(path, last)
    if previous and storage.manifest is not previous.manifest:
        is_equal = storage.manifest == previous.manifest
        storage.manifest = previous.manifest if is_equal else storage.manifest
    manifest = storage.manifest
    known = {cell.id: cell for cell in previous.cells} if previous else {}
    found = []
    for entry, (source, tests) in zip(manifest.cells, storage.texts, strict=True):
        cell = known.get(entry.id)
        if not (cell and (cell.source, cell.test_source, cell.entry) == (source, tests, entry)):
            if line := merge_conflicts.conflict_line(source, entry.language):
                raise storage.source_error(entry, line, "unresolved merge conflict")
            cell = _make_cell(entry, source, tests, cell.active if cell else True)
        found.append(cell)
    is_same = last and last.version == storage.version
    if previous and is_same and all(cell is known[cell.id] for cell in found):
        return previous
    cells = _with_active_flags(manifest, sorted(found, key=attrgetter("order")))
    if previous and len(cells) == len(previous.cells) and all(map(is_, cells, previous.cells)):
        notebook = Notebook(path, manifest, previous.cells, storage)
        notebook.__dict__["positions"] = previous.positions  # Or the graph would be made again.
        return notebook
    return Notebook(path, manifest, cells, storage)


def _make_cell(entry: CellEntry, source: str, test_source: str, active: bool) -> Cell:
    annotations = parse_annotations(source, entry.language)
    if entry.title and not annotations.name and entry.language in ("python", "r"):
        annotations = replace(annotations, name=entry.title)
    return Cell(
        entry.id,
        entry.file,
        entry.language,
        entry.order,
        source,
        source_hash(source),
        test_source,
        entry,
        annotations,
        active,
    )


def _group_variants(manifest: NotebookToml, cells: Sequence[Cell]) -> dict[str, VariantCells]:
    groups: dict[str, dict[str, str]] = {}
    for cell in cells:
        if variant := cell.annotations.variant:
            groups.setdefault(variant[0], {})[cell.id] = variant[1]
    chosen = {choice.group: choice for choice in manifest.variant_groups}
    found = {}
    for group, members in groups.items():
        choice = chosen.get(group)
        named = [cell_id for cell_id, name in members.items() if choice and name == choice.active]
        mode = "sweep" if choice and choice.mode == "sweep" else "switch"
        found[group] = VariantCells(group, mode, members, (named or list(members))[0])
    return found


def _with_active_flags(manifest: NotebookToml, cells: Sequence[Cell]) -> tuple[Cell, ...]:
    inactive = {
        cell_id
        for group in _group_variants(manifest, cells).values()
        if group.mode == "switch"
        for cell_id in group.members
        if cell_id != group.active_cell_id
    }
    return tuple(
        replace(cell, active=not cell.active) if cell.active == (cell.id in inactive) else cell
        for cell in cells
    )
