"""The post-mortem debugger: the frames of a cell's last exception, and code run in them."""

from __future__ import annotations

import ast
import linecache
import os
import reprlib
import sys
import sysconfig
import traceback
from functools import cache
from types import FrameType, ModuleType
from typing import Any

import strata_kernel
from strata_kernel.inspection import shell

_MOST_FRAMES = 100  # Of a runaway recursion, the first and the last half of these.
_MOST_VARIABLES = 200
_NOT_THE_USERS = (sysconfig.get_path("stdlib"), "<")
_OURS = os.path.dirname(strata_kernel.__file__)

_short = reprlib.Repr()
_short.maxstring = _short.maxother = 200


@cache
def _stack() -> list[tuple[FrameType, int]]:
    """Taken once, since an error in the debugger replaces `sys.last_traceback`."""
    entries = list(traceback.walk_tb(getattr(sys, "last_traceback", None)))
    while entries and entries[0][0].f_globals is not shell().user_ns:  # IPython's own frames.
        del entries[0]
    entries = [each for each in entries if not each[0].f_code.co_filename.startswith(_OURS)]
    del entries[_MOST_FRAMES // 2 : -_MOST_FRAMES // 2]
    return entries


@cache
def _namespace(frame: int) -> dict[str, Any]:
    """One dict for globals and locals, so that comprehensions and lambdas see both."""
    chosen = _stack()[frame][0]
    if chosen.f_locals is chosen.f_globals:
        return chosen.f_globals
    return {**chosen.f_globals, **chosen.f_locals}


def frames() -> list[dict[str, Any]]:
    """The stack, outermost first."""
    found = []
    for frame, line in _stack():
        file = frame.f_code.co_filename
        is_library = file.startswith(_NOT_THE_USERS) or "-packages" in file
        code = linecache.getline(file, line or 0).strip()[:200]
        place = {"file": file, "line": line or 0, "function": frame.f_code.co_name}
        found.append({**place, "code": code, "is_library": is_library})
    return found


def variables(frame: int) -> dict[str, str]:
    """A short text for each of a frame's own variables."""
    chosen, namespace = _stack()[frame][0], _namespace(frame)
    names = [name for name in chosen.f_locals if name in namespace]
    if namespace is chosen.f_globals:
        hidden = shell().user_ns_hidden
        names = [n for n in names if not (n.startswith("_") or n in hidden)]
        names = [n for n in names if not isinstance(namespace[n], ModuleType)]
    return {name: _describe(namespace[name]) for name in names[:_MOST_VARIABLES]}


def evaluate(frame: int, code: str) -> Any:
    """Run statements in a frame. Returns the last one's value, if it is an expression."""
    tree, namespace = ast.parse(shell().transform_cell(code)), _namespace(frame)
    last = tree.body.pop() if tree.body and isinstance(tree.body[-1], ast.Expr) else None
    exec(compile(tree, "<debugger>", "exec"), namespace)
    if isinstance(last, ast.Expr):
        return eval(compile(ast.Expression(last.value), "<debugger>", "eval"), namespace)
    return None


def in_frame(frame: int, code: str) -> str:
    """Code for a kernel, whose result is that of `evaluate`."""
    return f"__import__({__name__!r}, fromlist=['evaluate']).evaluate({frame}, {code!r})"


def _describe(value: object) -> str:
    try:
        return _short.repr(value)
    except Exception:  # `reprlib` goes by a type's name, which any class may have.
        return f"<{type(value).__name__}>"
