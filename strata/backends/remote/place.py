"""A worker as a place where cells run."""

from __future__ import annotations

import asyncio
import logging
import math
import time
from collections.abc import Awaitable, Collection, Iterable
from typing import TYPE_CHECKING, Any

from msgspec.structs import replace

from strata.backends.remote.blob_transfer import BlobTransfer
from strata.backends.remote.config import WorkerError, resolve
from strata.backends.remote.connection import RemoteKernel, WorkerInfo
from strata.backends.remote.pool import RemotePool, RemoteSpec
from strata.backends.remote.sight import Sight, Sightings
from strata.cache.trace import Trace
from strata.kernels.executor import Attempt, KernelExecutor
from strata.kernels.outputs import Failure
from strata.notebook.models import WorkerSpec
from strata.scheduler.statuses import Listener
from strata_kernel.common.records import Report, Request, blobs_of, digest
from strata_kernel.process import KernelDied

if TYPE_CHECKING:
    from strata.kernels.client import KernelClient
    from strata.scheduler.workbench import Workbench

_RETRY_SECONDS = 60
_NO_MOUNTS = "Mounts are not available on a worker. Read the data in a local cell, or by its URL."

log = logging.getLogger(__name__)


class WorkerPlace:
    def __init__(self, bench: Workbench, name: str, listener: Listener) -> None:
        self.bench, self.name, self.sight = bench, name, Sight(name)
        self.host = self.new_host(listener)
        self._pool: RemotePool | None = None
        self._failed_at = -math.inf

    def new_host(self, listener: Listener) -> KernelExecutor:
        return WorkerHost(self, listener)

    @property
    def width(self) -> int:
        try:
            return self.pool().spec.address.max_kernels
        except KernelDied:
            return 1

    def pool(self) -> RemotePool:
        """For the worker's entry, token and variables as they are now. Raises `KernelDied`."""
        bench, remote = self.bench, self.bench.options.remote
        if bench.environment is None:
            raise KernelDied("The notebook's environment is not ready.")
        tokens = self.token_names()
        spec = RemoteSpec(
            resolve(self._entry(), remote, bench.ledger.variables),
            remote.tenant,
            digest(bench.notebook.manifest.notebook_id, str(bench.notebook.path)),
            {name: value for name, value in bench.steps.variables.items() if name not in tokens},
            bench.environment.abi,
            bench.environment,
        )
        if self._pool is None or self._pool.spec != spec:
            old, self._pool = self._pool, RemotePool(spec, bench.steps.imports_to_do_ahead)
            if old:
                bench.in_background(old.close())
        return self._pool

    def token_names(self) -> set[str | None]:
        """The variables that hold workers' tokens, which no cell there is given."""
        return {each.config.token_env for each in self.bench.notebook.manifest.workers}

    async def refresh(self, traces: Iterable[Trace], is_needed: bool) -> None:
        """Ask whether what these traces saw there is still so. Failing that, assume it is."""
        views = self.sight.among(v for t in traces for v in (*t.files_read, *t.files_written))
        try:
            pool = self.pool()
            if not is_needed and time.monotonic() - self._failed_at < _RETRY_SECONDS:
                return
            pool.connect_error = None
            if views and (pool.is_connected or not self._is_vouched_for(views)):
                self.note(await self.look(pool, views))
        except KernelDied as error:
            self._failed_at = time.monotonic()
            log.info("Stored results stand unchecked: %s", error)

    async def look(self, pool: RemotePool, views: Collection[str]) -> Sightings:
        return await self.sight.look(
            await pool.primary_connection(), views, self.bench.ledger.salted("")
        )

    def note(self, seen: Sightings) -> None:
        known, kernel = self.bench.ledger.afar, self.host.kernel
        packages = seen.get(self.sight.packages)
        if isinstance(kernel, RemoteKernel) and packages not in (None, kernel.process.packages):
            self.host.retire()  # It may have imported what is no longer installed.
        if not seen.items() <= known.items():
            known.update(seen)
            self.bench.look_again()

    async def close(self) -> None:
        await self.host.close()
        if self._pool:
            await self._pool.close()

    def _is_vouched_for(self, views: set[str]) -> bool:
        """A `runtime_id` saves starting a kernel on a cluster only to list its packages."""
        entry, known = self._entry(), self.bench.ledger.afar
        is_all = views == {self.sight.packages} and self.sight.packages in known
        return entry.backend == "gateway" and bool(entry.runtime_id) and is_all

    def _entry(self) -> WorkerSpec:
        for entry in self.bench.notebook.manifest.workers:
            if entry.name == self.name:
                return entry
        raise WorkerError(self.name, "is no longer declared.", "misconfigured")


class WorkerHost(KernelExecutor):
    """Sends a cell's inputs ahead, and brings back its values before its trace is kept."""

    def __init__(self, place: WorkerPlace, listener: Listener) -> None:
        super().__init__(place.pool, listener)  # type: ignore[arg-type]
        self._place = place

    def is_usable(self) -> bool:
        try:
            return super().is_usable()
        except KernelDied:
            return False

    async def _execute(
        self, kernel: KernelClient, code: str, request: Request, *rest: Any
    ) -> Attempt:
        assert isinstance(kernel, RemoteKernel)
        if request.get("mounts"):
            return Attempt(failure=Failure(_NO_MOUNTS, code="refused"))
        link, bench = kernel.process.connection, self._place.bench
        freight = BlobTransfer(link, bench.store.blobs, bench.options.remote.tenant)
        request, given = self._for_there(request, link.info)
        try:
            inputs = [blob for group in request["groups"].values() for blob in blobs_of(group)]
            if inputs:
                await self._unless_stopped(freight.send(inputs))
            attempt = await super()._execute(kernel, code, request, *rest)
            if "files_read" in attempt.report:
                await self._unless_stopped(self._take_in(attempt.report, kernel, freight, given))
        except KernelDied:
            link.raise_if_lost()
            raise
        if attempt.failure and attempt.failure.missing_module:  # Installing it here is no cure.
            where = f" on worker {self._place.name!r}, which has its own packages and files"
            message = attempt.failure.message + where
            attempt.failure = replace(attempt.failure, message=message, missing_module=None)
        return attempt

    def _for_there(self, request: Request, info: WorkerInfo) -> tuple[Request, set[str]]:
        """The request with the worker's folders, and no secret that its cell is not given."""
        tokens = self._place.token_names()
        own = {name: value for name, value in request["variables"].items() if name not in tokens}
        given = {**self._place.pool().spec.variables, **own}
        there: Request = {
            "folder": info.folder,
            "blobs": info.blobs,
            "variables": own,
            "secrets": [each for each in request["secrets"] if each in given.values()],
        }
        return request | there, set(given)

    async def _take_in(
        self, report: Report, kernel: RemoteKernel, freight: BlobTransfer, given: set[str]
    ) -> None:
        place, link = self._place, kernel.process.connection
        made = [blob for group in report.get("groups", ()) for blob in blobs_of(group)]
        await freight.fetch([*made, *report.get("blobs", ())])
        salt = place.bench.ledger.salted("")
        if variables := place.sight.translate(report, kernel.process.packages, given):
            report["files_read"] |= await place.sight.look(link, variables, salt)
        seen = report["files_read"] | report["files_written"]
        if report["files_written"] or "volatile" in report:  # Which may have been pip.
            views = place.sight.among(place.bench.ledger.afar) | {place.sight.packages}
            seen |= await place.sight.look(link, views, salt)
        place.note(seen)

    async def _unless_stopped(self, work: Awaitable[None]) -> None:
        """Moving values is no part of the cell's time limit, but it can be cancelled."""
        self._waiting_for = task = asyncio.ensure_future(work)
        try:
            await asyncio.wait([task])
        finally:
            task.cancel()
        if task.cancelled():
            raise KernelDied("The run was stopped.")
        task.result()
