"""The server's copies of packages that a SQL cell needs and its environment lacks.

They can be imported only while Strata's own code runs. Otherwise a cell could work in one kernel
and fail in the next, and pandas would store text differently on finding pyarrow.
"""

from __future__ import annotations

import contextlib
import importlib
import importlib.util
import os
import sys
from collections.abc import Iterator, Sequence
from types import ModuleType

FOLDER = ".lent"  # In the overlay, with one folder for each package.
COMMANDS = ".bin"  # In the overlay, with a `pip` for environments that have none.

_hidden_modules: dict[str, ModuleType] = {}


@contextlib.contextmanager
def using_fallbacks(folders: Sequence[str]) -> Iterator[None]:
    """Make the packages in `folders` importable, and take them out of `sys.modules` afterwards."""
    if not (folders := list(filter(os.path.isdir, folders))):  # A worker has none of them.
        yield
        return
    if has_pandas():
        importlib.import_module("pandas")
    for folder in folders:
        sys.path_importer_cache.pop(folder, None)
    sys.path.extend(folders)
    packages = {entry.partition(".")[0] for folder in folders for entry in os.listdir(folder)}
    for name in [name for name in _hidden_modules if name.partition(".")[0] in packages]:
        sys.modules[name] = _hidden_modules.pop(name)
    try:
        yield
    finally:
        sys.path[:] = [entry for entry in sys.path if entry not in folders]
        to_hide = set(filter(_is_fallback, packages))
        if not has_pandas():
            to_hide.discard("pyarrow")  # Results are Arrow tables then, so cells need it.
        for name in [name for name in sys.modules if name.partition(".")[0] in to_hide]:
            _hidden_modules[name] = sys.modules.pop(name)


def prepare_for_arrow_tables() -> None:
    """Let a new kernel load the Arrow tables that a fallback pyarrow made."""
    if "pyarrow" not in sys.modules and not has_pandas():
        places = (os.path.join(entry, FOLDER, "pyarrow") for entry in sys.path if entry)
        if folders := list(filter(os.path.isdir, places)):
            with using_fallbacks(folders):
                importlib.import_module("pyarrow")


def install_advice(package: str, extra: str | None, also_in_notebook: bool = False) -> str:
    """How to install a missing package. `also_in_notebook` offers the notebook's environment."""
    ways = [f"add {package} to the notebook's dependencies"] if also_in_notebook else []
    if extra:
        ways.append(
            f"run `pip install '.[{extra}]'` in Strata's checkout, with the server's Python"
        )
    return f"To get it, {', or '.join(ways)}."


def has_pandas() -> bool:
    return "pandas" in sys.modules or importlib.util.find_spec("pandas") is not None


def _is_fallback(name: str) -> bool:
    module = sys.modules.get(name)
    places = [getattr(module, "__file__", None) or "", *getattr(module, "__path__", ())]
    return all(FOLDER in place.split(os.sep) for place in places if place) and any(places)
