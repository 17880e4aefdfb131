"""Export as a zip of the notebook's files. A snapshot is that, with its results added."""

from __future__ import annotations

import json
import posixpath
from collections.abc import Iterator
from contextlib import suppress
from typing import BinaryIO
from zipfile import ZIP_DEFLATED, ZipFile

from strata.interchange.shown import Exported
from strata.notebook import files
from strata.notebook.document import Notebook, tests_file
from strata.notebook.saving import ManifestDraft

PROJECT_FILES = ("pyproject.toml", "uv.lock", ".gitignore")


def write_archive(exported: Exported, out: BinaryIO, *, with_results: bool) -> None:
    notebook = exported.notebook
    with ZipFile(out, "w", ZIP_DEFLATED, strict_timestamps=False) as archive:
        archive.writestr(files.MANIFEST, ManifestDraft(notebook.path).shareable())
        for name in _file_names(notebook):
            with suppress(FileNotFoundError):
                archive.writestr(name, files.read_bytes(files.inside(notebook.path, name)))
        archive.writestr("provenance.json", json.dumps(_provenance(exported), indent=1))
        if with_results:
            from strata.interchange.stored_results import add_results

            add_results(archive, notebook, exported.options)


def _file_names(notebook: Notebook) -> Iterator[str]:
    yield from PROJECT_FILES
    names = {cell.file for cell in notebook.cells}
    names |= {tests_file(cell.id) for cell in notebook.cells if cell.test_source}
    yield from sorted(posixpath.normpath(f"{files.CELLS}/{name}") for name in names)


def _provenance(exported: Exported) -> dict[str, object]:
    cells = {}
    for cell in exported.notebook.cells:
        result = exported.results.get(cell.id) if exported.is_current(cell.id) else None
        cells[cell.id] = {
            "source_hash": cell.source_hash,
            "status": exported.statuses.get(cell.id),
            "provenance_hash": result and result.provenance,
            "values": dict(result.values) if result else {},
        }
    return {"notebook_id": exported.notebook.manifest.notebook_id, "cells": cells}
