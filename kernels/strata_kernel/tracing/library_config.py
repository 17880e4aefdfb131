"""A library's *setup*: configuration that no probe can restore or undo.

A kernel gets a setup only by replaying the cell that made it, and loses one only by restarting.
"""

from __future__ import annotations

import builtins
import functools
import logging
import os
import sys
import types
from collections.abc import Callable, Collection, Mapping
from contextlib import suppress
from operator import is_
from typing import Any

from strata_kernel.common.code import analyse_code, hash_code, may_act
from strata_kernel.common.records import (
    CONFIG_ONLY,
    CONFIG_SEED,
    NameKind,
    Trait,
    digest,
    is_local,
    is_third_party,
    may_observe_setup,
)
from strata_kernel.rules import libraries, magics
from strata_kernel.tracing import import_graph, object_types, open_contexts
from strata_kernel.tracing.cell import RunningCell
from strata_kernel.tracing.context_state import ContextState, context_variables
from strata_kernel.tracing.definitions import own_attributes
from strata_kernel.tracing.imports import ImportTracer
from strata_kernel.tracing.library_state import Arguments, LibraryState
from strata_kernel.tracing.pickling import take_snapshot
from strata_kernel.tracing.probes import GeneratorProbe
from strata_kernel.tracing.process_state import ProcessProbes
from strata_kernel.tracing.shell import ShellState
from strata_kernel.tracing.snapshot import NotebookScope
from strata_kernel.tracing.statements import Statement, may_configure, packages_of_receivers

Changes = dict[str, list[object]]
"""For each subject that a cell configured, a description of each change.

None stands for a change that cannot be described, which then depends on the whole cell.
"""


class ConfigTracer:
    """The setups that this kernel has had, and the detection of new ones.

    A setup is found by comparing a library's state around the cell, or by its statement: an
    assignment into a library, a call into one that had no effect that could be seen, or entering
    or leaving a context manager by hand.
    """

    def __init__(
        self,
        imports: ImportTracer,
        scope: NotebookScope,
        probes: ProcessProbes,
        shell: ShellState,
        output_mark: Callable[[], object],
    ) -> None:
        self._imports, self._scope, self._probes = imports, scope, probes
        self._shell, self._output_mark = shell, output_mark
        self.applied: dict[str, str] = {}  # Each setup's name, and its group's id.
        self._cell: RunningCell | None = None
        self._changes: Changes = {}
        # For each thing watched: its subject, how to read it, and what it was as the cell began.
        self._watched: dict[str, tuple[str, Callable[[], object], object]] = {}
        self._states: dict[str, LibraryState] = {}
        self._walked: set[str] = set()
        self._contexts = ContextState()
        self._statements: list[types.CodeType] = []  # Those of this cell that may act.
        self._builtins: dict[str, object] = {}  # As the cell began.
        self._added_builtins: set[str] = set()  # Those that cells have set.
        self._had_figures = False
        self._redirected: list[tuple[Any, int | None]] = []  # With each file's position.
        imports.on_local_import = self._watch_local
        self._wrap_statements(shell.ipython)

    def unwanted(self, wanted: Mapping[str, str], packages: Collection[str]) -> str | None:
        """A setup that this kernel has had, and that the cell must not see."""
        extra = (NameKind.SETUP.subject_of(name) for name in self.applied if name not in wanted)
        return next((each for each in extra if may_observe_setup(each, packages)), None)

    def missing(self, wanted: Mapping[str, str], packages: Collection[str]) -> list[str]:
        """The setups to replay first. The replay finds out whether it needs a new kernel."""
        return [
            name
            for name, version in wanted.items()
            if self.applied.get(name) != version
            and may_observe_setup(NameKind.SETUP.subject_of(name), packages)
        ]

    def release(self) -> None:
        """Between cells: let go of the copies of libraries' containers."""
        for state in self._states.values():
            state.release()

    def begin_cell(self, cell: RunningCell) -> None:
        self._cell, self._changes, self._watched, self._walked = cell, {}, {}, set()
        self._had_figures = bool(_open_figures())
        self._redirected = [(file, _position(file)) for file in cell.redirected_files]
        self._statements, self._builtins = [], vars(builtins).copy()
        if self._added_builtins:
            self._watch("builtins", "builtins", lambda: self._builtins_snapshot()[0])
        self._watch("streams", "sys", lambda: (id(sys.stdout), id(sys.stderr)))
        self._contexts.remember()
        for package in filter(is_local, cell.packages):
            self._watch_local(package)
        for value in map(cell.before.get, cell.read):
            if issubclass(type(value), types.ModuleType):
                self._watch_module(value)
        if cell.packages:
            self._watch("logging", "logging", _logging_settings)
        self._walk(package for group in cell.groups.values() for package in _by_name(group))

    def end_cell(self, cell: RunningCell) -> Changes:
        """Stop watching, and return what the cell configured."""
        found, watched, self._cell, self._watched = self._changes, self._watched, None, {}
        for subject, read, before in watched.values():
            if _differs(before, read()) and subject not in found:
                found.setdefault(subject, []).append(None)
        if changes := self._changed_builtins():
            found.setdefault("builtins", []).extend(changes)
        arguments = Arguments(self._statements, self._scope.namespace)
        for subject in self._changed_contexts(cell, arguments):
            if not found.keys() & {subject, subject.removeprefix(CONFIG_ONLY)}:
                found[subject] = [None]
        for package in self._walked - {each.removeprefix(CONFIG_ONLY) for each in found}:
            for key, value in self._states[package].changes(arguments):
                is_known = type(key) in object_types.ATOMS and type(value) in object_types.ATOMS
                found.setdefault(CONFIG_ONLY + package, []).append(
                    (is_known and (key, value)) or None
                )
        for package in self._walked & {each.removeprefix(CONFIG_ONLY) for each in found}:
            self._states[package].forget()
        plots = not libraries.USE_MATPLOTLIB.isdisjoint(cell.packages)
        whole_cell = set(self._imports.with_side_effects)
        if plots and (self._had_figures or _open_figures()):
            whole_cell.add("matplotlib")
        if any(_position(file) != then for file, then in self._redirected):
            whole_cell.add("sys")  # The next cell prints after what this one did.
        self._redirected = []
        # A seeded generator that no probe can read may have moved on with any use of its library.
        for subject in map(NameKind.SETUP.subject_of, cell.request.get("setups", ())):
            if subject.startswith(CONFIG_SEED) and may_observe_setup(subject, cell.packages):
                whole_cell.add(subject)
        whole_cell.update(s for s in found if s.startswith(CONFIG_SEED))
        for subject in whole_cell:
            found.setdefault(subject, []).append(None)
        return found

    def globals_of_builtins(self) -> set[str]:
        """The variables that the notebook's functions in `builtins` may read."""
        return self._builtins_snapshot()[1]

    def _changed_builtins(self) -> list[object]:
        before, now = self._builtins, vars(builtins)
        if len(before) == len(now) and all(map(is_, before.values(), now.values())):
            return []
        names = before.keys() ^ now.keys() | {n for n in now if before.get(n) is not now[n]}
        # Native extensions leave their bookkeeping there as they load, as pybind11's do.
        names = {name for name in names if type(now.get(name)).__name__ != "PyCapsule"}
        # doctest and Python's own display hook keep the last result there. gettext's `_` counts.
        if not (callable(now.get("_")) or "_" in self._added_builtins):
            names.discard("_")
        self._added_builtins |= names
        return [
            (name, now.get(name)) if type(now.get(name)) in object_types.ATOMS else None
            for name in sorted(names)
        ]

    def _builtins_snapshot(self) -> tuple[str, set[str]]:
        """A fingerprint of the values that cells put there, and the globals that those need."""
        return self._snapshot([vars(builtins).get(name) for name in sorted(self._added_builtins)])

    def _changed_contexts(self, cell: RunningCell, arguments: Arguments) -> set[str]:
        if self._statements and (cell.packages or import_graph.imported_by(import_graph.NOTEBOOK)):
            self._contexts.find_holders()
        owners = self._contexts.changes(arguments)
        labels = {self._imports.label(each) for each in owners if each}
        if None in owners:
            labels |= self._libraries_of(cell)
        return {each if is_local(each) else CONFIG_ONLY + each for each in labels}

    def _libraries_of(self, cell: RunningCell) -> set[str]:
        imported = map(self._imports.label, import_graph.imported_by(import_graph.NOTEBOOK))
        return {p for p in (*cell.packages, *imported) if is_local(p) or is_third_party(p)}

    def _wrap_statements(self, ipython: Any) -> None:
        run_code = ipython.run_code

        async def watched(code: types.CodeType, *arguments: Any, **options: Any) -> Any:
            if (cell := self._cell) is None or not may_act(code):
                return await run_code(code, *arguments, **options)
            namespace = self._scope.namespace
            self._statements.append(code)
            self._walk(import_graph.imported_by(import_graph.NOTEBOOK))
            self._walk(packages_of_receivers(code, namespace))
            stacked = open_contexts.on_stacks(code, namespace)
            if is_watched := may_configure(code, namespace):
                before, states = self._effects_so_far(cell), self._probes.read_all()
                context = _context_variables()
            try:
                return await run_code(code, *arguments, **options)
            finally:
                if is_watched:
                    changed_context = _context_variables() != context
                    self._after_statement(cell, code, before, states, changed_context)
                if packages := open_contexts.entered_or_left(code, namespace, stacked):
                    self._note_contexts(cell, packages)

        ipython.run_code = watched

    def _note_contexts(self, cell: RunningCell, packages: set[str]) -> None:
        subjects = set(map(self._imports.label, packages - {import_graph.NOTEBOOK}))
        if import_graph.NOTEBOOK in packages:  # The notebook's own may enter any library's.
            subjects |= self._libraries_of(cell)
        for subject in subjects:
            # As that of a local module, it would concern only the cells that use local code.
            self._changes.setdefault("contextlib" if is_local(subject) else subject, []).append(
                None
            )

    def _effects_so_far(self, cell: RunningCell) -> tuple[object, int, int]:
        return self._output_mark(), cell.activity.count_writes(), _open_figures()

    def _after_statement(
        self,
        cell: RunningCell,
        code: types.CodeType,
        before: tuple[object, int, int],
        states: Any,
        changed_context: bool,
    ) -> None:
        probes, result = self._probes.changed_since(states), self._shell.peek_result()
        output, files, figures = self._effects_so_far(cell)
        showed_only_result = result is not None and (files, figures) == before[1:]
        statement = Statement(
            code,
            self._scope.namespace,
            lambda name: _is_imported(cell, name),
            bool(probes) or not (showed_only_result or (output, files, figures) == before),
            any(isinstance(probe, GeneratorProbe) for probe in probes),
            changed_context,
            result,
        )
        for subject in statement.configured() | _configured_by_magics(code):
            self._changes.setdefault(subject, []).append(self._describe(cell, statement))

    def _describe(self, cell: RunningCell, statement: Statement) -> object:
        """What a statement's effect depends on, or None if that is more than it shows."""
        parts: list[object] = []
        for code, scope in statement.reached:
            parts.append(hash_code(code))
            for name in sorted(analyse_code(code).reads & scope.keys()):
                value = scope[name]
                if type(value) in object_types.ATOMS:
                    parts.append((name, value))
                elif issubclass(type(value), types.ModuleType):
                    parts.append((name, value.__name__))
                elif scope is self._scope.namespace and _is_imported(cell, name):
                    live = cell.read.get(name)
                    parts.append(
                        cell.hints.get("borrowed", {}).get(name) or (live and live.group.id)
                    )
                elif not _is_shown(value, statement):
                    return None
        return digest(parts)

    def _watch(self, key: str, subject: str, read: Callable[[], object]) -> None:
        self._watched[key] = (subject, read, read())

    def _watch_module(self, module: Any) -> None:
        name = module.__name__
        package = self._imports.label(name.partition(".")[0])
        if not is_local(package) and name not in libraries.PATCHED_BY_IPYTHON:
            subject = CONFIG_ONLY + package if is_third_party(package) else package
            self._watch(name, subject, lambda: dict(vars(module)))

    def _watch_local(self, package: str) -> None:
        self._watch(package, package, lambda: self._fingerprint(package))

    def _walk(self, packages: Any) -> None:
        for package in set(packages) - self._walked - libraries.STATE_IS_KNOWN:
            if package in sys.modules and is_third_party(self._imports.label(package)):
                self._walked.add(package)
                self._states.setdefault(package, LibraryState(package)).remember()

    def _fingerprint(self, package: str) -> str:
        """A fingerprint of all that a local package's modules and classes hold."""
        held: list[object] = []
        for module in self._imports.modules_of(package):
            for name, value in list(vars(module).items()):
                if isinstance(value, type) and value.__module__ == module.__name__:
                    held += [_comparable(each) for each in own_attributes(value).values()]
                if not name.startswith("__") and not isinstance(value, types.ModuleType):
                    held.append((name, _comparable(value)))
        return self._snapshot(held)[0]

    def _snapshot(self, held: list[object]) -> tuple[str, set[str]]:
        snapshot = take_snapshot({"held": held}, self._scope)
        snapshot.release()
        fingerprint = os.urandom(16).hex() if snapshot.ran_out_of_memory else snapshot.digest
        return fingerprint, set(snapshot.needs)


def _by_name(group: Any) -> Collection[str]:
    """The packages that a cell can call into through a group, other than by its values' methods."""
    return group.packages if {Trait.LIBRARY, Trait.CODE}.intersection(group.traits) else ()


def _is_imported(cell: RunningCell, name: str) -> bool:
    live = cell.read.get(name)
    return name in cell.hints.get("borrowed", ()) or (live is not None and live.has(Trait.LIBRARY))


def _is_shown(value: Any, statement: Statement) -> bool:
    """Whether a value says nothing beyond the code that the statement reaches."""
    if type(value) is types.FunctionType:
        is_plain = not (value.__closure__ or value.__defaults__ or value.__kwdefaults__)
        return is_plain and any(value.__code__ is code for code, _ in statement.reached)
    return type(value) is types.MethodType and value.__name__ == "get_ipython"


def _configured_by_magics(code: types.CodeType) -> set[str]:
    found = set()
    for action in analyse_code(code).actions:
        if action.dotted == "get_ipython.run_line_magic" and action.texts:
            name, line = action.texts[0], " ".join(action.texts[1:]).strip()
            if name == "config" and line.startswith("InlineBackend."):
                found.add(CONFIG_ONLY + "matplotlib")
            elif magics.configures_ipython(name, line):
                found.add("IPython")
    return found


def _context_variables() -> dict[object, int]:
    return {variable: id(value) for variable, value in context_variables()}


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


def _position(file: Any) -> int | None:
    with suppress(OSError, ValueError):  # It is closed, or a pipe.
        return file.tell()
    return None


def _open_figures() -> int:
    """With any backend but the inline one, pyplot's current figure outlives its cell."""
    registry = sys.modules.get("matplotlib._pylab_helpers")
    return len(registry.Gcf.figs) if registry else 0


def _logging_settings() -> object:
    root = logging.root
    # Leave out a logger that is named after a module, since that module sets it up on import.
    own: list[Any] = [
        logger
        for name, logger in list(root.manager.loggerDict.items())
        if (getattr(logger, "level", 0) or getattr(logger, "handlers", ()))
        and (name.startswith("__main__") or name.partition(".")[0] not in sys.modules)
        and not _is_a_librarys(logger)
    ]
    return root.manager.disable, [
        (each.name, each.level, each.propagate, [*map(_handler_settings, each.handlers)])
        for each in (root, *own)
        if each.level or not all(isinstance(h, logging.NullHandler) for h in each.handlers)
    ]


@functools.cache
def _is_a_librarys(logger: object) -> bool:
    """Whether an installed module holds this logger, under whatever name it gave it."""
    scopes = (object_types.instance_dict(module) or {} for module in list(sys.modules.values()))
    installed = (scope for scope in scopes if "-packages" in str(scope.get("__file__")))
    return any(each is logger for scope in installed for each in list(scope.values()))


def _handler_settings(handler: Any) -> object:
    return id(handler), handler.level, id(handler.formatter)


def holds_log_buffer(obj: Any) -> bool:
    is_handler = issubclass(type(obj), logging.StreamHandler)
    return object_types.is_log_buffer(obj.stream if is_handler else obj)
