"""What a session reports, beside the runner's own events."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from strata.runtime.events import CellResult, RunEvent

if TYPE_CHECKING:
    from strata.notebook.wire_base import CloseReason, WireModel
    from strata.notebook.wire_environment import Job
    from strata.session.presence import Seat


@dataclass(frozen=True, slots=True)
class NotebookChanged:
    """Cells came, went or moved, or more changed than is worth listing."""


@dataclass(frozen=True, slots=True)
class GraphChanged:
    """The sources of `edited` changed, or a variant was switched.

    `editor` is the connection that made the change, and so has the text already.
    """

    edited: Sequence[str] = ()
    editor: Seat | None = None


@dataclass(frozen=True, slots=True)
class DiagnosticsChanged:
    """The files on disk became unusable or recovered, or the unlisted ones changed."""


@dataclass(frozen=True, slots=True)
class SavedOutside:
    """Another program changed the notebook, and gave these cells new code.

    This is heard just before the session takes the change up.
    """

    cell_ids: Sequence[str]


@dataclass(frozen=True, slots=True)
class AutorunPassed:
    """A save left nothing to run."""


@dataclass(frozen=True, slots=True)
class PresenceChanged:
    pass


@dataclass(frozen=True, slots=True)
class Abandoned:
    """The last connection left, and none came back within the grace window."""


@dataclass(frozen=True, slots=True)
class RunStarted:
    cell_ids: Sequence[str]


@dataclass(frozen=True, slots=True)
class CascadeProgressed:
    plan_id: str
    cell_id: str
    completed: int
    total: int


@dataclass(frozen=True, slots=True)
class RunFinished:
    """The session is free for the next run by the time this is heard."""

    results: Mapping[str, CellResult]
    success: bool
    cancelled: bool


@dataclass(frozen=True, slots=True)
class InputRequested:
    cell_id: str
    prompt: str
    password: bool


@dataclass(frozen=True, slots=True)
class JobStarted:
    job: Job


@dataclass(frozen=True, slots=True)
class JobProgressed:
    job: Job


@dataclass(frozen=True, slots=True)
class JobFinished:
    """`warnings` and `imported_count` come with an import."""

    job: Job
    warnings: Sequence[str] | None = None
    imported_count: int | None = None


@dataclass(frozen=True, slots=True)
class Announced:
    """A frame for every client, from a feature that needs no event of its own."""

    payload: WireModel
    for_runners: bool = False  # Only for those who may run code.


@dataclass(frozen=True, slots=True)
class SessionClosed:
    reason: CloseReason


Event = (
    RunEvent
    | NotebookChanged
    | GraphChanged
    | DiagnosticsChanged
    | SavedOutside
    | AutorunPassed
    | PresenceChanged
    | Abandoned
    | RunStarted
    | CascadeProgressed
    | RunFinished
    | InputRequested
    | JobStarted
    | JobProgressed
    | JobFinished
    | Announced
    | SessionClosed
)
Subscriber = Callable[[Event], None]
