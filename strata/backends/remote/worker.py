"""The backend for a worker or a gateway.

The project's files are recorded as local ones. All else that a cell saw there (packages, files,
variables) is recorded under the worker's name, and never looked up on this machine.
"""

from __future__ import annotations

import asyncio
import logging
import math
import os
import time
from collections.abc import Awaitable, Collection, Iterable
from contextlib import suppress
from typing import TYPE_CHECKING

from msgspec.structs import replace

from strata.backends.remote.blob_transfer import BlobTransfer
from strata.backends.remote.config import RemoteOptions, WorkerError, resolve
from strata.backends.remote.connection import RemoteKernel, RemotePool, RemoteSpec, WorkerConnection
from strata.backends.remote.project import Project
from strata.backends.remote.project_sync import ProjectSync
from strata.cache.dependencies import EnvVariable, File, Fingerprints, Resource, WorkerPackages
from strata.cache.trace import Failure, Trace
from strata.cache.validator import CacheValidator
from strata.kernels.executor import KernelExecutor
from strata.kernels.outputs import OutputCollector, OutputListener
from strata.kernels.requests import (
    CellReport,
    Completed,
    ExecuteRequest,
    ExecuteResult,
    NeedsRestart,
)
from strata.languages.compiler import CompiledNotebook
from strata.notebook.models import WorkerSpec
from strata.tasks import BackgroundTasks
from strata_kernel.common.disk import module_files
from strata_kernel.common.records import Request
from strata_kernel.process import KernelDied
from strata_kernel.remote import PACKAGES_VIEW

if TYPE_CHECKING:
    from strata.kernels.client import KernelClient

_RETRY_SECONDS = 60
_ANSWER_SECONDS = 10
_SHORTEST_EXTENSION = 0.05
_NO_MOUNTS = "Mounts are not available on a worker. Read the data in a local cell, or by its URL."

log = logging.getLogger(__name__)


class WorkerBackend:
    """The kernels that a notebook has on one worker, and what is known of that machine."""

    def __init__(
        self,
        name: str,
        cells: CompiledNotebook,
        validator: CacheValidator,
        options: RemoteOptions,
        listener: OutputListener,
    ) -> None:
        self.name, self._cells, self._validator, self._options = name, cells, validator, options
        self._packages = WorkerPackages(name)
        self._known = validator.files.on_workers
        self._pool: RemotePool | None = None
        self._failed_at = -math.inf
        self._tasks = BackgroundTasks()
        self.executor = self.new_executor(listener)

    def new_executor(self, listener: OutputListener) -> KernelExecutor:
        return WorkerExecutor(self, listener)

    @property
    def width(self) -> int:
        try:
            return resolve(self._entry(), self._options, self._cells.kernel_variables).max_kernels
        except KernelDied:
            return 1

    def ensure_pool(self) -> RemotePool:
        """The pool for the worker's present entry, token and variables. Raises `KernelDied`."""
        cells, notebook = self._cells, self._cells.notebook
        if cells.environment is None:
            raise KernelDied("The notebook's environment is not ready.")
        address = resolve(self._entry(), self._options, cells.kernel_variables)
        files = self._validator.files
        follows_links = not self._options.is_confined  # Else the server may read more than cells.
        spec = RemoteSpec(
            address,
            self._options.tenant,
            files.salted(str(notebook.path)),  # Two machines may have checkouts at one path.
            None if address.working_dir else Project.of(notebook, files.disk.within, follows_links),
            self.without_tokens(cells.variables),
            cells.environment.abi,
            cells.environment,
        )
        if self._pool is None or self._pool.spec != spec:
            if self._pool:
                self._tasks.start(self._pool.close())
            self._pool = RemotePool(spec, self._safe_imports)
        return self._pool

    def _safe_imports(self) -> list[str]:
        """A spare kernel there cannot tell that a local module will hide an installed one."""
        folder = self._cells.notebook.working_dir

        def is_local(module: str) -> bool:
            files = module_files(module.partition(".")[0])
            return any(os.path.exists(folder / file) for file in files)

        imports = self._cells.safe_imports(self._validator.traces)
        return [module for module in imports if not is_local(module)]

    def project_sync(self, connection: WorkerConnection) -> ProjectSync | None:
        files = connection.files
        return ProjectSync(connection, files, self._validator.files.disk) if files else None

    def without_tokens(self, variables: dict[str, str]) -> dict[str, str]:
        """No cell on a worker is given the variables that hold workers' tokens."""
        tokens = {each.config.token_env for each in self._cells.notebook.manifest.workers}
        return {name: value for name, value in variables.items() if name not in tokens}

    def blob_transfer(self, connection: WorkerConnection) -> BlobTransfer:
        return BlobTransfer(connection, self._validator.traces.store.blobs, self._options.tenant)

    async def refresh(self, traces: Iterable[Trace], is_needed: bool) -> None:
        """Ask the worker whether these traces still hold. If it is out of reach, assume they do."""
        seen = self._here(each for t in traces for each in (*t.files_read, *t.files_written))
        try:
            pool = self.ensure_pool()
            if not is_needed and time.monotonic() - self._failed_at < _RETRY_SECONDS:
                return
            pool.connect_error = None
            if seen:
                self._learn(await self._fingerprint(await pool.primary_connection(), seen))
        except KernelDied as error:
            self._failed_at = time.monotonic()
            log.info("Stored results stand unchecked: %s", error)

    async def adopt(self, report: CellReport, kernel: RemoteKernel, given: Collection[str]) -> None:
        """Mark what is the worker's in a report. The variables `given` are in the cache key."""
        name, connection = self.name, kernel.process.connection
        if sync := self.project_sync(connection):
            await asyncio.to_thread(sync.localise, report)
        else:
            read, written = report.files_read.items(), report.files_written.items()
            report.files_read = {replace(file, worker=name): each for file, each in read}
            report.files_written = {replace(file, worker=name): each for file, each in written}
            report.appended = [replace(file, worker=name) for file in report.appended]
        report.files_read[self._packages] = kernel.process.packages
        inherited = [EnvVariable(each, name) for each in report.variables_read if each not in given]
        report.signatures, report.variables_read = {}, ()
        if inherited:
            report.files_read |= await self._fingerprint(connection, inherited)
        used = *report.files_read.items(), *report.files_written.items()
        seen = {resource: each for resource, each in used if resource.worker}
        if report.files_written or report.volatile:  # It may have changed more, as pip does.
            seen |= await self._fingerprint(connection, {self._packages, *self._here(self._known)})
        self._learn(seen)

    async def close(self) -> None:
        await self.executor.close()
        await self._tasks.wait()
        if self._pool:
            await self._pool.close()

    def _here(self, resources: Iterable[Resource]) -> set[Resource]:
        return {resource for resource in resources if resource.worker == self.name}

    async def _fingerprint(
        self, connection: WorkerConnection, resources: Collection[Resource]
    ) -> Fingerprints:
        variables = [each for each in resources if isinstance(each, EnvVariable)]
        others = [each for each in resources if not isinstance(each, EnvVariable)]
        views = [each.view.encode() if isinstance(each, File) else PACKAGES_VIEW for each in others]
        names, salt = [each.name for each in variables], self._validator.files.salted("")
        found = await connection.call("look", views, names, salt)
        return dict(zip([*others, *variables], found, strict=True))

    def _learn(self, seen: Fingerprints) -> None:
        kernel, packages = self.executor.kernel, seen.get(self._packages)
        if isinstance(kernel, RemoteKernel) and packages not in (None, kernel.process.packages):
            self.executor.discard_kernel()  # It may have imported what is no longer installed.
        if not seen.items() <= self._known.items():
            self._known.update(seen)
            self._validator.refresh()

    def _entry(self) -> WorkerSpec:
        for entry in self._cells.notebook.manifest.workers:
            if entry.name == self.name:
                return entry
        raise WorkerError(self.name, "is no longer declared.", "misconfigured")


class WorkerExecutor(KernelExecutor):
    """An executor that uploads a cell's inputs first, and takes back its values and files."""

    def __init__(self, backend: WorkerBackend, listener: OutputListener) -> None:
        super().__init__(backend.ensure_pool, listener)
        self._backend = backend

    def is_usable(self) -> bool:
        try:
            return super().is_usable()
        except KernelDied:
            return False

    async def _execute(
        self, kernel: KernelClient, request: ExecuteRequest, outputs: OutputCollector
    ) -> ExecuteResult | NeedsRestart:
        assert isinstance(kernel, RemoteKernel)
        if request.options.get("mounts"):
            return Completed(Failure(_NO_MOUNTS, code="refused"))
        backend, connection = self._backend, kernel.process.connection
        transfer = backend.blob_transfer(connection)
        own = backend.without_tokens(request.options["variables"])
        given = {**backend.ensure_pool().spec.variables, **own}
        there: Request = {
            "folder": connection.info.folder,
            "cells_root": connection.info.folder,
            "blobs": connection.info.blobs,
            "variables": own,
            "secrets": [
                each
                for each in request.options["secrets"]
                if any(each in v for v in given.values())
            ],
        }
        if sync := backend.project_sync(connection):
            there["folder"] = sync.path_there(request.options["folder"])
            there["notebook"] = sync.path_there(request.options["notebook"])
            there["cells_root"] = sync.path_there(request.options["cells_root"])
            there["root"] = sync.path_there(request.options["root"])
            there["project"] = str(kernel.process.directory)
        request = replace(request, options=request.options | there)
        if connection.files:
            connection.files.is_stopping = lambda: self.stopped
        try:
            if inputs := [blob for group in request.groups for blob in group.blobs]:
                await self._untimed(transfer.send(inputs))
            if sync:
                await self._untimed(sync.begin())
            try:
                result = await super()._execute(kernel, request, outputs)
            finally:
                if sync and not connection.lost and not _is_cancelled():
                    await self._untimed(sync.take_changes())
            if isinstance(result, Completed) and (report := result.report).is_complete:
                made = [blob for group in report.groups for blob in group.blobs]
                await self._untimed(transfer.fetch([*made, *report.output_blobs]))
                report.groups = list(map(transfer.as_fetched, report.groups))
                await self._untimed(backend.adopt(report, kernel, given))
        except KernelDied:
            connection.raise_if_lost()
            raise
        if isinstance(result, Completed) and result.failure and result.failure.missing_module:
            # Without `missing_module`, no client offers to install it on this machine.
            own_things = "packages" if sync else "packages and files"
            where = f" on worker {backend.name!r}, which has its own {own_things}"
            message = result.failure.message + where
            result.failure = replace(result.failure, message=message, missing_module=None)
        if sync and isinstance(result, Completed):
            error, warnings = sync.error_and_warnings(request.code, result.failure is not None)
            for warning in warnings:
                outputs.write("stderr", f"{warning}\n")
            if error:
                traceback = result.failure.traceback if result.failure else None
                result.failure = Failure(error, traceback, "refused")
        return result

    async def _await_time_limit(self, kernel: KernelClient, seconds: float) -> None:
        """The time that the cell spends waiting for the project's files is added to it."""
        assert isinstance(kernel, RemoteKernel)
        connection = kernel.process.connection

        async def waited() -> float:
            return await asyncio.wait_for(connection.call("waited"), _ANSWER_SECONDS)

        deadline = time.monotonic() + seconds
        with suppress(KernelDied, TimeoutError):
            before = await waited()
            while (left := deadline - time.monotonic()) > 0:
                await asyncio.sleep(left)
                if (extension := await waited() - before) > _SHORTEST_EXTENSION:
                    before, deadline = before + extension, time.monotonic() + extension
        await asyncio.sleep(deadline - time.monotonic())

    async def _untimed(self, work: Awaitable[None]) -> None:
        """Moving values is no part of the cell's time limit, but it can be cancelled."""
        finished = await self._unless_stopped(work)
        if finished is None:
            raise KernelDied("The run was stopped.")
        finished.result()


def _is_cancelled() -> bool:
    task = asyncio.current_task()
    return bool(task and task.cancelling())
