"""Finds git's conflict markers in a file or a cell."""

from __future__ import annotations

import ast
import re

_CONFLICT_MARKERS = tuple(re.compile(rf"^{m}", re.MULTILINE) for m in ("<{7} ", "={7}$", ">{7} "))


def merge_conflict_line(text: str) -> int | None:
    """The line where git's conflict markers begin, if `text` has a whole set of them."""
    if "<<<<<<< " not in text:
        return None
    starts = [0]
    for marker in _CONFLICT_MARKERS:
        if not (match := marker.search(text, starts[-1])):
            return None
        starts.append(match.start())
    return text.count("\n", 0, starts[1]) + 1


def conflict_line(source: str, language: str) -> int | None:
    """Where an unresolved merge begins. Markers quoted in a string or code block are not one."""
    line = merge_conflict_line(source)
    if line is None:
        return None
    if language in ("markdown", "prompt"):
        above = source.split("\n")[:line]
        fences = [text for text in above if re.match(" *(```|~~~)", text)]
        return None if len(fences) % 2 else line
    try:
        ast.parse(source)
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        return None if source.startswith("%%") else line
    return None
