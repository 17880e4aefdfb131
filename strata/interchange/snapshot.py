"""Export and import of a notebook's files as a zip. A snapshot is such a zip, plus results.

Traces travel in artifacts.json and are checked on the way in, so no database from outside is ever
opened. Values are copied as bytes, in artifacts/. Only a kernel unpickles one, when a cell runs.
"""

from __future__ import annotations

import errno
import json
import os
import posixpath
import tempfile
import uuid
import zipfile
import zlib
from collections.abc import Collection, Iterator, Mapping
from contextlib import closing, contextmanager, nullcontext, suppress
from functools import partial
from pathlib import Path
from typing import Annotated, Any, BinaryIO, Literal
from urllib.parse import quote
from zipfile import ZIP_DEFLATED, ZIP_STORED, BadZipFile, ZipFile, ZipInfo

import xxhash
from msgspec.structs import replace
from pydantic import BaseModel, Field, TypeAdapter, ValidationError

from strata.cache.dependencies import EnvVariable
from strata.cache.disk_space import DiskSpace
from strata.cache.index import FORMAT
from strata.cache.store import Shown, Store
from strata.cache.trace import Trace
from strata.interchange.converting import to_folder
from strata.interchange.export_model import ExportOptions, NotebookExport
from strata.interchange.importing import declared_dependencies, name_from_file
from strata.interchange.masking import masked_comments, masked_file, masked_trace
from strata.notebook import files, locations, scaffold
from strata.notebook.document import Notebook, load_notebook
from strata.notebook.editor import NotebookEditor
from strata.notebook.errors import InvalidEdit, NotebookError, TooLarge
from strata.notebook.folder import tests_file
from strata.notebook.limits import MAX_FILE_BYTES
from strata.notebook.models import describe
from strata.notebook.protocol.replies import SnapshotReport
from strata.notebook.redaction import Redactor
from strata.notebook.saving import ManifestDraft
from strata_kernel.common.floor import FreeSpace

MAX_UNPACKED_BYTES = 16 * 2**30
MAX_MEMBERS = 500_000

_PROJECT_FILES = ("pyproject.toml", "uv.lock", ".gitignore")
_MAX_DIRECTORY_BYTES = 128 * MAX_MEMBERS
_TOO_LARGE = (
    f"a snapshot may unpack to at most {MAX_MEMBERS:,} files and {MAX_UNPACKED_BYTES >> 30} GiB"
)
_UNREADABLE = (BadZipFile, zlib.error, EOFError, NotImplementedError, UnicodeError)
_ENCRYPTED = 1

CATALOGUE = "artifacts.json"
BLOBS = "artifacts/"
MAX_JSON_BYTES = 512 * 2**20

_STORE_FORMAT = f"strata-jupyter/{FORMAT}"


def write_archive(export: NotebookExport, out: BinaryIO, *, with_results: bool) -> None:
    notebook = export.notebook
    with ZipFile(out, "w", ZIP_DEFLATED, strict_timestamps=False) as archive:
        with _as_folder(notebook, export.options.redactor) as folder:
            _add_files(archive, folder, export.options.redactor)
        archive.writestr("provenance.json", json.dumps(_provenance(export), indent=1))
        if with_results:
            _add_results(archive, notebook, export.options)


@contextmanager
def _as_folder(notebook: Notebook, redactor: Redactor) -> Iterator[Notebook]:
    """An archive has one layout. The rest of a file's folder is not the notebook's to give."""
    if notebook.path == notebook.folder:
        yield notebook
        return
    with tempfile.TemporaryDirectory() as folder:
        name = name_from_file(f"{notebook.manifest.name}.ipynb")
        scaffold.write_manifest(Path(folder), name, *to_folder(notebook, redactor))
        if declared := declared_dependencies(notebook.storage.metadata):
            scaffold.write_project(Path(folder), name, None, declared)
        yield load_notebook(folder)


def _add_files(archive: ZipFile, notebook: Notebook, redactor: Redactor) -> None:
    names = {cell.file for cell in notebook.cells}
    names |= {tests_file(cell.id) for cell in notebook.cells if cell.test_source}
    cell_files = sorted(posixpath.normpath(f"{locations.CELLS}/{name}") for name in names)
    manifest = ManifestDraft(notebook.path, _no_history).shareable(redactor)
    archive.writestr(locations.MANIFEST, masked_comments(manifest, redactor))
    for name in (*_PROJECT_FILES, *cell_files):
        with suppress(FileNotFoundError):
            content = files.read_bytes(locations.inside(notebook.path, name))
            archive.writestr(name, masked_file(content, redactor))


def _provenance(export: NotebookExport) -> dict[str, object]:
    cells = {}
    for cell in export.notebook.cells:
        result = export.results.get(cell.id) if export.is_current(cell.id) else None
        cells[cell.id] = {
            "source_hash": cell.source_hash,
            "status": export.statuses.get(cell.id),
            "provenance_hash": result and result.provenance,
            "values": dict(result.values) if result else {},
        }
    return {"notebook_id": export.notebook.manifest.notebook_id, "cells": cells}


def import_snapshot(
    archive: Path | BinaryIO,
    target: Path,
    *,
    name: str | None = None,
    owner: str | None = None,
    taken_ids: Collection[str] = (),
    disk: DiskSpace = DiskSpace(),  # noqa: B008 (it is frozen)
) -> SnapshotReport:
    """Make the folder `target`, or raise `NotebookError` and leave nothing behind.

    The notebook keeps its id unless that is among `taken_ids`. Other stores on `disk` give way, and
    values that would still take it below its floor are left out.
    """
    target = Path(os.path.realpath(target.parent)) / target.name
    try:
        if _directory_bytes(archive) > _MAX_DIRECTORY_BYTES:
            raise TooLarge(_TOO_LARGE)
        with ZipFile(archive) as zipped:
            members = _notebook_files(zipped)
            with scaffold.new_folder(target) as folder:
                _require_room(disk, folder, sum(member.file_size for member in members))
                old_id = _unpack(zipped, members, folder)
                replaced = old_id if old_id in taken_ids else None
                _relabel(folder, name, owner, new_id=replaced is not None)
                whole, lacking = _restore_results(zipped, load_notebook(folder), disk)
    except _UNREADABLE as error:
        raise InvalidEdit(f"not a snapshot: it cannot be read as a zip ({error})") from None
    return SnapshotReport(
        imported_artifacts=whole, replaced_notebook_id=replaced, by_reference_cells=lacking
    )


def _require_room(disk: DiskSpace, folder: Path, size: int) -> None:
    """A notebook's own files may use the floor, as a save does, but not all of the disk."""
    disk.make_room(folder, size, may_use_floor=True)
    if (space := FreeSpace.of(folder, disk.floor)) and size > space.free - space.reserve // 2:
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))


def _directory_bytes(archive: Path | BinaryIO) -> int:
    """The size of the zip's index, which `ZipFile` would load whole, however large."""
    with archive.open("rb") if isinstance(archive, Path) else nullcontext(archive) as file:
        end = zipfile._EndRecData(file)  # type: ignore[attr-defined]
    return end[zipfile._ECD_SIZE] if end else 0  # type: ignore[attr-defined]


def _notebook_files(zipped: ZipFile) -> list[ZipInfo]:
    """The members to unpack: only those that a notebook is made of, and never as links."""
    members = zipped.infolist()
    if len(members) > MAX_MEMBERS or sum(m.file_size for m in members) > MAX_UNPACKED_BYTES:
        raise TooLarge(_TOO_LARGE)
    wanted = []
    for member in members:
        parts = member.filename.replace("\\", "/").split("/")
        if ".." in parts or not parts[0]:
            raise InvalidEdit(f"the snapshot's {member.filename!r} leads outside its folder")
        if member.flag_bits & _ENCRYPTED:
            raise InvalidEdit("not a snapshot: it is encrypted")
        if member.compress_type not in (ZIP_STORED, ZIP_DEFLATED):  # Others expand unchecked.
            raise InvalidEdit("not a snapshot: it is compressed with something other than deflate")
        in_cells = member.filename.startswith(f"{locations.CELLS}/") and not member.is_dir()
        if in_cells or member.filename in (locations.MANIFEST, *_PROJECT_FILES):
            if member.file_size > MAX_FILE_BYTES:
                raise TooLarge(f"this is over {MAX_FILE_BYTES >> 20} MiB", member.filename)
            wanted.append(member)
    if locations.MANIFEST not in zipped.namelist():
        raise InvalidEdit(
            f"not a snapshot: there is no {locations.MANIFEST} at the top of this zip"
        )
    return wanted


def _unpack(zipped: ZipFile, members: list[ZipInfo], folder: Path) -> str:
    """Returns the notebook's id."""
    (folder / locations.CELLS).mkdir()
    try:
        for member in members:
            path = locations.structural_path(folder, member.filename)
            path.parent.mkdir(parents=True, exist_ok=True)
            with zipped.open(member) as source:  # An unbounded `read` could pass the stated size.
                path.write_bytes(source.read(member.file_size + 1))
        return load_notebook(folder).manifest.notebook_id
    except (FileExistsError, NotADirectoryError, IsADirectoryError):
        raise InvalidEdit("the snapshot has a file and a folder of the same name") from None
    except NotebookError as error:
        file = error.file and os.path.relpath(error.file, folder)
        raise InvalidEdit(f"in the snapshot: {error.message}", file, error.line) from None


def _relabel(folder: Path, name: str | None, owner: str | None, *, new_id: bool) -> None:
    with NotebookEditor(folder, _no_history).editing() as draft:
        draft.data.pop("owner", None)
        if new_id:
            draft.data["notebook_id"] = str(uuid.uuid4())
        if name:
            draft.data["name"] = scaffold.check_name(name)
        if owner:
            draft.data["owner"] = owner
        draft.save()


def _no_history(*version: str) -> None:
    """No text is replaced here."""


def _add_results(archive: ZipFile, notebook: Notebook, options: ExportOptions) -> None:
    """Every cell's last run goes in. A cell that is not chosen leaves its values behind."""
    chosen = {
        "all": notebook.positions,
        "none": (),
        "selected": options.cells or notebook.positions,
    }
    cells = {}
    blobs: set[str] = set()
    with closing(Store(notebook.path)) as store:
        for cell_id, (stored, _) in store.shown().items():
            if cell_id not in notebook.positions:
                continue
            if not (trace := masked_trace(stored, options.redactor, store)):
                continue
            whole = cell_id in chosen[options.include]
            is_intact = trace.groups == list(stored.groups)
            trace = _portable(trace, notebook.settings(notebook.cell(cell_id)).env, whole)
            cells[cell_id] = {"whole": whole and is_intact, "trace": json.loads(trace.encode())}
            archive.writestr(_outputs_name(cell_id), trace.outputs_json)
            blobs |= trace.blobs
        for name in sorted(blobs):
            with suppress(FileNotFoundError):  # Evicted meanwhile; a run will make it again.
                path = locations.inside(notebook.folder, str(store.blobs.written(name)))
                archive.write(path, BLOBS + name, ZIP_STORED)
    archive.writestr(CATALOGUE, json.dumps({"format": _STORE_FORMAT, "cells": cells}, indent=1))


def _portable(trace: Trace, env: Mapping[str, str], with_values: bool) -> Trace:
    """`trace` without what holds only on this machine: file times, and digests under its salt.

    The salt stays here, so that secrets cannot be guessed from their digests. A variable that the
    notebook itself sets needs no digest, since the trace's key covers it.
    """
    covered = {EnvVariable(name) for name, value in env.items() if value}
    files_read = {view: each for view, each in trace.files_read.items() if view not in covered}
    groups = trace.groups if with_values else [replace(g, stored=None) for g in trace.groups]
    return replace(trace, signatures={}, files_read=files_read, groups=groups)


def _outputs_name(cell_id: str) -> str:
    return f"outputs/{quote(cell_id, safe='').replace('.', '%2E')}/outputs.json"


class _Entry(BaseModel):
    """One cell's trace, and whether its values came with it."""

    whole: bool
    trace: dict[str, Any]


class _Catalogue(BaseModel):
    """The contents of artifacts.json."""

    cells: dict[str, _Entry]


class _Stream(BaseModel):
    """A console output."""

    output_type: Literal["stream"]
    name: Literal["stdout", "stderr"]
    text: str


class _Error(BaseModel):
    """An error output."""

    output_type: Literal["error"]
    ename: str
    evalue: str
    traceback: list[str]


class _Display(BaseModel):
    """A rich output."""

    output_type: Literal["display_data", "execute_result", "update_display_data"]
    data: dict[str, Any]
    metadata: dict[str, Any] = {}
    execution_count: int | None = None
    transient: dict[str, str] | None = None


_OUTPUTS: TypeAdapter[Any] = TypeAdapter(
    list[Annotated[_Stream | _Error | _Display, Field(discriminator="output_type")]]
)


def _restore_results(
    archive: ZipFile, notebook: Notebook, disk: DiskSpace
) -> tuple[int, list[str]]:
    """Fill a new notebook's store. Returns how many results came whole, and whose did not."""
    entries = _entries(archive)
    if entries is None:  # Another program's results, or another release's: they are made again.
        return 0, [cell.id for cell in notebook.cells if cell.language != "markdown"]
    entries = {cell_id: each for cell_id, each in entries.items() if cell_id in notebook.positions}
    traces = {cell_id: _trace(archive, cell_id, each.trace) for cell_id, each in entries.items()}
    wanted = {BLOBS + name for trace in traces.values() for name in trace.blobs}
    present = {info.filename: info for info in archive.infolist() if info.filename in wanted}
    with closing(Store(notebook.path)) as store:
        store.blobs.floor = disk.floor
        store.blobs.make_room = partial(disk.make_room, notebook.path)
        copied: set[str] = set()
        for trace in traces.values():
            names = {BLOBS + name for name in trace.blobs} & present.keys() - copied
            try:
                size = sum(present[name].file_size for name in names)
                store.blobs.require_room(size, may_use_floor=bool(trace.volatile))
            except OSError:
                continue
            for name in names:
                _copy_blob(archive, present[name], store.blobs.folder)
            copied |= names
        rows = sum(len(trace.encode()) + len(trace.outputs_json) for trace in traces.values())
        store.blobs.make_room(rows, True)
        shown = {c: Shown(trace, None if trace.failure else trace) for c, trace in traces.items()}
        if traces and not store.commit(traces.values(), shown, {}):
            raise InvalidEdit("the snapshot's results could not be stored")
    lacking = [
        cell_id
        for cell_id, trace in traces.items()
        if not entries[cell_id].whole
        or any(BLOBS + name not in copied for group in trace.groups for name in group.blobs)
    ]
    return len(traces) - len(lacking), lacking


def _entries(archive: ZipFile) -> Mapping[str, _Entry] | None:
    if CATALOGUE not in archive.namelist():
        return {}
    catalogue = _json(archive, CATALOGUE)
    if not isinstance(catalogue, dict) or catalogue.get("format") != _STORE_FORMAT:
        return None
    try:
        return _Catalogue.model_validate(catalogue).cells
    except ValidationError as error:
        raise InvalidEdit(f"the snapshot is damaged: {describe(error)}", CATALOGUE) from None


def _trace(archive: ZipFile, cell_id: str, fields: dict[str, Any]) -> Trace:
    try:
        outputs = _OUTPUTS.validate_python(_json(archive, _outputs_name(cell_id)))
        plain = json.dumps(_OUTPUTS.dump_python(outputs, exclude_unset=True))
        return Trace.decode(fields | {"cell": cell_id, "signatures": {}}, plain)
    except ValueError as error:
        fault = describe(error) if isinstance(error, ValidationError) else error
        raise InvalidEdit(f"the result of cell {cell_id} is damaged: {fault}", CATALOGUE) from None


def _json(archive: ZipFile, name: str) -> Any:
    try:
        if (size := archive.getinfo(name).file_size) > MAX_JSON_BYTES:
            raise TooLarge(f"this is over the limit of {MAX_JSON_BYTES >> 20} MiB", name)
        with archive.open(name) as member:
            return json.loads(member.read(size + 1))
    except (KeyError, ValueError, RecursionError):
        raise InvalidEdit("the snapshot is damaged: this is missing or not JSON", name) from None


def _copy_blob(archive: ZipFile, info: ZipInfo, folder: Path) -> None:
    """The file is named by the hash of what it holds, never by the archive."""
    folder.mkdir(parents=True, exist_ok=True)
    hasher = xxhash.xxh3_128()
    with archive.open(info) as source, (folder / "incoming").open("wb") as copy:
        while chunk := source.read(2**20):
            hasher.update(chunk)
            copy.write(chunk)
    if BLOBS + hasher.hexdigest() != info.filename:
        raise InvalidEdit("the snapshot is damaged: this is not what its name says", info.filename)
    (folder / "incoming").rename(folder / hasher.hexdigest())
