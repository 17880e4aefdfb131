"""A notebook's cells as one Python module, which is how a language server sees across them."""

from __future__ import annotations

import copy
import re
from bisect import bisect_right
from collections.abc import Collection, Iterator, Sequence
from functools import lru_cache
from itertools import accumulate
from typing import NamedTuple

from strata.analysis.analyser import analyse
from strata.analysis.plain_python import PlainPython, Span, from_ipython, is_expression, only_names
from strata.analysis.results import StaticAnalysis
from strata.notebook.annotations import without_annotations

_RESULT_NAME = re.compile(r"^[ \t]*(?:#|--)[ \t]*@name[ \t]+(\w+)[ \t]*$", re.MULTILINE)
_PROMPT_SLOT = re.compile(r"\{\{ *(.+?) *\}\}")
_SQL_NAME = re.compile(
    r"'[^']*'|--.*|/\*(?s:.*?)\*/|(?<![\w:]):(\w+)|\b(?:from|join)\s+(\w+)|(?<![\w.])(\w+)\.",
    re.IGNORECASE,
)


class Position(NamedTuple):
    """A place in the module. Both count from 0, and `character` counts code points."""

    line: int
    character: int


class CellCode(NamedTuple):
    """What the tools need of one cell. `defines` and `references` are for other languages."""

    id: str
    language: str  # "other" for code that runs in a kernel of another language.
    source: str
    defines: Collection[str] = ()
    references: Collection[str] = ()
    is_swept: bool = False  # Cells below get its variables from every variant at once.
    is_elsewhere: bool = False  # It runs with other packages than the notebook's.


class CellSpan(NamedTuple):
    """A stretch of a cell's source, in code points."""

    cell_id: str
    start: int
    end: int


class Section(NamedTuple):
    """One cell's part of the module."""

    cell: CellCode
    plain: PlainPython
    first_line: int


class NotebookModule:
    """The module's text, and a map between its positions and the cells'. Making one blocks."""

    def __init__(self, cells: Sequence[CellCode]) -> None:
        plains = list(map(_as_python, cells))
        self._starts = [0, *accumulate(len(plain.lines) for plain in plains)][: len(cells)]
        self.sections = list(map(Section, cells, plains, self._starts))
        self.lines = [line.text for plain in plains for line in plain.lines]
        self.text = "\n".join(self.lines) + "\n"

    def position(self, cell_id: str, offset: int) -> Position | None:
        for cell, plain, first_line in self.sections:
            if cell.id == cell_id and (found := plain.position(offset)):
                return Position(first_line + found[0], found[1])
        return None

    def section_at(self, position: Position) -> Section:
        return self.sections[bisect_right(self._starts, position.line) - 1]

    def span(self, start: Position, end: Position) -> CellSpan | None:
        """None for text that no cell has. One that runs on past its cell's text is cut short."""
        cell, plain, first_line = self.section_at(start)
        first = plain.offset(start.line - first_line, start.character)
        last = plain.offset(end.line - first_line, end.character)
        return None if first is None else CellSpan(cell.id, first, first if last is None else last)


@lru_cache(maxsize=2048)
def facts_of(source: str) -> StaticAnalysis:
    return analyse(without_annotations(source)).facts


def _as_python(cell: CellCode) -> PlainPython:
    if cell.language in ("python", "widget"):
        plain = from_ipython(cell.source)
        if cell.is_swept or not plain.is_readable:
            plain = copy.copy(plain)
            plain.lines = list(plain.lines)
            plain.bind(cell.defines if plain.is_readable else facts_of(cell.source).binds)
        return plain
    named = [each for each in _RESULT_NAME.finditer(cell.source) if each[1] in cell.defines][:1]
    plain = only_names(cell.source, _reads(cell), [each.span(1) for each in named])
    plain.bind(set(cell.defines) - {each[1] for each in named})
    return plain


def _reads(cell: CellCode) -> Iterator[Span]:
    if cell.language == "prompt":
        slots = _PROMPT_SLOT.finditer(cell.source)
        yield from (slot.span(1) for slot in slots if is_expression(slot[1]))
    elif cell.language == "sql":
        for found in _SQL_NAME.finditer(cell.source):
            group = found.lastindex
            if group and (group == 1 or found[group] in cell.references):
                yield from [found.span(group)] if is_expression(found[group]) else []
