"""What the validator concludes about one cell."""

from __future__ import annotations

from msgspec import Struct, field

from strata.cache import sweeps
from strata.cache.dependencies import Name
from strata.cache.symbols import Changes, Node
from strata.cache.trace import Trace


class CellValidity(Struct):
    """Whether a cell has a trace that holds, and if not, what it waits for."""

    node: Node
    trace: Trace | None = None  # Set when the cell is ready.
    is_partial: bool = False  # That trace is a partial result, or was computed from one.
    failure: Trace | None = None  # Its last run, if that failed and its inputs have not changed.
    blockers: dict[str, Name] = {}  # The cells to run first, each with the name that it may write.
    surely_blocked: bool = False  # One of them visibly writes an input, and not merely could.
    inputs: dict[Name, str] = {}  # Each name that it reads, and the cell that this comes from.
    changed: list[Name] = []  # What is no longer as its last run read it.
    changes: Changes = field(default_factory=Changes)  # What the cells below see of it.
    looked_up: set[Name] = set()  # All that this conclusion rests on.
    variant: sweeps.VariantResult | None = None  # In a sweep: the changes that are held back.
    gathered: sweeps.Gathered = {}  # For the last cell of a sweep.
    _defines: list[str] | None = None

    @property
    def publishes_failure(self) -> bool:
        """Whether the cells below see what it did before its error, as they would in Jupyter."""
        failure = self.failure
        return bool(failure and failure.left_values and not (failure.interrupted or self.blockers))

    @property
    def defines(self) -> list[str]:
        if self._defines is None:  # The graph asks every cell, after each change to it.
            names = self.node.analysis.binds
            if trace := self.trace:  # Only a run shows what a star import or a `global` binds.
                new = (n for n in trace.writes if isinstance(n, str) and n not in trace.reads)
                names = names.union(new).difference(trace.deleted)
            self._defines = sorted(names)
        return self._defines
