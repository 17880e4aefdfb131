"""Before a cell: restoring the state that it would see in a top-to-bottom run.

The namespace holds only what the cell may read. So whatever else is in it afterwards, the cell
bound, and a name that the notebook no longer defines cannot linger.
"""

from __future__ import annotations

import importlib
import os
import pkgutil
import sys
import time
from collections.abc import Mapping
from contextlib import nullcontext, suppress
from dataclasses import dataclass, field

from strata_kernel import fallback_packages
from strata_kernel.common.blobs import Blobs, damaged_while_mapped
from strata_kernel.common.records import (
    NameKind,
    Report,
    Trait,
    import_version,
    is_third_party,
    is_variable,
)
from strata_kernel.installed import importing_without_gc
from strata_kernel.rules import libraries
from strata_kernel.syscalls.seccomp import unwatched_stat
from strata_kernel.tracing import cell_files, import_graph, variants
from strata_kernel.tracing.cell import RunningCell
from strata_kernel.tracing.clocks import AmbientReads, AmbientTracer
from strata_kernel.tracing.files import IOTracer
from strata_kernel.tracing.imports import ImportTracer
from strata_kernel.tracing.library_config import ConfigTracer
from strata_kernel.tracing.live_values import AliasGroup, LiveValues
from strata_kernel.tracing.lookups import LookupTracer
from strata_kernel.tracing.process_state import ProcessProbes
from strata_kernel.tracing.shell import ShellState, show_figures_inline
from strata_kernel.tracing.snapshot import NotebookScope
from strata_kernel.tracing.threads import BackgroundWork

_CWD = NameKind.STATE.name_for("cwd")
_ENVIRON = NameKind.STATE.name_for("environ")


@dataclass
class InputRestorer:
    """The step before a cell, which puts its variables and process state in place."""

    shell: ShellState
    scope: NotebookScope
    values: LiveValues
    io: IOTracer
    state: ProcessProbes
    imports: ImportTracer
    config: ConfigTracer
    background: BackgroundWork
    ambient: AmbientTracer
    lookups: LookupTracer
    _imported_under: dict[str, str] = field(default_factory=dict)
    _first_loaded_under: dict[str, str] = field(default_factory=dict)  # By any importer.
    # If a cell above set variables: their version, `os.environ` and the modules as this one began.
    _at_start: tuple[str, dict[bytes, bytes], set[str]] | None = None
    _has_loaded_values: bool = False

    def restore(self, cell: RunningCell) -> Report | None:
        """Returns why the cell cannot start, or None once tracing has begun."""
        request = cell.request
        if damaged_while_mapped(unwatched_stat):
            return {"needs_restart": "a stored value that it had loaded is damaged"}
        # Threads go on while this cell's values load.
        self.shell.clear(keep=self.background.needed_names(request.get("absent", ())))
        self.scope.classes.begin_cell(request["cell"])
        self.io.paths.set_notebook_folder(request["folder"], request["cells_root"])
        self.io.fingerprinter.notebook = request["notebook"]
        if refusal := cell_files.before_loading(self.io, self.values, cell):
            return refusal
        if file := self.imports.changed_file():
            return {"needs_restart": f"{file} has changed"}
        wanted = {name: cell.groups[each] for name, each in request.get("values", {}).items()}
        state = {name: wanted.pop(name) for name in list(wanted) if NameKind.STATE.matches(name)}
        if missing := self._restore_process_state(state, cell.blobs):
            return {"missing": missing}
        if variables := request.get("variables"):
            cell.old_environ = {name: os.environ.get(name) for name in variables}
            self._set_environ(variables)
        if refusal := self._load(cell, wanted):
            return refusal
        for name, provider in request.get("provided", {}).items():
            try:
                cell.provided[name] = pkgutil.resolve_name(provider)(name)
            except (Exception, KeyboardInterrupt) as error:
                return {"error": str(error) or type(error).__name__}
        if any(map(is_third_party, cell.packages)):
            show_figures_inline(self.shell.ipython)
        if environ := state.get(_ENVIRON):
            version = import_version(environ.hashes[_ENVIRON])
            self._at_start = version, _raw_environ(), set(sys.modules)
        self._bind(cell)
        self._start_tracing(cell)
        return None

    def end_cell(self, cell: RunningCell) -> None:
        self._note_loaded_packages()
        if cell.old_environ:
            self._set_environ(cell.old_environ)

    def _note_loaded_packages(self) -> None:
        """One library imports another, which a later cell may then import with no restart."""
        if self._at_start:
            (version, environ, modules), self._at_start = self._at_start, None
            if len(sys.modules) != len(modules) and _raw_environ() == environ:
                loaded = (name for name in set(sys.modules) - modules if "." not in name)
                self._first_loaded_under |= dict.fromkeys(loaded, version)

    def _set_environ(self, variables: Mapping[str, str | None]) -> None:
        with self.state.untraced():
            for name, value in variables.items():
                if value is None:
                    os.environ.pop(name, None)
                else:
                    os.environ[name] = value

    def _restore_process_state(self, wanted: dict[str, AliasGroup], blobs: Blobs) -> list[str]:
        """Returns the names that need a replay."""
        found, missing = self.values.obtain(wanted, blobs)
        if missing:
            return missing
        try:
            self.state.restore({n: (live.group.id, live.values[n]) for n, live in found.items()})
        except OSError:  # The folder that a cell above moved to is gone, or is on another machine.
            if _CWD not in found:
                raise
            return [_CWD]
        return []

    def _load(self, cell: RunningCell, wanted: dict[str, AliasGroup]) -> Report | None:
        """Prepare the cell's libraries, then load its values. Returns why not, if it cannot."""
        imports, imports_above = cell.hints.get("imports", ()), cell.request.get("preload", ())
        packages = {name.partition(".")[0] for name in imports}
        packages.update(package for group in wanted.values() for package in group.packages)
        if package := self.imports.moved_package(imports, imports_above):
            return {"needs_restart": f"{package} is now found elsewhere"}
        if shadowed := self.imports.shadowed(packages):
            if self._has_loaded_values:
                return {"needs_restart": f"{shadowed[0]} is now a local module"}
            self.imports.unload(shadowed)
        if "pyarrow" in packages:
            fallback_packages.prepare_for_arrow_tables()
        cell.packages = self.imports.with_dependencies(packages)
        if package := self._environ_changed_since_import(cell):
            return {"needs_restart": f"{package} was imported with other environment variables"}
        removed = sys.modules.keys() & cell.request.get("removed_imports", ())
        if removed and self._has_loaded_values:
            return {"needs_restart": f"{min(removed)} is no longer imported"}
        setups = cell.request.get("setups", {})
        if package := self.config.unwanted(setups, cell.packages):
            return {"needs_restart": f"{package} is configured differently"}
        if missing := self.config.missing(setups, cell.packages):
            return {"missing": missing}
        with nullcontext() if self._has_loaded_values else importing_without_gc():
            self._preload(cell)
        self.imports.may_freeze = not (self._has_loaded_values or wanted)
        self._has_loaded_values = True
        if cell.hints.get("lists_subclasses"):
            self.values.drop_classes(keep=wanted)
        cell.read, missing = self.values.obtain(wanted, cell.blobs)
        if missing:
            return {"missing": missing}
        cell.packages = self.imports.with_dependencies(packages)  # Loading may have imported more.
        return None

    def _bind(self, cell: RunningCell) -> None:
        request, namespace = cell.request, self.scope.namespace
        variants.running = request.get("variant")
        self.background.rebind(namespace, request.get("absent", ()))
        values = {name: live.values[name] for name, live in cell.read.items()}
        namespace.update({name: value for name, value in values.items() if is_variable(name)})
        namespace.update(cell.provided)
        history = {alias: values[name] for alias, name in request.get("aliases", {}).items()}
        self.shell.prepare(request, history)
        for live in set(cell.read.values()):
            live.watch_widgets()
            if live.has(Trait.MUTABLE) and not live.fingerprint:
                live.refresh_fingerprint(self.scope)
                live.watch_frame()
        cell.before = dict(namespace)
        # A value must be freed when the cell rebinds or deletes it, as it is in a plain kernel.
        for name in cell.hints.get("binds", ()):
            found = cell.read.get(name)
            if found is None:
                self.values.forget(name)
            elif found.let_go(name):
                del cell.before[name]
            elif found.has(Trait.MUTABLE) and len(found.values) == 1 and found.complete:
                self.values.drop(found)
                found.values = {}
                cell.rebindable[name] = cell.read.pop(name)
                del cell.before[name]

    def _bind_mentioned(self, cell: RunningCell) -> None:
        """Add to a running cell's inputs the variables that its strings name."""
        cell.looked_up, namespace = True, self.scope.namespace
        groups = {k: AliasGroup.decode(g) for k, g in cell.request["mentioned_groups"].items()}
        wanted = {name: groups[each] for name, each in cell.request["mentioned"].items()}
        with self.io.recording(None), self.state.untraced():
            found, _ = self.values.obtain(wanted, cell.blobs)
            for name, live in found.items():
                if name not in namespace and name not in cell.before:
                    cell.read[name], cell.groups[live.group.id] = live, live.group
                    cell.packages |= self.imports.with_dependencies(live.group.packages)
                    if is_variable(name):
                        namespace[name] = cell.before[name] = live.values[name]
                    live.watch_widgets()
                    if live.has(Trait.MUTABLE) and not live.fingerprint:
                        live.refresh_fingerprint(self.scope)

    def _environ_changed_since_import(self, cell: RunningCell) -> str | None:
        """A loaded library that may have read other environment variables than it should have."""
        environs = cell.request.get("import_environs", {})
        for package in filter(is_third_party, cell.packages - libraries.LOADED_WITH_THE_KERNEL):
            wanted = environs[package][0] if package in environs else ""
            if self._first_loaded_under.get(package) == wanted:
                self._imported_under[package] = wanted
            # In a new kernel there is nothing to undo, and a restart would not help.
            loaded_under = "" if package in sys.modules and self._has_loaded_values else wanted
            if self._imported_under.setdefault(package, loaded_under) != wanted:
                return package
        return None

    def _preload(self, cell: RunningCell) -> None:
        """Import each library with the environment variables that its first import had."""
        imports, environs = cell.request.get("preload", ()), cell.request.get("import_environs", {})
        if not environs and _ENVIRON not in cell.request.get("values", ()):
            self.imports.preload(imports, cell.packages)
            return
        for name in imports:
            package = name.partition(".")[0]
            if package in sys.modules or self.imports.label(package) not in cell.packages:
                continue
            _, encoded = environs.get(package, ("", None))
            group = AliasGroup.decode(encoded) if encoded else None
            found, _ = self.values.obtain({_ENVIRON: group} if group else {}, cell.blobs)
            difference = found[_ENVIRON].values[_ENVIRON] if found else None
            with suppress(Exception), self.state.environ_as(difference):
                os.environ.update(cell.request.get("variables", {}))
                if is_third_party(self.imports.label(package)):
                    importlib.import_module(package)
        self.imports.preload(imports, cell.packages)
        for package, (version, _) in environs.items():  # One library may have imported another.
            if package in sys.modules:
                self._imported_under.setdefault(package, version)

    def _start_tracing(self, cell: RunningCell) -> None:
        cell_files.begin(self.io, self.values, cell)
        self.imports.begin_cell()
        import_graph.begin_cell()
        self.shell.disable_autoreload()
        self.config.begin_cell(cell)
        self.ambient.reads = AmbientReads()
        if "mentioned" in cell.request:
            self.lookups.watch(lambda: self._bind_mentioned(cell))
        self.state.begin_cell()
        self.background.begin_cell()
        cell.began = time.perf_counter()
        self.io.activity = cell.activity


def _raw_environ() -> dict[bytes, bytes]:
    """A copy that takes no time to decode, and that no hook sees as a cell's lookups."""
    return dict(os.environ._data)  # type: ignore[attr-defined]
