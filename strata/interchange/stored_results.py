"""The results in a snapshot: traces in artifacts.json, and their values in artifacts/.

Traces travel as JSON and are checked on the way in, so no database from outside is ever opened.
Values are copied as bytes. Only a kernel unpickles one, when a cell that reads it runs.
"""

from __future__ import annotations

import json
from collections.abc import Mapping
from contextlib import closing, suppress
from pathlib import Path
from typing import Annotated, Any, Literal
from urllib.parse import quote
from zipfile import ZIP_STORED, ZipFile, ZipInfo

import xxhash
from msgspec.structs import replace
from pydantic import BaseModel, Field, TypeAdapter, ValidationError

from strata.cache.dependencies import EnvVariable
from strata.cache.store import FORMAT, Shown, Store
from strata.cache.trace import Trace
from strata.interchange.export_model import ExportOptions
from strata.notebook import files
from strata.notebook.document import Notebook
from strata.notebook.errors import InvalidEdit, TooLarge
from strata.notebook.models import describe

CATALOGUE = "artifacts.json"
BLOBS = "artifacts/"
MAX_JSON_BYTES = 512 * 2**20

_STORE_FORMAT = f"strata-jupyter/{FORMAT}"


def add_results(archive: ZipFile, notebook: Notebook, options: ExportOptions) -> None:
    """Every cell's last run goes in. A cell that is not chosen leaves its values behind."""
    chosen = {
        "all": notebook.positions,
        "none": (),
        "selected": options.cells or notebook.positions,
    }
    cells = {}
    blobs: set[str] = set()
    with closing(Store(notebook.path)) as store:
        for cell_id, (trace, _) in store.shown().items():
            if cell_id not in notebook.positions:
                continue
            whole = cell_id in chosen[options.include]
            trace = _portable(trace, notebook.settings(notebook.cell(cell_id)).env, whole)
            cells[cell_id] = {"whole": whole, "trace": json.loads(trace.encode())}
            archive.writestr(_outputs_name(cell_id), trace.outputs_json)
            blobs |= trace.blobs
        for name in sorted(blobs):
            with suppress(FileNotFoundError):  # Evicted meanwhile; a run will make it again.
                path = files.inside(notebook.path, str(store.blobs.path(name)))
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

    output_type: Literal["display_data", "execute_result"]
    data: dict[str, Any]
    metadata: dict[str, Any] = {}
    execution_count: int | None = None
    transient: dict[str, str] | None = None


_OUTPUTS: TypeAdapter[Any] = TypeAdapter(
    list[Annotated[_Stream | _Error | _Display, Field(discriminator="output_type")]]
)


def restore_results(archive: ZipFile, notebook: Notebook) -> tuple[int, list[str]]:
    """Fill a new notebook's store. Returns how many results came whole, and whose did not."""
    entries = _entries(archive)
    if entries is None:  # Another program's results, or another release's: they are made again.
        return 0, [cell.id for cell in notebook.cells if cell.language != "markdown"]
    entries = {cell_id: each for cell_id, each in entries.items() if cell_id in notebook.positions}
    traces = {cell_id: _trace(archive, cell_id, each.trace) for cell_id, each in entries.items()}
    wanted = {BLOBS + name for trace in traces.values() for name in trace.blobs}
    present = {info.filename: info for info in archive.infolist() if info.filename in wanted}
    with closing(Store(notebook.path)) as store:
        for info in present.values():
            _copy_blob(archive, info, store.blobs.folder)
        shown = {c: Shown(trace, None if trace.failure else trace) for c, trace in traces.items()}
        if traces and not store.commit(traces.values(), shown, {}):
            raise InvalidEdit("the snapshot's results could not be stored")
    partial = [
        cell_id
        for cell_id, trace in traces.items()
        if not entries[cell_id].whole
        or any(BLOBS + name not in present for group in trace.groups for name in group.blobs)
    ]
    return len(traces) - len(partial), partial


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
