"""Takes results from the shared cache instead of running cells, and gives it new ones."""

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
from typing import TYPE_CHECKING, Any

from strata.cache.bucket import BucketError
from strata.cache.shared import Entry, SharedCache
from strata.cache.trace import VARIABLE, Trace
from strata.notebook.secrets import is_secret_name
from strata.scheduler.reuse import is_reusable
from strata.scheduler.steps import Step
from strata_kernel.common.records import digest
from strata_kernel.common.variables import SHORTEST_SECRET

if TYPE_CHECKING:
    from strata.scheduler.workbench import Workbench

_LOOK_AHEAD = 16
_THREADS = 8
_REST_SECONDS = 60  # After trouble, so that a run does not wait for it at every cell.
_FETCH_SECONDS = 24 * 3600

log = logging.getLogger(__name__)


class Sharing:
    """Trouble with the cache is logged, and is otherwise only a miss."""

    def __init__(self, bench: Workbench, url: str) -> None:
        self._bench = bench
        self._cache = SharedCache(url, bench.options.remote.tenant, bench.store.blobs)
        self._may_write = bench.options.remote.shared_cache_mode == "write"
        self._listings: dict[str, asyncio.Future[list[Entry] | None]] = {}
        self._label = f"shared {url} {bench.options.remote.tenant}"
        self._given: set[str] = set()
        self._settled: list[str] = []  # Traces that are there now, or never will be.
        self._readers, self._writer = ThreadPoolExecutor(_THREADS), ThreadPoolExecutor(1)
        self._failed_at = -math.inf
        self._failing = threading.Lock()

    def forget(self) -> None:
        """Others may have added results since the last run."""
        self._listings.clear()
        self._remember()

    async def take(self, cell: str, upcoming: Iterable[str]) -> Trace | None:
        """A shared trace that holds for a cell, now stored with its values. A cancel ends it."""
        bench, taken = self._bench, []
        step = bench.steps.by_id[cell]
        if not self._is_shareable(step):
            return None
        listing = self._list(step)
        for other in itertools.islice(upcoming, _LOOK_AHEAD):
            later = bench.steps.by_id.get(other)
            if later and self._is_shareable(later) and not bench.ledger.traces(later.node.key):
                self._list(later)

        async def fetch() -> None:
            for entry in await asyncio.shield(listing) or ():
                if await self._suits(step, entry.trace) and await self._read(
                    self._cache.fetch, entry
                ):
                    taken.append(entry.trace)
                    return

        bench.host.resume()
        await bench.host.supervise(fetch(), _FETCH_SECONDS)
        if taken and bench.steps.mirrored and bench.survey.holds(taken[0]):
            taken = taken if await bench.mirrors.vouch_for(taken[0]) else []
        if not taken or not bench.survey.holds(taken[0]):
            return None
        self._given.add(taken[0].id)
        self._settled.append(taken[0].id)
        bench.record(taken[0])
        return taken[0]

    def give(self, trace: Trace, is_hit: bool) -> None:
        """Upload a result in the background, unless it is private or could serve nobody."""
        bench = self._bench
        step = bench.steps.by_id.get(trace.cell)
        if not self._may_write or trace.id in self._given or trace.failure:
            return
        if step is None or step.node.key != trace.key or not self._is_shareable(step):
            return
        if bench.ledger.is_private(trace) or _read_a_variable(trace) or _is_fleeting(step, trace):
            return
        if any(map(_is_a_workers_secret, bench.ledger.afar.items())):
            return  # Its value is unknown here, so nothing can be searched for it.
        self._given.add(trace.id)
        if is_hit and bench.store.recall(digest(self._label, trace.id)):
            return
        named = (value for name, value in bench.ledger.variables.items() if is_secret_name(name))
        secrets = {*bench.steps.secrets, *(each for each in named if len(each) >= SHORTEST_SECRET)}
        self._writer.submit(self._guarded, self._publish, _key(step), trace, secrets)

    async def close(self) -> None:
        """Wait for the uploads."""
        self._readers.shutdown(wait=False, cancel_futures=True)
        await asyncio.to_thread(self._writer.shutdown)
        self._remember()

    def _publish(self, key: str, trace: Trace, secrets: set[str]) -> None:
        self._cache.publish(key, trace, secrets)
        self._settled.append(trace.id)

    def _remember(self) -> None:
        """So that a later run that is all hits need not ask the cache anything."""
        settled = [self._settled.pop() for _ in range(len(self._settled))]
        if settled:
            self._bench.store.commit([], {}, {digest(self._label, each): "1" for each in settled})

    def _is_shareable(self, step: Step) -> bool:
        """What was computed with credentials is not for those who may lack them."""
        values = (*self._bench.steps.variables.values(), *step.variables.values())
        has_secret = step.program.secrets or not set(self._bench.steps.secrets).isdisjoint(values)
        return not (has_secret or step.always_runs or step.refusal)

    async def _suits(self, step: Step, trace: Trace) -> bool:
        bench = self._bench
        if trace.key != step.node.key or not is_reusable(step, trace, bench.since):
            return False
        if trace.cell in bench.steps.by_id and (place := bench.places.of(trace.cell)):
            await place.refresh([trace], is_needed=False)
        return bench.survey.holds(trace)

    def _list(self, step: Step) -> asyncio.Future[list[Entry] | None]:
        if step.node.key not in self._listings:
            self._listings[step.node.key] = self._read(self._cache.entries, _key(step))
        return self._listings[step.node.key]

    def _read(self, call: Callable[..., Any], argument: object) -> asyncio.Future[Any]:
        loop = asyncio.get_running_loop()
        return loop.run_in_executor(self._readers, self._guarded, call, argument)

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


def _key(step: Step) -> str:
    node = step.node
    parts = [node.key, step.program.identity, dict(node.context), sys.platform, platform.machine()]
    return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()


def _read_a_variable(trace: Trace) -> bool:
    """One that was set. Its digest is salted for this checkout, and its value may be private."""
    read = (view for view, fingerprint in trace.files_read.items() if fingerprint is not None)
    return any(view.startswith(VARIABLE) or f"/{VARIABLE}" in view for view in read)


def _is_a_workers_secret(sighting: tuple[str, str | None]) -> bool:
    view, fingerprint = sighting
    _, is_variable, name = view.rpartition(f"/{VARIABLE}")
    return bool(is_variable and fingerprint and is_secret_name(name))


def _is_fleeting(step: Step, trace: Trace) -> bool:
    return step.cache.kind == "session" if step.cache else bool(trace.volatile)
