"""After a cell: what it read and changed, with its new values stored."""

from __future__ import annotations

import builtins
import os
import sys
import time
from collections.abc import Collection, Mapping
from typing import Any

from strata_kernel.common import disk
from strata_kernel.common.records import (
    RESULT,
    SETUP,
    Group,
    Report,
    blobs_of,
    digest,
    observes_setup,
    variant_name,
)
from strata_kernel.tracing import kinds, logs, pickling, snapshot
from strata_kernel.tracing.grouping import GroupBuilder, GroupContext
from strata_kernel.tracing.inputs import InputRestorer, opens_files_natively
from strata_kernel.tracing.live_values import is_library_thing
from strata_kernel.tracing.probes import CellUsage, StateProbe
from strata_kernel.tracing.snapshot import ImportedName
from strata_kernel.tracing.workspace import Workspace, workers

_PATIENCE_SECONDS = 1.0  # Storing may take this long, or a few times what computing took.
_PATIENCE_FACTOR = 5
_NATIVE_CLIENTS = frozenset(
    {"psycopg", "psycopg2", "MySQLdb", "pyodbc", "oracledb", "pymssql", "connectorx", "grpc"}
)
_READING_BUILTINS = {
    name: vars(builtins)[name]
    for name in (
        *("abs", "all", "any", "bool", "dict", "enumerate", "filter", "float", "int", "len"),
        *("isinstance", "list", "map", "max", "min", "print", "range", "repr", "reversed"),
        *("round", "set", "sorted", "str", "sum", "tuple", "zip"),
    )
}


class OutputRecorder:
    def __init__(self, space: Workspace, cell: InputRestorer) -> None:
        self._space, self._cell = space, cell

    def keep(self, value: object) -> str | None:
        with self._space.outside.recording(None):
            seen = pickling.take({"table": value}, self._space.scope, _PATIENCE_SECONDS)
            try:
                if not seen.storable or seen.needs or seen.contains(self._cell.secrets):
                    return None
                stored = snapshot.save(seen, self._cell.blobs)
                handle = snapshot.save_handle(stored, self._cell.blobs)
            except OSError:
                return None
            finally:
                seen.release()
        self._cell.kept += [handle, *blobs_of({"stored": stored})]
        return handle

    def report(self, succeeded: bool) -> Report:
        space = self._space
        seconds = time.perf_counter() - self._cell.began
        packages = space.modules.with_dependencies(self._cell.packages | space.modules.imported)
        native = opens_files_natively(packages)
        read, written = space.outside.conclude(self._cell.activity, native)
        usage = CellUsage(packages, bool(read or written or self._cell.activity.volatile))
        observed = space.state.noticed(usage)
        changed = space.state.changed()
        groups = self._cell.request.get("groups", {}).values()
        effects = [e for each in (self._cell.hints, *groups) for e in each.get("effects", ())]
        configured = space.setups.changed(effects, self._lookup)
        modules = space.modules.files_of(packages)
        report: Report = {
            "packages": sorted(packages),
            "observed": observed + [p.name for p in changed if p.depends_on_earlier_state],
            "files_read": read | modules,
            "files_written": written,
            "extended": [space.outside.disk.relative(p) for p in self._cell.activity.extended if p],
            "variables_read": sorted(
                self._cell.activity.variables | space.modules.variables_of(packages)
            ),
            "blobs": self._cell.kept,
        }
        hashed = space.outside.disk.hashed
        report["signatures"] = {v: [*hashed[v][0], hashed[v][1]] for v in read if v in hashed}
        if self._cell.activity.volatile or not _NATIVE_CLIENTS.isdisjoint(packages):
            report["volatile"] = self._cell.activity.volatile or "it used a database or a service"
        if not succeeded:
            report["mutated"] = self._discard(changed, configured)
            return report
        lineage = self._lineage(report)
        nonce = os.urandom(8) if "volatile" in report else self._cell.request.get("nonce")
        files = [view for view in (*read, *written) if not view.startswith(disk.PREFIXES)]
        files += [disk.path_of(view) for view in read if view.startswith((disk.GLOB, disk.TREE))]
        for group in groups:  # Such as an open file.
            files += group.get("paths", ()) if "hidden" in group.get("traits", ()) else ()
        context = GroupContext(
            self._cell.blobs,
            digest(lineage, nonce),
            max(_PATIENCE_SECONDS, _PATIENCE_FACTOR * seconds),
            self._cell.secrets,
            files,
            space.modules,
        )
        if "variant" in self._cell.request:
            return report | self._record_apart(context, changed, configured)
        return report | self._record(context, lineage, changed, configured)

    def _lineage(self, report: Report) -> str:
        """A hash of all that the cell turned out to depend on."""
        request = self._cell.request
        setups = request.get("setups", {}).items()
        return digest(
            request["lineage"],
            sorted(report["files_read"].items()),
            list(map(os.environ.get, report["variables_read"])),
            sorted(filter(None, map(request.get("values", {}).get, report["observed"]))),
            sorted(v for n, v in setups if observes_setup(n[len(SETUP) :], report["packages"])),
        )

    def _lookup(self, name: str) -> Any:
        return self._space.scope.namespace.get(name, self._cell.before.get(name))

    def _discard(self, changed: list[StateProbe], configured: Collection[str]) -> list[str]:
        """A failed cell leaves nothing behind. Returns the names of what it had changed."""
        space = self._space
        names = [*space.shell.bindings(self._cell.before), *self._cell.handed_over]
        for resident in set(self._cell.read.values()):
            if resident.has("hidden") or (
                resident.has("mutable") and not resident.refresh_fingerprint(space.scope)
            ):
                space.residents.drop(resident)
                names += resident.values
        for probe in changed:
            probe.applied = ""
        setups = [SETUP + package for package in configured]
        space.setups.applied |= dict.fromkeys(setups, "")
        return [*names, *setups, *(probe.name for probe in changed)]

    def _record(
        self, context: GroupContext, lineage: str, changed: list[StateProbe], configured: set[str]
    ) -> Report:
        space, request = self._space, self._cell.request
        namespace = space.scope.namespace
        written = space.shell.bindings(self._cell.before)
        had = (*self._cell.read, *self._cell.handed_over)
        deleted = [name for name in had if name[0] != "@" and name not in namespace]
        grouper = GroupBuilder(space.residents, context)
        at_risk = () if self._only_looked(written) else self._cell.read.values()
        for resident in dict.fromkeys(at_risk):
            if resident.has("mutable"):
                live = request.get("live", {}).get(resident.group["id"], resident.values)
                grouper.read(resident, [n for n in live if n not in written and n not in deleted])
        for name, value in written.items():
            grouper.wrote(
                name, value, self._borrowed(name, value), self._cell.handed_over.get(name)
            )
        for probe in changed:
            grouper.wrote(probe.name, probe.difference())
        unkept = [SETUP + package for package in sorted(configured)]
        for result in space.shell.take_result():
            if request.get("keep_result"):
                grouper.wrote(RESULT + request["cell"], result)
            else:
                unkept.append(RESULT + request["cell"])
        outcome = grouper.finish()
        needs = self._code_handed_to_libraries() if configured else []
        groups = outcome.groups + [_by_lineage(name, lineage, needs) for name in unkept]
        for group in groups if "logging" in configured else ():
            if f"{SETUP}logging" in group["hashes"]:
                group["logs_to"] = sorted(n for n, v in namespace.items() if logs.holds_buffer(v))
        ids = {name: group["id"] for group in groups for name in group["hashes"]}
        for probe in changed:
            probe.applied = ids[probe.name]
        space.setups.applied |= {name: ids[name] for name in unkept if name.startswith(SETUP)}
        for name in deleted:
            space.residents.forget(name)
        self._keep_globals_for_workers(groups)
        return {
            "groups": groups,
            "deleted": deleted,
            "mutated": outcome.mutated,
            "regrouped": outcome.regrouped,
        }

    def _only_looked(self, written: Mapping[str, object]) -> bool:
        """Whether the cell cannot have changed its inputs or kept a part of them.

        Its syntax changes nothing, and neither does anything that it could find to call.
        """
        cell, names = self._cell, self._cell.hints.get("looks_at")
        if not names or cell.handed_over or cell.request.get("keep_result"):
            return False
        return (
            not self._space.background
            and all(r.has("plain") or _are_atoms(r.values) for r in cell.read.values())
            and all(n in cell.read or (n not in cell.before and _is_harmless(n)) for n in names)
            and _are_atoms(written)
            and cell.read.keys().isdisjoint(written)
        )

    def _record_apart(
        self, context: GroupContext, changed: list[StateProbe], configured: set[str]
    ) -> Report:
        """Record a variant's variables under names of its own, and undo all else that it did."""
        space, request = self._space, self._cell.request
        namespace = space.scope.namespace
        bound = space.shell.bindings(self._cell.before).keys() | self._cell.hints.get("binds", ())
        hidden = {name for name, resident in self._cell.read.items() if resident.has("hidden")}
        mutated = [name for name in self._discard(changed, configured) if name in self._cell.read]
        others = {*mutated, *request["kept"]} - hidden - self._cell.provided.keys()
        names = bound | {n for n in others if not is_library_thing(namespace.get(n))}
        names &= namespace.keys()
        grouper = GroupBuilder(space.residents, context)
        for name in sorted(names):
            private = variant_name(request["cell"], request["variant"], name)
            grouper.wrote(private, namespace[name], self._borrowed(name, namespace[name]))
        space.shell.take_result()
        groups = grouper.finish().groups
        # Its values may share objects with its inputs, which other cells must find unshared.
        inputs = [resident.group for resident in self._cell.read.values()]
        sharing = groups if all("stored" in group for group in groups) else [*groups, *inputs]
        space.residents.drop_stored(group["id"] for group in sharing)
        notes = {"changed": sorted(names & (bound | {*mutated}))}
        return {"groups": groups, "regrouped": list(self._cell.read), "notes": notes}

    def _code_handed_to_libraries(self) -> list[str]:
        handed = self._cell.hints.get("handed", {}).items()
        return sorted(
            n for n, late in handed if late or kinds.package_of(self._lookup(n)) == "__main__"
        )

    def _borrowed(self, name: str, value: object) -> ImportedName | None:
        """The import that bound this value, if one did."""
        if type(value) in kinds.ATOMS:
            return None
        places = [(module, name) for module in self._cell.hints.get("stars", ())]
        if place := self._cell.hints.get("borrowed", {}).get(name):
            places.append(place.partition(":")[::2])
        for module, attribute in reversed(places):
            if getattr(sys.modules.get(module), attribute, None) is value:
                return ImportedName(module, attribute)
        return None

    def _keep_globals_for_workers(self, written: list[Group]) -> None:
        groups = (*written, *self._cell.request.get("groups", {}).values())
        needs = {name for group in groups for name in group.get("needs", ())}
        if not needs:
            return
        namespace = self._space.scope.namespace
        names = {name: namespace[name] for name in needs & namespace.keys()}
        for worker in workers() - self._cell.workers:
            alive = getattr(worker, "is_alive", None) or (lambda task=worker: not task.done())
            self._space.background.append((alive, names))


def _are_atoms(values: Mapping[str, object]) -> bool:
    return all(type(value) in kinds.ATOMS for value in values.values())


def _is_harmless(name: str) -> bool:
    """For a name that no cell above provides: the cell's own, or a built-in that only reads."""
    return vars(builtins).get(name) is _READING_BUILTINS.get(name)


def _by_lineage(name: str, lineage: str, needs: list[str]) -> Group:
    version = digest(lineage, name)
    return {"id": version, "hashes": {name: version}, "needs": needs}
