"""IPython's share of a cell's state: the names it provides, its history and its file names."""

from __future__ import annotations

import itertools
import linecache
import sys
from collections.abc import Mapping, Set
from typing import Any

from IPython.core import display_functions

from strata_kernel.common.records import Request, digest

# The interpreter keeps these in any namespace for its own use.
_BOOKKEEPING = frozenset({"__doc__", "__annotations__", "__warningregistry__", "__builtins__"})
_NOTHING = object()


class ShellState:
    """The part of IPython that depends on which cell is running. It patches the shell."""

    def __init__(self, shell: Any) -> None:
        self.ipython = shell
        self._namespace: dict[str, Any] = shell.user_ns
        self._provided = dict(self._namespace)  # IPython's own names, such as `In` and `Out`.
        self.request: Request = {}  # Of the cell that is running, or ran last.
        self._file = ""
        self._result: object = None
        # IPython's own history would keep every result alive, in the order that cells ran.
        shell.displayhook.update_user_ns = self._note_result
        shell.displayhook.log_output = lambda bundle: None
        name_code, self._transform = shell.compile.get_code_name, shell.transform_cell

        def get_code_name(*arguments: Any) -> str:
            file, self._file = self._file, ""  # Later code is a magic's body, not the file.
            return file or name_code(*arguments)

        def transform_cell(raw: str) -> str:
            return self.as_compiled(raw) if self._file else self._transform(raw)

        shell.compile.get_code_name = get_code_name
        shell.compile.format_code_name = self._format_code_name
        shell.transform_cell = transform_cell

    def as_compiled(self, raw: str) -> str:
        """A cell's Python, numbered as its file is: IPython strips blank lines at the top."""
        return "\n" * raw[: len(raw) - len(raw.lstrip())].count("\n") + self._transform(raw)

    def clear(self, keep: Set[str]) -> None:
        for name in self._namespace.keys() - self._provided.keys() - keep:
            del self._namespace[name]
        self._namespace.update(self._provided)
        self._result = None
        self.ipython.last_execution_result = None

    def prepare(self, request: Request, results: Mapping[str, object]) -> None:
        """Number the cell, and give it the history that a top-to-bottom run would have."""
        self.request, self._file = request, request["file"]
        self.ipython.execution_count = request["count"]
        # With random ids, each run would make a new handle, and the cells that update it stale.
        run = request["cell"], request.get("variant"), "loop" in request and request["lineage"]
        numbers = itertools.count()
        display_functions._new_id = lambda: digest(run, next(numbers))
        self._namespace.update(results)
        outputs = self._provided["Out"]
        outputs.clear()
        outputs.update({int(n[1:]): value for n, value in results.items() if n[1:].isdigit()})
        inputs = self._provided["In"]
        inputs[:] = ["", *request.get("inputs", ())]
        if len(inputs) > 1:
            self._namespace.update({f"_i{n}": text for n, text in enumerate(inputs) if n})
            earlier = ["", "", *inputs[:-1]]
            self._namespace.update(_i=earlier[-1], _ii=earlier[-2], _iii=earlier[-3])

    def bindings(self, before: Mapping[str, object]) -> dict[str, Any]:
        """The variables that are new or rebound since `before`."""
        return {
            name: value
            for name, value in list(self._namespace.items())
            if before.get(name, _NOTHING) is not value
            and type(name) is str
            and name.isidentifier()
            and name not in _BOOKKEEPING
        }

    def disable_autoreload(self) -> None:
        """An edited module gets a new kernel anyway, so nothing needs reloading."""
        if "IPython.extensions.autoreload" in sys.modules:
            for hooks in self.ipython.events.callbacks.values():
                hooks[:] = [
                    h
                    for h in hooks
                    if not str(getattr(h, "__module__", "")).endswith(".autoreload")
                ]

    def peek_result(self) -> object:
        return self._result

    def take_result(self) -> object:
        """Remove and return the cell's result. IPython does not count None as one."""
        result, self._result = self._result, None
        return result

    def _format_code_name(self, path: str) -> tuple[str, str] | None:
        """IPython would make a cell's file name absolute, perhaps from the wrong folder."""
        file = f"cells/{path.rpartition('/cells/')[2].removeprefix('cells/')}"
        return ("File", file) if file in linecache.cache else None

    def _note_result(self, result: object) -> None:
        self._result = result


def show_figures_inline(shell: Any) -> None:
    """Do what drawing a first figure would have done in a top-to-bottom run.

    Here Matplotlib may have been imported before there was a shell, or only to load a figure.
    """
    if "matplotlib.figure" not in sys.modules:
        return
    backend = dict.get(sys.modules["matplotlib"].rcParams, "backend")
    inline = sys.modules.get("matplotlib_inline.backend_inline")
    is_set_up = inline and hasattr(inline.configure_inline_support, "current_backend")
    if not is_set_up and str(backend).endswith("inline"):
        shell.enable_matplotlib("inline")
