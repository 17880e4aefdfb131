"""Imports: which modules are the user's own, what they were made from, and what importing did."""

from __future__ import annotations

import contextlib
import importlib
import importlib._bootstrap
import importlib.machinery
import sys
import threading
import types
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

from strata_kernel.common.code import CodeFacts, code_facts
from strata_kernel.common.records import LOCAL, is_third_party
from strata_kernel.installed import is_installed
from strata_kernel.tracing import kinds
from strata_kernel.tracing.files import IOActivity, IOTracer
from strata_kernel.tracing.process_state import ProcessState

# Slow to import, and known to leave `_SELF_SUFFICIENT` as they are. To other libraries they may
# add a submodule, as Matplotlib adds `PIL.Image`.
_SLOW = frozenset({"matplotlib", "scipy", "sklearn", "statsmodels", "sympy", "plotly"})
_SELF_SUFFICIENT = _SLOW | {"numpy", "pandas", "polars", "pyarrow", "seaborn", "IPython"}


@dataclass
class LocalPackage:
    files: dict[str, str | None] = field(default_factory=dict)  # Its code, and data it loaded.
    imports: set[str] = field(default_factory=set)
    stateful: bool = False
    variables: set[str] = field(default_factory=set)
    modules: list[str] = field(default_factory=list)


class _SourceLoader(importlib.machinery.SourceFileLoader):
    """Skips cached bytecode, which takes two saves within a second for the same file."""

    facts: CodeFacts | None = None

    def get_code(self, fullname: str | None) -> types.CodeType:
        code = self.source_to_code(self.get_data(self.path), self.path)
        self.facts = code_facts(code)
        return code


class ImportTracer:
    """Stands in the import system, just where a module's code is run."""

    def __init__(self, outside: IOTracer, state: ProcessState) -> None:
        self._outside, self._state = outside, state
        self._local: dict[str, LocalPackage] = {}
        self._failed: set[str] = set()
        self._in_library = threading.local()
        self.imported: set[str] = set()  # Since `begin`.
        self.noisy: set[str] = (
            set()
        )  # Those that printed or set process state, and would not again.
        self.on_local_import: Any = lambda package: None
        self._install()

    def begin(self) -> None:
        self.imported, self.noisy = set(), set()

    def label(self, package: str) -> str:
        """The name under which a package is recorded, which says whether it is local."""
        if package in self._local:
            return LOCAL + package
        if package in sys.modules or not is_third_party(package):
            return package
        places = _places_of(package)
        return LOCAL + package if places and not any(map(is_installed, places)) else package

    def with_dependencies(self, packages: Iterable[str]) -> set[str]:
        """Their labels, and those of all that the local ones import."""
        found: set[str] = set()
        pending = list(packages)
        while pending:
            if (package := self.label(pending.pop())) not in found:
                found.add(package)
                pending += self._package(package).imports
        return found

    def _package(self, label: str) -> LocalPackage:
        return self._local.get(label.removeprefix(LOCAL)) or LocalPackage()

    def files_of(self, packages: Iterable[str]) -> dict[str, str | None]:
        local = (self._package(p) for p in packages if p.startswith(LOCAL))
        return {view: print_ for package in local for view, print_ in package.files.items()}

    def is_stateful(self, packages: Iterable[str]) -> bool:
        local = [package for package in packages if package.startswith(LOCAL)]
        return any(self._package(package).stateful for package in self.with_dependencies(local))

    def variables_of(self, packages: Iterable[str]) -> set[str]:
        return set().union(*(self._package(package).variables for package in packages))

    def modules_of(self, label: str) -> list[types.ModuleType]:
        return [sys.modules[name] for name in self._package(label).modules if name in sys.modules]

    def outdated(self) -> str | None:
        """A file that a loaded module was made from and that has changed since."""
        files = (item for package in self._local.values() for item in package.files.items())
        return next((v for v, print_ in files if self._outside.disk.fingerprint(v) != print_), None)

    def misplaced(self, imports: Iterable[str], imported_above: Collection[str]) -> str | None:
        """A loaded local package that a cell is the first to import, and would not find there."""
        for name in self._local.keys() & {each.partition(".")[0] for each in imports}:
            origin = getattr(sys.modules.get(name), "__file__", None)
            is_first = all(each.partition(".")[0] != name for each in imported_above)
            if origin and is_first and origin not in _places_of(name):
                return name
        return None

    def preload(self, imports: Iterable[str], packages: Collection[str]) -> None:
        """Repeat the imports above, as far as a cell that uses `packages` could rely on them.

        Importing a submodule adds it to its package, and one library may extend another.
        """
        bare = {package.removeprefix(LOCAL) for package in packages}
        libraries = {p for p in packages if is_third_party(p) and not p.startswith("_cython_")}
        needless = _SLOW if libraries <= _SELF_SUFFICIENT else ()
        for name in imports:
            package = name.partition(".")[0]
            if name in sys.modules or name in self._failed:
                continue
            may_extend = libraries and package not in needless and self._is_library(package)
            if (package in bare and "." in name) or may_extend:
                try:
                    importlib.import_module(name)
                except Exception:  # It may be an attribute, or an import that a cell guards.
                    self._failed.add(name)

    def _is_library(self, package: str) -> bool:
        return is_third_party(package) and any(map(is_installed, _places_of(package)))

    def _install(self) -> None:
        bootstrap: Any = importlib._bootstrap
        load = bootstrap._load_unlocked

        def _load_unlocked(spec: importlib.machinery.ModuleSpec) -> Any:
            if getattr(self._in_library, "now", False):
                return load(spec)
            with self._loading(spec):
                return load(spec)

        # Tracebacks and warnings leave out the import system's frames, by this name.
        file = load.__code__.co_filename
        _load_unlocked.__code__ = _load_unlocked.__code__.replace(co_filename=file)
        bootstrap._load_unlocked = _load_unlocked

    @contextlib.contextmanager
    def _loading(self, spec: importlib.machinery.ModuleSpec) -> Iterator[None]:
        package = spec.name.partition(".")[0]
        is_local = spec.has_location and not is_installed(spec.origin or "")
        loading = self._loading_local(spec, package) if is_local else self._loading_library()
        with _noting_output() as printed, loading:
            yield
        if printed:
            self.noisy.add(self.label(package))
        if is_local:
            self.imported.add(self.label(package))
            self.on_local_import(self.label(package))

    @contextlib.contextmanager
    def _loading_library(self) -> Iterator[None]:
        self._in_library.now = True
        try:
            with self._outside.recording(None), self._state.absorbing():
                yield
        finally:
            self._in_library.now = False

    @contextlib.contextmanager
    def _loading_local(self, spec: importlib.machinery.ModuleSpec, name: str) -> Iterator[None]:
        package = self._local.setdefault(name, LocalPackage())
        if type(spec.loader) is importlib.machinery.SourceFileLoader:
            spec.loader = _SourceLoader(spec.loader.name, spec.loader.path)
        activity, changed = IOActivity(), self._state.changed()
        with self._outside.recording(None):
            view = self._outside.disk.relative(spec.origin or "")
            package.files[view] = self._outside.disk.fingerprint(view)
        try:
            with self._outside.recording(activity):
                yield
        finally:
            package.files |= activity.read
            package.variables |= activity.variables
            package.modules.append(spec.name)
            if isinstance(spec.loader, _SourceLoader) and (facts := spec.loader.facts):
                package.imports.update(each.partition(".")[0] for each in facts.imports)
                holds_data = any(map(_is_container, _data_of(sys.modules.get(spec.name))))
                package.stateful |= bool(facts.assigns) or (facts.mutator and holds_data)
            reached_out = activity.changing or activity.volatile or activity.variables
            if self._state.changed() != changed or reached_out:
                self.noisy.add(LOCAL + name)
            if outer := self._outside.activity:
                outer.changing = activity.changing | outer.changing
                outer.volatile = outer.volatile or activity.volatile


def _data_of(owner: object) -> Iterator[object]:
    """What a module holds, and what its own classes do."""
    for name, value in list(getattr(owner, "__dict__", {}).items()):
        if isinstance(value, type) and value.__module__ == getattr(owner, "__name__", None):
            yield from _data_of(value)
        elif not name.startswith("__"):
            yield value


def _is_container(value: object) -> bool:
    is_code = callable(value) or hasattr(type(value), "__get__")
    return not is_code and not kinds.is_immutable_kind(type(value))


def _places_of(package: str) -> list[str]:
    spec = importlib.machinery.PathFinder.find_spec(package)
    places = [spec.origin, *(spec.submodule_search_locations or ())] if spec else []
    return [place for place in places if place]


@contextlib.contextmanager
def _noting_output() -> Iterator[list[str]]:
    stream: Any = sys.stdout
    printed: list[str] = []
    if not hasattr(stream, "__dict__"):
        yield printed
        return
    shadowed, write = vars(stream).get("write"), stream.write

    def noting(text: str) -> Any:
        printed.append(text)
        return write(text)

    stream.write = noting
    try:
        yield printed
    finally:
        vars(stream).pop("write", None)
        if shadowed:
            stream.write = shadowed
