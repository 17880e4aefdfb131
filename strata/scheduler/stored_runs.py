"""Looking up the runs that a notebook's cells have had."""

from __future__ import annotations

from strata.cache.trace import Trace
from strata.cache.validator import CacheValidator
from strata.scheduler.loops import Pass, stored_passes


class StoredRuns:
    """The traces of a notebook's cells, by cell, for code outside the scheduler to read."""

    def __init__(self, validator: CacheValidator) -> None:
        self._validator, self._traces = validator, validator.traces

    def last_run(self, cell_id: str) -> Trace | None:
        return self._traces.last(cell_id)

    def last_success(self, cell_id: str) -> Trace | None:
        return self._traces.last_success(cell_id)

    def last_failure(self, cell_id: str) -> Trace | None:
        """A cell's last run, if that failed or was stopped."""
        last = self._traces.last(cell_id)
        return last if last and last.failure else None

    def ready_run(self, cell_id: str) -> Trace | None:
        return self._validator.ready_trace(cell_id)

    def passes(self, cell_id: str, variable: str, last: int = 0) -> list[Pass]:
        """The stored passes of a loop's last run, or only the `last` few."""
        run = self._traces.last(cell_id)
        return list(stored_passes(self._traces, run, variable, last)) if run else []

    def source_hashes(self) -> dict[str, str]:
        """Of each cell that can run, as its traces have it."""
        return {node.id: node.source for node in self._validator.nodes}
