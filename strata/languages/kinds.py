"""The table of cell kinds. A kind's module is imported when a notebook first uses it."""

from __future__ import annotations

import importlib

from strata.languages.program import Language, Memo, Program
from strata.notebook.document import Cell, Notebook

PROSE = "markdown"  # It runs nothing, and so is always ready.
_MODULES = {"python": "strata.languages.python"}


def prepare(cell: Cell, notebook: Notebook, memo: Memo) -> Program:
    if cell.language not in _MODULES:
        return Program("", cell.source, refusal=f"{cell.language} cells cannot be run.")
    language: Language = importlib.import_module(_MODULES[cell.language])
    return language.prepare(cell, notebook, memo)
