"""All that the tracer keeps from one cell to the next."""

from __future__ import annotations

import asyncio
import threading
from collections.abc import Callable
from typing import Any

from strata_kernel.tracing.definitions import Classes
from strata_kernel.tracing.modules import Modules
from strata_kernel.tracing.outside import Outside
from strata_kernel.tracing.process_state import ProcessState
from strata_kernel.tracing.residents import Residents
from strata_kernel.tracing.setups import Setups
from strata_kernel.tracing.shell import ShellView
from strata_kernel.tracing.snapshot import Scope


class Workspace:
    def __init__(self, shell: Any) -> None:
        self.shell = ShellView(shell)
        self.scope = Scope(shell.user_ns, Classes())
        self.residents = Residents(self.scope)
        self.outside = Outside()
        self.state = ProcessState()
        self.modules = Modules(self.outside, self.state)
        self.setups = Setups(self.modules, self.scope)
        self.has_begun = False  # Whether it has got as far as loading a cell's values.
        # Threads and tasks that cells left running, and the globals that their code needs.
        self.background: list[tuple[Callable[[], bool], dict[str, Any]]] = []


def workers() -> set[Any]:
    loop = asyncio._get_running_loop()
    return {*threading.enumerate(), *(asyncio.all_tasks(loop) if loop else ())}
