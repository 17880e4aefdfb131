"""Importing modules before a cell asks for them, when the cell cannot tell the difference."""

from __future__ import annotations

import importlib
import os
import sys
from contextlib import suppress
from importlib.machinery import PathFinder
from typing import Any

from strata_kernel import system
from strata_kernel.installed import importing_without_gc, is_installed
from strata_kernel.kernel.supervisor import SupervisorHandle
from strata_kernel.rules import libraries


def is_candidate(module: str) -> bool:
    """Whether a module is installed and not yet imported. Imports nothing."""
    package = module.partition(".")[0]
    if module in sys.modules or package in libraries.NEVER_PREIMPORT:
        return False
    spec = PathFinder.find_spec(package)
    if spec is None:
        return False
    places = [spec.origin] if spec.origin else spec.submodule_search_locations or ()
    return all(map(is_installed, places))


def import_quietly(module: str, shell: Any, supervisor: SupervisorHandle) -> bool:
    """Import a module. False means that this process is now unfit to run cells.

    A failure, a warning or printed text belongs in the cell that imports the module, and a local
    file that it loads has to be traced.
    """
    before = set(sys.modules)
    _discard_output(supervisor)
    try:
        with shell.builtin_trap, importing_without_gc():
            importlib.import_module(module)
    except BaseException:
        return False
    loaded = (sys.modules.get(name) for name in set(sys.modules) - before)
    return not _discard_output(supervisor) and not any(map(_is_local, loaded))


def _is_local(module: object) -> bool:
    try:
        path = object.__getattribute__(module, "__dict__").get("__file__")  # Loads no lazy module.
    except AttributeError:
        return False
    return isinstance(path, str) and os.path.isabs(path) and not is_installed(path)


def _discard_output(supervisor: SupervisorHandle) -> bool:
    """Discard what has been printed, and say whether there was any."""
    for stream in (sys.stdout, sys.stderr, sys.__stdout__, sys.__stderr__):
        if stream:
            stream.flush()
    system.flush_c_streams()
    found = False
    for pipe in supervisor.pipes.values():
        with suppress(BlockingIOError):
            found |= bool(os.read(pipe, system.PIPE_BYTES))
    return found
