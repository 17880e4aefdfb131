"""IPython source as a Python syntax tree."""

from __future__ import annotations

import ast
import re
import threading
import warnings
from collections.abc import Callable

from strata_kernel.rules import magics

Transform = Callable[[str], str]
_ONE_THREAD = threading.Lock()  # Warning filters and 3.11's parser are not thread-safe.
_MOST_MAGICS = 500
_TOO_MANY_MAGICS = f"IPython takes fewer than {_MOST_MAGICS} magics and shell lines in a cell"
_ESCAPED = re.compile(r"^[ \t]*[%!]", re.MULTILINE)
# A one-line cell that could be a magic without its "%", such as `cd data`.
_AUTOMAGIC = re.compile(r"^\s*(\w+)(?:\s+[^\s=(.,\[][^\n]*)?\s*$")


def transform_ipython(source: str) -> str:
    """Rewrite magics, shell lines and prompts as Python. Importing IPython takes a while."""
    from IPython.core.inputtransformer2 import TransformerManager

    if not source.lstrip().startswith("%%") and len(_ESCAPED.findall(source)) >= _MOST_MAGICS:
        raise SyntaxError(_TOO_MANY_MAGICS)  # IPython would take seconds to say so.
    stripped = source[: len(source) - len(source.lstrip())].count("\n")
    try:
        with _ONE_THREAD, warnings.catch_warnings(action="ignore"):
            return "\n" * stripped + TransformerManager().transform_cell(source)
    except RuntimeError:
        raise SyntaxError(_TOO_MANY_MAGICS) from None
    except (SystemError, ValueError):  # From Python 3.12, the tokenizer chokes on some text.
        return source


def parse(source: str, transform: Transform) -> ast.Module:
    """Raises SyntaxError."""
    bare = _AUTOMAGIC.match(source)
    is_automagic = bare is not None and bare[1] in magics.KNOWN
    try:
        tree = parse_python(source)
    except SyntaxError:
        return parse_python(transform("%" + source.strip() if is_automagic else source))
    if is_automagic and source.strip() in magics.BARE_WORDS:
        return parse_python(transform("%" + source.strip()))
    return tree


def parse_python(source: str | bytes) -> ast.Module:
    try:
        with _ONE_THREAD, warnings.catch_warnings(action="ignore"):  # The kernel will show them.
            return ast.parse(source)
    except (ValueError, RecursionError, MemoryError) as error:
        raise SyntaxError(str(error) or "the code is nested too deeply") from None


def dotted(node: ast.expr) -> str | None:
    """`a.b.c` for a chain of attributes from a name, passing over its calls and subscripts."""
    parts: list[str] = []
    while not isinstance(node, ast.Name):
        if isinstance(node, ast.Attribute):
            parts.append(node.attr)
        if isinstance(node, ast.Call):
            node = node.func
        elif isinstance(node, ast.Attribute | ast.Subscript):
            node = node.value
        else:
            return None
    return ".".join([node.id, *reversed(parts)])


def last_name(node: ast.expr) -> str:
    """The `c` of `a.b.c`, or "" if the expression is not a dotted name."""
    return (dotted(node) or "").rpartition(".")[2]
