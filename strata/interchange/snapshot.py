"""Turning a snapshot, or a plain zip export, back into a notebook folder."""

from __future__ import annotations

import os
import uuid
import zipfile
import zlib
from collections.abc import Collection
from contextlib import nullcontext
from pathlib import Path
from typing import BinaryIO
from zipfile import ZIP_DEFLATED, ZIP_STORED, BadZipFile, ZipFile, ZipInfo

from strata.interchange.archive import PROJECT_FILES
from strata.interchange.stored_results import restore_results
from strata.notebook import files, scaffold
from strata.notebook.document import load_notebook
from strata.notebook.errors import InvalidEdit, NotebookError, TooLarge
from strata.notebook.limits import MAX_FILE_BYTES
from strata.notebook.protocol.replies import SnapshotReport
from strata.notebook.saving import editing

MAX_UNPACKED_BYTES = 16 * 2**30
MAX_MEMBERS = 500_000

_MAX_LISTING_BYTES = 128 * MAX_MEMBERS
_TOO_LARGE = (
    f"a snapshot may unpack to at most {MAX_MEMBERS:,} files and {MAX_UNPACKED_BYTES >> 30} GiB"
)
_UNREADABLE = (BadZipFile, zlib.error, EOFError, NotImplementedError, UnicodeError)
_ENCRYPTED = 1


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
        if _listing_bytes(archive) > _MAX_LISTING_BYTES:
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


def _listing_bytes(archive: Path | BinaryIO) -> int:
    """`ZipFile` makes an object of each entry before they can be counted, and has no limit."""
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
        if in_cells or member.filename in (files.MANIFEST, *PROJECT_FILES):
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
            with zipped.open(member) as source:  # With no size, `read` expands past the stated.
                path.write_bytes(source.read(member.file_size + 1))
        old_id = load_notebook(folder).manifest.notebook_id
    except (FileExistsError, NotADirectoryError, IsADirectoryError):
        raise InvalidEdit("the snapshot has a file and a folder of the same name") from None
    except NotebookError as error:
        file = error.file and os.path.relpath(error.file, folder)
        raise InvalidEdit(f"in the snapshot: {error.message}", file, error.line) from None
    with editing(folder) as draft:
        draft.data.pop("owner", None)
        changes = {
            "notebook_id": old_id in taken_ids and str(uuid.uuid4()),
            "name": name and scaffold.check_name(name),
            "owner": owner,
        }
        draft.data.update({key: value for key, value in changes.items() if value})
        draft.save()
    return old_id if old_id in taken_ids else None
