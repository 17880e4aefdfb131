"""IPython's shell as ipykernel sets it up, without the history that it keeps of every cell."""

from __future__ import annotations

import builtins
import codeop
import re
from contextlib import suppress
from typing import Any

from ipykernel import displayhook, zmqshell
from IPython.core.inputtransformer2 import TransformerManager
from IPython.display import Markdown
from traitlets import Type

from strata_kernel.displays import DescribingFormatter
from strata_kernel.kernel.request_context import owning_request
from strata_kernel.messages import Message
from strata_kernel.tracing.shell import show_figures_inline

_ESCAPE = re.compile(r"[%!?]|^\s*[,;/]")


class DisplayHook(displayhook.ZMQShellDisplayHook):
    """The hook that shows a cell's last value, made to work without IPython's history."""

    cell = ""  # The running cell, which IPython would look up in its history.

    def quiet(self) -> bool:
        return ";" in self.cell and bool(self.semicolon_at_end_of_expression(self.cell))

    def log_output(self, format_dict: Any) -> None:
        """Keep no history of results."""


class Transformers(TransformerManager):
    """IPython's input transformers, which here tokenize only cells that may use its syntax."""

    def __init__(self) -> None:
        super().__init__()
        self._standard = list(self.token_transformers)

    def do_token_transforms(self, lines: list[str]) -> list[str]:
        if self.token_transformers == self._standard and not any(map(_ESCAPE.search, lines)):
            return lines
        return super().do_token_transforms(lines)


class ZMQInteractiveShell(zmqshell.ZMQInteractiveShell):
    """The kernel's shell. It keeps this name, by which libraries detect a notebook."""

    displayhook_class = Type(DisplayHook)

    def init_ipython_dir(self, ipython_dir: str | None) -> None:
        """Use the kernel's private profile, and leave the user's alone."""
        self.ipython_dir = self.parent.profile_dir.location  # type: ignore[union-attr]

    def init_instance_attrs(self) -> None:
        super().init_instance_attrs()
        self.input_transformer_manager = Transformers()
        # A cell is whole, so say "'(' was never closed" rather than `_IncompleteInputError`.
        self.compile.flags &= ~getattr(codeop, "PyCF_ALLOW_INCOMPLETE_INPUT", 0)

    def init_builtins(self) -> None:
        super().init_builtins()
        vars(builtins)["Markdown"] = Markdown

    def init_display_formatter(self) -> None:
        self.display_formatter = DescribingFormatter(parent=self)
        self.configurables.append(self.display_formatter)

    def get_parent(self) -> Message:
        return owning_request().message

    def warm_up(self) -> None:
        """Load now what the first traceback and the first figure would."""
        try:
            raise ValueError
        except ValueError as error:
            self.InteractiveTB.structured_traceback(ValueError, error, error.__traceback__, 0)
            self.InteractiveTB.tb = None
        with suppress(Exception):  # The cell that needs it then reports why.
            show_figures_inline(self)

    def ask_exit(self) -> None:
        """Make `exit()` fail its cell, as `sys.exit()` does, rather than some later one."""
        raise SystemExit
