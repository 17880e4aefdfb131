"""What an R cell's source says that it may read and bind. It errs towards too much."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from strata.analysis.results import StaticAnalysis
from strata.languages.program import Program, is_variable
from strata_kernel.common import strings
from strata_kernel.common.records import digest

_TOKEN = re.compile(
    r"""[^\S\n]+ | \#[^\n]*
    | [rR](?P<quote>["'])(?P<dashes>-*)[(\[{](?P<raw>.*?)(?:[)\]}](?P=dashes)(?P=quote)|\Z)
    | (?P<string>"(?:[^"\\]|\\.)*+"?|'(?:[^'\\]|\\.)*+'?)
    | (?P<number>\.?\d[\w.]*)
    | (?P<name>(?:[^\W\d]|\.)[\w.]*|`[^`]*`)
    | (?P<mark><<-|->>|<-|->|:::?|:=|[=!<>]=|%[^%\n]*%|.)""",
    re.VERBOSE | re.DOTALL,
)
_LEFTWARD, _RIGHTWARD = ("<-", "<<-", ":=", "%<>%"), ("->", "->>")
_NO_READ_AFTER, _NO_READ_BEFORE = ("$", "@", "::", ":::", "->"), ("<-", "=", "::", ":::")
_OPENING, _CLOSING = ("(", "[", "{"), (")", "]", "}")
_CONTROL = frozenset({"if", "else", "for", "while", "repeat", "function", "\\"})
_LAZY = frozenset({"function", "\\", "~", "quote", "expression", "aes"})  # Code that runs later.
_BIND_THEIR_ARGUMENTS = frozenset(
    {"rm", "remove", "data", "set", "setDT", "setDF", "setnames", "setorder", "setkey", "setattr"}
)
_BIND_ANYTHING = frozenset({"assign", "load", "source", "sys.source", "list2env", "eval", "ls"})
_READ_ANYTHING = _BIND_ANYTHING | {"get", "get0", "mget", "exists", "globalenv", ".GlobalEnv"}
_VOLATILE = {
    **dict.fromkeys(("Sys.Date", "Sys.time", "today", "now"), "it asked for today's date"),
    **dict.fromkeys(("dbConnect", "dbGetQuery", "dbReadTable"), "it used a database or a service"),
    **dict.fromkeys(
        ("download.file", "install.packages", "GET", "POST", "req_perform", "curl", "read_html"),
        "it used the network",
    ),
}
_URL = re.compile(r"(?:https?|ftps?|s3|gs)://")


class _Token(NamedTuple):
    kind: str
    text: str


_EDGE = _Token("edge", "")


def prepare(code: str) -> Program:
    reads: set[str] = set()
    binds: set[str] = set()
    sure: dict[str, None] = {}
    called: set[str] = set()
    needs: set[str] = set()
    texts: list[str] = []
    traits: set[str] = set()
    statements = list(_statements(code))
    for tokens in statements:
        names, calls = set(_read_in(tokens)), set(_called_in(tokens))
        said = [token.text for token in tokens if token.kind == "string"]
        if _LAZY.intersection(token.text for token in tokens if token.kind != "string"):
            needs |= names
            traits |= {"volatile"} if _why_volatile(calls, said) else set()
            traits |= {"dynamic"} if calls & _READ_ANYTHING else set()
        target = _surely_bound(tokens)
        bound = set(_bound_in(tokens, calls))
        # R must have the present value of what it may leave as it is.
        reads |= (names | (bound - {target})) - sure.keys()
        binds |= bound
        called |= calls | (names & {".GlobalEnv"})
        texts += said
        if target:
            sure[target] = None
    variables = sorted(filter(is_variable, reads))
    facts = StaticAnalysis(
        reads=dict.fromkeys(variables, 0),
        mentions=frozenset(variables),  # Most are R's own, or columns.
        binds=frozenset(filter(is_variable, binds)),
        sure=tuple(filter(is_variable, sure)),
        reads_anything=bool(called & _READ_ANYTHING),
        binds_anything=bool(called & _BIND_ANYTHING),
        paths=tuple(dict.fromkeys(path for text in texts for path in strings.paths_in(text))),
        writes_files=any(re.search(r"write|save|png|pdf|svg|sink", name) for name in called),
        volatile=_why_volatile(called, texts),
    )
    later = {"needs": sorted(filter(is_variable, needs)), "traits": sorted(traits)}
    return Program(code, digest(code), facts, arguments={"later": later})


def _why_volatile(called: set[str], texts: Sequence[str]) -> str:
    if any(map(_URL.match, texts)):
        return "it used the network"
    return next(filter(None, map(_VOLATILE.get, sorted(called))), "")


def _tokens(code: str) -> Iterator[_Token]:
    for match in _TOKEN.finditer(code):
        if match["quote"]:
            yield _Token("string", match["raw"])
        elif kind := match.lastgroup:
            is_quoted = kind == "string" or match[0][0] == "`"
            yield _Token(kind, match[0][1:-1] if is_quoted else match[0])


def _statements(code: str) -> Iterator[list[_Token]]:
    """Those at the top level. In doubt, two are taken for one."""
    tokens: list[_Token] = []
    depth, has_control = 0, False
    for token in _tokens(code):
        mark = token.text if token.kind == "mark" else ""
        depth += (mark in _OPENING) - (mark in _CLOSING)
        if mark not in ("\n", ";"):
            tokens.append(token)
            has_control |= depth == 0 and token.kind != "string" and token.text in _CONTROL
        elif depth > 0:
            tokens.append(_EDGE)
        elif tokens and (mark == ";" or _is_complete(tokens[-1], has_control)):
            yield tokens
            tokens, has_control = [], False
    if tokens:
        yield tokens


def _is_complete(last: _Token, has_control: bool) -> bool:
    if last.kind == "mark":
        return last.text in _CLOSING and not (has_control and last.text == ")")
    return last.kind != "name" or last.text not in _CONTROL


def _neighbours(tokens: list[_Token]) -> Iterator[tuple[str, _Token, str]]:
    marks = [token.text if token.kind == "mark" else "" for token in (_EDGE, *tokens, _EDGE)]
    return zip(marks[:-2], tokens, marks[2:], strict=True)


def _read_in(tokens: list[_Token]) -> Iterator[str]:
    for before, token, after in _neighbours(tokens):
        if token.kind == "string":
            yield from (token.text, *strings.variables_in(token.text))
            yield from strings.expanded_in(token.text)  # For glue.
        elif token.kind == "name" and before not in _NO_READ_AFTER and after not in _NO_READ_BEFORE:
            yield token.text


def _called_in(tokens: list[_Token]) -> Iterator[str]:
    return (t.text for _, t, after in _neighbours(tokens) if t.kind == "name" and after == "(")


def _surely_bound(tokens: list[_Token]) -> str | None:
    match tokens:
        case [("name", name), ("mark", "<-" | "="), *_]:
            return name
    return None


def _bound_in(tokens: list[_Token], calls: set[str]) -> Iterator[str]:
    """Every variable to the left of an assignment: `names(x)[i] <- y` gives both x and i."""
    left: list[str] = []
    brackets: list[str] = []
    takes_all, is_counter, previous = bool(calls & _BIND_THEIR_ARGUMENTS), False, ""
    for before, token, after in _neighbours(tokens):
        mark = token.text if token.kind == "mark" else ""
        if mark in _OPENING:
            brackets.append("header" if mark == "(" and previous in _CONTROL else mark)
        closed = brackets.pop() if mark in _CLOSING and brackets else ""
        previous = token.text
        if closed == "header" or mark == "{" or (token is _EDGE and brackets[-1:] == ["{"]):
            left = []
        elif mark in _LEFTWARD or (mark == "=" and brackets[-1:] in ([], ["{"])):
            yield from left
            left = []
        elif token.kind in ("name", "string") and after != "(" and before not in ("$", "@"):
            left.append(token.text)
            if takes_all or is_counter or before in _RIGHTWARD:
                yield token.text
        is_counter = token == ("name", "for") or (is_counter and mark == "(")
