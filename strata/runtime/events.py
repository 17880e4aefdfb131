"""What the runner reports: a cell's state, a run's result, and the events between them."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Literal

from msgspec import Struct

from strata.graph.causes import Cause, Status
from strata.notebook.annotations import Diagnostic

if TYPE_CHECKING:
    from strata.notebook.wire_base import WireModel

Output = dict[str, Any]
"""One output in nbformat 4's shape. A display may also have `transient.display_id`."""


class Failure(Struct, frozen=True, forbid_unknown_fields=True):
    """Why a cell did not finish."""

    message: str
    traceback: str | None = None  # With IPython's colours.
    code: str | None = None  # "cancelled", "timeout", "kernel_died" and the like.
    missing_module: str | None = None


class CellResult(Struct, frozen=True):
    """One cell's part in a run, or the stored result that it shows now."""

    cell_id: str
    outcome: Literal["ok", "error", "cancelled", "skipped"]
    outputs: Sequence[Output] = ()
    cache_hit: bool = False
    duration_ms: float = 0.0  # What it took now; little for a hit.
    compute_ms: float = 0.0  # What it took when it really ran.
    failure: Failure | None = None
    provenance: str | None = None
    values: Mapping[str, str] = {}  # Stored variables and their hashes.
    mutated: Sequence[str] = ()
    volatile: bool = False
    method: str = "warm"  # The protocol's word for how it ran.
    worker: Sequence[str] = ()  # Its name and transport, if it ran on one.
    described: Mapping[str, Any] = {}  # Its variables. Never stored.

    def console(self, stream: str) -> str:
        """All that the cell wrote to "stdout" or "stderr"."""
        return "".join(output["text"] for output in self.outputs if output.get("name") == stream)

    @property
    def displays(self) -> list[Output]:
        return [output for output in self.outputs if "data" in output]


class CellState(Struct, frozen=True, gc=False):
    """All that is known of a cell now. `result` is the last one, or so far while it runs."""

    status: Status
    causes: Sequence[Cause] = ()
    result: CellResult | None = None
    defines: Sequence[str] = ()
    references: Sequence[str] = ()
    mutates: Sequence[str] = ()
    builtins: Sequence[str] = ()
    exports: Mapping[str, str] = {}  # Name to "function" or "class".
    diagnostics: Sequence[Diagnostic] = ()  # Of its code; annotations carry their own.


class CellStarted(Struct, frozen=True):
    """`done` cells of this run came before it, out of `total` as now planned."""

    cell_id: str
    done: int
    total: int


class ConsoleWritten(Struct, frozen=True):
    cell_id: str
    stream: str
    text: str


class Displayed(Struct, frozen=True):
    """A new display, or a new version of the one at `index` among the cell's displays."""

    cell_id: str
    index: int
    output: Output


class OutputCleared(Struct, frozen=True):
    cell_id: str


class CommReceived(Struct, frozen=True):
    """A widget's message from the kernel."""

    msg_type: str
    content: dict[str, Any]
    metadata: dict[str, Any]
    buffers: Sequence[bytes]


class Progressed(Struct, frozen=True):
    """How a running cell is getting on, in the frame that its kind has for that."""

    frame: WireModel


class CellFinished(Struct, frozen=True):
    """A cell ran, was a hit, failed or was skipped. A `CellChanged` for it follows."""

    result: CellResult


class CellChanged(Struct, frozen=True):
    """A cell's status, or the cause of it, is no longer what was last reported."""

    cell_id: str
    status: Status
    causes: Sequence[Cause]
    result: CellResult | None = None


RunEvent = (
    CellStarted
    | ConsoleWritten
    | Displayed
    | OutputCleared
    | CommReceived
    | Progressed
    | CellFinished
    | CellChanged
)
Listener = Callable[[RunEvent], None]
