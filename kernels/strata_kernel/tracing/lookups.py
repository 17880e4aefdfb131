"""Variables that a library looks up by a name which the cell gave it in a string.

A library gets at them through a frame, or by compiling the string. Both raise audit events, and
only then are the variables that the cell's strings mention loaded and counted as inputs.
"""

from __future__ import annotations

import sys
import threading
from collections.abc import Callable
from typing import Any

from strata_kernel.rules import libraries


class LookupTracer:
    """The audit hook for that. `is_tracing` is false while a library is being imported."""

    def __init__(self, is_tracing: Callable[[], object]) -> None:
        self._is_tracing = is_tracing
        self._on_lookup: Callable[[], None] | None = None
        self._is_installed = False

    def watch(self, on_lookup: Callable[[], None] | None) -> None:
        """Call `on_lookup` once, before the first lookup that may be of a notebook's variable."""
        self._on_lookup = on_lookup
        if on_lookup and not self._is_installed:  # Every hook slows every event, and stays.
            self._is_installed = True
            sys.addaudithook(self._audit)

    def _audit(self, event: str, arguments: tuple[Any, ...]) -> None:
        if self._on_lookup is None or event not in ("sys._getframe", "compile"):
            return
        if not self._is_tracing() or threading.current_thread() is not threading.main_thread():
            return
        on_lookup, self._on_lookup = self._on_lookup, None  # What follows raises events itself.
        package = str(sys._getframe(1).f_globals.get("__name__")).partition(".")[0]
        if package == "strata_kernel" or package in libraries.INSPECT_FRAMES_ONLY:
            self._on_lookup = on_lookup
        else:
            on_lookup()
