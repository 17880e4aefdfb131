"""Before a cell: putting in place the state that it should see.

The namespace holds only what the cell may read. So whatever else is in it afterwards, the cell
bound, and a name that the notebook no longer defines cannot linger.
"""

from __future__ import annotations

import os
import pkgutil
import time
from collections.abc import Collection
from contextlib import nullcontext
from pathlib import Path
from typing import Any

from strata_kernel import fallback_packages
from strata_kernel.common.blobs import Blobs, damaged_while_mapped
from strata_kernel.common.records import (
    SETUP,
    STATE,
    Report,
    Request,
    is_third_party,
)
from strata_kernel.installed import importing_without_gc
from strata_kernel.tracing import logs
from strata_kernel.tracing.files import IOActivity
from strata_kernel.tracing.live_values import LiveValue
from strata_kernel.tracing.shell import show_figures_inline
from strata_kernel.tracing.workspace import Workspace, workers

_OPEN_FILES_NATIVELY = frozenset({"sqlite3", "dbm", "shelve", "ctypes", "multiprocessing"})


def opens_files_natively(packages: Collection[str]) -> bool:
    return any(is_third_party(p) or p in _OPEN_FILES_NATIVELY for p in packages)


class InputRestorer:
    def __init__(self, space: Workspace, request: Request) -> None:
        self._space, self.request = space, request
        self.hints = request.get("hints", {})
        self.blobs = Blobs(Path(request["blobs"]))
        self.secrets = [secret.encode() for secret in request.get("secrets", ())]
        self.activity = IOActivity()
        self.kept: list[str] = []
        self.read: dict[str, LiveValue] = {}
        self.handed_over: dict[str, LiveValue] = {}
        self.before: dict[str, Any] = {}
        self.shadowed: dict[str, str | None] = {}
        self.packages: set[str] = set()
        self.provided: dict[str, Any] = {}

    def arrange(self) -> Report | None:
        space, request = self._space, self.request
        if damaged_while_mapped():
            return {"needs_restart": "a stored value that it had loaded is damaged"}
        space.shell.clear()
        space.scope.classes.begin(request["cell"])
        space.outside.in_notebook(request["folder"])
        if file := space.modules.outdated():
            return {"needs_restart": f"{file} has changed"}
        groups = request.get("groups", {})
        wanted = {name: groups[each] for name, each in request.get("values", {}).items()}
        state = {name: wanted.pop(name) for name in list(wanted) if name.startswith(STATE)}
        settings, missing = space.residents.obtain(state, self.blobs)
        if missing:
            return {"missing": missing}
        try:
            space.state.arrange({n: (r.group["id"], r.values[n]) for n, r in settings.items()})
        except OSError:  # The folder that a cell above moved to is gone, or is on another machine.
            if f"{STATE}cwd" not in settings:
                raise
            return {"missing": [f"{STATE}cwd"]}
        self.set_variables(request.get("variables", {}))

        named = {name.partition(".")[0] for name in self.hints.get("imports", ())}
        named.update(p for group in wanted.values() for p in group.get("packages", ()))
        if package := space.modules.misplaced(
            self.hints.get("imports", ()), request.get("preload", ())
        ):
            return {"needs_restart": f"{package} is now found elsewhere"}
        if "pyarrow" in named:
            fallback_packages.prepare_for_arrow_tables()
        self.packages = space.modules.with_dependencies(named)
        if refusal := self._check_setups():
            return refusal
        with nullcontext() if space.has_begun else importing_without_gc():
            space.modules.preload(request.get("preload", ()), self.packages)
        space.has_begun = True
        self.read, missing = space.residents.obtain(wanted, self.blobs)
        if missing:
            return {"missing": missing}
        self.packages = space.modules.with_dependencies(named)
        for name, provider in request.get("provided", {}).items():
            try:
                self.provided[name] = pkgutil.resolve_name(provider)(name)
            except (Exception, KeyboardInterrupt) as error:
                return {"error": str(error) or type(error).__name__}
        if any(map(is_third_party, self.packages)):
            show_figures_inline(space.shell.ipython)
        self._bind()
        self._start_watching()
        return None

    def _check_setups(self) -> Report | None:
        setups, wanted = self._space.setups, self.request.get("setups", {})
        if name := setups.conflict(wanted, self.packages):
            return {"needs_restart": f"{name.removeprefix(SETUP)} is configured differently"}
        missing = setups.missing(wanted, self.packages)
        return {"missing": missing} if missing else None

    def set_variables(self, variables: dict[str, Any]) -> None:
        if not variables:
            return
        self.shadowed = {name: os.environ.get(name) for name in variables}
        with self._space.state.absorbing():
            for name, value in variables.items():
                os.environ.pop(name, None) if value is None else os.environ.update({name: value})

    def _bind(self) -> None:
        space, request = self._space, self.request
        namespace = space.scope.namespace
        space.background = [(alive, names) for alive, names in space.background if alive()]
        for _, names in space.background:
            namespace.update({n: v for n, v in names.items() if n not in request.get("absent", ())})
        values = {name: resident.values[name] for name, resident in self.read.items()}
        namespace.update({name: value for name, value in values.items() if name[0] != "@"})
        namespace.update(self.provided)
        aliases = {alias: values[name] for alias, name in request.get("aliases", {}).items()}
        space.shell.prepare(request, aliases)
        for resident in set(self.read.values()):
            if resident.has("mutable") and not resident.fingerprint:
                resident.refresh_fingerprint(space.scope)
                resident.start_watch()
        self.before = dict(namespace)
        # What the cell rebinds or deletes must be freed then, as it is in a plain kernel.
        for name in self.hints.get("binds", ()):
            found = self.read.get(name)
            if found is None:
                space.residents.forget(name)
            elif found.has("mutable") and len(found.values) == 1 and not found.opaque:
                space.residents.drop(found)
                found.values, found.watch = {}, None
                self.handed_over[name] = self.read.pop(name)
                del self.before[name]

    def _start_watching(self) -> None:
        space = self._space
        groups = self.request.get("groups", {}).values()
        paths = [*self.hints.get("paths", ()), *(p for g in groups for p in g.get("paths", ()))]
        if mounts := self.request.get("mounts"):
            from strata_kernel.tracing.mounts import MountGuard

            native = opens_files_natively(self.packages)
            MountGuard(mounts, self.request["folder"], space.outside).watch(self.activity, native)
            paths[:0] = (mount["path"] for mount in mounts)
        space.outside.name(self.activity, dict.fromkeys(paths))
        if self.packages:
            space.outside.watch_open(self.activity, logs.open_files())
        space.modules.begin()
        space.setups.watch(self.packages, (self.before.get(name) for name in self.read))
        space.state.mark()
        self.workers = workers()
        self.began = time.perf_counter()
        space.outside.activity = self.activity

    def release(self) -> None:
        """Hold on to no value once the cell is over."""
        self.read, self.handed_over, self.before = {}, {}, {}
