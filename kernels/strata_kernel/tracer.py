"""Arranges the state that a cell should see, and afterwards reports what the cell did.

The namespace holds only what the cell may read. So whatever else is in it afterwards, the cell
bound, and a name that the notebook no longer defines cannot linger.
"""

from __future__ import annotations

import asyncio
import contextlib
import io
import os
import pkgutil
import sys
import threading
import time
import traceback
import warnings
from collections.abc import Callable, Collection, Iterator
from pathlib import Path
from typing import Any

from strata_kernel import lent
from strata_kernel.common import disk
from strata_kernel.common.blobs import Blobs
from strata_kernel.common.records import (
    RESULT,
    SETUP,
    STATE,
    Group,
    Report,
    Request,
    blobs_of,
    digest,
    is_third_party,
    observes_setup,
    variant_name,
)
from strata_kernel.tracing import kinds, snapshot, storage
from strata_kernel.tracing.definitions import Classes
from strata_kernel.tracing.grouping import Context, Grouper
from strata_kernel.tracing.modules import Modules
from strata_kernel.tracing.outside import Activity, Outside
from strata_kernel.tracing.passes import conclude_pass
from strata_kernel.tracing.probes import Probe, ProcessState, Usage
from strata_kernel.tracing.residents import Resident, Residents, is_library_thing
from strata_kernel.tracing.setups import Setups
from strata_kernel.tracing.shell import ShellView
from strata_kernel.tracing.snapshot import Borrowed, Scope

_PATIENCE_SECONDS = 1.0  # Storing may take this long, or a few times what computing took.
_PATIENCE_FACTOR = 5
_OPEN_FILES_NATIVELY = frozenset({"sqlite3", "dbm", "shelve", "ctypes", "multiprocessing"})
_NATIVE_CLIENTS = frozenset(
    {"psycopg", "psycopg2", "MySQLdb", "pyodbc", "oracledb", "pymssql", "connectorx", "grpc"}
)

_tracer: Tracer | None = None


def keep_table(value: object) -> str | None:
    """Store a displayed table so that it can be paged later, and return a handle for it."""
    return _tracer.run.keep(value) if _tracer and _tracer.run else None


class Tracer:
    def __init__(self, shell: Any) -> None:
        global _tracer
        self.shell = ShellView(shell)
        self.scope = Scope(shell.user_ns, Classes())
        self.residents = Residents(self.scope)
        self.outside = Outside()
        self.state = ProcessState()
        self.modules = Modules(self.outside, self.state)
        self.setups = Setups(self.modules, self.scope)
        self.run: CellRun | None = None
        # Threads and tasks that cells left running, and the globals that their code needs.
        self.background: list[tuple[Callable[[], bool], dict[str, Any]]] = []
        _tracer = self

    def begin(self, request: Request, code: str) -> CellRun:
        self.run = run = CellRun(self, request)
        try:
            with _muted():
                run.refusal = run.arrange()
        except BaseException:  # An interrupt included: the state is unknown either way.
            run.refusal = {"fault": traceback.format_exc()}
        return run

    def expose(self) -> None:
        """Bind every variable, for completion and for widgets' callbacks."""
        if self.run is None:
            self.scope.namespace.update(self.residents.expose())


class CellRun:
    """One cell, from `arrange` to `finish`."""

    def __init__(self, tracer: Tracer, request: Request) -> None:
        self.refusal: Report | None = None
        self._tracer, self._request = tracer, request
        self._hints = request.get("hints", {})
        self._blobs = Blobs(Path(request["blobs"]))
        self._secrets = [secret.encode() for secret in request.get("secrets", ())]
        self._activity = Activity()
        self._kept: list[str] = []
        self._read: dict[str, Resident] = {}
        self._handed_over: dict[str, Resident] = {}
        self._before: dict[str, Any] = {}
        self._shadowed: dict[str, str | None] = {}
        self._packages: set[str] = set()
        self._provided: dict[str, Any] = {}

    @property
    def request(self) -> Request:
        return self._request

    def arrange(self) -> Report | None:
        tracer, request = self._tracer, self._request
        tracer.shell.clear()
        tracer.scope.classes.begin(request["cell"])
        tracer.outside.in_notebook(request["folder"])
        if file := tracer.modules.outdated():
            return {"spoiled": f"{file} has changed"}
        groups = request.get("groups", {})
        wanted = {name: groups[each] for name, each in request.get("values", {}).items()}
        state = {name: wanted.pop(name) for name in list(wanted) if name.startswith(STATE)}
        settings, missing = tracer.residents.obtain(state, self._blobs)
        if missing:
            return {"missing": missing}
        tracer.state.arrange({n: (r.group["id"], r.values[n]) for n, r in settings.items()})
        self._set_variables(request.get("variables", {}))

        named = {name.partition(".")[0] for name in self._hints.get("imports", ())}
        named.update(p for group in wanted.values() for p in group.get("packages", ()))
        if "pyarrow" in named:
            lent.prepare_for_arrow_tables()
        self._packages = tracer.modules.with_dependencies(named)
        if refusal := self._check_setups():
            return refusal
        tracer.modules.preload(request.get("preload", ()), self._packages)
        self._read, missing = tracer.residents.obtain(wanted, self._blobs)
        if missing:
            return {"missing": missing}
        self._packages = tracer.modules.with_dependencies(named)
        for name, provider in request.get("provided", {}).items():
            try:
                self._provided[name] = pkgutil.resolve_name(provider)(name)
            except (Exception, KeyboardInterrupt) as error:
                return {"error": str(error) or type(error).__name__}
        self._bind()
        self._start_watching()
        return None

    def finish(self, succeeded: bool) -> Report:
        tracer = self._tracer
        ending: Report = {}
        if succeeded and self.refusal is None and (loop := self._request.get("loop")):
            ending = conclude_pass(*loop, tracer.scope.namespace)
        tracer.outside.activity = None
        try:
            if self.refusal is not None or not self._request.get("observe", True):
                report = self.refusal or {}
            else:
                with _muted():
                    report = self._observe(succeeded and "error" not in ending) | ending
        except BaseException:
            report = {"fault": traceback.format_exc()}
        if self._request.get("observe", True):
            self._set_variables(self._shadowed)
        tracer.run = None
        self._read, self._handed_over, self._before = {}, {}, {}
        report["resident"] = [*tracer.residents.unstored_ids, *tracer.setups.applied.values()]
        return report

    def keep(self, value: object) -> str | None:
        with self._tracer.outside.recording(None):
            seen = snapshot.take({"table": value}, self._tracer.scope, _PATIENCE_SECONDS)
            try:
                if not seen.storable or seen.needs or seen.contains(self._secrets):
                    return None
                stored = storage.save(seen, self._blobs)
                handle = storage.save_handle(stored, self._blobs)
            except OSError:
                return None
            finally:
                seen.release()
        self._kept += [handle, *blobs_of({"stored": stored})]
        return handle

    def _check_setups(self) -> Report | None:
        setups, wanted = self._tracer.setups, self._request.get("setups", {})
        if name := setups.conflict(wanted, self._packages):
            return {"spoiled": f"{name.removeprefix(SETUP)} is configured differently"}
        missing = setups.missing(wanted, self._packages)
        return {"missing": missing} if missing else None

    def _set_variables(self, variables: dict[str, Any]) -> None:
        if not variables:
            return
        self._shadowed = {name: os.environ.get(name) for name in variables}
        with self._tracer.state.absorbing():
            for name, value in variables.items():
                os.environ.pop(name, None) if value is None else os.environ.update({name: value})

    def _bind(self) -> None:
        tracer, request = self._tracer, self._request
        namespace = tracer.scope.namespace
        tracer.background = [(alive, names) for alive, names in tracer.background if alive()]
        for _, names in tracer.background:
            namespace.update({n: v for n, v in names.items() if n not in request.get("absent", ())})
        values = {name: resident.values[name] for name, resident in self._read.items()}
        namespace.update({name: value for name, value in values.items() if name[0] != "@"})
        namespace.update(self._provided)
        aliases = {alias: values[name] for alias, name in request.get("aliases", {}).items()}
        tracer.shell.prepare(request, aliases)
        for resident in set(self._read.values()):
            if resident.has("mutable") and not resident.fingerprint:
                resident.refresh_fingerprint(tracer.scope)
                resident.start_watch()
        self._before = dict(namespace)
        # What the cell rebinds or deletes must be freed then, as it is in a plain kernel.
        for name in self._hints.get("binds", ()):
            found = self._read.get(name)
            if found is None:
                tracer.residents.forget(name)
            elif found.has("mutable") and len(found.values) == 1 and not found.opaque:
                tracer.residents.drop(found)
                found.values, found.watch = {}, None
                self._handed_over[name] = self._read.pop(name)
                del self._before[name]

    def _start_watching(self) -> None:
        tracer = self._tracer
        groups = self._request.get("groups", {}).values()
        paths = [*self._hints.get("paths", ()), *(p for g in groups for p in g.get("paths", ()))]
        if mounts := self._request.get("mounts"):
            from strata_kernel.mounts.access import Access

            native = any(is_third_party(p) or p in _OPEN_FILES_NATIVELY for p in self._packages)
            Access(mounts, self._request["folder"]).watch(tracer.outside, self._activity, native)
            paths[:0] = (mount["path"] for mount in mounts)
        tracer.outside.name(self._activity, dict.fromkeys(paths))
        tracer.modules.begin()
        tracer.setups.watch(self._packages, (self._before.get(name) for name in self._read))
        tracer.state.mark()
        self._workers = _workers()
        self._began = time.perf_counter()
        tracer.outside.activity = self._activity

    def _observe(self, succeeded: bool) -> Report:
        tracer = self._tracer
        seconds = time.perf_counter() - self._began
        packages = tracer.modules.with_dependencies(self._packages | tracer.modules.imported)
        native = any(is_third_party(p) or p in _OPEN_FILES_NATIVELY for p in packages)
        read, written = tracer.outside.conclude(self._activity, native)
        usage = Usage(packages, bool(read or written or self._activity.volatile))
        observed = tracer.state.noticed(usage)
        changed = tracer.state.changed()
        configured = tracer.setups.changed(self._hints.get("effects", ()), self._lookup)
        modules = tracer.modules.files_of(packages)
        report: Report = {
            "packages": sorted(packages),
            "observed": observed + [p.name for p in changed if p.depends_on_earlier_state],
            "files_read": read | modules,
            "files_written": written,
            "extended": [tracer.outside.disk.relative(p) for p in self._activity.extended if p],
            "variables_read": sorted(
                self._activity.variables | tracer.modules.variables_of(packages)
            ),
            "blobs": self._kept,
        }
        hashed = tracer.outside.disk.hashed
        report["signatures"] = {v: [*hashed[v][0], hashed[v][1]] for v in read if v in hashed}
        if self._activity.volatile or not _NATIVE_CLIENTS.isdisjoint(packages):
            report["volatile"] = self._activity.volatile or "it used a database or a service"
        if not succeeded:
            report["mutated"] = self._discard(changed, configured)
            return report
        lineage = self._lineage(report)
        nonce = os.urandom(8) if "volatile" in report else self._request.get("nonce")
        files = [view for view in (*read, *written) if not view.startswith(disk.PREFIXES)]
        files += [disk.path_of(view) for view in read if view.startswith((disk.GLOB, disk.TREE))]
        context = Context(
            self._blobs,
            digest(lineage, nonce),
            max(_PATIENCE_SECONDS, _PATIENCE_FACTOR * seconds),
            self._secrets,
            files,
            tracer.modules,
        )
        if "variant" in self._request:
            return report | self._record_apart(context, changed, configured)
        return report | self._record(context, lineage, changed, configured)

    def _lineage(self, report: Report) -> str:
        """A hash of all that the cell turned out to depend on."""
        request = self._request
        setups = request.get("setups", {}).items()
        return digest(
            request["lineage"],
            sorted(report["files_read"].items()),
            list(map(os.environ.get, report["variables_read"])),
            sorted(filter(None, map(request.get("values", {}).get, report["observed"]))),
            sorted(v for n, v in setups if observes_setup(n[len(SETUP) :], report["packages"])),
        )

    def _lookup(self, name: str) -> Any:
        return self._tracer.scope.namespace.get(name, self._before.get(name))

    def _discard(self, changed: list[Probe], configured: Collection[str]) -> list[str]:
        """A failed cell leaves nothing behind. Returns the names of what it had changed."""
        tracer = self._tracer
        names = [*tracer.shell.bindings(self._before), *self._handed_over]
        for resident in set(self._read.values()):
            if resident.has("hidden") or (
                resident.has("mutable") and not resident.refresh_fingerprint(tracer.scope)
            ):
                tracer.residents.drop(resident)
                names += resident.values
        for probe in changed:
            probe.applied = ""
        setups = [SETUP + package for package in configured]
        tracer.setups.applied |= dict.fromkeys(setups, "")
        return [*names, *setups, *(probe.name for probe in changed)]

    def _record(
        self, context: Context, lineage: str, changed: list[Probe], configured: set[str]
    ) -> Report:
        tracer, request = self._tracer, self._request
        namespace = tracer.scope.namespace
        written = tracer.shell.bindings(self._before)
        had = (*self._read, *self._handed_over)
        deleted = [name for name in had if name[0] != "@" and name not in namespace]
        grouper = Grouper(tracer.residents, context)
        for resident in dict.fromkeys(self._read.values()):
            if resident.has("mutable"):
                live = request.get("live", {}).get(resident.group["id"], resident.values)
                grouper.read(resident, [n for n in live if n not in written and n not in deleted])
        for name, value in written.items():
            grouper.wrote(name, value, self._borrowed(name, value), self._handed_over.get(name))
        for probe in changed:
            grouper.wrote(probe.name, probe.difference())
        unkept = [SETUP + package for package in sorted(configured)]
        for result in tracer.shell.take_result():
            if request.get("keep_result"):
                grouper.wrote(RESULT + request["cell"], result)
            else:
                unkept.append(RESULT + request["cell"])
        outcome = grouper.finish()
        needs = self._code_handed_to_libraries() if configured else []
        groups = outcome.groups + [_by_lineage(name, lineage, needs) for name in unkept]
        ids = {name: group["id"] for group in groups for name in group["hashes"]}
        for probe in changed:
            probe.applied = ids[probe.name]
        tracer.setups.applied |= {name: ids[name] for name in unkept if name.startswith(SETUP)}
        for name in deleted:
            tracer.residents.forget(name)
        self._keep_globals_for_workers(groups)
        return {
            "groups": groups,
            "deleted": deleted,
            "mutated": outcome.mutated,
            "regrouped": outcome.regrouped,
        }

    def _record_apart(self, context: Context, changed: list[Probe], configured: set[str]) -> Report:
        """Record a variant's variables under names of its own, and undo all else that it did."""
        tracer, request = self._tracer, self._request
        namespace = tracer.scope.namespace
        bound = tracer.shell.bindings(self._before).keys() | self._hints.get("binds", ())
        hidden = {name for name, resident in self._read.items() if resident.has("hidden")}
        mutated = [name for name in self._discard(changed, configured) if name in self._read]
        others = {*mutated, *request["kept"]} - hidden - self._provided.keys()
        names = bound | {n for n in others if not is_library_thing(namespace.get(n))}
        names &= namespace.keys()
        grouper = Grouper(tracer.residents, context)
        for name in sorted(names):
            private = variant_name(request["cell"], request["variant"], name)
            grouper.wrote(private, namespace[name], self._borrowed(name, namespace[name]))
        tracer.shell.take_result()
        groups = grouper.finish().groups
        # Its values may share objects with its inputs, which other cells must find unshared.
        inputs = [resident.group for resident in self._read.values()]
        sharing = groups if all("stored" in group for group in groups) else [*groups, *inputs]
        tracer.residents.drop_stored(group["id"] for group in sharing)
        notes = {"changed": sorted(names & (bound | {*mutated}))}
        return {"groups": groups, "regrouped": list(self._read), "notes": notes}

    def _code_handed_to_libraries(self) -> list[str]:
        handed = self._hints.get("handed", {}).items()
        return sorted(
            n for n, late in handed if late or kinds.package_of(self._lookup(n)) == "__main__"
        )

    def _borrowed(self, name: str, value: object) -> Borrowed | None:
        """The import that bound this value, if one did."""
        if type(value) in kinds.ATOMS:
            return None
        places = [(module, name) for module in self._hints.get("stars", ())]
        if place := self._hints.get("borrowed", {}).get(name):
            places.append(place.partition(":")[::2])
        for module, attribute in reversed(places):
            if getattr(sys.modules.get(module), attribute, None) is value:
                return Borrowed(module, attribute)
        return None

    def _keep_globals_for_workers(self, written: list[Group]) -> None:
        groups = (*written, *self._request.get("groups", {}).values())
        needs = {name for group in groups for name in group.get("needs", ())}
        if not needs:
            return
        namespace = self._tracer.scope.namespace
        names = {name: namespace[name] for name in needs & namespace.keys()}
        for worker in _workers() - self._workers:
            alive = getattr(worker, "is_alive", None) or (lambda task=worker: not task.done())
            self._tracer.background.append((alive, names))


def _by_lineage(name: str, lineage: str, needs: list[str]) -> Group:
    version = digest(lineage, name)
    return {"id": version, "hashes": {name: version}, "needs": needs}


def _workers() -> set[Any]:
    loop = asyncio._get_running_loop()
    return {*threading.enumerate(), *(asyncio.all_tasks(loop) if loop else ())}


@contextlib.contextmanager
def _muted() -> Iterator[None]:
    """What loading and pickling print or warn of is no part of the cell's output."""
    show, stdout = warnings._showwarnmsg_impl, sys.stdout  # type: ignore[attr-defined]
    warnings._showwarnmsg_impl = lambda message: None  # type: ignore[attr-defined]
    quiet = hasattr(stdout, "__dict__") and "write" not in vars(stdout)
    if quiet:
        stdout.write = io.StringIO().write  # type: ignore[method-assign]
    try:
        yield
    finally:
        warnings._showwarnmsg_impl = show  # type: ignore[attr-defined]
        if quiet:
            vars(stdout).pop("write", None)
