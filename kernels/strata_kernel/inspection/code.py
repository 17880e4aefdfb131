"""Questions about code and its results that Jupyter's own requests do not answer."""

from __future__ import annotations

import inspect
import os
from contextlib import suppress
from typing import Any

from strata_kernel.inspection import shell

_source_file = inspect.getsourcefile


def prepare_for_help() -> None:
    """Jedi fails on functions whose file has a relative name, as cells' files do."""

    def absolute_source_file(value: Any) -> str | None:
        file = _source_file(value)
        return os.path.abspath(file) if file and os.path.exists(file) else file

    inspect.getsourcefile = absolute_source_file  # type: ignore[assignment]


def result_type() -> str:
    """Of the request before this one."""
    return type(shell().last_execution_result.result).__name__


def signature(code: str, cursor: int) -> str:
    """Help on the call around the cursor, by inference, laid out as IPython lays out its own."""
    import jedi

    lines = code[:cursor].split("\n")
    script = jedi.Interpreter(code, [shell().user_ns])
    with suppress(Exception):  # Inference may fail where IPython's lookup does not.
        for found in script.get_signatures(len(lines), len(lines[-1])):
            return f"Signature: {found.to_string()}\nDocstring:\n{found.docstring(raw=True)}"
    return ""
