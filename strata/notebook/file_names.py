"""Readable names for the files of a folder notebook's cells."""

from __future__ import annotations

import re
import unicodedata
from collections.abc import Container
from itertools import chain, count

from strata.notebook.annotations import parse_annotations

_LONGEST_LABEL = 40
_CHOSEN_ID = re.compile(r"(?=.*[g-z])[a-z]+([_-][a-z]+)*\d?")  # Words, not hexadecimal digits.
_HEADING = re.compile(r"(?m)^#+ +([^@\s].*)")  # In Markdown. In code, a comment.
_DEFINITION = re.compile(r"(?m)^(?:(?:async )?def |class )(\w+)|^(\w+) *(?:=(?!=)|<-)")
_IMPORT = re.compile(r"(?m)^(?:import |from \S+ import |library\()")


def named_stem(cell_id: str, source: str, language: str) -> str:
    """The id, with the cell's `@name` if it has one. The id keeps two branches' files apart."""
    label = _label(parse_annotations(source, language).name or "")
    return f"{cell_id}_{label}" if label else cell_id


def imported_stem(cell_id: str, source: str, language: str, taken: Container[str]) -> str:
    """The id if someone chose it, and else words from the source. It is in lower case."""
    is_own = not is_random_id(cell_id) or not source.strip()
    stem = cell_id.lower() if is_own else _descriptive_stem(source, language)
    numbered = (f"{stem}_{number}" for number in count(2))
    return next(each for each in chain([stem], numbered) if each not in taken)


def is_generated(stem: str, cell_id: str, source: str, language: str) -> bool:
    """Whether Strata gave a file this name, as far as can be told."""
    described = re.escape(_descriptive_stem(source, language))
    return re.fullmatch(rf"{re.escape(cell_id)}(_\w+)?|{described}(_\d+)?", stem) is not None


def is_random_id(cell_id: str) -> bool:
    return not _CHOSEN_ID.fullmatch(cell_id)


def _descriptive_stem(source: str, language: str) -> str:
    """A cell's `@name`, its title, what it first defines, or else its first words."""
    heading = (_HEADING.search if language == "markdown" else _HEADING.match)(source.lstrip())
    definition = _DEFINITION.search(source) if language != "markdown" else None
    candidates = (
        parse_annotations(source, language).name,
        heading and heading[1],
        definition and (definition[1] or definition[2]),
        _IMPORT.search(source) and "imports",
        source.lstrip().partition("\n")[0],
    )
    return next(filter(None, (_label(each) for each in candidates if each)), "cell")


def _label(text: str) -> str:
    """Lower-case words joined by underscores, without accents, which disks spell in two ways."""
    plain = re.sub("[\u0300-\u036f]", "", unicodedata.normalize("NFKD", text[:200].lower()))
    words = re.findall(r"[^\W_]+", unicodedata.normalize("NFC", plain))
    label = "_".join(words)
    return label if len(label) <= _LONGEST_LABEL else label[:_LONGEST_LABEL].rsplit("_", 1)[0]
