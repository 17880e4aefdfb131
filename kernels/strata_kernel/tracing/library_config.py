"""A library's *setup*: configuration that no probe can restore or undo.

A kernel gets a setup only by replaying the cell that made it, and loses one only by restarting.
"""

from __future__ import annotations

import logging
import sys
import types
from collections.abc import Callable, Collection, Iterable, Mapping
from typing import Any

from strata_kernel.common import effects
from strata_kernel.common.records import NameKind, is_local, observes_setup
from strata_kernel.rules import calls, libraries, objects
from strata_kernel.tracing import object_types
from strata_kernel.tracing.definitions import own_attributes
from strata_kernel.tracing.imports import ImportTracer
from strata_kernel.tracing.pickling import take_snapshot
from strata_kernel.tracing.snapshot import NotebookScope


class ConfigTracer:
    """The setups that this kernel has had, and the detection of new ones."""

    def __init__(self, imports: ImportTracer, scope: NotebookScope) -> None:
        self._imports, self._scope = imports, scope
        self.applied: dict[str, str] = {}  # Each setup's name, and its group's id.
        # For each thing watched: its package, how to read it, and what it was as the cell began.
        self._watched: dict[str, tuple[str, Callable[[], object], object]] = {}
        self._had_figures = self._plots = False
        imports.on_local_import = self._watch_local

    def unwanted(self, wanted: Mapping[str, str], packages: Collection[str]) -> str | None:
        """A package that is configured in this kernel, and that the cell must see unconfigured."""
        extra = (NameKind.SETUP.subject_of(name) for name in self.applied if name not in wanted)
        return next((each for each in extra if observes_setup(each, packages)), None)

    def missing(self, wanted: Mapping[str, str], packages: Collection[str]) -> list[str]:
        """The setups to replay first. The replay finds out whether it needs a new kernel."""
        return [
            name
            for name, version in wanted.items()
            if self.applied.get(name) != version
            and observes_setup(NameKind.SETUP.subject_of(name), packages)
        ]

    def begin_cell(self, packages: Collection[str], values: Iterable[object]) -> None:
        self._watched = {}
        self._had_figures = _has_open_figures()
        self._plots = not libraries.USE_MATPLOTLIB.isdisjoint(packages)
        for package in packages:
            if is_local(package):
                self._watch_local(package)
        for value in values:
            if (
                isinstance(value, types.ModuleType)
                and value.__name__ not in libraries.PATCHED_BY_IPYTHON
            ):
                self._watch_library(value)
        if packages:
            self._watch("logging", "logging", _logging_settings)

    def end_cell(self, cell_effects: Iterable[str], lookup: Callable[[str], Any]) -> set[str]:
        """Stop watching, and return the packages that the cell configured."""
        found = {p for p, read, before in self._watched.values() if _differs(before, read())}
        self._watched = {}
        if self._plots and (self._had_figures or _has_open_figures()):
            found.add("matplotlib")
        for effect in cell_effects:
            if package := _configured_by(effect, lookup):
                found.add(self._imports.label(package))
        return found | self._imports.with_side_effects

    def _watch(self, key: str, package: str, read: Callable[[], object]) -> None:
        self._watched[key] = (package, read, read())

    def _watch_library(self, module: types.ModuleType) -> None:
        package = self._imports.label(module.__name__.partition(".")[0])
        if not is_local(package):
            self._watch(module.__name__, package, lambda: dict(vars(module)))

    def _watch_local(self, package: str) -> None:
        self._watch(package, package, lambda: self._fingerprint(package))

    def _fingerprint(self, package: str) -> str:
        """A fingerprint of all that a local package's modules and classes hold."""
        held: list[object] = []
        for module in self._imports.modules_of(package):
            for name, value in list(vars(module).items()):
                if isinstance(value, type) and value.__module__ == module.__name__:
                    held += [_comparable(each) for each in own_attributes(value).values()]
                if not name.startswith("__") and not isinstance(value, types.ModuleType):
                    held.append((name, _comparable(value)))
        snapshot = take_snapshot({"held": held}, self._scope)
        snapshot.release()
        return snapshot.digest


def _comparable(value: object) -> object:
    return id(value) if object_types.is_code(value) else value


def _differs(before: Any, after: Any) -> bool:
    if not isinstance(before, dict):
        return before != after
    # A library's private names are its caches, and its new ones may be its lazy imports.
    new = () if "__getattr__" in after else after.keys() - before.keys()
    changed = [name for name in new if not isinstance(after[name], types.ModuleType)]
    changed += [name for name, value in before.items() if after.get(name) is not value]
    return any(name[0] != "_" and name not in libraries.NOT_SETTINGS for name in changed)


def _has_open_figures() -> bool:
    """With any backend but the inline one, pyplot's current figure outlives its cell."""
    registry = sys.modules.get("matplotlib._pylab_helpers")
    return registry is not None and bool(registry.Gcf.figs)


def _configured_by(effect: str, lookup: Callable[[str], Any]) -> str | None:
    """The package that an effect configures, if any. `lookup` gives a variable's value."""
    if effect == effects.MAGIC:
        return "IPython"
    if effect == effects.STATE_MAGIC:
        return None
    if effect.endswith(")=") and effects.is_read_only_query(lookup(effect.partition("(")[2][:-2])):
        return None
    first, _, rest = effect.removesuffix("=").partition(".")
    owner = _library_name(lookup(first))
    if owner is None:
        return None
    if not rest and callable(lookup(first)) and effects.may_configure(first):
        # A generated function's `__name__` may not be the name that the library exports it by.
        owner = f"{owner.rpartition('.')[0]}.{first}"
    qualified = owner + effect.removeprefix(first)
    if not effects.needs_replay(qualified):
        return None
    last = qualified.rpartition(".")[2]
    return "IPython" if last in calls.CONFIGURE_IPYTHON else owner.partition(".")[0]


def _library_name(obj: Any) -> str | None:
    """Where a library keeps this object, or None if it is one of the notebook's values."""
    if isinstance(obj, types.ModuleType):
        return obj.__name__
    for type_name, library_name in objects.LIBRARY_HANDLES.items():
        if type_name in object_types.ancestry(type(obj)):
            return library_name
    if found := object_types.singletons(type(obj)).get(id(obj)):
        return f"{found[0]}.{found[1]}"
    if isinstance(obj, type | types.FunctionType | types.BuiltinFunctionType):
        module = getattr(obj, "__module__", None)
        if module is not None and module not in libraries.HAVE_NO_SETTINGS:
            return f"{module}.{obj.__name__}"
    if getattr(obj, "__name__", None) == "get_ipython":
        return "IPython.shell"
    return None


def _logging_settings() -> object:
    root = logging.root
    # Leave out a logger that is named after a module, since that module sets it up on import.
    own: list[Any] = [
        logger
        for name, logger in list(root.manager.loggerDict.items())
        if (getattr(logger, "level", 0) or getattr(logger, "handlers", ()))
        and (name.startswith("__main__") or name.partition(".")[0] not in sys.modules)
    ]
    return root.manager.disable, [
        (each.name, each.level, each.propagate, [*map(_handler_settings, each.handlers)])
        for each in (root, *own)
        if each.level or not all(isinstance(h, logging.NullHandler) for h in each.handlers)
    ]


def _handler_settings(handler: Any) -> object:
    return id(handler), handler.level, id(handler.formatter)


def log_files() -> list[str]:
    handlers = object_types.log_handlers()
    return [each.baseFilename for each in handlers if isinstance(each, logging.FileHandler)]


def holds_log_buffer(obj: Any) -> bool:
    is_handler = issubclass(type(obj), logging.StreamHandler)
    return object_types.is_log_buffer(obj.stream if is_handler else obj)
