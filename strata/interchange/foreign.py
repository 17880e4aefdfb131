"""A notebook read from another format, before it becomes a folder."""

from __future__ import annotations

import re

from msgspec import Struct

from strata.notebook.scaffold import NewCell


class Foreign(Struct):
    language: str = "python"  # The kernel's, in lower case.
    kernel: str | None = None
    extension: str | None = None
    cells: list[NewCell] = []
    output_count: int = 0
    skipped: list[str] = []
    warnings: list[str] = []

    def add_code(self, source: str, cell_id: str | None = None) -> None:
        """Code in a language that has no kind of cell is an ordinary cell in its own kernel."""
        if self.language in ("python", "r"):
            self.cells.append(NewCell(self.language, source, cell_id))
        else:
            self.cells.append(NewCell("python", source, cell_id, self.extension))

    def add_raw(self, source: str) -> None:
        self.cells.append(NewCell("markdown", fenced(source)))
        self.warnings.append(f"cell {len(self.cells)} was raw, and is now a Markdown code block")


def fenced(text: str, language: str = "") -> str:
    """A Markdown code block that nothing in `text` can end."""
    fence = "`" * max(3, 1 + max(map(len, re.findall("`+", text)), default=0))
    return f"{fence}{language}\n{text.removesuffix(chr(10))}\n{fence}"
