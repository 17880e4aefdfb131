"""What a piece of text may refer to: variables, files, the network or the date."""

from __future__ import annotations

import re

from strata_kernel.rules import text as rules

_LONGEST = 100_000
_LONGEST_PATH = 400

IDENTIFIER = re.compile(r"[^\W\d]\w*")
_EXPANSION = re.compile(r"\$([^\W\d]\w*)|\{([^{}]*)\}")
_QUOTED = re.compile(r"'([^'\n]+)'|\"([^\"\n]+)\"")


def variables_in(text: str) -> set[str]:
    """The names that a library may look up when it is given this query or formula."""
    if len(text) > _LONGEST:
        return set()
    is_formula = "~" in text and rules.FORMULA.match(text)
    if is_formula or rules.IMPORTS_FROM_NOTEBOOK.search(text) or rules.SQL.search(text):
        return set(IDENTIFIER.findall(text))
    return set(rules.AT_VARIABLE.findall(text)) if "@" in text else set()


def expanded_in(line: str) -> set[str]:
    """The names behind `$name` and `{expression}` in a shell or magic line."""
    found = _EXPANSION.findall(line)
    return {name for pair in found for name in IDENTIFIER.findall(" ".join(pair))}


def paths_in(text: str) -> list[str]:
    """The text itself if it could be a path, or the paths quoted in a query."""
    if len(text) > _LONGEST:
        return []
    quoted = ["".join(pair) for pair in _QUOTED.findall(text)] if rules.SQL.search(text) else []
    return [
        rules.FILE_URL.sub("", path)
        for path in (quoted or [text])
        if 0 < len(path) <= _LONGEST_PATH
        and path.isprintable()
        and ("://" not in path or rules.FILE_URL.match(path))
    ]


def looks_like_a_file(path: str) -> bool:
    """A bare word may name a file or folder too, but only the disk can tell."""
    return rules.FILE_LIKE.search(path) is not None


def is_volatile(text: str) -> bool:
    """Whether native code, given this text, would use the network or read the date."""
    return len(text) <= _LONGEST and bool(rules.REMOTE_URL.search(text) or rules.TODAY.search(text))
