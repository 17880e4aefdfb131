"""The installed commands. They check the system first, since the rest cannot load on Windows."""

import atexit
import os
import sys
from contextlib import suppress
from importlib import import_module

WINDOWS = "Strata does not run on Windows itself. Install and run it in WSL (`wsl --install`)."


def cli(arguments: list[str] | None = None) -> int:
    status: list[int] = []
    atexit.register(_exit_at_once, status)  # The first to be registered runs last.
    status.append(_run("strata.cli.main", arguments))
    return status[0]


def server() -> int:
    return _run("strata.server.main")


def worker() -> int:
    return _run("strata.worker.main")


def _exit_at_once(status: list[int]) -> None:
    """Skip freeing every module, which is 3% of a quick command. One that raised has no status."""
    with suppress(OSError, ValueError, AttributeError, IndexError):
        sys.stdout.flush()
        sys.stderr.flush()
        os._exit(status[0])


def _run(module: str, arguments: list[str] | None = None) -> int:
    if sys.platform == "win32":
        print(f"error: {WINDOWS}", file=sys.stderr)
        return 2
    return import_module(module).main(arguments)
