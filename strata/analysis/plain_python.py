"""A cell as plain Python, line for line, for tools that know nothing of IPython.

IPython's own translation turns a magic into a string, which hides its names and loses their
columns. Here each name is copied into a line of Python, with a note of where it came from.
"""

from __future__ import annotations

import re
from bisect import bisect_right
from collections.abc import Iterable, Iterator, Sequence
from functools import lru_cache
from itertools import accumulate
from typing import NamedTuple

from strata.analysis.magics import Magic
from strata.analysis.syntax import parse_python
from strata_kernel.common.strings import IDENTIFIER
from strata_kernel.rules import magics as rules

Span = tuple[int, int]
"""A start and an end, in code points."""

_UNKNOWN = "__strata__"  # Never defined, so a tool assumes nothing of what calling it gives.
_MAGIC = re.compile(
    r"(?P<indent>[ \t]*)(?:(?P<targets>[\w.,\[\]() *]+?)[ \t]*=[ \t]*)?"
    r"(?:!|%(?P<name>[^\W\d]\w*))(?!=)(?P<rest>(?:\\\n|.)*)"
)
_HELP = re.compile(
    r"(?P<indent>[ \t]*)(?:\?\??(?P<before>.*)|(?P<after>[\w.*%\[\]]+)\?\??[ \t]*$)", re.M
)
_CELL_MAGIC = re.compile(r"(?:[ \t]*(?:#.*)?\n)*+[ \t]*%%(?P<name>\w*)(?P<rest>.*)")
_AUTOMAGIC = re.compile(r"\s*(?P<name>\w+)(?P<rest>[ \t].*)\s*")
_TOKEN = re.compile(
    r"""'''(?:\\.|[^\\])*?'''|\"\"\"(?:\\.|[^\\])*?\"\"\"|'(?:\\.|[^\\'\n])*'|"(?:\\.|[^\\"\n])*\""""
    r"|#[^\n]*|\\\n|[][(){}\n]",
    re.DOTALL,
)
_EXPANSION = re.compile(r"\$\$|\{\{|\$([^\W\d]\w*)|\{([^{}\n]+?)(?:![rsa])?(?::[^][{}\n]*)?\}")
_LOOP = re.compile(r"^[ \t]*#[ \t]*@loop(?:_until[ \t]+(.+)|[ \t].*?\bcarry=(\w+))", re.MULTILINE)


class Piece(NamedTuple):
    """A stretch of a line that was copied from the source."""

    column: int
    start: int
    length: int


class Line(NamedTuple):
    """One line of Python. Unless `is_code`, it only stands for the names in something else."""

    text: str
    pieces: Sequence[Piece] = ()
    is_code: bool = False


class PlainPython:
    """Python that stands for a source, and the way between positions in the two."""

    def __init__(self, source: str) -> None:
        self.source = source
        texts = source.split("\n")
        self._starts = [0, *accumulate(len(text) + 1 for text in texts[:-1])]
        self.lines = [
            Line(text, [Piece(0, start, len(text))], is_code=True)
            for text, start in zip(texts, self._starts, strict=True)
        ]
        self.is_readable = True  # False if it stands for a source that does not parse.

    @property
    def text(self) -> str:
        return "\n".join(line.text for line in self.lines)

    def position(self, offset: int) -> tuple[int, int] | None:
        """The line and column of an offset in the source, if that text was copied."""
        row = self._row(offset)
        for column, start, length in self.lines[row].pieces:
            if start <= offset <= start + length:
                return row, column + offset - start
        return None

    def offset(self, row: int, column: int) -> int | None:
        for piece in self.lines[row].pieces if row < len(self.lines) else ():
            if piece.column <= column <= piece.column + piece.length:
                return piece.start + column - piece.column
        return None

    def put(self, offset: int, parts: Iterable[str | Span], is_code: bool = False) -> None:
        """Replace the line at `offset` with new text and spans of that line."""
        text, pieces = "", []
        for part in parts:
            if not isinstance(part, str):
                pieces.append(Piece(len(text), part[0], part[1] - part[0]))
            text += part if isinstance(part, str) else self.source[part[0] : part[1]]
        self.lines[self._row(offset)] = Line(text, pieces, is_code)

    def keep_names(
        self, span: Span, reads: Iterable[Span], binds: Sequence[Span] = (), indent: str = ""
    ) -> None:
        """Replace the lines of `span` with statements that only read and bind these spans."""
        by_row: dict[int, list[str | Span]] = {}
        for read in reads:
            by_row.setdefault(self._row(read[0]), []).extend(["(", read, "), "])
        for row in range(self._row(span[0]), self._row(span[1]) + 1):
            targets: list[str | Span] = []
            for bound in binds:
                targets += [bound, " = "] if self._row(bound[0]) == row else []
            parts = [indent, *targets, f"{_UNKNOWN}(", *by_row.get(row, ()), ")"]
            self.put(self._starts[row], parts if indent or targets or row in by_row else ["#"])

    def bind(self, names: Iterable[str]) -> None:
        """Add lines that give these names values of which nothing is known."""
        self.lines += [Line(f"{name} = {_UNKNOWN}()") for name in sorted(names) if parses(name)]

    def _row(self, offset: int) -> int:
        return max(bisect_right(self._starts, offset) - 1, 0)


def parses(code: str) -> bool:
    try:
        parse_python(code)
    except SyntaxError:
        return False
    return True


def is_expression(code: str) -> bool:
    return "#" not in code and parses(f"({code}), 0") and parses(f"[{code}]")


def only_names(source: str, reads: Iterable[Span] = (), binds: Sequence[Span] = ()) -> PlainPython:
    """For a cell in another language, which reads and binds variables at these spans."""
    plain = PlainPython(source)
    plain.keep_names((0, len(source)), reads, binds)
    return plain


@lru_cache(maxsize=2048)
def from_ipython(source: str) -> PlainPython:
    """The result is shared, so do not change it."""
    plain = PlainPython(source)
    if not parses(source):
        _translate_magics(plain)
        if not parses(plain.text):  # Left in, an open bracket would swallow the cells below.
            plain = only_names(source)
            plain.is_readable = False
    annotations = re.match(r"(?:[ \t]*(?:#.*)?\n)*", source)
    for loop in _LOOP.finditer(source, 0, annotations.end() if annotations else 0):
        if is_expression(loop[loop.lastindex or 0]):
            plain.keep_names(loop.span(), [loop.span(loop.lastindex or 0)])
    return plain


def _translate_magics(plain: PlainPython) -> None:
    source, at = plain.source, 0
    if (bare := _AUTOMAGIC.fullmatch(source)) and bare["name"] in rules.KNOWN:
        return _translate(plain, bare)
    if first := _CELL_MAGIC.match(source):
        if first["name"] not in rules.RUN_CODE:
            plain.keep_names((first.end(), len(source)), ())
            return _translate(plain, first, body=source[first.end() :])
        _translate(plain, first)
        at = first.end() + 1
    while at < len(source):
        if magic := _MAGIC.match(source, at):
            _translate(plain, magic)
            at = magic.end() + 1
        elif asked := _HELP.match(source, at):
            subject = asked.span("before" if asked["after"] is None else "after")
            reads = [subject] if is_expression(source[slice(*subject)]) else []
            plain.keep_names(asked.span(), reads, indent=asked["indent"])
            at = asked.end() + 1
        else:
            at = _next_statement(source, at)
    return None


def _translate(plain: PlainPython, found: re.Match[str], body: str = "") -> None:
    groups, (start, end) = found.groupdict(), found.span("rest")
    magic, indent = Magic(found["name"] or "system", found["rest"], body), groups.get("indent", "")
    targets = [found.span("targets")] if groups.get("targets") else []
    code = "" if magic.name == "capture" else next(iter(magic.code), "")
    is_statement = code.strip() and "\n" not in code and parses(code)
    if is_statement and not targets:
        return plain.put(start, [indent, (end - len(code), end)], is_code=True)
    words = list(IDENTIFIER.finditer(plain.source, start, end))
    if is_statement and is_expression(code):
        reads = [(end - len(code), end)]
    elif magic.name in rules.INSPECT:
        reads = [word.span() for word in words[:1] if is_expression(word[0])]
    else:
        reads = list(_expansions(plain.source, start, end))
    targets += [word.span() for word in words if word[0] in magic.binds and parses(word[0])]
    return plain.keep_names((start, end), reads, targets, indent)


def _expansions(source: str, start: int, end: int) -> Iterator[Span]:
    """Each `$name` and `{expression}`. IPython leaves a `$name` in single quotes to the shell."""
    for found in _EXPANSION.finditer(source, start, end):
        is_quoted = found[1] and source.count("'", found.end(), end) % 2
        if found.lastindex and not is_quoted and is_expression(found[found.lastindex]):
            yield found.span(found.lastindex)


def _next_statement(source: str, at: int) -> int:
    """Where the next line starts that is not within a string or brackets."""
    depth = 0
    for token in _TOKEN.finditer(source, at):
        depth += (token[0] in "([{") - (token[0] in ")]}")
        if token[0] == "\n" and depth <= 0:
            return token.end()
    return len(source)
