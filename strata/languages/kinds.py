"""The table of cell kinds. A kind's module is imported when a notebook first uses it."""

from __future__ import annotations

import importlib

from strata.languages.loop import as_loop
from strata.languages.mounts import with_mounts
from strata.languages.program import Given, Language, Program
from strata.notebook.annotations import Diagnostic
from strata.notebook.document import Cell, Notebook
from strata.notebook.limits import MAX_SOURCE_CHARACTERS

PROSE = "markdown"  # It runs nothing, and so is always ready.
_TOO_LONG = f"A cell may have at most {MAX_SOURCE_CHARACTERS:,} characters. Move data to a file."
_MODULES = {
    "python": "strata.languages.python",
    "sql": "strata.languages.sql",
    "prompt": "strata.languages.prompt",
    "widget": "strata.languages.widget",
}


def prepare(cell: Cell, notebook: Notebook, given: Given) -> Program:
    if cell.language not in _MODULES:
        return Program("", cell.source, refusal=f"{cell.language} cells cannot be run.")
    if len(cell.source) > MAX_SOURCE_CHARACTERS:  # Parsing may take 500 bytes for each.
        fault = Diagnostic("error", "source_too_long", _TOO_LONG)
        return Program("pass", cell.source_hash, diagnostics=[fault], refusal=_TOO_LONG)
    language: Language = importlib.import_module(_MODULES[cell.language])
    return language.prepare(cell, notebook, given)


def extend(program: Program, cell: Cell, notebook: Notebook, given: Given) -> Program:
    """Add what a cell of any kind may ask for."""
    if not cell.annotations.lines.keys().isdisjoint(("loop", "loop_until")):
        program = as_loop(program, cell)
    return with_mounts(program, cell, notebook, given)
