"""How a command ends: its exit status, its errors, and its result as JSON or as text."""

from __future__ import annotations

import json
import os
import sys
from argparse import Namespace
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from strata.notebook.errors import NotebookError

if TYPE_CHECKING:
    from strata.notebook.storage import Location

OK, FAILED, SETUP, INTERRUPTED = 0, 1, 2, 130

_COLOURS = {"red": 31, "green": 32, "yellow": 33, "dim": 2}


class SetupError(Exception):
    """Bad usage, or something missing that the command needs: exit status 2."""


class CommandFailed(Exception):
    """An operation that was tried and did not succeed: exit status 1."""


def short_location(location: Location) -> str:
    return str(location._replace(file=Path(short_path(location.file))))


def describe(error: Exception) -> str:
    """The error's text, with paths that are short to read and that an editor can open."""
    if isinstance(error, NotebookError) and error.file:
        return str(NotebookError(error.message, short_path(error.file), error.line))
    if isinstance(error, OSError) and error.filename and error.strerror:
        return f"{short_path(Path(error.filename))}: {error.strerror}"
    return str(error)


def short_path(path: Path) -> str:
    """`path` from the current folder, unless the absolute one is shorter."""
    return min(os.path.relpath(path), str(path), key=len)


def finish(args: Namespace, document: Any, lines: Iterable[str], status: int = OK) -> int:
    """Print `document` or `lines`, as `--format` asks, and return the exit status."""
    if args.format == "json":
        print_json(document)
    else:
        sys.stdout.writelines(f"{line}\n" for line in lines)
    return status


def print_json(document: Any) -> None:
    write_flushed(json.dumps(document, indent=2) + "\n")


def write_flushed(text: str) -> None:
    """Print and flush. A closed pipe is ignored, so that a run goes on to its end."""
    try:
        print(text, end="", flush=True)
    except BrokenPipeError:
        discard_output()


def discard_output() -> None:
    """Redirect stdout once its pipe has closed, as with `| head`, or the flush at exit fails."""
    os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


def columns(rows: Iterable[Sequence[str]]) -> list[str]:
    """Rows as lines, with each field below the one above."""
    rows = list(rows)
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]


def megabytes(size: int) -> str:
    return f"{size / 1e6:,.1f} MB" if size >= 100_000 else f"{size / 1e3:.0f} kB"


def duration(milliseconds: float) -> str:
    return f"{milliseconds:.0f} ms" if milliseconds < 1000 else f"{milliseconds / 1000:.1f} s"


def is_terminal() -> bool:
    return sys.stdout.isatty() and os.environ.get("TERM") != "dumb"


def has_colour() -> bool:
    return is_terminal() and not os.environ.get("NO_COLOR")


def coloured(text: str, colour: str) -> str:
    return f"\x1b[{_COLOURS[colour]}m{text}\x1b[0m" if has_colour() else text


def shortened(text: str, most: int) -> str:
    return text if len(text) <= most else f"{text[: most - 1].rstrip()}…"
