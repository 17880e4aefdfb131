"""A script whose cells begin with `# %%`, as jupytext, VS Code and Spyder write it."""

from __future__ import annotations

import codecs
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import cached_property
from itertools import accumulate
from pathlib import Path

from msgspec.structs import replace

from strata.notebook import decoding, locations, merge_conflicts
from strata.notebook.decoding import lines_of
from strata.notebook.errors import InvalidEdit, NotANotebook, NotebookError
from strata.notebook.formats import script_header
from strata.notebook.formats.document import (
    OURS,
    Data,
    Document,
    DocumentCell,
    Kind,
    table_at,
    with_settings,
)
from strata.notebook.formats.script_cells import (
    CellLines,
    Dialect,
    Marker,
    read_cell,
    spellings,
)
from strata.notebook.formats.script_magics import open_quote
from strata.notebook.limits import check_cell_count

SCRIPT_METADATA = "script_metadata"  # In the metadata: the rest of the PEP 723 block.
_NO_CELLS = "# %% [no cells]"  # A script without any marker would not be a notebook.
_NEXT_CELL = f"# %%\n# {'`' * 99}\n# {'~' * 99}\n"  # It would close any open code block.
_FENCE = re.compile(r"# {1,4}(`{3,}|~{3,})")
_ANY_MARKER = re.compile(rb"(?m)^(?:\xef\xbb\xbf)?[ \t]*#[ \t]*(?:%%|In\[|<codecell>)")


class Script(Document):
    """A `# %%` script. Its sources never end in a line break."""

    has_ids = holds_final_newlines = False

    def __init__(self, raw: bytes, path: Path, previous: Document | None = None) -> None:
        """Raises `NotebookError` with the line. Cells that `previous` has are not read again."""
        decoding.decode(raw, path)
        self._raw, self._text = raw, raw.decode("utf-8-sig")
        self._language = locations.SCRIPT_LANGUAGES.get(path.suffix.lower(), "python")
        header = script_header.read_header(self._text, path)
        self._header = header.text
        newline = decoding.TextStyle.of(raw).newline
        self._dialect = Dialect(self._language == "python", header.jupyter is not None, newline)
        body = self._text[len(header.text) :]
        parts = _split(body, self._dialect, path, len(lines_of(header.text)))
        if not any(part.marker for part in parts):
            raise NotANotebook(
                "not a notebook: it has no `# %%` lines to split it into cells", path
            )
        known: dict[bytes, DocumentCell | None] = {}
        if isinstance(previous, Script) and previous._dialect == self._dialect:
            known = {cell.text: cell for cell in previous.cells}
        self._parts = [part for part in parts if part.body or part.marker.strip() != _NO_CELLS]
        cells = [
            known.pop(part.text.encode(), None) or read_cell(part, self._dialect)
            for part in self._parts
        ]
        block = script_header.read_block(self._text, path)
        settings = table_at(table_at(block, "tool"), OURS)
        metadata = with_settings(header.jupyter or {}, settings)
        if rest := script_header.with_tool_settings(block, {}):
            metadata = metadata | {SCRIPT_METADATA: rest}
        super().__init__(path, metadata, cells)

    @property
    def language(self) -> str:
        return self._language

    def chunks(self) -> Sequence[bytes]:
        return [self._raw]

    def with_contents(self, metadata: Data, cells: Sequence[DocumentCell]) -> Script:
        """Of `metadata`, only Strata's settings can change."""
        newline, last = self._dialect.newline, len(cells) - 1
        parts = dict(zip(self.cells, self._parts, strict=True))
        has_marker = any(cell in parts and parts[cell].marker for cell in cells)
        old_last = self._parts[-1] if self._parts else CellLines("", [], [])
        unspaced = {cell.text for cell in self.cells[:-1] if not parts[cell].gap}
        texts = []
        for index, cell in enumerate(cells):
            may_lack_marker = index == 0 and last > 0 and has_marker
            part = parts.get(cell)
            if part is None or not (part.marker or may_lack_marker):
                part = self._spelling(cell, may_lack_marker)
            if index == last:
                part = part._replace(gap=old_last.gap)
            elif not part.gap and cell.text not in unspaced:
                part = part._replace(gap=[newline])
            texts.append(_ended(part, newline).text)
        text = self._header + ("".join(texts) or _NO_CELLS + newline)
        if not self._text.endswith(("\n", "\r")):
            text = text.rstrip("\r\n")
        if (settings := table_at(metadata, OURS)) != table_at(self.metadata, OURS):
            block = script_header.read_block(text, self.path)
            block = script_header.with_tool_settings(block, settings)
            text = script_header.with_block(text, block, self.path, newline)
        bom = codecs.BOM_UTF8 if self._raw.startswith(codecs.BOM_UTF8) else b""
        try:
            script = Script(bom + decoding.TextStyle().encode(text), self.path, self)
        except NotebookError as error:
            raise InvalidEdit(error.message, error.file, error.line) from None
        if len(script.cells) != len(cells):
            raise InvalidEdit("a string that is never closed hides the cells below", self.path)
        return script

    def blank_cell(self, cell_id: str, text: str = "") -> DocumentCell:
        return read_cell(CellLines.of(lines_of(text)), self._dialect)

    def line_of_cell(self, index: int) -> int:
        return self._first_lines[index]

    def line_of_source(self, index: int) -> int:
        part = self._parts[index]
        is_magic_in_marker = "language" in part.read_marker().options
        return self._first_lines[index] + (bool(part.marker) and not is_magic_in_marker)

    def line_of_setting(self, keys: Sequence[str | int]) -> int | None:
        return script_header.line_of_setting(self._text, tuple(keys))

    @cached_property
    def _first_lines(self) -> list[int]:
        sizes = (bool(part.marker) + len(part.body) + len(part.gap) for part in self._parts)
        return list(accumulate(sizes, initial=len(lines_of(self._header)) + 1))

    def _spelling(self, cell: DocumentCell, may_lack_marker: bool) -> CellLines:
        """Lines that read back as `cell`, and leave the next marker a marker."""
        decoding.TextStyle().encode(cell.source)  # Raises if it is not valid Unicode.
        wanted = cell.kind, cell.source.rstrip("\n")
        if cell.id and "id" in cell.metadata:  # As Colab's cells have.
            metadata = with_settings(cell.metadata, cell.settings | {"id": cell.id})
            cell = replace(cell, id=None, metadata=metadata)
        for lines in spellings(cell, self._dialect):
            text = (lines := _ended(lines, self._dialect.newline)).text
            with suppress(NotebookError):
                if not lines.marker and (
                    not may_lack_marker or script_header.read_header(text, self.path).text
                ):
                    continue
                for spaced in (lines, lines._replace(gap=[self._dialect.newline])):
                    found = _split(spaced.text + _NEXT_CELL, self._dialect, self.path)
                    back = read_cell(found[0], self._dialect)
                    if (
                        len(found) == 2
                        and found[1].text == _NEXT_CELL
                        and (back.kind, back.source) == wanted
                    ):
                        return spaced
        raise InvalidEdit("this cell cannot be written in a script", self.path)


def new_script(path: Path, metadata: Data) -> Script:
    """One with no cells, and with all of `metadata` but Strata's settings."""
    jupyter = {key: value for key, value in metadata.items() if key not in (OURS, SCRIPT_METADATA)}
    text = f"{script_header.yaml_header(jupyter)}{_NO_CELLS}\n"
    if block := table_at(metadata, SCRIPT_METADATA):
        text = script_header.with_block(text, block, path, "\n")
    return Script(text.encode(errors="replace"), path)


def has_markers(raw: bytes) -> bool:
    """Whether a Python file is divided into cells."""
    if not _ANY_MARKER.search(raw):
        return False
    lines = lines_of(raw.decode("utf-8-sig", errors="replace"))
    return any(is_marker for _, is_marker in _unquoted(lines, Dialect()))


def _ended(lines: CellLines, newline: str) -> CellLines:
    """The file's last line may have had no line end."""

    def ended(line: str) -> str:
        return line if line.endswith(("\n", "\r")) else line + newline

    if (lines.body[-1] if lines.body else lines.marker).endswith("\n"):
        return lines
    return CellLines(lines.marker and ended(lines.marker), list(map(ended, lines.body)), lines.gap)


def _split(text: str, dialect: Dialect, path: Path, lines_above: int = 0) -> list[CellLines]:
    lines = lines_of(text)
    unquoted, markers = [], 0
    for index, is_marker in _unquoted(lines, dialect):
        unquoted.append((index, is_marker))
        check_cell_count(markers := markers + is_marker, path)
    if "<<<<<<< " in text:
        bare = "\n".join(lines[index].rstrip("\r\n") for index, _ in unquoted)
        if line := merge_conflicts.merge_conflict_line(bare):
            line = lines_above + unquoted[line - 1][0] + 1
            raise NotebookError("unresolved merge conflict", path, line)
    starts = sorted({0, *(index for index, is_marker in unquoted if is_marker)})
    ends = [*starts[1:], len(lines)]
    return [CellLines.of(lines[start:end]) for start, end in zip(starts, ends, strict=True)]


def _unquoted(lines: Sequence[str], dialect: Dialect) -> Iterator[tuple[int, bool]]:
    """The index of each line outside strings and code blocks, and whether it begins a cell."""
    quote, is_prose, fence_end = "", False, -1
    for index, line in enumerate(lines):
        if not quote and index > fence_end:
            kind = _kind_begun_by(line) if "#" in line else None
            yield index, kind is not None
            if kind:
                is_prose = kind != "code"
            elif is_prose and (fence := _FENCE.match(line)):
                fence_end = _closing_fence(lines, index, fence[1])
        if dialect.is_python and (quote or '"""' in line or "'''" in line):
            quote = open_quote(line, quote)


def _kind_begun_by(line: str) -> Kind | None:
    if (line := line.rstrip("\r\n")) == "# %%":  # Nearly every marker, and each save reads all.
        return "code"
    return marker.kind if (marker := Marker.read(line)) else None


def _closing_fence(lines: Sequence[str], start: int, fence: str) -> int:
    """The end of a Markdown code block, in which `%%` is text. `start` if it has none."""
    for index in range(start + 1, len(lines)):
        if not lines[index].startswith("#"):
            break
        if lines[index][1:].strip().startswith(fence):
            return index
    return start
