"""Reading a percent script: code split by `# %%` lines, as jupytext, VS Code and Spyder write it.

The jupytext library also turns comments such as `# rm old rows` into commands, which is right for
files that it wrote and harmful for others. Here only `%` and `!` lines are uncommented.
"""

from __future__ import annotations

import json
import re
from collections.abc import Iterator
from contextlib import suppress

from strata.interchange.ipynb_reader import ParsedNotebook
from strata.notebook.errors import InvalidEdit
from strata.notebook.scaffold import NewCell

SUFFIXES = {".py": "python", ".r": "r", ".jl": "julia", ".sh": "bash"}

_MARKER = re.compile(r"\s*#\s*(?:%%+(?:\s|$|(?=\[))|In\[[\d ]*\]:?|<codecell>)(.*)")
_FRONT_MATTER = re.compile(r"\A\s*(?:#!.*\n|#.*coding.*\n)*# ---\s*\n((?:#.*\n)*?)# ---\s*\n")
_MAGIC = re.compile(  # Not a comment that starts with `%s`, nor with `! Note`.
    r"(\s*)# ?((?:[A-Za-z_]\w* ?= ?)?(?:%%?(?:R|[a-z]\w+)(?:\s.*)?|![a-z./{$].*|! (?:pip|ls) .*))"
)
_QUOTES = re.compile(r"""\\.|"{3}|'{3}|["'#]""")


def read_percent(text: str, file_name: str) -> ParsedNotebook:
    if not any(_MARKER.fullmatch(line) for line in text.split("\n")):
        raise InvalidEdit(
            "not a notebook: it has no `# %%` lines to split it into cells", file_name
        )
    suffix = "." + file_name.rpartition(".")[2].lower()
    parsed = ParsedNotebook(SUFFIXES.get(suffix, "python"), extension=suffix)
    if (header := _FRONT_MATTER.match(text)) and "jupyter:" in header[1]:
        text = text[header.end() :]
        kernel = re.search(r"kernelspec:.*?^#\s+name:\s*(\S+)", header[1], re.DOTALL | re.MULTILINE)
        parsed.kernel = kernel[1].strip("'\"") if kernel else None
    for options, lines in _cells(text, parsed.language == "python"):
        if options is not None or any(line.strip() for line, _ in lines):
            _add_cell(parsed, options or "", lines)
    return parsed


def _cells(text: str, python: bool) -> Iterator[tuple[str | None, list[tuple[str, bool]]]]:
    """Each marker's options, and the lines below it with whether each starts inside a string."""
    options, quote = None, ""
    lines: list[tuple[str, bool]] = []
    for line in text.split("\n"):
        if not quote and (marker := _MARKER.fullmatch(line)):
            yield options, lines
            options, lines = marker[1], []
        else:
            lines.append((line, bool(quote)))
            quote = _open_quote(line, quote) if python else ""
    yield options, lines


def _open_quote(line: str, quote: str) -> str:
    """The triple quote that is open after `line`, given the one open before it."""
    for token in _QUOTES.findall(line):
        if quote:
            quote = "" if token.startswith(quote) else quote
        elif token == "#":
            break
        elif token[0] != "\\":
            quote = token
    return quote if len(quote) == 3 else ""


def _add_cell(parsed: ParsedNotebook, options: str, lines: list[tuple[str, bool]]) -> None:
    kind = re.search(r"\[(markdown|md|raw)\]", options, re.IGNORECASE)
    magic = _option(options, "language")
    if kind or magic:
        text = _uncomment_text(_trimmed("\n".join(line for line, _ in lines)))
        if not kind:
            first = f"%%{magic} {_option(options, 'magic_args')}".rstrip()
            parsed.add_code(f"{first}\n{text}")
        elif kind[1].lower() == "raw":
            parsed.add_raw(text)
        else:
            parsed.cells.append(NewCell("markdown", text))
        return
    if parsed.language == "python":
        texts = [line if in_string else _uncomment_magic(line) for line, in_string in lines]
    else:
        texts = [line for line, _ in lines]
    code = _trimmed("\n".join(texts))
    title = re.sub(r"(^|\s)[\w.-]+=.*|\{.*", "", options).strip()
    if title and not code.startswith("%%"):
        code = f"# @name {title}\n{code}"
    parsed.add_code(code)


def _option(options: str, key: str) -> str:
    if match := re.search(rf'\b{key}=("(?:[^"\\]|\\.)*")', options):
        with suppress(ValueError):
            return json.loads(match[1])
    return ""


def _uncomment_magic(line: str) -> str:
    """Restore a magic or shell line that was commented out to make the script valid Python."""
    match = _MAGIC.fullmatch(line)
    return match[1] + match[2] if match else line


def _uncomment_text(text: str) -> str:
    if quoted := re.fullmatch(r"[rR]?(\"{3}|'{3})(.*)\1", text, re.DOTALL):
        return _trimmed(quoted[2])
    return re.sub(r"(?m)^# ?", "", text)


def _trimmed(text: str) -> str:
    return re.sub(r"\A\s*\n", "", text).rstrip()
