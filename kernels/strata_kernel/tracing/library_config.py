"""Changes to a library that no probe can undo, and that a new kernel gets only by a replay."""

from __future__ import annotations

import sys
import types
from collections.abc import Callable, Collection, Iterable, Mapping
from typing import Any

from strata_kernel.common import effects
from strata_kernel.common.records import LOCAL, SETUP, observes_setup
from strata_kernel.tracing import kinds, logs, pickling
from strata_kernel.tracing.definitions import own_attributes
from strata_kernel.tracing.imports import ImportTracer
from strata_kernel.tracing.snapshot import NotebookScope

# These fill themselves in on first use, or belong to IPython.
_NOT_SETTINGS = frozenset({"tempdir", "inited", "last_type", "last_value", "last_traceback"})
_IPYTHON_SWAPS = frozenset({"sys", "builtins", "getpass"})
_PLOTTERS = frozenset({"matplotlib", "pylab", "seaborn"})
_CONFIGURE_IPYTHON = frozenset({"init_printing", "init_session", "output_notebook"})


class LibraryConfig:
    """Knows which setup this kernel has had, and notices more of it."""

    def __init__(self, modules: ImportTracer, scope: NotebookScope) -> None:
        self._modules, self._scope = modules, scope
        self.applied: dict[str, str] = {}
        self._watched: dict[str, tuple[str, Callable[[], object], object]] = {}
        self._had_figures = self._draws = False
        modules.on_local_import = self._watch_local

    def conflict(self, wanted: Mapping[str, str], packages: Collection[str]) -> str | None:
        """Setup that this kernel has had and that the cell must not see."""
        for name in self.applied:
            if name not in wanted and observes_setup(name.removeprefix(SETUP), packages):
                return name
        return None

    def missing(self, wanted: Mapping[str, str], packages: Collection[str]) -> list[str]:
        """Setup to replay first. The replay finds out whether it needs a new kernel."""
        return [
            name
            for name, version in wanted.items()
            if self.applied.get(name) != version
            and observes_setup(name.removeprefix(SETUP), packages)
        ]

    def watch(self, packages: Collection[str], values: Iterable[object]) -> None:
        self._watched = {}
        self._had_figures = _has_open_figures()
        self._draws = not _PLOTTERS.isdisjoint(packages)
        for package in packages:
            if package.startswith(LOCAL):
                self._watch_local(package)
        for value in values:
            if isinstance(value, types.ModuleType) and value.__name__ not in _IPYTHON_SWAPS:
                self._watch_library(value)
        if packages:
            self._start("logging", "logging", logs.settings)

    def changed(self, cell_effects: Iterable[str], lookup: Callable[[str], Any]) -> set[str]:
        """The packages that the cell configured."""
        found = {p for p, read, before in self._watched.values() if _differs(before, read())}
        self._watched = {}
        if self._had_figures or _has_open_figures():
            found.update(["matplotlib"] if self._draws else ())
        for effect in cell_effects:
            if package := _configured_by(effect, lookup):
                found.add(self._modules.label(package))
        return found | self._modules.noisy

    def _start(self, key: str, package: str, read: Callable[[], object]) -> None:
        self._watched[key] = (package, read, read())

    def _watch_library(self, module: types.ModuleType) -> None:
        package = self._modules.label(module.__name__.partition(".")[0])
        if not package.startswith(LOCAL):
            self._start(module.__name__, package, lambda: dict(vars(module)))

    def _watch_local(self, package: str) -> None:
        self._start(package, package, lambda: self._contents(package))

    def _contents(self, package: str) -> str:
        """A fingerprint of all that a local package's modules and classes hold."""
        held: list[object] = []
        for module in self._modules.modules_of(package):
            for name, value in list(vars(module).items()):
                if isinstance(value, type) and value.__module__ == module.__name__:
                    held += [_data(each) for each in own_attributes(value).values()]
                if not name.startswith("__") and not isinstance(value, types.ModuleType):
                    held.append((name, _data(value)))
        seen = pickling.take({"held": held}, self._scope)
        seen.release()
        return seen.digest


def _data(value: object) -> object:
    is_code = callable(value) or hasattr(type(value), "__get__")
    return id(value) if is_code else value


def _differs(before: Any, after: Any) -> bool:
    if not isinstance(before, dict):
        return before != after
    # A library's private names are its caches, and its new ones may be its lazy imports.
    new = () if "__getattr__" in after else after.keys() - before.keys()
    changed = [name for name in new if not isinstance(after[name], types.ModuleType)]
    changed += [name for name, value in before.items() if after.get(name) is not value]
    return any(name[0] != "_" and name not in _NOT_SETTINGS for name in changed)


def _has_open_figures() -> bool:
    """With any backend but the inline one, pyplot's current figure outlives its cell."""
    registry = sys.modules.get("matplotlib._pylab_helpers")
    return registry is not None and bool(registry.Gcf.figs)


def _configured_by(effect: str, lookup: Callable[[str], Any]) -> str | None:
    if effect in (effects.MAGIC, effects.STATE_MAGIC):
        return "IPython" if effect == effects.MAGIC else None
    if effect.endswith(")=") and effects.only_reads(lookup(effect[effect.index("(") + 1 : -2])):
        return None
    first, dot, rest = effect.removesuffix("=").partition(".")
    owner = _library_name(lookup(first))
    if owner is None:
        return None
    if not rest and callable(lookup(first)) and effects.may_configure(first):
        owner = f"{owner.rpartition('.')[0]}.{first}"  # A made function's own name says nothing.
    qualified = owner + dot + rest + ("=" if effect.endswith("=") else "")
    if not effects.needs_replay(qualified):
        return None
    last = qualified.rpartition(".")[2]
    return "IPython" if last in _CONFIGURE_IPYTHON else owner.partition(".")[0]


def _library_name(thing: Any) -> str | None:
    """Where a library keeps this object, or None if it is one of the notebook's values."""
    if isinstance(thing, types.ModuleType):
        return thing.__name__
    if "IPython.InteractiveShell" in kinds.ancestry(type(thing)):
        return "IPython.shell"
    if "logging.Logger" in kinds.ancestry(type(thing)):
        return "logging.logger"
    if found := kinds.singletons(type(thing)).get(id(thing)):
        return f"{found[0]}.{found[1]}"
    if isinstance(thing, type | types.FunctionType | types.BuiltinFunctionType):
        module = getattr(thing, "__module__", None)
        if module not in (None, "__main__", "builtins", "io", "_io"):  # `open` is `io.open`.
            return f"{module}.{thing.__name__}"
    if getattr(thing, "__name__", None) == "get_ipython":
        return "IPython.shell"
    return None
