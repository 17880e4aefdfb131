"""Text that a cell wrote for a terminal, made fit for other places."""

import re

_ESCAPE = re.compile(r"\x1b\[[0-?]*[ -/]*[@-~]|\x1b\][^\x07\x1b]*(?:\x07|\x1b\\)")


def without_colours(text: str) -> str:
    return _ESCAPE.sub("", text)


def overwritten(text: str) -> str:
    """Each line as its last carriage return left it, so a progress bar is there once."""
    if "\r" not in text:
        return text
    return "\n".join(line.rstrip("\r").rpartition("\r")[2] for line in text.split("\n"))
