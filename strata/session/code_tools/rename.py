"""Planning a rename: the language server's edits, corrected for imports and checked for clashes."""

from __future__ import annotations

import ast
import asyncio
import builtins
import re
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from strata.analysis.plain_python import from_ipython
from strata.analysis.syntax import parse_python
from strata.languages.program import is_variable
from strata.notebook.errors import InvalidEdit
from strata.session.code_tools.language_server import LanguageServer
from strata.session.code_tools.module import CellCode, NotebookModule, Position, facts_of
from strata_kernel.common.strings import IDENTIFIER


class Renaming(NamedTuple):
    """The new source of each cell that a rename changes."""

    old_name: str
    sources: Mapping[str, str]
    places: int
    is_global: bool
    left_in: Sequence[str]  # Cells that may still mean it, as in a string or an untyped attribute.


class _Uses:
    """How a module's syntax uses one name. Making one blocks."""

    def __init__(self, module: NotebookModule, name: str) -> None:
        self._module = module
        self.loads: set[Position] = set()
        self.members: set[Position] = set()  # Attributes, and keywords in calls.
        self.imports: dict[Position, ast.alias] = {}  # Where an import binds the name.
        self.import_lines: set[int] = set()
        self.last_lines: dict[int, int] = {}  # From the first line of each assignment.
        for _, plain, first_line in module.sections:
            if name in plain.text:
                tree = ast.increment_lineno(parse_python(plain.text), first_line)
                for node in ast.walk(tree):
                    self._add(node, name)

    def _add(self, node: ast.AST, name: str) -> None:
        match node:
            case ast.Name(found, ast.Load()) if found == name:
                self.loads.add(self._start(node))
            case ast.Attribute(attr=found) if found == name:
                self.members.add(self._last_word(node, name))
            case ast.keyword(found) if found == name:
                self.members.add(self._start(node))
            case ast.alias(_, asname) if asname == name:
                self.imports[self._last_word(node, name)] = node
            case ast.alias(found, None) if found.partition(".")[0] == name:
                self.imports[self._start(node)] = node
            case ast.Import() | ast.ImportFrom():
                self.import_lines.update(range(node.lineno - 1, node.end_lineno or 0))
            case ast.Assign() | ast.AnnAssign():
                self.last_lines[node.lineno - 1] = (node.end_lineno or 0) - 1

    def _start(self, node: ast.expr | ast.keyword | ast.alias) -> Position:
        return self._position(node.lineno, node.col_offset)

    def _last_word(self, node: ast.expr | ast.alias, name: str) -> Position:
        line, end = self._position(node.end_lineno or 0, node.end_col_offset or 0)
        return Position(line, end - len(name))

    def _position(self, lineno: int, utf8_offset: int) -> Position:
        before = self._module.lines[lineno - 1].encode()[:utf8_offset]
        return Position(lineno - 1, len(before.decode()))


async def plan_rename(
    server: LanguageServer, cells: Sequence[CellCode], cell_id: str, offset: int, new: str
) -> Renaming:
    """Raises `InvalidEdit` if the code would not mean the same afterwards."""
    if not is_variable(new):
        raise InvalidEdit(f"{new!r} is not a valid Python name")
    module = await asyncio.to_thread(NotebookModule, cells)
    old, position = _name_at(module, cell_id, offset)
    if old == new:
        raise InvalidEdit(f"it is called {new} already")
    places, uses = await _occurrences(server, module, position, old)
    for each in uses.imports.values():
        if "." in each.name and not each.asname and position not in uses.members:
            raise InvalidEdit(f"`import {each.name}` cannot give {old} another name")
    await _check_is_ours(server, position, places, uses, old)

    edits: dict[str, list[tuple[int, str]]] = {}
    for place in places:
        span, alias = module.span(place, place), uses.imports.get(place)
        if span is None:
            cell = module.section_at(place).cell
            raise InvalidEdit(f"cell {cell.id} defines {old} in a way that cannot be renamed")
        text = f"{old} as {new}" if alias and not alias.asname else new
        edits.setdefault(span.cell_id, []).append((span.start, text))
    renamed = [_edited(cell, edits.get(cell.id, []), old, new) for cell in cells]

    # If the new name is now found in other places too, it has captured them or been captured.
    after = await asyncio.to_thread(NotebookModule, renamed)
    first_cell, ((start, text), *_) = next(iter(edits.items()))
    moved = after.position(first_cell, start + len(text) - len(new))
    if not moved or len((await _occurrences(server, after, moved, new))[0]) != len(places):
        raise InvalidEdit(f"{new} is already in use where {old} is")
    is_global = await asyncio.to_thread(_check_complete, cells, renamed, old, new)
    word = re.compile(rf"\b{old}\b" if is_global else rf"\.{old}\b")
    may_be_left = is_global or not uses.members.isdisjoint(places)
    sources = {cell.id: cell.source for cell in renamed if cell.id in edits}
    left_in = [
        cell.id
        for cell in renamed
        if may_be_left and word.search(cell.source.replace(f"{old} as {new}", ""))
    ]
    return Renaming(old, sources, len(places), is_global, left_in)


def renamed_in_tests(tests: str, old: str, new: str) -> str:
    """Tests reach a variable through their `cell` fixture."""
    return re.sub(rf"""(\bcell\.|attr\(\s*cell,\s*["']){old}\b""", rf"\g<1>{new}", tests)


def _name_at(module: NotebookModule, cell_id: str, offset: int) -> tuple[str, Position]:
    if position := module.position(cell_id, offset):
        for word in IDENTIFIER.finditer(module.lines[position.line]):
            if word.start() <= position.character <= word.end() and is_variable(word[0]):
                return word[0], Position(position.line, word.start())
    if any(cell.id == cell_id and not plain.is_readable for cell, plain, _ in module.sections):
        raise InvalidEdit("fix this cell's syntax error first")
    raise InvalidEdit("there is no name at the cursor")


async def _occurrences(
    server: LanguageServer, module: NotebookModule, position: Position, name: str
) -> tuple[list[Position], _Uses]:
    await server.show(module)
    found, uses = await server.occurrences(position), await asyncio.to_thread(_Uses, module, name)
    places = [p for p in found if module.lines[p.line].startswith(name, p.character)]
    if not uses.imports.keys().isdisjoint(places):
        # Only the notebook's name for it changes, not the name that it has in its own module.
        theirs = {p for p in places if p in uses.members or p.line in uses.import_lines}
        places = [p for p in places if p not in theirs or p in uses.imports or p in uses.loads]
    if name in vars(builtins) and uses.members.isdisjoint(places):
        # Until it is first bound, as in `sum = sum(values)`, the name is the builtin's.
        first = next((p.line for p in places if p not in uses.loads), 0)
        last = uses.last_lines.get(first, first - 1)
        places = [p for p in places if p.line > last or p not in uses.loads]
    return places, uses


async def _check_is_ours(
    server: LanguageServer, position: Position, places: Sequence[Position], uses: _Uses, name: str
) -> None:
    if position in places and not uses.imports.keys().isdisjoint(places):
        return
    here = [each.path is None for each in await server.definitions(position)]
    if not (position in places and any(here) and (all(here) or position not in uses.members)):
        raise InvalidEdit(f"{name} is not defined in this notebook, so it cannot be renamed here")


def _edited(cell: CellCode, edits: Sequence[tuple[int, str]], old: str, new: str) -> CellCode:
    if not edits:
        return cell
    source = cell.source
    for start, text in reversed(edits):
        source = source[:start] + text + source[start + len(old) :]
    defines, references = (
        [new if name == old else name for name in names]
        for names in (cell.defines, cell.references)
    )
    return cell._replace(source=source, defines=defines, references=references)


def _check_complete(
    old_cells: Sequence[CellCode], cells: Sequence[CellCode], old: str, new: str
) -> bool:
    """Whether a global variable was renamed. If so, no cell may still use its old name."""
    changed = ((was, now) for was, now in zip(old_cells, cells, strict=True) if was is not now)
    if not any(new in _globals(now) - _globals(was) for was, now in changed):
        return False
    for cell in () if old in vars(builtins) else cells:
        if old in _globals(cell):
            raise InvalidEdit(
                f"cell {cell.id} uses {old} where it cannot be renamed safely. "
                "Fix any syntax error there, or use find and replace"
            )
    return True


def _globals(cell: CellCode) -> set[str]:
    if cell.language not in ("python", "widget"):
        return {*cell.defines, *cell.references}
    facts = facts_of(cell.source)
    inner = (name for each in facts.definitions.values() for name in each.assigns)
    in_strings = facts.mentions if from_ipython(cell.source).is_readable else ()
    return {*facts.reads.keys() - in_strings, *facts.binds, *inner}
