"""All that the tracer keeps from one cell to the next."""

from __future__ import annotations

import asyncio
import threading
from collections.abc import Callable
from typing import Any

from strata_kernel.tracing.definitions import ClassRegistry
from strata_kernel.tracing.files import IOTracer
from strata_kernel.tracing.imports import ImportTracer
from strata_kernel.tracing.library_config import LibraryConfig
from strata_kernel.tracing.live_values import LiveValues
from strata_kernel.tracing.process_state import ProcessState
from strata_kernel.tracing.shell import ShellState
from strata_kernel.tracing.snapshot import NotebookScope


class Workspace:
    def __init__(self, shell: Any) -> None:
        self.shell = ShellState(shell)
        self.scope = NotebookScope(shell.user_ns, ClassRegistry())
        self.residents = LiveValues(self.scope)
        self.outside = IOTracer()
        self.state = ProcessState()
        self.modules = ImportTracer(self.outside, self.state)
        self.setups = LibraryConfig(self.modules, self.scope)
        self.has_begun = False  # Whether it has got as far as loading a cell's values.
        # Threads and tasks that cells left running, and the globals that their code needs.
        self.background: list[tuple[Callable[[], bool], dict[str, Any]]] = []


def workers() -> set[Any]:
    loop = asyncio._get_running_loop()
    return {*threading.enumerate(), *(asyncio.all_tasks(loop) if loop else ())}
