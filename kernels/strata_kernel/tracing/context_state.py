"""Finding changes to what libraries keep in thread-local objects and context variables."""

from __future__ import annotations

import contextvars
import functools
import sys
import threading
import types
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from strata_kernel.common.records import is_third_party
from strata_kernel.rules import libraries
from strata_kernel.tracing import import_graph
from strata_kernel.tracing.library_state import Arguments, own_dict
from strata_kernel.tracing.object_types import ATOMS

_DEPTH = 3
_LARGEST_CONTAINER = 200
_ABSENT = object()
_HOLDERS = (threading.local, contextvars.ContextVar)
_CODE = (type, types.FunctionType, types.ModuleType)

Leaves = dict[tuple[Any, ...], object]  # By the keys that lead to each, the first being a holder's.


class ContextState:
    """The main thread's values in libraries' `threading.local` objects and context variables.

    Libraries fill these in on first use. So a new value is compared with its default if one can
    be found, and otherwise counts only if the cell passed it.
    """

    def __init__(self) -> None:
        self._scanned: set[str] = set()
        self._modules_seen = -1
        self._is_holder: dict[type, bool] = {}
        self._owners: dict[int, dict[str, Any]] = {}  # The globals that have each holder, by id.
        self._locals: list[threading.local] = []
        self._kernels_own: set[object] | None = None
        self._before: Leaves = {}

    def remember(self) -> None:
        if self._kernels_own is None:
            self._kernels_own = set(contextvars.copy_context())
        self._before = self._read()

    def find_holders(self) -> None:
        """Follow those of the modules that have been imported since the last call."""
        if self._modules_seen == len(sys.modules):
            return
        self._modules_seen = len(sys.modules)
        new = sys.modules.keys() - self._scanned - import_graph.AT_START
        self._scanned |= new
        for name in sorted(new):
            package = name.partition(".")[0]
            is_library = is_third_party(package) and not name.startswith(("__", "strata_"))
            if is_library and package not in libraries.NO_THREAD_LOCAL_SETTINGS:
                self._scan(own_dict(sys.modules.get(name)) or {})

    def changes(self, arguments: Arguments) -> set[str | None]:
        """The packages whose values differ since `remember`. None stands for an unknown one."""
        before, self._before, now = self._before, {}, self._read()
        changed = [path for path in before.keys() - now.keys() if before[path] is not None]
        for path, value in now.items():
            old = before.get(path, _ABSENT)
            if old is value:
                continue
            if old is _ABSENT:
                old = self._default(path, now)
            if arguments.gave(path[-1], value) if old is _ABSENT else _differ(old, value):
                changed.append(path)
        owners = (self._owners.get(_id_of(path[0])) for path in changed)
        return {str(each.get("__name__")).partition(".")[0] if each else None for each in owners}

    def _scan(self, scope: dict[str, Any]) -> None:
        classes = set(map(type, list(scope.values())))
        for cls in classes - self._is_holder.keys():
            self._is_holder[cls] = issubclass(cls, _HOLDERS)
        if not any(map(self._is_holder.get, classes)):
            return
        for name, value in list(scope.items()):
            is_new = self._is_holder.get(type(value)) and id(value) not in self._owners
            if is_new and not libraries.CACHE_NAME.search(name):
                self._owners[id(value)] = scope
                if type(value) is not contextvars.ContextVar:
                    self._locals.append(value)

    def _read(self) -> Leaves:
        leaves: Leaves = {}
        for each in self._locals:
            with suppress(Exception):  # A subclass's `__init__` runs at a thread's first look.
                _add(leaves, (id(each),), threading.local.__getattribute__(each, "__dict__"))
        for variable, value in context_variables():
            if variable not in (self._kernels_own or ()) or id(variable) in self._owners:
                _add(leaves, (variable,), value)
        return leaves

    def _default(self, path: tuple[Any, ...], now: Leaves) -> object:
        """A context variable's own, or else that in a dict of its module's with those keys."""
        if type(path[0]) is contextvars.ContextVar:
            with suppress(LookupError):
                defaults: Leaves = {}
                _add(defaults, path[:1], contextvars.Context().run(path[0].get))
                return defaults.get(path, _ABSENT)
            return None if len(path) == 1 and type(now[path]) in ATOMS else _ABSENT
        keys = {each[-1] for each in now if each[:-1] == path[:-1]}
        for each in list(self._owners[path[0]].values()):
            if type(each) is dict and len(keys) > 1 and each.keys() >= keys:
                return each[path[-1]]
        return _ABSENT


def context_variables() -> Iterator[tuple[contextvars.ContextVar[Any], object]]:
    """Those that are set, less those of decimal and NumPy, which are probed."""
    items = contextvars.copy_context().items()
    return (each for each in items if not each[0].name.startswith(("decimal", "numpy", "format_")))


def _id_of(holder: object) -> int:
    return holder if type(holder) is int else id(holder)


def _add(leaves: Leaves, path: tuple[Any, ...], value: Any) -> None:
    cls = type(value)
    if cls in ATOMS or len(path) > _DEPTH or issubclass(cls, _CODE):
        leaves[path] = value
        return
    if cls is list or cls is tuple:
        inside: dict[Any, Any] | None = dict(enumerate(value[: _LARGEST_CONTAINER + 1]))
    else:
        inside = value if cls is dict else own_dict(value)
    if inside is None:
        leaves[path] = value
    elif len(inside) <= _LARGEST_CONTAINER:
        for key, each in list(inside.items()):
            if type(key) is int or (type(key) is str and not _is_cache(key)):
                _add(leaves, (*path, key), each)


@functools.lru_cache(maxsize=1024)
def _is_cache(key: str) -> bool:
    return libraries.CACHE_NAME.search(key) is not None


def _differ(old: object, new: object) -> bool:
    if old is new or (old is None and type(new) not in ATOMS):  # That is made on first use.
        return False
    return type(old) is not type(new) or type(new) not in ATOMS or old != new
