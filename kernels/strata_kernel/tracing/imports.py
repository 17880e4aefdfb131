"""Imports: which modules are the user's own, what they were made from, and what importing did."""

from __future__ import annotations

import contextlib
import functools
import importlib
import importlib._bootstrap
import importlib.machinery
import sys
import threading
import types
from collections.abc import Callable, Collection, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

from strata_kernel.common import disk
from strata_kernel.common.code import CodeAnalysis, analyse_code
from strata_kernel.common.disk import PathView
from strata_kernel.common.records import LOCAL, Trait, is_local, is_third_party
from strata_kernel.installed import importing_without_gc, is_installed
from strata_kernel.rules import libraries
from strata_kernel.syscalls.seccomp import unwatched_exists
from strata_kernel.tracing import import_graph
from strata_kernel.tracing.activity import IOActivity
from strata_kernel.tracing.files import IOTracer
from strata_kernel.tracing.object_types import is_code, is_immutable
from strata_kernel.tracing.process_state import ProcessProbes

_CACHED = type(functools.cache(len))


@dataclass
class LocalPackage:
    """What is known of a package of the user's own, from importing it."""

    files: dict[PathView, str | None] = field(default_factory=dict)  # Its code, and data it read.
    imports: set[str] = field(default_factory=set)
    stateful: bool = False  # Its functions may change its globals.
    variables: set[str] = field(default_factory=set)  # The environment variables that it read.
    modules: list[str] = field(default_factory=list)
    cache_misses: int = 0  # Of its `functools.cache` functions, as the last cell left them.


class _SourceLoader(importlib.machinery.SourceFileLoader):
    """A loader that ignores cached bytecode, which can miss two saves within one second."""

    analysis: CodeAnalysis | None = None

    def get_code(self, fullname: str | None) -> types.CodeType:
        code = self.source_to_code(self.get_data(self.path), self.path)
        self.analysis = analyse_code(code)
        return code


class ImportTracer:
    """A hook in the import system, around the running of each module's code."""

    def __init__(self, io: IOTracer, state: ProcessProbes) -> None:
        self._io, self._state = io, state
        self._local: dict[str, LocalPackage] = {}
        self._failed: set[str] = set()
        self._in_library = threading.local()
        self._depth = 0  # How many imports are under way.
        self._unannounced: set[str] = set()
        self.imported: set[str] = set()  # The local packages that this cell imported.
        # The packages whose import in this cell had an effect that importing again would not have.
        self.with_side_effects: set[str] = set()
        self.may_freeze = False  # The kernel's first cell is running, and was given no values.
        self.on_local_import: Callable[[str], None] = lambda package: None
        self._install()

    def begin_cell(self) -> None:
        self.imported, self.with_side_effects = set(), set()

    def label(self, package: str) -> str:
        """The name under which a package is recorded, which says whether it is local."""
        if package in self._local:
            return LOCAL + package
        if package in sys.modules or not is_third_party(package):
            return package
        with self._io.recording(None):
            locations = _locations_of(package)
        return LOCAL + package if locations and not any(map(is_installed, locations)) else package

    def with_dependencies(self, packages: Iterable[str]) -> set[str]:
        """The labels of these packages, and of all that the local ones among them import."""
        found: set[str] = set()
        pending = list(packages)
        while pending:
            if (package := self.label(pending.pop())) not in found:
                found.add(package)
                pending += self._package(package).imports
                if is_local(package):  # Its functions may have imported more by name.
                    pending += import_graph.imported_by(package.removeprefix(LOCAL))
        return found

    def local_among(self, packages: Iterable[str]) -> set[str]:
        """Those that have been imported, and are the user's own."""
        return self._local.keys() & packages

    def _package(self, label: str) -> LocalPackage:
        return self._local.get(label.removeprefix(LOCAL)) or LocalPackage()

    def files_of(self, packages: Iterable[str]) -> dict[PathView, str | None]:
        local = map(self._package, filter(is_local, packages))
        return {view: each for package in local for view, each in package.files.items()}

    def all_files(self) -> list[PathView]:
        return [view for package in self._local.values() for view in package.files]

    def note_cached_reads(self, packages: Iterable[str], activity: IOActivity) -> None:
        """A function that caches its result reads a file once, for every cell that calls it."""
        for label in filter(is_local, packages):
            package = self._package(label)
            values = [each for module in self.modules_of(label) for each in vars(module).values()]
            misses = sum(each.cache_info().misses for each in values if type(each) is _CACHED)
            if misses != package.cache_misses:
                package.cache_misses, absolute = misses, self._io.fingerprinter.absolute
                reads = activity.reads.items()
                package.files |= {
                    view: then
                    for view, then in reads
                    if view.aspect == "content" and absolute(view.path) not in activity.changed
                }

    def has_local_state(self, packages: Iterable[str]) -> bool:
        local = filter(is_local, packages)
        return any(self._package(package).stateful for package in self.with_dependencies(local))

    def variables_of(self, packages: Iterable[str]) -> set[str]:
        return set().union(*(self._package(package).variables for package in packages))

    def modules_of(self, label: str) -> list[types.ModuleType]:
        return [sys.modules[name] for name in self._package(label).modules if name in sys.modules]

    def changed_file(self) -> str | None:
        """A file that a loaded module was made from and that has changed since."""
        for package in self._local.values():
            for view, fingerprint in package.files.items():
                if not self._io.still_has(view, fingerprint):
                    return view.encode()
        return None

    def moved_package(self, imports: Iterable[str], imported_above: Collection[str]) -> str | None:
        """A loaded local package that a cell is the first to import, and would not find there."""
        for name in self._local.keys() & {each.partition(".")[0] for each in imports}:
            origin = getattr(sys.modules.get(name), "__file__", None)
            is_first = all(each.partition(".")[0] != name for each in imported_above)
            if origin and is_first and origin not in _locations_of(name):
                return name
        return None

    def shadowed(self, packages: Iterable[str]) -> list[str]:
        """The loaded libraries among these that a module in the working folder now hides."""
        folder = self._io.fingerprinter.root
        loaded = (sys.modules.keys() & packages) - import_graph.AT_START - self._local.keys()
        return sorted(
            package
            for package in filter(is_third_party, loaded)
            if is_installed(getattr(sys.modules[package], "__file__", None) or "")
            and any(unwatched_exists(f"{folder}/{file}") for file in disk.module_files(package))
        )

    def unload(self, packages: Collection[str]) -> None:
        """Only for what was imported ahead of the kernel's first cell."""
        for name in [each for each in sys.modules if each.partition(".")[0] in packages]:
            del sys.modules[name]

    def preload(self, imports: Iterable[str], packages: Collection[str]) -> None:
        """Repeat the imports above, as far as a cell that uses `packages` could rely on them.

        Importing a submodule adds it to its package, and one library may extend another.
        """
        bare = {package.removeprefix(LOCAL) for package in packages}
        used = {p for p in packages if is_third_party(p) and not p.startswith("_cython_")}
        needless = libraries.SLOW_TO_IMPORT if used <= libraries.SELF_SUFFICIENT else ()
        for name in imports:
            package = name.partition(".")[0]
            if name in sys.modules or name in self._failed:
                continue
            may_extend = used and package not in needless and self._is_library(package)
            if (package in bare and "." in name) or may_extend:
                try:
                    importlib.import_module(name)
                except Exception:  # It may be an attribute, or an import that a cell guards.
                    self._failed.add(name)

    def _is_library(self, package: str) -> bool:
        return is_third_party(package) and any(map(is_installed, _locations_of(package)))

    def _install(self) -> None:
        bootstrap: Any = importlib._bootstrap
        load = bootstrap._load_unlocked

        def _load_unlocked(spec: importlib.machinery.ModuleSpec) -> Any:
            if getattr(self._in_library, "now", False):
                return load(spec)
            with self._loading(spec):
                return load(spec)

        # Tracebacks and warnings leave out frames that have the import system's file name.
        file = load.__code__.co_filename
        _load_unlocked.__code__ = _load_unlocked.__code__.replace(co_filename=file)
        bootstrap._load_unlocked = _load_unlocked

    @contextlib.contextmanager
    def _loading(self, spec: importlib.machinery.ModuleSpec) -> Iterator[None]:
        package = spec.name.partition(".")[0]
        local = spec.has_location and not is_installed(spec.origin or "")
        loading = self._loading_local(spec, package) if local else self._loading_library()
        self._depth += 1
        try:
            with _copying_stdout() as printed, loading:
                yield
            if printed:
                self.with_side_effects.add(self.label(package))
            if local:
                self._state.start_imported()  # It may be a library outside a site folder.
                self.imported.add(self.label(package))
                self._unannounced.add(self.label(package))
        finally:
            self._depth -= 1
            while self._unannounced and not self._depth:  # Once, however many modules it has.
                self.on_local_import(self._unannounced.pop())

    @contextlib.contextmanager
    def _loading_library(self) -> Iterator[None]:
        self._in_library.now = True
        try:
            with (
                self._io.recording(None),
                self._state.untraced(),
                importing_without_gc(self.may_freeze),
            ):
                yield
        finally:
            self._in_library.now = False

    @contextlib.contextmanager
    def _loading_local(self, spec: importlib.machinery.ModuleSpec, name: str) -> Iterator[None]:
        package = self._local.setdefault(name, LocalPackage())
        if type(spec.loader) is importlib.machinery.SourceFileLoader:
            spec.loader = _SourceLoader(spec.loader.name, spec.loader.path)
        activity, changed = IOActivity(), self._state.changed()
        with self._io.recording(None):
            view = PathView(self._io.fingerprinter.relative(spec.origin or ""))
            package.files[view] = self._io.fingerprinter.fingerprint(view)
        try:
            with self._io.recording(activity):
                yield
        finally:
            package.files |= activity.reads
            package.variables |= activity.variables
            package.modules.append(spec.name)
            if isinstance(spec.loader, _SourceLoader) and (analysis := spec.loader.analysis):
                package.imports.update(each.partition(".")[0] for each in analysis.imports)
                holds_data = any(map(_is_mutable_data, _data_of(sys.modules.get(spec.name))))
                mutates = Trait.MUTATES_OBJECTS in analysis.traits
                package.stateful |= bool(analysis.assigns) or (mutates and holds_data)
            did_io = activity.changed or activity.volatile or activity.variables
            if self._state.changed() != changed or did_io:
                self.with_side_effects.add(LOCAL + name)
            if outer := self._io.activity:
                outer.changed = activity.changed | outer.changed
                outer.volatile = outer.volatile or activity.volatile


def _data_of(owner: object) -> Iterator[object]:
    """The attributes of a module and of the classes that it defines."""
    for name, value in list(getattr(owner, "__dict__", {}).items()):
        if isinstance(value, type) and value.__module__ == getattr(owner, "__name__", None):
            yield from _data_of(value)
        elif not name.startswith("__"):
            yield value


def _is_mutable_data(value: object) -> bool:
    return not is_code(value) and not is_immutable(type(value))


def _locations_of(package: str) -> list[str]:
    spec = importlib.machinery.PathFinder.find_spec(package)
    locations = [spec.origin, *(spec.submodule_search_locations or ())] if spec else []
    return list(filter(None, locations))


@contextlib.contextmanager
def _copying_stdout() -> Iterator[list[str]]:
    stream: Any = sys.stdout
    printed: list[str] = []
    if not hasattr(stream, "__dict__"):
        yield printed
        return
    shadowed, write = vars(stream).get("write"), stream.write

    def copying(text: str) -> Any:
        printed.append(text)
        return write(text)

    stream.write = copying
    try:
        yield printed
    finally:
        vars(stream).pop("write", None)
        if shadowed:
            stream.write = shadowed
