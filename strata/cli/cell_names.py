"""Telling a person which cell is meant, where its id does not."""

from __future__ import annotations

import re
from collections.abc import Callable

from strata.cli.outcome import shortened

_GENERATED_ID = re.compile(r"[\da-f-]{8,}|(?=.*[a-z])(?=.*[A-Z])[\w-]{12}")  # Jupyter's, Colab's.
_CELL_ID = re.compile(r"(?<=\b[Cc]ell )[\w-]+")
_TITLE_CHARACTERS = 40


def is_generated(cell_id: str) -> bool:
    return _GENERATED_ID.fullmatch(cell_id) is not None


def renamed(message: str, name_of: Callable[[str], str]) -> str:
    """A message with another name for each cell that it gives by a generated id."""
    return _CELL_ID.sub(lambda id: name_of(id[0]) if is_generated(id[0]) else id[0], message)


def first_line(source: str, most: int = _TITLE_CHARACTERS) -> str:
    lines = (line for line in source.strip().splitlines() if not line.startswith(("# @", "-- @")))
    return shortened("".join(filter(str.isprintable, next(filter(None, lines), ""))), most)
