"""What a run would take, asked before it starts."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from strata.backends.backends import Backends
from strata.cache.validator import CacheValidator
from strata.languages.compiler import CompiledNotebook
from strata.scheduler import plans


class Planner:
    """The plans of `plans.py`, for a notebook's cells and kernels as they are now."""

    def __init__(
        self, cells: CompiledNotebook, validator: CacheValidator, backends: Backends
    ) -> None:
        self._cells, self._validator, self._backends = cells, validator, backends
        self._traces = validator.traces

    def plan(self, cell_id: str, mode: str = "normal") -> list[str]:
        """What running a cell takes, in order, itself last."""
        if cell_id not in self._validator.positions or mode == "force":
            return [cell_id]
        trace, cell = self._validator.validate(cell_id).trace, self._cells.by_id[cell_id]
        is_hit = trace and cell.may_reuse(trace, self._traces.opened) and not cell.redraws(trace)
        if mode == "normal" and is_hit:
            return [cell_id]
        return plans.plan(self._validator, cell_id, self._resident())

    def repeated_side_effects(self, planned: Sequence[str]) -> dict[str, str]:
        return plans.repeated_side_effects(self._validator, planned)

    def force_would_fail(self, cell_id: str) -> bool:
        return plans.force_would_fail(self._validator, cell_id, self._resident())

    def blockers(self, cell_id: str) -> list[str]:
        """The cells that have to run before this one's inputs are known."""
        validator = self._validator
        return list(validator.validate(cell_id).blockers) if cell_id in validator.positions else []

    def with_ancestors(self, cell_ids: Iterable[str]) -> set[str]:
        return plans.with_ancestors(self._validator, cell_ids)

    def descendants(self, cell_id: str) -> list[str]:
        return plans.descendants(self._validator, cell_id)

    def most_at_once(self, cores: int) -> int:
        """How many runs of the whole notebook its backends can take at a time."""
        cells = self._cells.by_id.values()
        if any(cell.backend.kind == "running" for cell in cells):
            return 1  # They would share that kernel's variables.
        return min((self._backends.of(c).width for c in cells if c.worker), default=cores)

    def _resident(self) -> set[str]:
        return {group for executor in self._backends.executors for group in executor.resident}
