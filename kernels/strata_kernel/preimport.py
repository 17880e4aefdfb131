"""Importing modules before a cell asks for them, when the cell cannot tell the difference."""

from __future__ import annotations

import gc
import importlib
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from importlib.machinery import PathFinder
from typing import Any

from strata_kernel.installed import is_installed
from strata_kernel.reaper import Ward, libc


def is_candidate(module: str) -> bool:
    """Whether a module is installed and not yet imported. Imports nothing."""
    package = module.partition(".")[0]
    if module in sys.modules or package == "antigravity":  # It opens a browser.
        return False
    spec = PathFinder.find_spec(package)
    if spec is None:
        return False
    places = [spec.origin] if spec.origin else spec.submodule_search_locations or ()
    return all(map(is_installed, places))


@contextmanager
def loading_for_good() -> Iterator[None]:
    """Spare what is imported from garbage collection, which would take a tenth of the time.

    Only for a process that holds nothing of a notebook's yet, as none of it is ever collected.
    """
    threshold, *older = gc.get_threshold()
    gc.set_threshold(0)
    try:
        yield
    finally:
        gc.freeze()
        if gc.get_threshold() == (0, *older):  # A library may have set its own.
            gc.set_threshold(threshold)


def import_quietly(module: str, shell: Any, ward: Ward) -> bool:
    """Import a module. False means that this process is now unfit to run cells.

    A failure, a warning or printed text belongs in the cell that imports the module, and a local
    file that it loads has to be traced.
    """
    before = set(sys.modules)
    _take_output(ward)
    try:
        with shell.builtin_trap, loading_for_good():
            importlib.import_module(module)
    except BaseException:
        return False
    loaded = (sys.modules.get(name) for name in set(sys.modules) - before)
    return not _take_output(ward) and not any(map(_is_local, loaded))


def _is_local(module: object) -> bool:
    try:
        path = object.__getattribute__(module, "__dict__").get("__file__")  # Wakes no lazy module.
    except AttributeError:
        return False
    return isinstance(path, str) and os.path.isabs(path) and not is_installed(path)


def _take_output(ward: Ward) -> bool:
    for stream in (sys.stdout, sys.stderr, sys.__stdout__, sys.__stderr__):
        if stream:
            stream.flush()
    libc.fflush(None)
    found = False
    for pipe in ward.pipes.values():
        with suppress(BlockingIOError):
            found |= bool(os.read(pipe, 1 << 20))
    return found
