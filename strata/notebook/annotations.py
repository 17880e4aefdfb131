"""The `# @key value` lines in a cell's leading comment block."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, Literal

from msgspec import Struct

from strata.notebook import annotation_values as values
from strata.notebook.annotation_values import CachePolicy as CachePolicy
from strata.notebook.annotation_values import Sql as Sql
from strata.notebook.errors import InvalidEdit
from strata.notebook.models import MountSpec

Severity = Literal["error", "warn", "info"]


class Diagnostic(Struct, frozen=True):
    severity: Severity
    code: str
    message: str
    line: int | None = None


class Loop(Struct, frozen=True):
    max_iter: int
    carry: str
    until_expr: str | None = None
    start_from_cell: str | None = None
    start_from_iter: int | None = None


class Annotations(Struct, frozen=True):
    """What a cell says about itself. A line that makes no sense is only in `diagnostics`."""

    name: str | None = None
    worker: str | None = None
    timeout: float | None = None
    env: Mapping[str, str] = {}
    mounts: tuple[MountSpec, ...] = ()
    after: tuple[str, ...] = ()
    nocache: bool = False
    cache: CachePolicy | None = None
    variant: tuple[str, str] | None = None  # (group, name)
    per_variant: bool = False
    per_variant_group: str | None = None
    loop: Loop | None = None
    sql: Sql | None = None
    model: str | None = None
    temperature: float | None = None
    max_tokens: int | None = None
    system: str | None = None  # Repeated lines are joined.
    output: Literal["text", "json"] | None = None
    output_schema: Mapping[str, Any] | None = None
    validate_retries: int | None = None
    live: bool = False
    app_hidden: bool = False
    kernel: str | None = None
    tables: tuple[str, ...] = ()
    diagnostics: tuple[Diagnostic, ...] = ()
    lines: Mapping[str, int] = {}  # Where each key is last written.


NO_ANNOTATIONS = Annotations()

_HASH_LINE = re.compile(r"\s*#\s*@(\w+)(?:\s+(.*))?")
_SQL_LINE = re.compile(r"\s*(?:#|--)\s*@(\w+)(?:\s+(.*))?")


def parse_annotations(source: str, language: str = "python") -> Annotations:
    found = list(_annotation_lines(source, language)) if "@" in source else []
    if not found:
        return NO_ANNOTATIONS
    reader = _Reader()
    for line, key, value in found:
        if key in _READERS or language != "markdown":  # There, `# @someone` is a heading.
            reader.read(line, key, value)
    return reader.finish()


def without_annotations(source: str, language: str = "python") -> str:
    """`source` with its annotation lines emptied, so that line numbers stay the same."""
    lines = source.split("\n")
    for line, key, _ in _annotation_lines(source, language):
        if key in _READERS:
            lines[line - 1] = ""
    return "\n".join(lines)


def annotate(
    source: str, language: str, set_: Sequence[tuple[str, str]] = (), unset: Sequence[str] = ()
) -> str:
    """`source` without the keys in `unset`, and with each (key, value) of `set_`.

    A value replaces its key's line. Of `@env` and `@mount` it replaces only the line with the
    same name, and `@after` adds a line. Raises `InvalidEdit` for an unknown key or a bad value.
    """
    lines = source.split("\n")
    unwanted = {key.removeprefix("@") for key in unset}
    for line, key, _ in reversed(list(_annotation_lines(source, language))):
        if key in unwanted:
            del lines[line - 1]
    for key, value in set_:
        key, value = key.removeprefix("@"), value.strip()
        _check(key, value)
        present = list(_annotation_lines("\n".join(lines), language))
        same = [line for line, k, v in present if k == key and _slot(k, v) == _slot(key, value)]
        for line in reversed(same):
            del lines[line - 1]
        position = same[0] - 1 if same else present[-1][0] if present else 0
        lines.insert(position, f"# @{key} {value}".rstrip())
    return "\n".join(lines)


def _check(key: str, value: str) -> None:
    if "\n" in value or "\r" in value or "\0" in value:
        raise InvalidEdit(f"the value of @{key} must be one line of text")
    reader = _Reader()
    reader.read(1, key, value)
    if reader.diagnostics:
        raise InvalidEdit(reader.diagnostics[0].message)


def _slot(key: str, value: str) -> str:
    """What tells apart the lines of a key that repeats."""
    return re.split(r"[=\s]", value)[0] if key in ("env", "mount", "after") else ""


def _annotation_lines(source: str, language: str) -> Iterator[tuple[int, str, str]]:
    """(line number, key, value) for each annotation above the first line of code."""
    pattern, comment = (_SQL_LINE, ("#", "--")) if language == "sql" else (_HASH_LINE, ("#",))
    for number, text in enumerate(source.split("\n"), 1):
        text = text.strip()
        if text and not text.startswith(comment):
            return
        if match := pattern.fullmatch(text):
            yield number, match[1].lower(), match[2] or ""


class _Reader:
    """Gathers the fields of one cell's `Annotations`, a line at a time."""

    def __init__(self) -> None:
        self.fields: dict[str, Any] = {}
        self.loop: dict[str, str] = {}
        self.lines: dict[str, int] = {}
        self.diagnostics: list[Diagnostic] = []

    def read(self, line: int, key: str, value: str) -> None:
        if key not in _READERS:
            self.diagnostics.append(_unknown(key, line))
            return
        self.lines[key] = line
        try:
            _READERS[key](self, value)
        except values.Bad as bad:
            message = f"@{key} takes {bad.expected}" + (f", not {value!r}" if value else "")
            self.diagnostics.append(Diagnostic("warn", bad.code, message, line))

    def extend(self, name: str, *items: object) -> None:
        self.fields[name] = (*self.fields.get(name, ()), *items)

    def finish(self) -> Annotations:
        if "loop" in self.lines or "loop_until" in self.lines:
            self.fields["loop"] = self._finish_loop()
        return Annotations(**self.fields, diagnostics=tuple(self.diagnostics), lines=self.lines)

    def _finish_loop(self) -> Loop | None:
        """A loop's keys may span lines, so they are judged together."""
        line = self.lines.get("loop") or self.lines["loop_until"]
        faults = []
        max_iter = values.whole_number(self.loop.get("max_iter", ""))
        if not max_iter:
            faults.append(("loop_missing_max_iter", "@loop needs max_iter=N, at least 1", line))
        carry = self.loop.get("carry", "")
        if not carry.isidentifier():
            faults.append(("loop_missing_carry", "@loop needs carry=VARIABLE", line))
        start_cell, _, start_iter = self.loop.get("start_from", "").rpartition("@iter=")
        if "start_from" in self.loop and (
            not start_cell or values.whole_number(start_iter) is None
        ):
            faults.append(("loop_start_from_unknown", "start_from takes CELL_ID@iter=K", line))
        until = self.loop.get("until")
        if until is not None and not values.is_expression(until):
            message = "@loop_until takes one Python expression"
            faults.append(("loop_until_syntax_error", message, self.lines["loop_until"]))
        self.diagnostics += [Diagnostic("error", *fault) for fault in faults]
        if faults or not max_iter:
            return None
        return Loop(max_iter, carry, until, start_cell or None, values.whole_number(start_iter))


def _unknown(key: str, line: int) -> Diagnostic:
    """Other tools write `# @title` and the like, so only a near miss is worth a warning."""
    import difflib

    message = f"@{key} is not an annotation"
    if close := difflib.get_close_matches(key, _READERS, n=1, cutoff=0.75):
        return Diagnostic("warn", "annotation_unknown", f"{message}; try @{close[0]}", line)
    return Diagnostic("info", "annotation_unknown", message, line)


def _read_env(reader: _Reader, value: str) -> None:
    name, text = values.variable(value)
    reader.fields.setdefault("env", {})[name] = text


def _read_loop(reader: _Reader, value: str) -> None:
    expected = "max_iter=N carry=VARIABLE [start_from=CELL_ID@iter=K]"
    reader.loop |= values.settings(value, ("max_iter", "carry", "start_from"), expected)


def _read_system(reader: _Reader, value: str) -> None:
    earlier = reader.fields.get("system")
    reader.fields["system"] = value if earlier is None else f"{earlier}\n{value}"


def _sets(name: str, convert: Callable[[str], object]) -> Callable[[_Reader, str], None]:
    return lambda reader, value: reader.fields.update({name: convert(value)})


_READERS: dict[str, Callable[[_Reader, str], None]] = {
    "name": _sets("name", values.nonblank),
    "worker": _sets("worker", values.nonblank),
    "timeout": _sets("timeout", values.timeout),
    "env": _read_env,
    "mount": lambda reader, value: reader.extend("mounts", values.mount(value)),
    "after": lambda reader, value: reader.extend(
        "after", *values.nonblank(value).replace(",", " ").split()
    ),
    "nocache": _sets("nocache", values.switch),
    "cache": _sets("cache", values.cache),
    "variant": _sets("variant", values.variant),
    "per_variant": lambda reader, value: reader.fields.update(
        per_variant=True, per_variant_group=value or None
    ),
    "loop": _read_loop,
    "loop_until": lambda reader, value: reader.loop.update(until=value),
    "sql": _sets("sql", values.sql),
    "model": _sets("model", values.nonblank),
    "temperature": _sets("temperature", values.temperature),
    "max_tokens": _sets("max_tokens", values.positive),
    "system": _read_system,
    "output": _sets("output", values.output),
    "output_schema": _sets("output_schema", values.json_object),
    "validate_retries": _sets("validate_retries", values.positive),
    "live": _sets("live", values.switch),
    "app": _sets("app_hidden", values.is_hidden),
    "kernel": _sets("kernel", values.nonblank),
    "table": lambda reader, value: reader.extend("tables", values.nonblank(value)),
}
