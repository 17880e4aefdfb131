"""The in-memory notebook, and loading it from its folder."""

from __future__ import annotations

import ast
import copy
import errno
import os
import posixpath
import re
import stat
from collections.abc import Hashable, Mapping, Sequence
from functools import cached_property
from itertools import repeat
from operator import attrgetter, is_
from pathlib import Path
from typing import Any

import xxhash
from msgspec import Struct, field
from msgspec.structs import replace

from strata import system
from strata.notebook import files
from strata.notebook.annotations import Annotations, parse_annotations
from strata.notebook.errors import NotebookError, NotFound
from strata.notebook.manifest import error_at, parse_manifest, parse_toml
from strata.notebook.models import EXTENSIONS, CellEntry, MountSpec, NotebookToml
from strata.notebook.secrets import Confidential
from strata_kernel.common.disk import version

TEST_SUFFIX = ".test.py"
_TextCache = dict[str, tuple[Hashable, str]]
"""By file name, the file's signature when it was last read, and its text."""
_LANGUAGE_OF_SUFFIX = {suffix.lower(): name for name, suffix in reversed(EXTENSIONS.items())}


class Cell(Struct, frozen=True):
    """One cell: its manifest entry, its source and its annotations."""

    id: str
    file: str  # Relative to cells/.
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

    path: Path  # Absolute, with symlinks resolved.
    manifest: NotebookToml
    cells: tuple[Cell, ...]  # By order.
    manifest_bytes: bytes = b""
    texts: _TextCache = field(default_factory=dict)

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
        return Path(os.path.realpath(self.path / (self.manifest.working_dir or "")))

    def cell(self, cell_id: str) -> Cell:
        """Raises `NotFound`."""
        if cell_id not in self.positions:
            raise NotFound(f"no cell has the id {cell_id!r}")
        return self.cells[self.positions[cell_id]]

    def cell_path(self, cell: Cell) -> Path:
        return self.path / files.CELLS / cell.file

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
        path = self.path / files.MANIFEST
        tables = parse_toml(files.decode(self.manifest_bytes, path), path).get("cells", [])
        return {entry.id: table for entry, table in zip(self.manifest.cells, tables, strict=True)}

    def with_source(self, cell_id: str, text: str) -> Notebook:
        """This notebook after one edit, with every other cell shared. It writes nothing."""
        old = self.cell(cell_id)
        text = files.normalize(text)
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

    def unlisted_files(self) -> list[str]:
        """Files in cells/ that look like cells but are not in the manifest."""
        listed = {
            posixpath.normpath(cell.file) if "/" in cell.file else cell.file for cell in self.cells
        }
        return sorted(
            name
            for name in files.names_in(self.path / files.CELLS) - listed
            if language_of(name)
            and not name.startswith((".", "#", "__"))
            and not name.endswith(TEST_SUFFIX)
        )


def source_hash(source: str) -> str:
    return xxhash.xxh3_128_hexdigest(source.encode(errors="surrogatepass"))


def tests_file(cell_id: str) -> str:
    """Where a cell's tests are, relative to cells/."""
    return cell_id.replace("/", "%2F") + TEST_SUFFIX


def language_of(file: str) -> str | None:
    """The language that a file's extension suggests."""
    return _LANGUAGE_OF_SUFFIX.get(posixpath.splitext(file)[1].lower())


def conflict_line(source: str, language: str) -> int | None:
    """Where an unresolved merge begins. Markers quoted in a string or code block are not one."""
    line = files.merge_conflict_line(source)
    if line is None:
        return None
    if language in ("markdown", "prompt"):
        above = source.split("\n")[:line]
        fences = [text for text in above if re.match(" *(```|~~~)", text)]
        return None if len(fences) % 2 else line
    try:
        ast.parse(source)
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        return None if source.startswith("%%") else line
    return None


def load_notebook(path: Path | str, previous: Notebook | None = None) -> Notebook:
    """Read a notebook's folder. Raises `NotebookError`, with the file and line at fault.

    Whatever is equal to its counterpart in `previous` is reused, so callers can compare with `is`:
    each cell, the manifest, and the whole notebook. A cell's file is read again unless its size,
    inode and times are unchanged, and were already old enough to trust at the last reading.
    """
    real = os.path.realpath(path)
    folder = previous.path if previous and str(previous.path) == real else Path(real)
    raw = files.read_manifest_bytes(folder)
    if previous and previous.manifest_bytes == raw:
        manifest = previous.manifest
    else:
        manifest_path = folder / files.MANIFEST
        manifest = parse_manifest(files.decode(raw, manifest_path), manifest_path)
        if previous and manifest == previous.manifest:
            manifest = previous.manifest
    known = {cell.id: cell for cell in previous.cells} if previous else {}
    texts = previous.texts if previous and previous.path is folder else {}
    reader = _CellReader(folder, raw, texts)
    found = [reader.read(i, entry, known.get(entry.id)) for i, entry in enumerate(manifest.cells)]
    is_same = previous and (folder, raw) == (previous.path, previous.manifest_bytes)
    if previous and is_same and all(cell is known[cell.id] for cell in found):
        return previous
    cells = _with_active_flags(manifest, sorted(found, key=attrgetter("order")))
    if previous and len(cells) == len(previous.cells) and all(map(is_, cells, previous.cells)):
        cells = previous.cells
    return Notebook(folder, manifest, cells, raw, texts)


class _CellReader:
    """A reader of cell files. It runs before every run, so it makes few system calls."""

    def __init__(self, folder: Path, manifest_bytes: bytes, texts: _TextCache) -> None:
        self._folder = folder
        self._manifest_bytes = manifest_bytes
        self._cells = files.inside(folder, files.CELLS)
        self._names = files.names_in(self._cells)
        self._prefix = f"{self._cells}/"
        self._has_tests = any(map(str.endswith, self._names, repeat(TEST_SUFFIX)))
        self._texts = texts
        if len(texts) > len(self._names):
            texts.clear()

    def read(self, index: int, entry: CellEntry, old: Cell | None) -> Cell:
        try:
            source = self._read_text(entry.file)
            has_tests = self._has_tests and tests_file(entry.id) in self._names
            test_source = self._read_text(tests_file(entry.id)) if has_tests else ""
        except OSError as error:
            file = os.path.relpath(error.filename or entry.file, self._folder)
            problem = f"cannot read {file} ({error.strerror})"
            if error.errno == errno.ENOENT:
                problem = f"{file} is missing"
            path = self._folder / files.MANIFEST
            text = files.decode(self._manifest_bytes, path)
            message = f"cell {entry.id}: {problem}"
            raise error_at(text, path, ("cells", index, "file"), message) from None
        if old and (old.source, old.test_source, old.entry) == (source, test_source, entry):
            return old
        if line := conflict_line(source, entry.language):
            raise NotebookError("unresolved merge conflict", self._cells / entry.file, line)
        return _make_cell(entry, source, test_source, old.active if old else True)

    def _read_text(self, file: str) -> str:
        path = self._prefix + file
        if "/" in file or stat.S_ISLNK((status := os.lstat(path)).st_mode):
            real = files.inside(self._folder, f"{files.CELLS}/{file}")
            return files.decode(files.read_bytes(real), path)
        now = version(status)
        if (known := self._texts.get(file)) and known[0] == now:
            return known[1]
        text = files.decode(files.read_bytes(path, system.NO_FOLLOW), path)
        self._texts[file] = now, text
        return text


def _make_cell(entry: CellEntry, source: str, test_source: str, active: bool) -> Cell:
    return Cell(
        entry.id,
        entry.file,
        entry.language,
        entry.order,
        source,
        source_hash(source),
        test_source,
        entry,
        parse_annotations(source, entry.language),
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
