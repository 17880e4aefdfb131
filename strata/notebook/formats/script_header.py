"""What a script says about itself: jupytext's YAML header, and its settings."""

from __future__ import annotations

import json
import re
from pathlib import Path
from typing import NamedTuple

from strata.notebook import decoding
from strata.notebook.errors import NotebookError
from strata.notebook.formats.document import OURS, Data, table_at
from strata.notebook.script_metadata import as_block, block_toml, find_block
from strata.notebook.toml_text import parse_toml, rewritten_toml

_YAML = re.compile(
    r"# ---[ \t]*\n((?:(?!# ---|# jupyter:)#.*\n)*+# jupyter:.*\n(?:(?!# ---)#.*\n)*+)# ---[ \t]*"
)
_FIRST_LINES = re.compile(r"(?:#!/.*\n)?(?:#[^\n%]*coding[:=].*\n)?")
_BLANK = re.compile(r"(?:[ \t]*\n)*")


class Header(NamedTuple):
    """The lines at the top of a script that belong to no cell."""

    text: str
    jupyter: Data | None  # The notebook's metadata, if jupytext's header is there.


def read_header(text: str, path: Path) -> Header:
    plain, jupyter = decoding.normalize(text), None
    at, block = _skip(_BLANK, plain, _skip(_FIRST_LINES, plain, 0)), find_block(plain)
    while True:
        if block and block.start() == at:
            at = _skip(_BLANK, plain, block.end())
        elif jupyter is None and (found := _YAML.match(plain, at)):
            jupyter, at = _read_yaml(found, path), _skip(_BLANK, plain, found.end())
        else:
            lines = decoding.lines_of(text)[: plain.count("\n", 0, at)] if at else []
            return Header("".join(lines), jupyter)


def _skip(pattern: re.Pattern[str], text: str, at: int) -> int:
    match = pattern.match(text, at)
    return match.end() if match else at


def _read_yaml(found: re.Match[str], path: Path) -> Data:
    import yaml

    text = re.sub(r"(?m)^# ?", "", found[1])
    try:
        if any(isinstance(token, yaml.AliasToken) for token in yaml.scan(text)):
            raise yaml.YAMLError  # A few aliases can stand for gigabytes.
        fields = json.loads(json.dumps(yaml.safe_load(text), default=str))
    except (yaml.YAMLError, ValueError, TypeError, RecursionError) as error:
        mark = getattr(error, "problem_mark", None)
        line = _line_of(found) + 1 + (mark.line if mark else 0)
        raise NotebookError("invalid YAML in the header", path, line) from None
    return table_at(fields, "jupyter") if isinstance(fields, dict) else {}


def yaml_header(metadata: Data) -> str:
    import yaml

    plain = json.loads(json.dumps({"jupyter": metadata}))  # Shared values would become aliases.
    lines = yaml.safe_dump(plain, allow_unicode=True).removesuffix("\n").split("\n")
    return "".join(f"# {line}".rstrip() + "\n" for line in ("---", *lines, "---")) + "\n"


def read_block(text: str, path: Path) -> Data:
    """The TOML of the script's PEP 723 block, wherever in it that is."""
    if not (found := find_block(decoding.normalize(text))):
        return {}
    try:
        return parse_toml(block_toml(found[0]), path)
    except NotebookError as error:
        raise NotebookError(error.message, path, _line_of(found) + (error.line or 0)) from None


def line_of_setting(text: str, keys: tuple[str | int, ...]) -> int | None:
    from strata.notebook.toml_layout import line_of

    if not (found := find_block(decoding.normalize(text))):
        return None
    return _line_of(found) + line_of(block_toml(found[0]), ("tool", OURS, *keys))


def with_block(text: str, new: Data, path: Path, newline: str) -> str:
    """`text` with `new` in its PEP 723 block. A block that is left empty goes."""
    found, lines = find_block(decoding.normalize(text)), decoding.lines_of(text)
    toml = rewritten_toml(block_toml(found[0]) if found else "", read_block(text, path), new, path)
    block = as_block(toml.strip("\n")).replace("\n", newline) + newline if toml.strip() else ""
    if found:
        start = _line_of(found) - 1
        end = start + found[0].count("\n") + 1
        end += not block and lines[end : end + 1] == [newline]
    else:  # Below jupytext's header, which it finds only at the top.
        start = end = len(decoding.lines_of(read_header(text, path).text))
        block += block and newline
    return "".join((*lines[:start], block, *lines[end:]))


def with_tool_settings(block: Data, settings: Data) -> Data:
    """The data of a block, with these as its `[tool.strata]`."""
    tools = {key: value for key, value in table_at(block, "tool").items() if key != OURS}
    tools |= {OURS: settings} if settings else {}
    rest = {key: value for key, value in block.items() if key != "tool"}
    return rest | ({"tool": tools} if tools else {})


def _line_of(found: re.Match[str]) -> int:
    return found.string.count("\n", 0, found.start()) + 1
