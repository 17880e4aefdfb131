"""Code that reads a cell's text, whose comments and layout are otherwise no input of any cell."""

from __future__ import annotations

import ast
import functools
import inspect
import linecache
import os
import sys
from contextlib import suppress
from types import FrameType, TracebackType
from typing import Any

from strata_kernel.installed import is_installed
from strata_kernel.tracing.files import IOTracer
from strata_kernel.tracing.shell import ShellState

_READERS = (__name__, "linecache", "inspect", "traceback")  # They read on their caller's behalf.
_FUNCTIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.Lambda)


class SourceTracer:
    """Hooks in `inspect` and `linecache` that make a cell's file an input of whoever reads it.

    A function's source counts whoever asks for it. A frame's lines count only for the user's own
    code, since libraries fetch them for each warning.
    """

    def __init__(self, shell: ShellState, io: IOTracer) -> None:
        self._shell, self._io = shell, io
        find_source, get_lines = inspect.findsource, linecache.getlines

        @functools.wraps(find_source)
        def findsource(code: Any) -> tuple[list[str], int]:
            lines, start = find_source(code)
            if not isinstance(code, (FrameType, TracebackType)):
                file = inspect.getfile(code)
                if file.startswith("cells/") and file in linecache.cache:
                    return self._as_now(self._read(file), lines, start)
            return lines, start

        @functools.wraps(get_lines)
        def getlines(filename: Any, module_globals: Any = None) -> list[str]:
            if filename == shell.request.get("file") and _is_for_user(sys._getframe()):
                self._read(filename)
            return get_lines(filename, module_globals)

        inspect.findsource, linecache.getlines = findsource, getlines  # type: ignore[assignment]

    def _read(self, file: str) -> str:
        """Record a read of a cell's file, and return its path."""
        path = os.path.join(self._shell.request["cells_root"], file)
        if activity := self._io.activity:
            with self._io.recording(None):
                self._io.record_read(activity, path)
        return path

    def _as_now(self, path: str, lines: list[str], start: int) -> tuple[list[str], int]:
        """The file's present lines, and the index at which a function starts in them.

        A function keeps the text that it was compiled from: editing a comment does not rerun it.
        """
        with suppress(OSError, SyntaxError, ValueError), self._io.recording(None):
            with open(path, encoding="utf-8-sig") as file:
                text = self._shell.as_compiled(file.read())
            now = [line + "\n" for line in text.splitlines()]
            if now == lines:
                return lines, start
            old, new = ast.parse("".join(lines)), ast.parse(text)
            if ast.dump(old) == ast.dump(new):
                moved = dict(zip(_function_starts(old), _function_starts(new), strict=True))
                return now, moved.get(start, start)
        return lines, start


def _function_starts(tree: ast.AST) -> list[int]:
    functions = (node for node in ast.walk(tree) if isinstance(node, _FUNCTIONS))
    return [(*getattr(each, "decorator_list", ()), each)[0].lineno - 1 for each in functions]


def _is_for_user(frame: FrameType | None) -> bool:
    while frame and frame.f_globals.get("__name__") in _READERS:
        frame = frame.f_back
    return frame is not None and not is_installed(frame.f_code.co_filename)
