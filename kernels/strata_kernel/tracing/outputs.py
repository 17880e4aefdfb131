"""After a cell: reporting what it read and changed, and storing its new values."""

from __future__ import annotations

import contextvars
import math
import os
import sys
import time
import types
from collections.abc import Collection
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, NamedTuple

from strata_kernel.common.code import analyse_code
from strata_kernel.common.records import (
    NAMED_BY_DATA,
    NameKind,
    Report,
    Request,
    Stored,
    Trait,
    blobs_of,
    digest,
    is_third_party,
    is_variable,
    observes_setup,
    variant_name,
)
from strata_kernel.rules import calls, libraries
from strata_kernel.tracing import (
    cell_files,
    hidden_functions,
    import_graph,
    read_only,
    statements,
    variants,
)
from strata_kernel.tracing.cell import RunningCell
from strata_kernel.tracing.clocks import AmbientTracer
from strata_kernel.tracing.files import IOTracer
from strata_kernel.tracing.grouping import GroupBuilder, GroupContext
from strata_kernel.tracing.imports import ImportTracer
from strata_kernel.tracing.library_config import ConfigTracer, holds_log_buffer
from strata_kernel.tracing.live_values import AliasGroup, LiveValues
from strata_kernel.tracing.object_types import (
    ATOMS,
    belongs_to_library,
    captures_output,
    package_of,
)
from strata_kernel.tracing.pickling import take_snapshot
from strata_kernel.tracing.probes import CellUsage, StateProbe
from strata_kernel.tracing.process_state import ProcessProbes
from strata_kernel.tracing.shell import ShellState
from strata_kernel.tracing.snapshot import OPTIONS, ImportedName, NotebookScope, save_handle
from strata_kernel.tracing.threads import BackgroundWork

# Pickling one value may take this long, or this many times as long as the cell took.
_PICKLING_SECONDS = 1.0
_PICKLING_FACTOR = 5
_CHEAP_SECONDS = 2.0  # A cell this quick is replayed rather than trust a doubtful pickle.


class _StateChanges(NamedTuple):
    """What a cell changed outside its variables."""

    probes: list[StateProbe]
    setups: dict[str, list[object]]  # By name, sorted. See `library_config.Changes`.


@dataclass
class OutputRecorder:
    """The step after a cell, which finds what the cell read and wrote, and makes its `Report`."""

    shell: ShellState
    scope: NotebookScope
    values: LiveValues
    io: IOTracer
    state: ProcessProbes
    imports: ImportTracer
    config: ConfigTracer
    background: BackgroundWork
    ambient: AmbientTracer

    def store_table(self, cell: RunningCell, table: object, options: dict[str, Any]) -> str | None:
        """Store a table that belongs to no variable, and its display options. Returns a handle."""
        with self.io.recording(None), suppress(OSError, MemoryError):
            if stored := self._store_apart(cell, {"table": table}, with_globals=False):
                parts = [stored]
                # `float_format` may be any callable, so try again without it if need be.
                for kept in (options, {**options, "float_format": None}) if options else ():
                    if own := self._store_apart(cell, {OPTIONS: kept}, with_globals=True):
                        parts.append(own)
                        break
                handle = save_handle(cell.blobs, *parts)
                cell.output_blobs += [handle, *(b for p in parts for b in blobs_of({"stored": p}))]
                return handle
        return None

    def _store_apart(
        self, cell: RunningCell, values: dict[str, object], with_globals: bool
    ) -> Stored | None:
        """Store values so that they load without the notebook. None if that cannot be done."""
        namespace = self.scope.namespace
        snapshot = take_snapshot(values, self.scope, _PICKLING_SECONDS)
        try:
            needs = snapshot.needs - values.keys()
            if needs and not (with_globals and all(map(is_variable, needs))):
                return None
            if more := {name: namespace[name] for name in sorted(needs & namespace.keys())}:
                return self._store_apart(cell, values | more, with_globals)
            if not snapshot.storable or snapshot.contains(cell.secrets):
                return None
            return snapshot.save(cell.blobs)
        finally:
            snapshot.release()

    def report(self, cell: RunningCell, succeeded: bool, was_stopped: bool) -> Report:
        """What a cell did before an error or a stop is recorded too."""
        ambient = self.ambient.reads
        seconds = time.perf_counter() - cell.began
        imported = self.imports.imported | import_graph.imported_by(import_graph.NOTEBOOK)
        named = self.imports.local_among(cell.activity.unpickled | import_graph.imported_by_name())
        packages = self.imports.with_dependencies(cell.packages | imported | named)
        report, paths = cell_files.end(self.io, cell, packages)
        did_io = report["files_read"] or report["files_written"] or "volatile" in report
        observed = self.state.observed(CellUsage(packages, bool(did_io)))
        changes = self._state_changes(cell)
        self.imports.note_cached_reads(packages, cell.activity)
        modules = self.imports.files_of(packages)
        report["modules"] = [
            view.path
            for view in modules
            if view.aspect == "content"
            and not named  # Any of their functions may be meant, so whole files count.
            and view.path.endswith(".py")
            and view.path not in report["files_read"]
        ]
        report["files_read"] |= {view.encode(): each for view, each in modules.items()}
        report |= {
            "packages": sorted(packages),
            "observed": observed + [p.name for p in changes.probes if p.depends_on_earlier_state],
            "variables_read": sorted(cell.activity.variables | self.imports.variables_of(packages)),
            "blobs": cell.output_blobs,
            "libraries": sorted(import_graph.closure(filter(is_third_party, packages))),
            "extended_by": import_graph.extending(cell.request.get("unused_imports", ()), packages),
            "looked_up": cell.looked_up,
            "location": ambient.location,
            "chance": ambient.entropy or self.state.drew_unseeded(observed),
        }
        if cell.loaded:
            report["loaded"] = cell.loaded
        if ambient.date:
            report.setdefault("volatile", "it reads today's date")
        is_part = "variant" in cell.request or "loop" in cell.request
        if is_part and not succeeded:
            report["mutated"] = self._discard(cell, changes)
            return report
        lineage = _lineage(cell.request["lineage"], cell.request, report)
        if was_stopped:  # No other run makes these values, so none may pass for them or redo them.
            lineage = digest(lineage, os.urandom(8))
        is_repeatable = not (was_stopped or report["files_written"] or "volatile" in report)
        nonce = os.urandom(8) if "volatile" in report else cell.request.get("nonce")
        cell.blobs.may_use_floor |= was_stopped or "volatile" in report
        if cell.blobs.may_use_floor or not is_repeatable:  # No crash may cost these values.
            cell.blobs.writer = None
        context = GroupContext(
            cell.blobs,
            digest(lineage, nonce),
            max(_PICKLING_SECONDS, _PICKLING_FACTOR * seconds),
            cell.secrets,
            paths,
            self.io.fingerprinter.root,
            cell.hints.get("forward", ()),
            cell,
            seconds < _CHEAP_SECONDS and is_repeatable,
            seconds
            if is_repeatable and not did_io and _can_lose_values(cell, report)
            else math.inf,
        )
        builder = GroupBuilder(self.values, self.scope, self.imports, context)
        with cell_files.while_storing(self.io, report):
            if "variant" in cell.request:
                report |= self._record_variant(cell, builder, changes)
            else:
                report |= self._record(cell, builder, changes, lineage, report)
        report["location"] |= builder.holds_location
        if named:
            report["notes"] = {**report.get("notes", {}), NAMED_BY_DATA: True}
        return report

    def _state_changes(self, cell: RunningCell) -> _StateChanges:
        probes = self.state.changed()
        setups = self.config.end_cell(cell)
        if cell.hints.get("magic_effects"):
            setups.setdefault("IPython", []).append("annotations")
        return _StateChanges(
            probes, {NameKind.SETUP.name_for(s): setups[s] for s in sorted(setups)}
        )

    def _value_of(self, cell: RunningCell, name: str) -> Any:
        return self.scope.namespace.get(name, cell.before.get(name))

    def _discard(self, cell: RunningCell, changes: _StateChanges) -> list[str]:
        """Keep later cells from seeing what this one changed. Returns the changed names."""
        names = [*self.shell.bindings(cell.before), *cell.rebindable]
        for live in set(cell.read.values()):
            if live.has(Trait.OPAQUE) or (
                live.has(Trait.MUTABLE) and live.refresh_fingerprint(self.scope)
            ):
                self.values.drop(live)
                names += live.values
        # No group has the empty id, so the next cell has this state restored or replayed.
        for probe in changes.probes:
            probe.applied = ""
        self.config.applied |= dict.fromkeys(changes.setups, "")
        return [*names, *changes.setups, *(probe.name for probe in changes.probes)]

    def _record(
        self,
        cell: RunningCell,
        builder: GroupBuilder,
        changes: _StateChanges,
        lineage: str,
        report: Report,
    ) -> Report:
        request, namespace = cell.request, self.scope.namespace
        written = self.shell.bindings(cell.before)
        deleted = [
            n for n in (*cell.read, *cell.rebindable) if is_variable(n) and n not in namespace
        ]
        unchanged = () if self.background.running else read_only.unchanged_inputs(cell, written)
        for live in dict.fromkeys(cell.read.values()):
            if live.has(Trait.MUTABLE) and live not in unchanged:
                names = request.get("live", {}).get(live.group.id, live.values)
                builder.add_read(live, [n for n in names if n not in written and n not in deleted])
        for name, value in written.items():
            builder.add_write(name, value, _import_of(cell, name, value), cell.rebindable.get(name))
        for probe in changes.probes:
            builder.add_write(probe.name, probe.difference())
        unstored = {}
        if (result := self.shell.take_result()) is not None:
            name = NameKind.RESULT.name_for(request["cell"])
            if request.get("keep_result"):
                builder.add_write(name, result)
            else:
                unstored[name] = lineage
        builder.build()
        needs = self._code_given_to_libraries(cell) if changes.setups else []
        state = [
            group.id for group in builder.groups if any(map(NameKind.STATE.matches, group.hashes))
        ]
        for name, how in changes.setups.items():
            # If its statements say all, the rest of the cell can be edited freely.
            basis = digest(request.get("setups", {}).get(name), how, state)
            own = _lineage(basis, request, report, report["modules"]) if all(how) else lineage
            unstored[name] = digest(own, os.urandom(8)) if self.ambient.reads.date else own
        groups = builder.groups + [self._unstored_group(n, v, needs) for n, v in unstored.items()]
        ids = {name: group.id for group in groups for name in group.hashes}
        for probe in changes.probes:
            probe.applied = ids[probe.name]
        self.config.applied |= {name: ids[name] for name in changes.setups}
        for name in deleted:
            self.values.forget(name)
        self._keep_globals_of_new_work(cell, groups)
        return {
            "groups": [group.encode() for group in groups],
            "deleted": deleted,
            "mutated": builder.mutated,
            "regrouped": builder.regrouped,
            "timers": [n for n, v in written.items() if self.ambient.reads.is_timer_reading(v)],
        }

    def _record_variant(
        self, cell: RunningCell, builder: GroupBuilder, changes: _StateChanges
    ) -> Report:
        """Record a variant's variables under names of its own, and discard all else that it did."""
        request, namespace = cell.request, self.scope.namespace
        bound = self.shell.bindings(cell.before).keys() | cell.hints.get("binds", ())
        opaque = {name for name, live in cell.read.items() if live.has(Trait.OPAQUE)}
        mutated = {name for name in self._discard(cell, changes) if name in cell.read}
        others = {*mutated, *request["kept"]} - opaque - cell.provided.keys()
        names = bound | {n for n in others if not belongs_to_library(namespace.get(n))}
        names &= namespace.keys()
        variants.bind_methods(namespace, names, request["file"])
        for name in sorted(names):
            private = variant_name(request["cell"], request["variant"], name)
            builder.add_write(private, namespace[name], _import_of(cell, name, namespace[name]))
        self.shell.take_result()
        builder.build()
        # Its values may share objects with its inputs, which other cells must find unshared. So
        # unload its values, and if one of them cannot be loaded again, unload the inputs too.
        self.values.unload(group.id for group in builder.groups)
        if any(group.stored is None for group in builder.groups):
            self.values.unload(live.group.id for live in cell.read.values())
        return {
            "groups": [group.encode() for group in builder.groups],
            "regrouped": list(cell.read),
            "notes": {"changed": sorted(names & (bound | mutated))},
        }

    def _keep_globals_of_new_work(self, cell: RunningCell, groups: list[AliasGroup]) -> None:
        namespace = self.scope.namespace
        needed = {name for group in (*groups, *cell.groups.values()) for name in group.needs}
        if self.background.started():  # Its target may be a lambda, which is in no group.
            for code in hidden_functions.code_from(cell.request["file"], namespace):
                needed |= analyse_code(code).reads
        if needed:
            self.background.keep_for_new_work({n: namespace[n] for n in needed & namespace.keys()})

    def _code_given_to_libraries(self, cell: RunningCell) -> list[str]:
        """The globals that a library may use later, through a callback that the cell gave it."""
        return sorted(
            name
            for name, in_lambda in cell.hints.get("handed", {}).items()
            if in_lambda or package_of(self._value_of(cell, name)) == "__main__"
        )

    def _unstored_group(self, name: str, lineage: str, needs: list[str]) -> AliasGroup:
        """The group of a name that has no value to hash, and is identified by how it was made."""
        version = digest(lineage, name)
        group = AliasGroup(version, {name: version}, needs=needs)
        if name == NameKind.SETUP.name_for("logging"):
            group.logs_to = [n for n, v in self.scope.namespace.items() if holds_log_buffer(v)]
        elif name == NameKind.SETUP.name_for("sys"):  # Any cell below may print into these.
            buffers = (n for n, v in self.scope.namespace.items() if captures_output(v))
            group.needs = sorted({*needs, *buffers})
        elif name == NameKind.SETUP.name_for("builtins"):
            group.needs = sorted({*needs, *self.config.globals_of_builtins()})
        return group


def _can_lose_values(cell: RunningCell, report: Report) -> bool:
    """Whether its values may be written from the running kernel. See `strata_kernel.background`."""
    if report["chance"] or cell.loaded or any(g.stored is None for g in cell.groups.values()):
        return False
    # The kernel drops the values of these at once, and their memory could come to hold a secret.
    return not (cell.secrets or cell.request.keys() & {"early", "variant", "loop"})


def _lineage(basis: str, request: Request, report: Report, less: Collection[str] = ()) -> str:
    """A hash of `basis`, and of what the cell turned out to read, but variables and `less`."""
    setups = [
        version
        for name, version in request.get("setups", {}).items()
        if observes_setup(NameKind.SETUP.subject_of(name), report["packages"], report["libraries"])
    ]
    return digest(
        basis,
        # Not the lookups that failed, which a library may make only the first time that it is used.
        sorted(item for item in report["files_read"].items() if item[1] and item[0] not in less),
        list(map(os.environ.get, report["variables_read"])),
        sorted(filter(None, map(request.get("values", {}).get, report["observed"]))),
        sorted(setups),
        *report.get("loaded", ()),
    )


def _import_of(cell: RunningCell, name: str, value: object) -> ImportedName | None:
    """The `from ... import` that bound this value, if one did."""
    if type(value) in ATOMS:
        return None
    origins = [(module, name) for module in cell.hints.get("stars", ())]
    if origin := cell.hints.get("borrowed", {}).get(name):
        module, _, attribute = origin.partition(":")
        origins.append((module, attribute))
    for module, attribute in reversed(origins):
        if getattr(sys.modules.get(module), attribute, None) is value:
            return ImportedName(module, attribute)
    return _getter_of(cell.hints.get("getters", {}).get(name), value)


def _getter_of(dotted: str | None, value: object) -> ImportedName | None:
    """A library's function that gives this very object each time, as `get_context` does."""
    getter = statements.resolve(dotted, vars(sys.modules["__main__"])) if dotted else None
    if not isinstance(getter, types.FunctionType | types.BuiltinFunctionType):
        return None
    module, name = getter.__module__ or "", getter.__name__
    if not is_third_party(package := module.partition(".")[0]) or package == "__main__":
        return None
    is_exported = getattr(sys.modules.get(module), name, None) is getter
    if not is_exported or libraries.NOT_CONFIGURATION.match(f"{module}."):
        return None
    # Calling it again is safe only if its name, or where its result is kept, says that it gets.
    context = contextvars.copy_context()
    is_kept = any(each is value for each in context.values())
    if is_kept or calls.GETTER.match((dotted or "").rpartition(".")[2]):
        with suppress(Exception):
            if context.run(getter) is value:
                return ImportedName(module, name, is_called=True)
    return None
