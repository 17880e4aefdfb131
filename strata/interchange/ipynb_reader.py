"""Reading a Jupyter notebook, in nbformat 3 or 4.

Only what we import is checked, so a file that Jupyter opens despite a broken output opens here.
"""

from __future__ import annotations

import json
import re
from typing import Annotated, Any

from msgspec import Struct
from pydantic import AliasChoices, BaseModel, BeforeValidator, Field, ValidationError

from strata.interchange.markdown import embed_attachments, fenced
from strata.notebook import files
from strata.notebook.errors import InvalidEdit
from strata.notebook.limits import MAX_CELLS
from strata.notebook.models import LANGUAGES, describe
from strata.notebook.scaffold import NewCell


class ParsedNotebook(Struct):
    """A notebook read from another format, before it is written as a folder."""

    language: str = "python"  # The kernel's, in lower case.
    kernel: str | None = None
    extension: str | None = None
    cells: list[NewCell] = []
    output_count: int = 0
    skipped: list[str] = []
    warnings: list[str] = []

    def add_code(self, source: str, cell_id: str | None = None) -> None:
        """Code in a language with no cell kind becomes a "python" cell, for its own kernel."""
        if self.language in ("python", "r"):
            self.cells.append(NewCell(self.language, source, cell_id))
        else:
            self.cells.append(NewCell("python", source, cell_id, self.extension))

    def add_raw(self, source: str) -> None:
        self.cells.append(NewCell("markdown", fenced(source)))
        self.warnings.append(f"cell {len(self.cells)} was raw, and is now a Markdown code block")


def _joined(value: object) -> object:
    if isinstance(value, list) and all(isinstance(line, str) for line in value):
        return "".join(value)
    return "" if value is None else value


Multiline = Annotated[str, BeforeValidator(_joined)]


class _IpynbCell(BaseModel):
    """A cell of an .ipynb file."""

    cell_type: str
    source: Multiline = Field("", validation_alias=AliasChoices("source", "input"))
    level: int = Field(1, ge=1, le=6)  # Of an nbformat 3 heading.
    metadata: dict[str, Any] | None = None
    attachments: dict[str, dict[str, Multiline]] | None = None
    outputs: list[Any] | None = None


_Cells = Annotated[list[_IpynbCell], Field(max_length=MAX_CELLS)]


class _Worksheet(BaseModel):
    """An nbformat 3 list of cells."""

    cells: _Cells


class _IpynbFile(BaseModel):
    """The top level of an .ipynb file."""

    nbformat: int
    metadata: dict[str, Any] | None = None
    cells: _Cells | None = None
    worksheets: list[_Worksheet] | None = None


def read_ipynb(text: str, file_name: str) -> ParsedNotebook:
    notebook = _parse(text, file_name)
    language = (
        _metadata_value(notebook.metadata, "kernelspec", "language")
        or _metadata_value(notebook.metadata, "language_info", "name")
        or "python"
    ).lower()
    extension = _metadata_value(notebook.metadata, "language_info", "file_extension") or ""
    parsed = ParsedNotebook(
        "python" if re.fullmatch(r"i?python ?\d?", language) else language,
        _metadata_value(notebook.metadata, "kernelspec", "name"),
        extension if re.fullmatch(r"\.\w{1,8}", extension, re.ASCII) else None,
    )
    version = _metadata_value(notebook.metadata, "language_info", "version") or ""
    if parsed.language == "python" and version.startswith("2."):
        parsed.warnings.append("it was last run in Python 2")
    sheets = [sheet.cells for sheet in notebook.worksheets or []]
    for cell in notebook.cells or [cell for sheet in sheets for cell in sheet]:
        _add_cell(parsed, cell)
    return parsed


def _parse(text: str, file_name: str) -> _IpynbFile:
    try:
        notebook = _IpynbFile.model_validate(_json_object(text, file_name))
    except ValidationError as error:
        raise InvalidEdit(f"not a Jupyter notebook: {describe(error)}", file_name) from None
    if notebook.nbformat not in (3, 4):
        raise InvalidEdit(f"nbformat {notebook.nbformat} is not supported: 3 and 4 are", file_name)
    if notebook.cells is None and notebook.worksheets is None:
        raise InvalidEdit("not a Jupyter notebook: cells is missing", file_name)
    return notebook


def _json_object(text: str, file_name: str) -> dict[str, Any]:
    try:
        document = json.loads(text)
    except json.JSONDecodeError as error:
        if line := files.merge_conflict_line(text):
            raise InvalidEdit("unresolved merge conflict", file_name, line) from None
        message = f"not a Jupyter notebook: invalid JSON ({error.msg})"
        raise InvalidEdit(message, file_name, error.lineno) from None
    except (ValueError, RecursionError):
        document = None
    if not isinstance(document, dict):
        raise InvalidEdit("not a Jupyter notebook: it must be a JSON object", file_name)
    return document


def _metadata_value(metadata: dict[str, Any] | None, table: str, key: str) -> str | None:
    found = (metadata or {}).get(table)
    value = found.get(key) if isinstance(found, dict) else None
    return value if isinstance(value, str) else None


def _add_cell(parsed: ParsedNotebook, cell: _IpynbCell) -> None:
    source = files.normalize(cell.source)
    cell_id = _metadata_value(cell.metadata, "strata", "id")  # Only Strata's exports have these.
    language = _metadata_value(cell.metadata, "strata", "language")
    parsed.output_count += len(cell.outputs or ())
    match cell.cell_type.lower():
        case "code" if language in LANGUAGES:
            parsed.cells.append(NewCell(language, source, cell_id))
        case "code":
            parsed.add_code(source, cell_id)
        case "markdown" | "html":
            source = embed_attachments(source, cell.attachments or {})
            parsed.cells.append(NewCell("markdown", source, cell_id))
        case "heading":
            heading = f"{'#' * cell.level} {' '.join(source.splitlines())}"
            parsed.cells.append(NewCell("markdown", heading))
        case _ if source.strip():
            parsed.add_raw(source)
        case kind:
            parsed.skipped.append(f"an empty {kind} cell after cell {len(parsed.cells)}")
