"""A script's inline metadata (PEP 723): TOML in a comment that starts with `# /// script`."""

from __future__ import annotations

import re

_BLOCK = re.compile(r"(?m)^# /// script[ \t]*\n(?:#(?: .*)?\n)*# ///[ \t]*$")


def find_block(text: str) -> re.Match[str] | None:
    """The block, from its first line to the end of its last. `text` has LF line ends."""
    return _BLOCK.search(text) if "# /// script" in text else None


def block_toml(block: str) -> str:
    return "".join(f"{line[2:]}\n" for line in block.split("\n")[1:-1])


def as_block(toml: str) -> str:
    lines = (f"# {line}" if line else "#" for line in toml.rstrip("\n").split("\n"))
    return "\n".join(["# /// script", *lines, "# ///"])
