"""Turning a Jupyter notebook or a percent script into a notebook folder."""

from __future__ import annotations

import os
from collections.abc import Iterator, Sequence
from pathlib import Path, PurePath

from strata.interchange.converting import folder_cell, folder_settings, rebased
from strata.interchange.dependencies import find_dependencies
from strata.notebook import merge_conflicts, scaffold
from strata.notebook.document import load_notebook
from strata.notebook.errors import InvalidEdit, NotebookError, TooLarge
from strata.notebook.formats import entries
from strata.notebook.formats.document import OURS, Data, Document, table_at, text_at
from strata.notebook.formats.reading import read_document
from strata.notebook.formats.script import SCRIPT_METADATA
from strata.notebook.limits import MAX_FILE_BYTES, MAX_SOURCE_CHARACTERS
from strata.notebook.models import LANGUAGES
from strata.notebook.protocol.replies import IpynbReport
from strata.notebook.scaffold import NewCell

MAX_IMPORT_BYTES = 50 * 2**20


def import_notebook(
    content: bytes,
    file_name: str,
    target: Path,
    *,
    name: str | None = None,
    owner: str | None = None,
    python_version: str | None = None,
    origin: Path | None = None,
) -> IpynbReport:
    """Make the folder `target`, or raise `NotebookError` and leave nothing behind.

    `origin` is the folder that the file came from. Cells will run there, so that relative paths
    and local modules still work.
    """
    document = _read(content, file_name)
    target = Path(os.path.realpath(target.parent)) / target.name
    origin = origin and Path(os.path.realpath(origin))
    cells = _cells(document, origin or target, target)
    warnings = list(_check_cells(cells, file_name))
    name = name or name_from_file(file_name)
    settings = folder_settings(table_at(document.metadata, OURS), document.metadata)
    settings["owner"] = owner
    if origin and origin != target:
        settings = rebased(settings, origin, target)
        working_dir = origin / str(settings.get("working_dir", ""))
        settings["working_dir"] = os.path.relpath(working_dir, target)
    if kernel := entries.implied_kernel(document):
        warnings.append(
            f"its cells need the Jupyter kernel {settings.setdefault('kernel', kernel)!r}"
        )
    requirements: list[str] = []
    with scaffold.new_folder(target) as folder:
        scaffold.write_manifest(folder, name, cells, settings)
        try:
            load_notebook(folder)
        except NotebookError as error:
            raise InvalidEdit(error.message, file_name) from None
        if document.language == "python":
            if text_at(document.metadata, "language_info", "version").startswith("2."):
                warnings.append("it was last run in Python 2")
            code = [cell.source for cell in cells if cell.language == "python"]
            found = find_dependencies(
                code, origin, python_version, declared_dependencies(document.metadata)
            )
            requirements = found.requirements
            warnings += found.warnings
            scaffold.write_project(folder, name, python_version, requirements)
    return _report(document, requirements, warnings)


def name_from_file(file_name: str) -> str:
    """The file's stem, without the characters that a notebook's name cannot hold."""
    stem = PurePath(file_name.replace("\\", "/")).stem
    return ".".join(part for part in stem.split(".") if part).strip() or "Untitled Notebook"


def _read(content: bytes, file_name: str) -> Document:
    if len(content) > MAX_IMPORT_BYTES:
        limit = f"the limit of {MAX_IMPORT_BYTES >> 20} MiB"
        raise TooLarge(f"this file is over {limit}; clear its outputs in Jupyter", file_name)
    try:
        return read_document(content, Path(file_name))
    except NotebookError as error:
        raise InvalidEdit(error.message, file_name, error.line) from None


def _cells(document: Document, origin: Path, target: Path) -> list[NewCell]:
    language, extension = entries.code_language(document), None
    if entries.implied_kernel(document):
        given = (
            text_at(document.metadata, "language_info", "file_extension") or document.path.suffix
        )
        is_usable = given.isascii() and given[1:9].isalnum() and given == f".{given[1:9]}"
        extension = given if is_usable and given.lower() != ".ipynb" else None
    cells = []
    for cell in document.cells:
        table = rebased(entries.entry_of(cell, entries.own_id(cell), language), origin, target)
        cells.append(folder_cell(table, cell.source, entries.tests_of(cell), extension))
    return cells


def declared_dependencies(metadata: Data) -> list[str]:
    """The packages that a script's PEP 723 block names."""
    declared = table_at(metadata, SCRIPT_METADATA).get("dependencies")
    return list(map(str, declared)) if isinstance(declared, list) else []


def _check_cells(cells: Sequence[NewCell], file_name: str) -> Iterator[str]:
    """Refuse what could be written but not loaded again, and yield any warnings."""
    for number, cell in enumerate(cells, 1):
        if cell.language not in LANGUAGES:
            raise InvalidEdit(f"cell {number}: Strata has no {cell.language!r} cells", file_name)
        if line := merge_conflicts.conflict_line(cell.source, cell.language):
            raise InvalidEdit(f"cell {number}, line {line}: unresolved merge conflict", file_name)
        if len(cell.source.encode(errors="replace")) > MAX_FILE_BYTES:
            raise TooLarge(f"cell {number} is over {MAX_FILE_BYTES >> 20} MiB", file_name)
        if len(cell.source) > MAX_SOURCE_CHARACTERS:
            yield f"cell {number} is so long that only its file can be edited"


def _report(document: Document, requirements: list[str], warnings: list[str]) -> IpynbReport:
    code = sum(cell.kind == "code" for cell in document.cells)
    markdown = len(document.cells) - code
    lines = [f"Cells: {code} code, {markdown} Markdown."]
    if outputs := sum(cell.output_count for cell in document.cells):
        lines.append(f"Saved outputs left behind: {outputs}. A run makes them again.")
    if document.language == "python":
        lines.append(f"Dependencies: {', '.join(requirements) or 'none'}.")
    lines += [f"Warning: {warning}." for warning in warnings]
    return IpynbReport(
        markdown_cells=markdown,
        code_cells=code,
        suppressed_outputs=outputs,
        skipped_cells=[],
        captured_deps=requirements,
        warnings=warnings,
        report_text="\n".join(lines),
    )
