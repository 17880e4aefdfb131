"""The one thing that every kind of cell comes down to: IPython source for a kernel."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Protocol

from strata.graph.facts import Facts
from strata.notebook.annotations import Diagnostic
from strata.notebook.document import Cell, Notebook

Memo = Callable[[str, Callable[[], str]], str]
"""Takes a key and a slow way to work out its text, and keeps the text in the store."""


@dataclass(frozen=True, slots=True)
class Program:
    code: str
    identity: str  # Changes whenever the cell's own results may.
    facts: Facts = field(default_factory=Facts)
    context: Mapping[str, str] = field(default_factory=dict)  # More parts of its environment.
    diagnostics: Sequence[Diagnostic] = ()
    refusal: str | None = None  # Why it cannot run at all.


class Language(Protocol):
    """A module of this package."""

    def prepare(self, cell: Cell, notebook: Notebook, memo: Memo) -> Program:
        """Never raises, and runs none of the cell."""
