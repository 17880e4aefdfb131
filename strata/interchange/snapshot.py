"""Export and import of a notebook's files as a zip. A snapshot is such a zip, plus results."""

from __future__ import annotations

import json
import os
import posixpath
import uuid
import zipfile
import zlib
from collections.abc import Collection, Iterator
from contextlib import nullcontext, suppress
from pathlib import Path
from typing import BinaryIO
from zipfile import ZIP_DEFLATED, ZIP_STORED, BadZipFile, ZipFile, ZipInfo

from strata.interchange.export_model import NotebookExport
from strata.interchange.stored_results import add_results, restore_results
from strata.notebook import files, scaffold
from strata.notebook.document import Notebook, load_notebook, tests_file
from strata.notebook.errors import InvalidEdit, NotebookError, TooLarge
from strata.notebook.limits import MAX_FILE_BYTES
from strata.notebook.protocol.replies import SnapshotReport
from strata.notebook.saving import ManifestDraft, editing

MAX_UNPACKED_BYTES = 16 * 2**30
MAX_MEMBERS = 500_000

_PROJECT_FILES = ("pyproject.toml", "uv.lock", ".gitignore")
_MAX_DIRECTORY_BYTES = 128 * MAX_MEMBERS
_TOO_LARGE = (
    f"a snapshot may unpack to at most {MAX_MEMBERS:,} files and {MAX_UNPACKED_BYTES >> 30} GiB"
)
_UNREADABLE = (BadZipFile, zlib.error, EOFError, NotImplementedError, UnicodeError)
_ENCRYPTED = 1


def write_archive(export: NotebookExport, out: BinaryIO, *, with_results: bool) -> None:
    notebook = export.notebook
    with ZipFile(out, "w", ZIP_DEFLATED, strict_timestamps=False) as archive:
        archive.writestr(files.MANIFEST, ManifestDraft(notebook.path).shareable())
        for name in _file_names(notebook):
            with suppress(FileNotFoundError):
                archive.writestr(name, files.read_bytes(files.inside(notebook.path, name)))
        archive.writestr("provenance.json", json.dumps(_provenance(export), indent=1))
        if with_results:
            add_results(archive, notebook, export.options)


def _file_names(notebook: Notebook) -> Iterator[str]:
    yield from _PROJECT_FILES
    names = {cell.file for cell in notebook.cells}
    names |= {tests_file(cell.id) for cell in notebook.cells if cell.test_source}
    yield from sorted(posixpath.normpath(f"{files.CELLS}/{name}") for name in names)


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
) -> SnapshotReport:
    """Make the folder `target`, or raise `NotebookError` and leave nothing behind.

    The notebook keeps its id unless that is among `taken_ids`.
    """
    target = Path(os.path.realpath(target.parent)) / target.name
    try:
        if _directory_bytes(archive) > _MAX_DIRECTORY_BYTES:
            raise TooLarge(_TOO_LARGE)
        with ZipFile(archive) as zipped:
            members = _notebook_files(zipped)
            with scaffold.new_folder(target) as folder:
                replaced = _unpack(zipped, members, folder, name, owner, taken_ids)
                whole, partial = restore_results(zipped, load_notebook(folder))
    except _UNREADABLE as error:
        raise InvalidEdit(f"not a snapshot: it cannot be read as a zip ({error})") from None
    return SnapshotReport(
        imported_artifacts=whole, replaced_notebook_id=replaced, by_reference_cells=partial
    )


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
        in_cells = member.filename.startswith(f"{files.CELLS}/") and not member.is_dir()
        if in_cells or member.filename in (files.MANIFEST, *_PROJECT_FILES):
            if member.file_size > MAX_FILE_BYTES:
                raise TooLarge(f"this is over {MAX_FILE_BYTES >> 20} MiB", member.filename)
            wanted.append(member)
    if files.MANIFEST not in zipped.namelist():
        raise InvalidEdit(f"not a snapshot: there is no {files.MANIFEST} at the top of this zip")
    return wanted


def _unpack(
    zipped: ZipFile,
    members: list[ZipInfo],
    folder: Path,
    name: str | None,
    owner: str | None,
    taken_ids: Collection[str],
) -> str | None:
    """Returns the id that had to be replaced, if any."""
    (folder / files.CELLS).mkdir()
    try:
        for member in members:
            path = files.structural_path(folder, member.filename)
            path.parent.mkdir(parents=True, exist_ok=True)
            with zipped.open(member) as source:  # An unbounded `read` could pass the stated size.
                path.write_bytes(source.read(member.file_size + 1))
        old_id = load_notebook(folder).manifest.notebook_id
    except (FileExistsError, NotADirectoryError, IsADirectoryError):
        raise InvalidEdit("the snapshot has a file and a folder of the same name") from None
    except NotebookError as error:
        file = error.file and os.path.relpath(error.file, folder)
        raise InvalidEdit(f"in the snapshot: {error.message}", file, error.line) from None
    with editing(folder) as draft:
        draft.data.pop("owner", None)
        if old_id in taken_ids:
            draft.data["notebook_id"] = str(uuid.uuid4())
        if name:
            draft.data["name"] = scaffold.check_name(name)
        if owner:
            draft.data["owner"] = owner
        draft.save()
    return old_id if old_id in taken_ids else None
