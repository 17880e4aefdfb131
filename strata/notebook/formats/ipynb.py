"""Jupyter's .ipynb, in nbformat 3 and 4.

The file is kept as the bytes of each cell and of what surrounds them, so a save encodes only what
changed. Only what Strata uses is checked, so a broken output does no harm.
"""

from __future__ import annotations

import codecs
import json
import marshal
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from itertools import pairwise
from pathlib import Path
from typing import Any, NamedTuple

from strata.notebook import atomic, decoding, merge_conflicts
from strata.notebook.errors import NotebookError
from strata.notebook.formats import json_text
from strata.notebook.formats.document import (
    OURS,
    Data,
    Document,
    DocumentCell,
    Kind,
    Outputs,
    table_at,
)
from strata.notebook.formats.ipynb_outputs import read_outputs, written_outputs
from strata.notebook.formats.json_text import JsonStyle, patched
from strata.notebook.limits import check_cell_count
from strata_kernel.common.large_json import DECODER, loads

_KINDS: dict[str, Kind] = {
    "code": "code",
    "markdown": "markdown",
    "html": "markdown",
    "heading": "markdown",
}
_CELLS = '"\\u0000cells"'  # Stands for the cells in the rest of the file.
_HEADING = re.compile(r"(#{1,6}) (.*)")
_EMPTY = b'{\n "cells": [],\n "metadata": {},\n "nbformat": 4,\n "nbformat_minor": 5\n}\n'


class _Frame(NamedTuple):
    """What is in the file besides its cells."""

    text: str  # With `_CELLS` where the array of cells has its contents.
    gaps: Sequence[bytes]  # Before each cell, and after the last.
    style: JsonStyle
    version: tuple[int, int]

    @property
    def depth(self) -> int:
        """How far a cell is indented."""
        return 2 if self.version[0] == 4 else 4


class Ipynb(Document):
    """An .ipynb file."""

    holds_final_newlines = True

    def __init__(
        self, path: Path, metadata: Data, cells: Sequence[DocumentCell], frame: _Frame
    ) -> None:
        super().__init__(path, metadata, cells)
        self._frame = frame
        self.has_ids = frame.version >= (4, 5)

    def chunks(self) -> Sequence[bytes]:
        head, _, tail = self._frame.text.encode("latin-1").partition(_CELLS.encode())
        chunks = [head]
        for gap, cell in zip(self._frame.gaps, self.cells, strict=False):
            chunks += gap, cell.text
        return [*chunks, self._frame.gaps[-1], tail]

    def with_contents(self, metadata: Data, cells: Sequence[DocumentCell]) -> Ipynb:
        frame = self._frame
        if metadata != self.metadata:
            start, end = frame.text.index("{"), frame.text.rindex("}") + 1
            old = json_text.load(inner := frame.text[start:end])
            inner = patched(inner, old, old | {"metadata": metadata}, frame.style, 0)
            frame = frame._replace(text=frame.text[:start] + inner + frame.text[end:])
            metadata = json_text.load(inner)["metadata"]
        if len(cells) != len(self.cells):
            first, last = (frame.style.line_break(frame.depth - up).encode() for up in (0, 1))
            gaps = [first, *[b"," + first] * (len(cells) - 1), last] if cells else [b""]
            frame = frame._replace(gaps=gaps)
        unchanged = set(self.cells)
        cells = [cell if cell in unchanged else self._written(cell) for cell in cells]
        return Ipynb(self.path, metadata, cells, frame)

    def line_of_cell(self, index: int) -> int:
        return 1 + sum(chunk.count(b"\n") for chunk in self.chunks()[: 2 * index + 2])

    def line_of_setting(self, keys: Sequence[str | int]) -> int | None:
        text = self._frame.text
        at = text.index("{")
        for key in ("metadata", OURS, *keys):
            members = json_text.members_of(text, at) if text[at] == "{" else []
            if not (found := [member for member in members if member.key == key]):
                break
            at = found[-1].start
        inner = self.chunks()[1:-1] if text.index(_CELLS) < at else []
        return 1 + text.count("\n", 0, at) + sum(chunk.count(b"\n") for chunk in inner)

    def outputs(self, cell: DocumentCell) -> list[Data]:
        if not cell.outputs_digest:
            return []
        return read_outputs(loads(cell.text)["outputs"], self._frame.version[0])

    def _written(self, cell: DocumentCell) -> DocumentCell:
        style, depth = self._frame.style, self._frame.depth
        text, old, was = "", {}, None
        with suppress(ValueError, RecursionError):  # A record of a deleted cell may hold anything.
            was = _read_cell(fields := loads(cell.text), cell.text)
            text, old = cell.text.decode("latin-1"), fields
        text = patched(text, old, self._fields(cell, old, was), style, depth)
        return _read_cell(json_text.load(text), text.encode("latin-1"))

    def _fields(self, cell: DocumentCell, old: Data, was: DocumentCell | None) -> Data:
        """The JSON of a cell, with all of `old` that still applies."""
        is_v3 = self._frame.version[0] == 3
        new = dict(old)
        if was is None or was.kind != cell.kind:
            of_a_kind = "outputs execution_count prompt_number input source level language"
            for key in (*of_a_kind.split(), "collapsed", "attachments"):
                new.pop(key, None)
            new["cell_type"], was = cell.kind, None
            if cell.kind == "code":
                new["outputs"] = []
                new |= {"language": "python"} if is_v3 else {"execution_count": None}
        if was is None or was.metadata != cell.metadata:
            new["metadata"] = cell.metadata
        if cell.attachments and cell.kind != "code" and "attachments" not in new:
            new["attachments"] = cell.attachments
        if self.has_ids and cell.id and (was is None or was.id != cell.id):
            new["id"] = cell.id
        if was is None or was.source != cell.source:
            _put_source(new, cell.source, "input" if is_v3 and cell.kind == "code" else "source")
        if cell.new_outputs and cell.kind == "code":
            _put_outputs(new, cell.new_outputs, is_v3)
        return new


def _put_source(fields: Data, source: str, key: str) -> None:
    if fields["cell_type"] == "heading":
        if heading := _HEADING.fullmatch(source):
            fields["level"], source = len(heading[1]), heading[2]
        else:
            fields["cell_type"] = "markdown"
            fields.pop("level", None)
    key = "source" if "source" in fields else key
    old = fields.get(key)
    newline = decoding.TextStyle.of(_joined(old, key).encode()).newline
    source = source.replace("\n", newline)
    fields[key] = source if old and isinstance(old, str) else source.splitlines(keepends=True)


def _put_outputs(fields: Data, outputs: Outputs, is_v3: bool) -> None:
    """Outputs that show the same as those there change nothing, not even their count."""
    version, count_key = (3, "prompt_number") if is_v3 else (4, "execution_count")
    new = written_outputs(outputs.items, outputs.execution_count, version)
    old = fields["outputs"] if isinstance(fields.get("outputs"), list) else []
    is_same = len(old) == len(new) and read_outputs(old, version) == read_outputs(new, version)
    if not (is_same and fields.get(count_key)):
        fields["outputs"], fields[count_key] = new, outputs.execution_count


def new_ipynb(path: Path) -> Ipynb:
    return read_ipynb(_EMPTY, path)


def read_ipynb(raw: bytes, path: Path, previous: Document | None = None) -> Ipynb:
    """Raises `NotebookError` with the line. Cells that `previous` has are not parsed again."""
    text = raw.decode("latin-1")
    try:
        return _Reader(raw, text, path, previous.cells if previous else ()).read()
    except (json.JSONDecodeError, UnicodeDecodeError) as error:
        if line := merge_conflicts.merge_conflict_line(decoding.decode(raw, path)):
            raise NotebookError("unresolved merge conflict", path, line) from None
        reason, at = getattr(error, "msg", ""), getattr(error, "pos", 0)
        if at >= len(text.rstrip()) or (reason.startswith("Unterm") and "\n" not in text[at:]):
            reason = "the file ends too soon"
        problem = f"not a Jupyter notebook: invalid JSON ({reason})"
        raise NotebookError(problem, path, text.count("\n", 0, at) + 1) from None
    except (ValueError, RecursionError):
        raise NotebookError(
            "not a Jupyter notebook: it must be a JSON object, and less deeply nested", path, 1
        ) from None


class _Reader:
    """One pass over an .ipynb, which notes where each cell is."""

    def __init__(self, raw: bytes, text: str, path: Path, known: Sequence[DocumentCell]) -> None:
        self._raw, self._text, self._path, self._known = raw, text, path, known
        self._index_of = {cell.id: index for index, cell in enumerate(known)}
        self._next_known = 0
        self._cells: list[DocumentCell] = []
        self._spans: list[tuple[int, int]] = []
        self._arrays: list[tuple[int, int]] = []  # The insides of each array of cells.

    def read(self) -> Ipynb:
        text, raw = self._text, self._raw
        at = json_text.skip_space(text, len(codecs.BOM_UTF8) * raw.startswith(codecs.BOM_UTF8))
        if not text.startswith("{", at):
            decoding.decode(raw, self._path)
            raise self._refusal("it must be a JSON object" if text[at:] else "it is empty", at)
        end = json_text.scan_object(text, at, self._skip_member)[1]
        if (after := json_text.skip_space(text, end)) < len(text):
            raise json.JSONDecodeError("Extra data", text, after)
        first, last = (self._arrays[0][0], self._arrays[-1][1]) if self._arrays else (end, end)
        outline = text[:first] + (_CELLS if self._arrays else "") + text[last:]
        fields = json_text.load(outline[at:])
        major, minor = fields.get("nbformat"), fields.get("nbformat_minor")
        if major is None:
            raise self._refusal("nbformat is missing", at)
        if major not in (3, 4):
            raise NotebookError(f"nbformat {major} is not supported: 3 and 4 are", self._path, 1)
        if not self._arrays or outline.count(_CELLS) > 1:
            raise self._refusal("cells is missing", at)
        bounds = [(first, first), *self._spans, (last, last)]
        gaps = [raw[above[1] : below[0]] for above, below in pairwise(bounds)]
        if not self._cells and len(self._arrays) > 1:
            gaps = [b""]
        version = int(major), minor if isinstance(minor, int) else 0
        frame = _Frame(outline, gaps, JsonStyle.of(outline), version)
        return Ipynb(self._path, table_at(fields, "metadata"), self._cells, frame)

    def _skip_member(self, key: str, at: int) -> int:
        text = self._text
        if key == "worksheets" and text.startswith("[", at):
            return json_text.scan_array(
                text, at, lambda start: json_text.scan_object(text, start, self._skip_member)[1]
            )
        if key != "cells" or not text.startswith("[", at):
            return json_text.skip_value(text, at)
        end = json_text.scan_array(text, at, self._skip_cell)
        self._arrays.append((at + 1, end - 1))
        return end

    def _skip_cell(self, at: int) -> int:
        check_cell_count(len(self._cells) + 1, self._path)
        upcoming = self._known[self._next_known : self._next_known + 1]
        if upcoming and self._raw.startswith(upcoming[0].text, at):
            cell = upcoming[0]
        else:
            fields, end = DECODER.raw_decode(self._text, at)
            if not (text := self._raw[at:end]).isascii():
                fields = loads(text.decode())
            try:
                cell = _read_cell(fields, text)
            except ValueError as error:
                raise self._refusal(f"cell {len(self._cells) + 1}: {error}", at) from None
        self._next_known = (self._index_of.get(cell.id) if cell.id else None) or self._next_known
        self._next_known += 1
        self._cells.append(cell)
        self._spans.append((at, at + len(cell.text)))
        return at + len(cell.text)

    def _refusal(self, reason: str, at: int) -> NotebookError:
        line = self._text.count("\n", 0, at) + 1
        return NotebookError(f"not a Jupyter notebook: {reason}", self._path, line)


def _read_cell(fields: Any, text: bytes) -> DocumentCell:
    """Raises `ValueError`. A cell of an unknown type is read as raw."""
    if not isinstance(fields, dict) or not isinstance(cell_type := fields.get("cell_type"), str):
        raise ValueError("cell_type is missing")
    source = decoding.normalize(_joined(fields.get("source", fields.get("input")), "source"))
    if cell_type == "heading":
        level = fields["level"] if fields.get("level") in range(1, 7) else 1
        source = f"{'#' * int(level)} {' '.join(source.splitlines())}"
    cell_id = fields.get("id")
    outputs = fields["outputs"] if isinstance(fields.get("outputs"), list) else []
    attachments = {
        name: {mime: _joined(data, name) for mime, data in bundle.items() if "json" not in mime}
        for name, bundle in table_at(fields, "attachments").items()
        if isinstance(bundle, Mapping)
    }
    return DocumentCell(
        _KINDS.get(cell_type.lower(), "raw"),
        source,
        table_at(fields, "metadata"),
        cell_id if isinstance(cell_id, str) else None,
        attachments,
        text,
        len(outputs),
        _digest(outputs) if outputs else "",
    )


def _digest(outputs: list[Any]) -> str:
    return atomic.digest_of([marshal.dumps(outputs, 2)])  # Later versions depend on identities.


def _joined(value: object, name: str) -> str:
    """nbformat stores a text as a string, or as a list of lines."""
    try:
        text = "".join(value) if isinstance(value, list) else "" if value is None else value
        str.encode(text)  # type: ignore[arg-type]
    except TypeError:
        raise ValueError(f"{name} must be text") from None
    except UnicodeEncodeError:
        raise ValueError(f"{name} holds a character that is not valid Unicode") from None
    return str(text)
