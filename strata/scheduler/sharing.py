"""Takes results from the shared cache instead of running cells, and publishes new ones."""

from __future__ import annotations

import asyncio
import hashlib
import itertools
import json
import logging
import math
import platform
import sys
import threading
import time
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from msgspec.structs import replace

from strata.backends.backends import Backends
from strata.backends.remote.config import RemoteOptions
from strata.backends.remote.project import Project
from strata.cache.bucket import BucketError
from strata.cache.dependencies import EnvVariable, Fingerprints
from strata.cache.shared import SharedCache, SharedEntry
from strata.cache.trace import Trace
from strata.cache.validator import CacheValidator
from strata.languages.compiler import CompiledCell, CompiledNotebook
from strata.languages.program import CREDENTIAL
from strata.notebook.locations import is_single_file
from strata.notebook.redaction import Redactor
from strata.notebook.secrets import is_secret_name
from strata.scheduler.loads import ValueLoads
from strata.scheduler.mounts import BucketMirrors
from strata.scheduler.portable import Checkout, for_cell
from strata_kernel.common.records import digest

_LOOK_AHEAD = 16
_THREADS = 8
_REST_SECONDS = 60  # The cache is left alone this long after an error, not tried at each cell.
_FETCH_SECONDS = 24 * 3600

log = logging.getLogger(__name__)


class ResultSharing:
    """A notebook's use of the shared cache. Trouble with that is logged, and is only a miss."""

    def __init__(
        self,
        cells: CompiledNotebook,
        validator: CacheValidator,
        backends: Backends,
        mirrors: BucketMirrors,
        loads: ValueLoads | None,
        options: RemoteOptions,
    ) -> None:
        self._cells, self._validator, self._traces = cells, validator, validator.traces
        self._backends, self._mirrors, self._store = backends, mirrors, validator.traces.store
        self._loads = loads
        self._cache = SharedCache(options.shared_cache or "", options.tenant, self._store.blobs)
        self._may_write = options.shared_cache_mode == "write"
        self._label = f"shared {options.shared_cache} {options.tenant}"
        self._listings: dict[str, asyncio.Future[list[SharedEntry] | None]] = {}
        self._handled: set[str] = set()  # The ids of the traces fetched or offered so far.
        self._done: list[str] = []  # Those that are in the cache now, or never will be.
        self._readers, self._writer = ThreadPoolExecutor(_THREADS), ThreadPoolExecutor(1)
        self._failed_at = -math.inf
        self._failing = threading.Lock()

    def begin_run(self) -> None:
        self._listings.clear()  # Others may have added results since the last run.
        self._save_done()

    async def fetch(self, cell_id: str, upcoming: Iterable[str]) -> Trace | None:
        """Download and record a shared trace that holds for a cell. A cancel ends the wait."""
        cell, validator = self._cells.by_id[cell_id], self._validator
        if not self._is_shareable(cell):
            return None
        listing, trace = self._list(cell), None
        for later in map(self._cells.by_id.get, itertools.islice(upcoming, _LOOK_AHEAD)):
            if later and self._is_shareable(later) and not self._traces.under(later.node.key):
                self._list(later)

        async def download() -> None:
            nonlocal trace
            for entry in await asyncio.shield(listing) or ():
                if trace := await self._take(cell, entry):
                    return

        own = self._backends.own.executor
        await own.resume_and_supervise(download(), _FETCH_SECONDS)
        if trace is None or not validator.holds(trace):
            return None
        if not await self._mirrors.are_current(trace) or not validator.holds(trace):
            return None
        self._handled.add(trace.id)
        self._done.append(trace.id)
        validator.record(trace)
        return trace

    def publish(self, trace: Trace, is_hit: bool) -> None:
        """Upload a result in the background, unless it is private or could serve nobody."""
        cell, files = self._cells.by_id.get(trace.cell), self._validator.files
        if not self._may_write or trace.id in self._handled or trace.failure:
            return
        if cell is None or cell.node.key != trace.key or not self._is_shareable(cell):
            return
        if self._validator.validate(trace.cell).is_partial:
            return
        is_short_lived = cell.cache.kind == "session" if cell.cache else trace.volatile
        # A variable's fingerprint is salted for this checkout, and its value may be private.
        if is_short_lived or self._traces.is_private(trace) or _variables_set(trace.files_read):
            return
        if any(map(is_secret_name, _variables_set(files.on_workers))):
            return  # A worker's secret is unknown here, so results cannot be searched for it.
        self._handled.add(trace.id)
        if is_hit and self._store.recall(digest(self._label, trace.id)):
            return
        secrets, checkout = self._cells.known_secrets.redactor, self._checkout()
        self._writer.submit(self._guarded, self._upload, self._key(cell), trace, checkout, secrets)

    async def close(self) -> None:
        """Wait for the uploads."""
        self._readers.shutdown(wait=False, cancel_futures=True)
        await asyncio.to_thread(self._writer.shutdown)
        self._save_done()

    def _upload(self, key: str, trace: Trace, checkout: Checkout, secrets: Redactor) -> None:
        self._cache.publish(key, *checkout.for_others(trace), secrets)
        self._done.append(trace.id)

    def _save_done(self) -> None:
        """So that a later run that is all hits need not ask the shared cache anything."""
        done = [self._done.pop() for _ in range(len(self._done))]  # A thread may be appending.
        if done:
            self._store.commit([], {}, {digest(self._label, each): "1" for each in done})

    def _is_shareable(self, cell: CompiledCell) -> bool:
        """What was computed with credentials is not for those who may lack them."""
        values = (*self._cells.variables.values(), *cell.variables.values())
        has_secret = any(secret in value for value in values for secret in self._cells.secrets)
        has_secret = has_secret or CREDENTIAL in cell.program.context
        return not (has_secret or cell.always_runs or cell.refusal)

    async def _take(self, cell: CompiledCell, entry: SharedEntry) -> Trace | None:
        """If an entry holds here, download its values, and the files that its cell wrote."""
        validator, trace = self._validator, for_cell(entry.trace, cell.node)
        if trace is None or not cell.may_reuse(trace, self._traces.opened):
            return None
        if now := self._cells.by_id.get(trace.cell):
            await self._backends.of(now).refresh([trace], is_needed=False)
        if loads := self._loads:
            for named in loads.unprepared(trace):
                await loads.check(named)
        changes, checkout = [], self._checkout()
        if trace.files_read or trace.files_written:
            if not validator.holds(replace(trace, files_read={}, files_written={})):
                return None  # Known without hashing any file.
            trace, modes = await asyncio.to_thread(checkout.for_here, trace, entry.files)
            if modes and not validator.holds(trace):
                last = self._traces.last_success(trace.cell)
                changes = await asyncio.to_thread(checkout.to_restore, trace, modes, last)
        if not validator.holds(checkout.without(trace, changes)):
            return None
        written = [change.content for change in changes if change.content]
        if not await self._read(self._cache.fetch, entry, written):
            return None
        if changes:
            await asyncio.to_thread(checkout.restore, changes, time.time_ns())
            validator.refresh()
        return trace

    def _checkout(self) -> Checkout:
        disk = self._validator.files.disk
        return Checkout(Project.of(self._cells.notebook, disk.within), disk, self._store.blobs)

    def _key(self, cell: CompiledCell) -> str:
        node, path = cell.node, self._cells.notebook.path
        name: object = node.key
        if is_single_file(path):  # Its cells may have other ids in another checkout.
            alike = [each.id for each in self._cells.nodes if each.source == node.source]
            name = path.name, node.source, alike.index(node.id) if node.id in alike else node.id
        parts = [name, cell.program.identity, dict(node.context), sys.platform, platform.machine()]
        return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()

    def _list(self, cell: CompiledCell) -> asyncio.Future[list[SharedEntry] | None]:
        if cell.node.key not in self._listings:
            self._listings[cell.node.key] = self._read(self._cache.entries, self._key(cell))
        return self._listings[cell.node.key]

    def _read(self, call: Callable[..., Any], *arguments: object) -> asyncio.Future[Any]:
        loop = asyncio.get_running_loop()
        return loop.run_in_executor(self._readers, self._guarded, call, *arguments)

    def _guarded(self, call: Callable[..., Any], *arguments: object) -> Any:
        if time.monotonic() - self._failed_at < _REST_SECONDS:
            return None
        try:
            return call(*arguments)
        except (BucketError, OSError) as error:
            with self._failing:  # Several readers may fail at once, and one warning will do.
                if time.monotonic() - self._failed_at >= _REST_SECONDS:
                    log.warning("The shared cache cannot be used: %s", error)
                self._failed_at = time.monotonic()
            return None


def _variables_set(fingerprints: Fingerprints) -> list[str]:
    """The environment variables among these that had a value."""
    return [r.name for r, each in fingerprints.items() if isinstance(r, EnvVariable) and each]
