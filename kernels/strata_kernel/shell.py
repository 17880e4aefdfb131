"""IPython's shell as ipykernel sets it up, less what it would keep of every cell for ever."""

from __future__ import annotations

import builtins
import codeop
from typing import Any

from ipykernel import displayhook, zmqshell
from IPython.display import Markdown
from traitlets import Type

from strata_kernel.displays import DescribingFormatter
from strata_kernel.messages import Message
from strata_kernel.owners import owner


class DisplayHook(displayhook.ZMQShellDisplayHook):
    cell = ""  # The running cell, which IPython would look up in its history.

    def quiet(self) -> bool:
        return ";" in self.cell and bool(self.semicolon_at_end_of_expression(self.cell))

    def log_output(self, format_dict: Any) -> None:
        """Keep no history of results."""


class ZMQInteractiveShell(zmqshell.ZMQInteractiveShell):
    """Libraries know that they are in a notebook by this class's name."""

    displayhook_class = Type(DisplayHook)

    def init_ipython_dir(self, ipython_dir: str | None) -> None:
        """Use the kernel's private profile, and leave the user's alone."""
        self.ipython_dir = self.parent.profile_dir.location  # type: ignore[union-attr]

    def init_instance_attrs(self) -> None:
        super().init_instance_attrs()
        # A cell is whole, so say "'(' was never closed" rather than `_IncompleteInputError`.
        self.compile.flags &= ~getattr(codeop, "PyCF_ALLOW_INCOMPLETE_INPUT", 0)

    def init_builtins(self) -> None:
        super().init_builtins()
        vars(builtins)["Markdown"] = Markdown

    def init_display_formatter(self) -> None:
        self.display_formatter = DescribingFormatter(parent=self)
        self.configurables.append(self.display_formatter)

    def get_parent(self) -> Message:
        return owner().message

    def rehearse(self) -> None:
        """Load now what the first traceback would."""
        try:
            raise ValueError
        except ValueError as error:
            self.InteractiveTB.structured_traceback(ValueError, error, error.__traceback__, 0)
            self.InteractiveTB.tb = None

    def ask_exit(self) -> None:
        """Make `exit()` fail its cell, as `sys.exit()` does, rather than some later one."""
        raise SystemExit
