"""A cell as the graph sees it, and what the graph needs to know of the store and the disk."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Protocol

from msgspec import Struct

from strata.analysis.results import StaticAnalysis
from strata.cache.trace import Trace

OUT_OF_SIGHT = "?"  # The fingerprint of a file that only a sandboxed kernel may look at.


class Sweep(Struct, frozen=True):
    """A cell's part in a sweep."""

    group: str
    variant: str | None  # None for a cell that runs once for each of `variants`.
    variants: Sequence[str]
    cells: Sequence[str]  # Those whose results are gathered together, in running order.
    kept: Sequence[str]  # Variables that are among its results even if it leaves them alone.


class Node(Struct, frozen=True, eq=False):
    id: str
    text: str
    analysis: StaticAnalysis
    source: str  # A hash of all in the cell that affects its results.
    context: Mapping[str, str]  # Hashes of the parts of its environment.
    key: str  # A hash of `id`, `source` and `context`.
    after: Sequence[str] = ()
    sweep: Sweep | None = None

    @property
    def blank(self) -> bool:
        return not self.text or self.text.isspace()


class Records(Protocol):
    def traces(self, key: str) -> Sequence[Trace]:
        """The successful runs under a key, newest first."""

    def last(self, cell: str) -> Trace | None:
        """The run that a cell last showed, failed or not."""

    def last_success(self, cell: str) -> Trace | None: ...

    def on_disk(self, view: str) -> str | None:
        """The fingerprint that a file or folder has now."""

    def is_settled(self, trace: Trace) -> bool:
        """Whether the run in progress has accepted it, whatever happens to the files it read."""
