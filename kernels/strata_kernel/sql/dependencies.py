"""What a query's result depends on, and whether that can prove it unchanged later."""

from __future__ import annotations

import os
import re
from collections.abc import Collection, Iterable, Mapping

from strata_kernel.common import disk
from strata_kernel.common.sql import words_in
from strata_kernel.rules import text as rules
from strata_kernel.tracing.files import IOActivity

_MOST_HASHED = 200
_CALL = re.compile(r"(\w+)\"?\s*\(")


class QueryDependencies:
    """A recorder of a query's dependencies, in the trace of a cell whose I/O is not observed.

    Unless `enabled`, no file is fingerprinted and the result counts as volatile.
    """

    def __init__(
        self, activity: IOActivity | None, files: disk.Fingerprinter, enabled: bool
    ) -> None:
        self._activity, self._disk = activity or IOActivity(), files
        self.enabled = enabled
        if not enabled:
            self.mark_volatile("it asks a database")

    def mark_volatile(self, why: str) -> None:
        self._activity.volatile = why

    def add_variable(self, name: str) -> None:
        self._activity.variables.add(name)

    def add_files(self, paths: Collection[str]) -> None:
        """Call before reading them, so that a change meanwhile leaves the cell stale."""
        for path in paths:
            self._record("content" if len(paths) <= _MOST_HASHED else "stat", path)

    def add_glob(self, pattern: str) -> None:
        self._record("glob", pattern)

    def check_sql(self, text: str, volatile_functions: Collection[str]) -> None:
        """Mark the result volatile if the SQL reads the clock or calls one of these functions."""
        if rules.SQL_CLOCK.search(text) or any(
            c.lower() in volatile_functions for c in _CALL.findall(text)
        ):
            self.mark_volatile("it asks for the time or for random numbers")

    def _record(self, aspect: disk.Aspect, path: str) -> None:
        if self.enabled:
            view = disk.PathView(self._disk.relative(os.path.abspath(path)), aspect)
            self._activity.reads.setdefault(view, self._disk.fingerprint(view))


def with_definitions(text: str, definitions: Iterable[tuple[str, str]]) -> str:
    """A query, and the views and macros that it could reach. `definitions` are (name, SQL)."""
    left, reached = list(definitions), [text]
    for sql in reached:
        words, lowered = words_in(sql), sql.lower()
        named = [each for each in left if _is_named(each[0].lower(), words, lowered)]
        left = [each for each in left if each not in named]
        reached += [body for _, body in named]
    return "\n".join(reached)


def string_parameters(parameters: Iterable[object] | Mapping[str, object]) -> list[str]:
    values = parameters.values() if isinstance(parameters, Mapping) else parameters
    items = (item for value in values for item in (value if isinstance(value, list) else [value]))
    return [item for item in items if isinstance(item, str)]


def _is_named(name: str, words: Collection[str], text: str) -> bool:
    return name in words if name.isidentifier() else all(part in text for part in name.split('"'))
