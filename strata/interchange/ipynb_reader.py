"""Reading a Jupyter notebook, in nbformat 3 or 4.

Only what we import is checked, so a file that Jupyter opens despite a broken output opens here.
"""

from __future__ import annotations

import json
import re
from typing import Annotated, Any

from pydantic import AliasChoices, BaseModel, BeforeValidator, Field, ValidationError

from strata.interchange import attachments
from strata.interchange.foreign import Foreign
from strata.notebook import files
from strata.notebook.errors import InvalidEdit
from strata.notebook.limits import MAX_CELLS
from strata.notebook.models import LANGUAGES, describe
from strata.notebook.scaffold import NewCell


def _joined(value: object) -> object:
    if isinstance(value, list) and all(isinstance(line, str) for line in value):
        return "".join(value)
    return "" if value is None else value


Multiline = Annotated[str, BeforeValidator(_joined)]


class _Cell(BaseModel):
    cell_type: str
    source: Multiline = Field("", validation_alias=AliasChoices("source", "input"))
    level: int = Field(1, ge=1, le=6)  # Of an nbformat 3 heading.
    metadata: dict[str, Any] | None = None
    attachments: dict[str, dict[str, Multiline]] | None = None
    outputs: list[Any] | None = None


_Cells = Annotated[list[_Cell], Field(max_length=MAX_CELLS)]


class _Worksheet(BaseModel):
    cells: _Cells


class _Notebook(BaseModel):
    nbformat: int
    metadata: dict[str, Any] | None = None
    cells: _Cells | None = None
    worksheets: list[_Worksheet] | None = None


def read_ipynb(text: str, file_name: str) -> Foreign:
    notebook = _parse(text, file_name)
    language = (
        _setting(notebook.metadata, "kernelspec", "language")
        or _setting(notebook.metadata, "language_info", "name")
        or "python"
    ).lower()
    extension = _setting(notebook.metadata, "language_info", "file_extension") or ""
    foreign = Foreign(
        "python" if re.fullmatch(r"i?python ?\d?", language) else language,
        _setting(notebook.metadata, "kernelspec", "name"),
        extension if re.fullmatch(r"\.\w{1,8}", extension, re.ASCII) else None,
    )
    if (_setting(notebook.metadata, "language_info", "version") or "").startswith("2."):
        foreign.warnings += ["it was last run in Python 2"] * (foreign.language == "python")
    sheets = [sheet.cells for sheet in notebook.worksheets or []]
    for cell in notebook.cells or [cell for sheet in sheets for cell in sheet]:
        _add(foreign, cell)
    return foreign


def _parse(text: str, file_name: str) -> _Notebook:
    try:
        notebook = _Notebook.model_validate(_json_object(text, file_name))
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


def _setting(metadata: dict[str, Any] | None, table: str, key: str) -> str | None:
    found = (metadata or {}).get(table)
    value = found.get(key) if isinstance(found, dict) else None
    return value if isinstance(value, str) else None


def _add(foreign: Foreign, cell: _Cell) -> None:
    source = files.normalize(cell.source)
    cell_id = _setting(cell.metadata, "strata", "id")  # Our own export wrote these two.
    language = _setting(cell.metadata, "strata", "language")
    foreign.output_count += len(cell.outputs or ())
    match cell.cell_type.lower():
        case "code" if language in LANGUAGES:
            foreign.cells.append(NewCell(language, source, cell_id))
        case "code":
            foreign.add_code(source, cell_id)
        case "markdown" | "html":
            source = attachments.embed(source, cell.attachments or {})
            foreign.cells.append(NewCell("markdown", source, cell_id))
        case "heading":
            heading = f"{'#' * cell.level} {' '.join(source.splitlines())}"
            foreign.cells.append(NewCell("markdown", heading))
        case _ if source.strip():
            foreign.add_raw(source)
        case kind:
            foreign.skipped.append(f"an empty {kind} cell after cell {len(foreign.cells)}")
