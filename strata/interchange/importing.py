"""Turning a Jupyter notebook or a percent script into a notebook folder."""

from __future__ import annotations

import json
import os
import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path, PurePath
from typing import Annotated, Any

from msgspec import Struct
from pydantic import AliasChoices, BaseModel, BeforeValidator, Field, ValidationError

from strata.interchange.dependencies import find_dependencies
from strata.interchange.markup import embed_attachments, fenced
from strata.notebook import files, scaffold
from strata.notebook.errors import InvalidEdit, NotebookError, TooLarge
from strata.notebook.files import conflict_line
from strata.notebook.limits import MAX_CELLS, MAX_FILE_BYTES, MAX_SOURCE_CHARACTERS
from strata.notebook.models import LANGUAGES, describe
from strata.notebook.protocol.replies import IpynbReport
from strata.notebook.scaffold import NewCell

MAX_IMPORT_BYTES = 50 * 2**20

_SCRIPT_SUFFIXES = {".py": "python", ".r": "r", ".jl": "julia", ".sh": "bash"}

_Lines = list[tuple[str, bool]]  # Each line of a script, and whether it starts inside a string.
_MARKER = re.compile(r"\s*#\s*(?:%%+(?:\s|$|(?=\[))|In\[[\d ]*\]:?|<codecell>)(.*)")
_FRONT_MATTER = re.compile(r"\A\s*(?:#!.*\n|#.*coding.*\n)*# ---\s*\n((?:#.*\n)*?)# ---\s*\n")
_MAGIC = re.compile(  # Not a comment that starts with `%s`, nor with `! Note`.
    r"(\s*)# ?((?:[A-Za-z_]\w* ?= ?)?(?:%%?(?:R|[a-z]\w+)(?:\s.*)?|![a-z./{$].*|! (?:pip|ls) .*))"
)
_QUOTES = re.compile(r"""\\.|"{3}|'{3}|["'#]""")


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
    is_script = PurePath(file_name).suffix.lower() in _SCRIPT_SUFFIXES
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
        captured_deps=requirements,
        warnings=parsed.warnings,
        report_text="\n".join(lines),
    )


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
    """Read nbformat 3 or 4. Only what we import is checked, so a broken output does no harm."""
    notebook = _parse_ipynb(text, file_name)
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
        _add_ipynb_cell(parsed, cell)
    return parsed


def _parse_ipynb(text: str, file_name: str) -> _IpynbFile:
    def refusal(reason: str, line: int | None = None) -> InvalidEdit:
        return InvalidEdit(f"not a Jupyter notebook: {reason}", file_name, line)

    try:
        document = json.loads(text)
    except json.JSONDecodeError as error:
        if line := files.merge_conflict_line(text):
            raise InvalidEdit("unresolved merge conflict", file_name, line) from None
        raise refusal(f"invalid JSON ({error.msg})", error.lineno) from None
    except (ValueError, RecursionError):
        document = None
    if not isinstance(document, dict):
        raise refusal("it must be a JSON object")
    try:
        notebook = _IpynbFile.model_validate(document)
    except ValidationError as error:
        raise refusal(describe(error)) from None
    if notebook.nbformat not in (3, 4):
        raise InvalidEdit(f"nbformat {notebook.nbformat} is not supported: 3 and 4 are", file_name)
    if notebook.cells is None and notebook.worksheets is None:
        raise refusal("cells is missing")
    return notebook


def _metadata_value(metadata: dict[str, Any] | None, table: str, key: str) -> str | None:
    found = (metadata or {}).get(table)
    value = found.get(key) if isinstance(found, dict) else None
    return value if isinstance(value, str) else None


def _add_ipynb_cell(parsed: ParsedNotebook, cell: _IpynbCell) -> None:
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


def read_percent(text: str, file_name: str) -> ParsedNotebook:
    """Read code split by `# %%` lines, as jupytext, VS Code and Spyder write it.

    Only `%` and `!` lines are uncommented. The jupytext library also turns comments such as
    `# rm old rows` into commands, which is right for files that it wrote and harmful for others.
    """
    if not any(_MARKER.fullmatch(line) for line in text.split("\n")):
        raise InvalidEdit(
            "not a notebook: it has no `# %%` lines to split it into cells", file_name
        )
    suffix = "." + file_name.rpartition(".")[2].lower()
    parsed = ParsedNotebook(_SCRIPT_SUFFIXES.get(suffix, "python"), extension=suffix)
    if (header := _FRONT_MATTER.match(text)) and "jupyter:" in header[1]:
        text = text[header.end() :]
        kernel = re.search(r"kernelspec:.*?^#\s+name:\s*(\S+)", header[1], re.DOTALL | re.MULTILINE)
        parsed.kernel = kernel[1].strip("'\"") if kernel else None
    for options, lines in _split_script(text, parsed.language == "python"):
        if options is not None or any(line.strip() for line, _ in lines):
            _add_script_cell(parsed, options or "", lines)
    return parsed


def _split_script(text: str, python: bool) -> Iterator[tuple[str | None, _Lines]]:
    """Each marker's options, and the lines below it."""
    options, quote = None, ""
    lines: _Lines = []
    for line in text.split("\n"):
        if not quote and (marker := _MARKER.fullmatch(line)):
            yield options, lines
            options, lines = marker[1], []
        else:
            lines.append((line, bool(quote)))
            quote = _open_quote(line, quote) if python else ""
    yield options, lines


def _open_quote(line: str, quote: str) -> str:
    """The triple quote that is open after `line`, given the one open before it."""
    for token in _QUOTES.findall(line):
        if quote:
            quote = "" if token.startswith(quote) else quote
        elif token == "#":
            break
        elif token[0] != "\\":
            quote = token
    return quote if len(quote) == 3 else ""


def _add_script_cell(parsed: ParsedNotebook, options: str, lines: _Lines) -> None:
    kind = re.search(r"\[(markdown|md|raw)\]", options, re.IGNORECASE)
    magic = _option(options, "language")
    if kind or magic:
        text = _uncomment_text(_trimmed("\n".join(line for line, _ in lines)))
        if not kind:
            first = f"%%{magic} {_option(options, 'magic_args')}".rstrip()
            parsed.add_code(f"{first}\n{text}")
        elif kind[1].lower() == "raw":
            parsed.add_raw(text)
        else:
            parsed.cells.append(NewCell("markdown", text))
        return
    if parsed.language == "python":
        texts = [line if in_string else _uncomment_magic(line) for line, in_string in lines]
    else:
        texts = [line for line, _ in lines]
    code = _trimmed("\n".join(texts))
    title = re.sub(r"(^|\s)[\w.-]+=.*|\{.*", "", options).strip()
    if title and not code.startswith("%%"):
        code = f"# @name {title}\n{code}"
    parsed.add_code(code)


def _option(options: str, key: str) -> str:
    if match := re.search(rf'\b{key}=("(?:[^"\\]|\\.)*")', options):
        with suppress(ValueError):
            return json.loads(match[1])
    return ""


def _uncomment_magic(line: str) -> str:
    """Restore a magic or shell line that was commented out to make the script valid Python."""
    match = _MAGIC.fullmatch(line)
    return match[1] + match[2] if match else line


def _uncomment_text(text: str) -> str:
    if quoted := re.fullmatch(r"[rR]?(\"{3}|'{3})(.*)\1", text, re.DOTALL):
        return _trimmed(quoted[2])
    return re.sub(r"(?m)^# ?", "", text)


def _trimmed(text: str) -> str:
    return re.sub(r"\A\s*\n", "", text).rstrip()
