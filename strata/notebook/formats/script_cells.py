"""One cell of a `# %%` script, from its lines and back to them, in jupytext's spelling."""

from __future__ import annotations

import ast
import json
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from difflib import SequenceMatcher
from typing import Any, NamedTuple

from strata.notebook.decoding import lines_of
from strata.notebook.formats.document import OURS, Data, DocumentCell, Kind, table_at, with_settings
from strata.notebook.formats.script_magics import MARKER, comment_magics, uncomment_magics

_KIND = re.compile(r"\[(markdown|md|raw)\]", re.IGNORECASE)
_KEY = re.compile(r"\s*([\w.@/-]+)(\s*=\s*)?")
_FIRST_OPTION = re.compile(r"(?:^|(?<=\s))[\w.@/-]+\s*=|\{")
_QUOTED = re.compile(r"\s*([rR]?)(\"{3}|'{3})\n?(.*?)\n?\2\s*", re.DOTALL)
# Cell magics whose body is not Python, which jupytext writes as `language="..."`.
_OTHER_LANGUAGE = re.compile(
    r"%%(R|bash|sh|python[23]?|pypy|javascript|js|perl|html|latex|markdown|ruby|script|svg|sql"
    r"|cython|matlab|octave|julia|scala|spark)(?: (\S.*))?"
)
_VERBATIM = "#| "  # Begins each line of a source that no other spelling would give back.


class Dialect(NamedTuple):
    """What the cells of one script have in common."""

    is_python: bool = True
    by_jupytext: bool = False
    newline: str = "\n"


class Marker(NamedTuple):
    """What the line that begins a cell says."""

    kind: Kind
    options: Data

    @classmethod
    def read(cls, line: str) -> Marker | None:
        if not (match := MARKER.fullmatch(line)):
            return None
        title, options = _split_options(match[1] or "")
        kind: Kind = "code"
        if named := _KIND.search(title):
            kind = "raw" if named[1].lower() == "raw" else "markdown"
            title = title.replace(named[0], "")
        elif not _is_active(options, "ipynb"):
            kind = "raw"
        depth = len(title) - len(title.lstrip("%"))
        described = {"cell_depth": depth, "title": title[depth:].strip()}
        return cls(kind, {key: value for key, value in described.items() if value} | options)

    @property
    def is_commented(self) -> bool:
        """Whether the lines below are comments, because they are not the script's own code."""
        if self.kind != "code":
            return self.kind == "markdown" or not _is_active(self.options, "py", default=False)
        is_foreign = "language" in self.options or "language" in table_at(self.options, OURS)
        return is_foreign or not _is_active(self.options, "py")

    def line(self) -> str:
        options = dict(self.options)
        words = ["# %%"]
        if isinstance(depth := options.get("cell_depth"), int) and 0 < depth < 10:
            words[0] += "%" * options.pop("cell_depth")
        if re.fullmatch(r"[^\s%][^={\[\r\n]*(?<!\s)", str(title := options.get("title", ""))):
            words += [options.pop("title")] if isinstance(title, str) else []
        if self.kind != "code" and (self.kind == "markdown" or _is_active(options, "ipynb")):
            words.append(f"[{self.kind}]")
        if all(re.fullmatch(r"[\w.@/-]+", key) for key in options):
            words += (f"{key}={_dump(value)}" for key, value in options.items())
        else:
            words.append(_dump(options))
        return " ".join(words)


def _dump(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False, default=str)


def _is_active(options: Data, extension: str, default: bool = True) -> bool:
    """Whether jupytext takes a cell for code in a file of this kind."""
    if table_at(options, "run_control").get("frozen") is True:
        return extension == "ipynb"
    tags = options.get("tags")
    for tag in tags if isinstance(tags, list) else ():
        if str(tag).startswith("active-"):
            return extension in tag.split("-")
    if "active" not in options:
        return default
    return extension in re.split("[.,]", str(options["active"]))


def _split_options(text: str) -> tuple[str, Data]:
    """A marker's title, and its `key=value` pairs or JSON. What is neither is all title."""
    if first := _FIRST_OPTION.search(text):
        with suppress(ValueError, RecursionError):
            rest = text[first.start() :].rstrip()
            options = json.loads(rest) if first[0] == "{" else dict(_pairs(rest))
            return text[: first.start()].rstrip(), options
    return text.rstrip(), {}


def _pairs(text: str) -> Iterator[tuple[str, Any]]:
    at = 0
    while at < len(text):
        if not (key := _KEY.match(text, at)):
            raise ValueError(text)
        value, at = _value(text, key.end()) if key[2] else (None, key.end())
        yield key[1], value


def _value(text: str, at: int) -> tuple[Any, int]:
    """JSON, or a Python literal such as `['a']`, and where it ends."""
    with suppress(ValueError):
        return json.JSONDecoder().raw_decode(text, at)
    for end in re.compile(r"\s+[\w.@/-]+\s*=|$").finditer(text, at):
        with suppress(ValueError, SyntaxError, TypeError, MemoryError):
            return json.loads(json.dumps(ast.literal_eval(text[at : end.start()]))), end.start()
    raise ValueError(text)


class CellLines(NamedTuple):
    """The lines of one cell, with their line ends."""

    marker: str  # Empty for code above the script's first marker.
    body: Sequence[str]
    gap: Sequence[str]  # The blank lines below it.

    @classmethod
    def of(cls, lines: Sequence[str]) -> CellLines:
        start = 1 if lines and MARKER.fullmatch(lines[0].rstrip("\r\n")) else 0
        end = len(lines)
        while end > start and not lines[end - 1].strip("\r\n"):
            end -= 1
        return cls("".join(lines[:start]), lines[start:end], lines[end:])

    @property
    def text(self) -> str:
        return "".join((self.marker, *self.body, *self.gap))

    def read_marker(self) -> Marker:
        return Marker.read(self.marker.rstrip("\r\n")) or Marker("code", {})


def read_cell(lines: CellLines, dialect: Dialect) -> DocumentCell:
    marker = lines.read_marker()
    source = "\n".join(_source_lines(marker, lines.body, dialect))
    metadata, settings = dict(marker.options), dict(table_at(marker.options, OURS))
    if not settings.pop("verbatim", False) and marker.is_commented:
        if dialect.is_python and (quoted := _quoted(lines.body)):
            source = quoted[3]
        if marker.kind == "code" and "language" in metadata:
            first = f"%%{metadata.pop('language')} {metadata.pop('magic_args', '')}".rstrip()
            source = f"{first}\n{source}"
    is_own = isinstance(metadata.get("id"), str) and "id" not in settings
    cell_id = metadata.pop("id") if is_own else None
    metadata = with_settings(metadata, settings)
    return DocumentCell(
        marker.kind, source.rstrip("\n"), metadata, cell_id, text=lines.text.encode()
    )


def _source_lines(marker: Marker, body: Sequence[str], dialect: Dialect) -> list[str]:
    """One for each line of `body`."""
    lines = [line.rstrip("\r\n") for line in body]
    if table_at(marker.options, OURS).get("verbatim"):
        return [re.sub(r"^#\| ?", "", line) for line in lines]
    if marker.is_commented:
        return [re.sub("^# ?", "", line) for line in lines]
    return uncomment_magics(lines, dialect.by_jupytext) if dialect.is_python else lines


def _quoted(body: Sequence[str]) -> re.Match[str] | None:
    """Prose may be one string instead of comments."""
    return _QUOTED.fullmatch("\n".join(line.rstrip("\r\n") for line in body))


def spellings(cell: DocumentCell, dialect: Dialect) -> Iterator[CellLines]:
    """Ways to write a cell, the least changed first. The caller takes the first that reads back."""
    old = CellLines.of(lines_of(cell.text.decode(errors="replace")))
    old_marker, newline = old.read_marker(), dialect.newline
    source = cell.source.rstrip("\n")
    lines = source.split("\n") if source else []
    options = ({"id": cell.id} if cell.id else {}) | cell.metadata

    def spelled(marker: Marker, body: Sequence[str]) -> Iterator[CellLines]:
        if marker == old_marker and cell.text:
            yield CellLines(old.marker, body, old.gap)
        yield CellLines(marker.line() + newline, body, old.gap)

    marker, rest = Marker(cell.kind, options), lines
    if not marker.is_commented and lines and (magic := _foreign_magic(lines[0], old_marker)):
        marker, rest = Marker(cell.kind, options | magic), lines[1:]
    if marker.is_commented:
        if quoted := _quoted(old.body):
            prefix = quoted[1] or ("r" if "\\" in source else "")
            if quoted[2] not in source:
                yield from spelled(
                    marker, [x + newline for x in (prefix + quoted[2], *rest, quoted[2])]
                )
        body = [f"# {line}" if line else "#" for line in rest]
    else:
        body = comment_magics(rest, dialect.by_jupytext) if dialect.is_python else rest
    body = [line + newline for line in body]
    if marker.is_commented == old_marker.is_commented:
        was = _source_lines(old_marker, old.body, dialect)
        yield from spelled(marker, _with_old_lines(body, rest, old.body, was))
    yield from spelled(marker, body)
    verbatim = Marker(cell.kind, with_settings(options, cell.settings | {"verbatim": True}))
    yield from spelled(verbatim, [(_VERBATIM + x if x else "#|") + newline for x in lines])


def _foreign_magic(line: str, old: Marker) -> Data:
    """The options that stand for a first line such as `%%bash -e`."""
    known = re.escape(str(old.options.get("language", "bash")))
    found = _OTHER_LANGUAGE.fullmatch(line) or re.fullmatch(rf"%%({known})(?: (\S.*))?", line)
    if not found:
        return {}
    return ({"magic_args": found[2]} if found[2] else {}) | {"language": found[1]}


def _with_old_lines(
    body: Sequence[str], source: Sequence[str], old_body: Sequence[str], old_source: Sequence[str]
) -> list[str]:
    """`body`, with each line whose source is unchanged spelled and ended as it was."""
    lines = list(body)
    for old, new, size in SequenceMatcher(None, old_source, source).get_matching_blocks():
        lines[new : new + size] = old_body[old : old + size]
    return lines
