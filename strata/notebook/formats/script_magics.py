"""IPython's own syntax in a script, where it is commented out to keep the file valid Python.

jupytext's rules also take `# rm old rows` and `# why?` for commands. That is right in a file that
it wrote, since it doubles the `#` of such comments, and harmful in one that a person wrote. So all
its rules hold in a script with its header, and in any other only those for `%` and `!`.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable, Iterator

MARKER = re.compile(
    r"\s*#\s*(?:%%(%*(?:\s.*|\[(?:markdown|md|raw)\].*)?)|(?:In\[[\d ]*\]:?|<codecell>)\s*)"
)
"""A line that begins a cell. The group has its options."""

_COMMENTS = r"(?:# ?)*+"
_ASSIGNMENT = r"[A-Za-z_][\w$]*+\s*+=\s*+"
_ALIASES = "cat|cd|cp|mv|rm|rmdir|mkdir|copy|ddir|echo|ls|ldir|ren"
_ESCAPED = r"(?!.*#\s*noescape)"
_JUPYTEXT = re.compile(
    rf"\s*+{_COMMENTS}%{{1,3}}[a-zA-Z]{_ESCAPED}"
    rf"|\s*+{_COMMENTS}\s*+[?!]\s*[A-Za-z.~$\\/{{}}]"
    rf"|{_COMMENTS}\s*+{_ASSIGNMENT}(?:%{{1,3}}|!)[a-zA-Z]"
    r"|\s*+(?:# )*+\S*\?\s*$"
    rf"|{_COMMENTS}(?:{_ALIASES})(?:$|\s$|\s[^=,])"
)
_PLAIN = re.compile(  # Not a comment that starts with `%s`, nor with `! Note`.
    rf"\s*+{_COMMENTS}(?:{_ASSIGNMENT})?(?:%%?(?:R|[a-z]\w+)(?:\s|$){_ESCAPED}|! *[a-z./~{{$])"
)
_COMMENTED_MARKER = re.compile(rf"\s*+(?:# )*{MARKER.pattern}")
_QUOTES = re.compile(r"""\\.|"{3}|'{3}|["'#]""")
_CONTINUED = re.compile(r"\\\s*$")


def open_quote(line: str, quote: str) -> str:
    """The triple quote that is open after a line of Python, given the one open before it."""
    for token in _QUOTES.findall(line):
        if quote:
            quote = "" if token.startswith(quote) else quote
        elif token == "#":
            break
        elif token[0] != "\\":
            quote = token
    return quote if len(quote) == 3 else ""


def comment_magics(lines: Iterable[str], by_jupytext: bool) -> list[str]:
    """Lines that would begin a cell are commented too."""

    def comment(line: str, is_continuation: bool) -> str:
        rest = line if is_continuation else line.lstrip()
        return f"{line[: len(line) - len(rest)]}# {rest}"

    return list(_convert(lines, by_jupytext, comment))


def uncomment_magics(lines: Iterable[str], by_jupytext: bool) -> list[str]:
    return list(_convert(lines, by_jupytext, lambda line, _: re.sub(r"^(\s*)# ?", r"\1", line)))


def _convert(
    lines: Iterable[str], by_jupytext: bool, change: Callable[[str, bool], str]
) -> Iterator[str]:
    magic = _JUPYTEXT if by_jupytext else _PLAIN
    quote, is_continuation = "", False
    for line in lines:
        if not quote and (is_continuation or magic.match(line)):
            yield change(line, is_continuation)
            is_continuation = bool(_CONTINUED.search(line))
        else:
            yield change(line, False) if not quote and _COMMENTED_MARKER.fullmatch(line) else line
            quote = open_quote(line, quote)
