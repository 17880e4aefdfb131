"""Turning a Jupyter notebook or a percent script into a notebook folder."""

from __future__ import annotations

import os
from pathlib import Path, PurePath
from typing import Any

from strata.interchange.dependencies import find_dependencies
from strata.interchange.ipynb_reader import ParsedNotebook, read_ipynb
from strata.interchange.percent import SUFFIXES, read_percent
from strata.notebook import files, scaffold
from strata.notebook.document import conflict_line
from strata.notebook.errors import InvalidEdit, NotebookError, TooLarge
from strata.notebook.limits import MAX_FILE_BYTES, MAX_SOURCE_CHARACTERS
from strata.notebook.protocol.replies import IpynbReport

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
    parsed = _read(content, file_name)
    _check_cells(parsed, file_name)
    target = Path(os.path.realpath(target.parent)) / target.name
    origin = origin and Path(os.path.realpath(origin))
    name = name or name_from_file(file_name)
    settings: dict[str, Any] = {"owner": owner}
    if origin and origin != target:
        settings["working_dir"] = os.path.relpath(origin, target)
    if parsed.language not in ("python", "r"):
        settings["kernel"] = parsed.kernel or parsed.language
        parsed.warnings.append(f"its cells need the Jupyter kernel {settings['kernel']!r}")
    requirements: list[str] = []
    with scaffold.new_folder(target) as folder:
        scaffold.write_manifest(folder, name, parsed.cells, settings)
        if parsed.language == "python":
            code = [cell.source for cell in parsed.cells if cell.language == "python"]
            found = find_dependencies(code, origin, python_version)
            requirements = found.requirements
            parsed.warnings += found.warnings
            scaffold.write_project(folder, name, python_version, requirements)
    return _report(parsed, requirements)


def name_from_file(file_name: str) -> str:
    """The file's stem, without the characters that a notebook's name cannot hold."""
    stem = PurePath(file_name.replace("\\", "/")).stem
    return ".".join(part for part in stem.split(".") if part).strip() or "Untitled Notebook"


def _read(content: bytes, file_name: str) -> ParsedNotebook:
    if len(content) > MAX_IMPORT_BYTES:
        limit = f"the limit of {MAX_IMPORT_BYTES >> 20} MiB"
        raise TooLarge(f"this file is over {limit}; clear its outputs in Jupyter", file_name)
    try:
        text = files.decode(content, file_name)
    except NotebookError as error:
        raise InvalidEdit(f"not a notebook: {error.message}", file_name, error.line) from None
    if not text.strip():
        raise InvalidEdit("not a notebook: the file is empty", file_name)
    is_script = PurePath(file_name).suffix.lower() in SUFFIXES
    return (read_percent if is_script else read_ipynb)(text, file_name)


def _check_cells(parsed: ParsedNotebook, file_name: str) -> None:
    """Refuse what could be written but not loaded again."""
    for number, cell in enumerate(parsed.cells, 1):
        if line := conflict_line(cell.source, cell.language):
            raise InvalidEdit(f"cell {number}, line {line}: unresolved merge conflict", file_name)
        if len(cell.source.encode(errors="replace")) > MAX_FILE_BYTES:
            raise TooLarge(f"cell {number} is over {MAX_FILE_BYTES >> 20} MiB", file_name)
        if len(cell.source) > MAX_SOURCE_CHARACTERS:
            parsed.warnings.append(f"cell {number} is so long that only its file can be edited")


def _report(parsed: ParsedNotebook, requirements: list[str]) -> IpynbReport:
    markdown = sum(cell.language == "markdown" for cell in parsed.cells)
    code = len(parsed.cells) - markdown
    lines = [f"Cells: {code} code, {markdown} Markdown."]
    if parsed.output_count:
        lines.append(f"Saved outputs left behind: {parsed.output_count}. A run makes them again.")
    if parsed.language == "python":
        lines.append(f"Dependencies: {', '.join(requirements) or 'none'}.")
    lines += [f"Skipped: {what}." for what in parsed.skipped]
    lines += [f"Warning: {warning}." for warning in parsed.warnings]
    return IpynbReport(
        markdown_cells=markdown,
        code_cells=code,
        suppressed_outputs=parsed.output_count,
        skipped_cells=parsed.skipped,
        # Magics and shell lines run as they are, so these three are always empty.
        translated_magics=[],
        dropped_magics=[],
        dropped_shells=[],
        captured_deps=requirements,
        warnings=parsed.warnings,
        report_path=None,
        report_text="\n".join(lines),
    )
