"""Parsing TOML with errors that say the line, and changing it without losing its comments."""

from __future__ import annotations

import math
import re
import tomllib
import unicodedata
from contextlib import suppress
from functools import lru_cache
from pathlib import Path
from typing import Any

from strata.notebook import merge_conflicts
from strata.notebook.errors import InvalidEdit, NotebookError
from strata.notebook.limits import MAX_CELLS

# Characters that come with text pasted from a web page, and look like spaces or quotes.
_PASTED = re.compile("[\u00a0\u200b\u2018\u2019\u201c\u201d\u202f\u3000]")
# tomllib's memory grows with the square of a dotted key's length.
_DEEP_KEY = re.compile(
    r"""(?:^|[\n{,])[ \t\[]*+(?:(?:[\w-]++|"[^"\n]*+"|'[^'\n]*+')[ \t]*+\.[ \t]*+){100}"""
)
_ABOVE_CELL = re.compile(r"\n(?=\[\[cells\]\])")
_MANY_CELLS = 50  # Fewer are quick to parse, and keeping their old tables would only take memory.
_SHORT_TABLE = 300  # Characters. Longer ones are not kept.
_MAX_TOMLKIT_CHARACTERS = 2**20  # tomlkit takes seconds for this many characters.


@lru_cache(maxsize=2)  # A save reads the text that was last loaded, and writes the next one.
def parse_toml(text: str, path: Path) -> dict[str, Any]:
    """Callers share the result, so copy it before changing it."""
    try:
        return _load_by_cell(text) or _load(text)
    except RecursionError:
        raise NotebookError("invalid TOML: it is nested too deeply", path) from None
    except ValueError as error:
        message = str(error)
    if line := merge_conflicts.merge_conflict_line(text):
        raise NotebookError("unresolved merge conflict", path, line)

    import tomlkit  # Slow, but it also takes TOML 1.1, which tomllib does not.

    if len(text) <= _MAX_TOMLKIT_CHARACTERS:
        with suppress(ValueError, RecursionError, tomlkit.exceptions.TOMLKitError):
            return tomlkit.parse(text).unwrap()
    position = re.search(r" \(at (?:line (\d+), column \d+|end of document)\)", message)
    line = int(position[1]) if position and position[1] else text.rstrip().count("\n") + 1
    reason = message[: position.start()] if position else message
    if pasted := _PASTED.search("".join(text.split("\n")[line - 1 : line])):
        reason += f" (this line has a {unicodedata.name(pasted[0]).lower()})"
    raise NotebookError(f"invalid TOML: {reason}", path, line)


def _load(text: str) -> dict[str, Any]:
    if _DEEP_KEY.search(text):
        raise RecursionError
    return tomllib.loads(text, parse_float=_float)


_load_again = lru_cache(maxsize=2 * MAX_CELLS)(_load)


def _load_by_cell(text: str) -> dict[str, Any] | None:
    """Parse each cell's table apart, so that those of an earlier reading need no parsing.

    None unless there are many, below the settings. A cut within a string or an array leaves a part
    that does not parse, so the result is always that of parsing the whole.
    """
    settings, *parts = _ABOVE_CELL.split(text)
    if len(parts) < _MANY_CELLS:
        return None
    with suppress(ValueError):
        data = _load(settings)
        loaded = [(_load_again if len(p) < _SHORT_TABLE else _load)(p) for p in parts]
        if "cells" not in data and all(len(each) == 1 for each in loaded):
            return data | {"cells": [table for each in loaded for table in each["cells"]]}
    return None


def _float(text: str) -> float:
    """With one shared NaN, two readings of a text compare equal."""
    return math.nan if text.endswith("nan") else float(text)


def rewritten_toml(
    text: str, old: dict[str, Any], new: dict[str, Any], path: Path, in_git: bool = False
) -> str:
    """`text`, which holds `old`, changed to hold `new`. Raises `InvalidEdit` if it cannot."""
    from strata.notebook.toml_edit import rewrites  # It imports tomlkit.

    with suppress(ValueError, TypeError):
        for candidate in rewrites(text, old, new, in_git):
            with suppress(NotebookError):
                if parse_toml(candidate, path) == new:
                    return candidate
    raise InvalidEdit("this change cannot be written as TOML", path)
