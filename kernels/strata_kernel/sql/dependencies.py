"""What a query's result rests on, and whether that is enough to prove it unchanged later."""

from __future__ import annotations

import os
import re
from collections.abc import Collection, Iterable, Mapping

from strata_kernel.common import disk
from strata_kernel.common.sql import words_in
from strata_kernel.tracing.files import IOActivity

_MOST_HASHED = 200
_CALL = re.compile(r"(\w+)\"?\s*\(")
_CLOCK_WORDS = re.compile(
    r"\b(?:current_(?:date|time|timestamp)|localtime|localtimestamp)\b|'(?:now|today)'",
    re.IGNORECASE,
)


class QueryDependencies:
    """Adds to the trace of the running cell, whose own use of files is not being watched."""

    def __init__(
        self, activity: IOActivity | None, files: disk.Fingerprinter, wanted: bool
    ) -> None:
        self._activity, self._disk = activity or IOActivity(), files
        self.wanted = wanted
        if not wanted:
            self.doubt("it asks a database")

    def doubt(self, why: str) -> None:
        self._activity.volatile = why

    def variable(self, name: str) -> None:
        self._activity.variables.add(name)

    def files(self, paths: Collection[str]) -> None:
        """Call before reading them, so that a change meanwhile leaves the cell stale."""
        for path in paths:
            self._note("" if len(paths) <= _MOST_HASHED else disk.STAT, path)

    def pattern(self, pattern: str) -> None:
        self._note(disk.GLOB, pattern)

    def code(self, text: str, unsteady: Collection[str]) -> None:
        """`unsteady` names the functions whose answers differ from run to run."""
        if _CLOCK_WORDS.search(text) or any(c.lower() in unsteady for c in _CALL.findall(text)):
            self.doubt("it asks for the time or for random numbers")

    def _note(self, prefix: str, path: str) -> None:
        if self.wanted:
            view = prefix + self._disk.relative(os.path.abspath(path))
            self._activity.read.setdefault(view, self._disk.fingerprint(view))


def with_definitions(text: str, definitions: Iterable[tuple[str, str]]) -> str:
    """A query, and the views and macros that it could reach. `definitions` are (name, SQL)."""
    left, reached = list(definitions), [text]
    for sql in reached:
        words, lowered = words_in(sql), sql.lower()
        named = [each for each in left if _is_named(each[0].lower(), words, lowered)]
        left = [each for each in left if each not in named]
        reached += [body for _, body in named]
    return "\n".join(reached)


def texts_among(parameters: Iterable[object] | Mapping[str, object]) -> list[str]:
    values = parameters.values() if isinstance(parameters, Mapping) else parameters
    items = (item for value in values for item in (value if isinstance(value, list) else [value]))
    return [item for item in items if isinstance(item, str)]


def _is_named(name: str, words: Collection[str], text: str) -> bool:
    return name in words if name.isidentifier() else all(part in text for part in name.split('"'))
