"""What a session reports, beside the runner's own events."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

from msgspec import Struct

from strata.scheduler.statuses import CellResult, RunEvent

if TYPE_CHECKING:
    from strata.notebook.protocol.base import CloseReason, WireModel
    from strata.notebook.protocol.environment import Job


class SessionEvent(Struct, frozen=True):
    """The base of the events below."""


class NotebookChanged(SessionEvent, frozen=True):
    """Cells came, went or moved, or more changed than is worth listing."""


class GraphChanged(SessionEvent, frozen=True):
    """The sources of `edited` changed, or a variant was switched.

    `editor` is the `Participant` who made the change, and so has the text already.
    """

    edited: Sequence[str] = ()
    editor: object = None


class DiagnosticsChanged(SessionEvent, frozen=True):
    """The files on disk became unusable or recovered, or the unlisted ones changed."""


class SavedOutside(SessionEvent, frozen=True):
    """Another program changed the notebook, and gave these cells new code.

    This is emitted just before the session adopts the change.
    """

    cell_ids: Sequence[str]


class SecretManagerChanged(SessionEvent, frozen=True):
    """Another program changed the manifest's `[secret_manager]`."""


class FilesUsed(SessionEvent, frozen=True):
    """A run is ending, and the set of files that cells use may have changed."""


class NothingToRun(SessionEvent, frozen=True):
    """A save left nothing for run-on-save to run."""


class PresenceChanged(SessionEvent, frozen=True):
    """Someone joined, left or moved to another cell."""


class Abandoned(SessionEvent, frozen=True):
    """The last connection left, and none came back within the grace window."""


class RunStarted(SessionEvent, frozen=True):
    """A run began, and is expected to involve these cells."""

    cell_ids: Sequence[str]


class CascadeProgressed(SessionEvent, frozen=True):
    """A run of a cell and its ancestors reached another cell."""

    plan_id: str
    cell_id: str
    completed: int
    total: int


class RunFinished(SessionEvent, frozen=True):
    """A run ended. The session is already free for the next one."""

    results: Mapping[str, CellResult]
    success: bool
    cancelled: bool
    duration_ms: float = 0.0
    reason: str = ""  # Why it was stopped, or could not begin.


class QueueChanged(SessionEvent, frozen=True):
    """A background run was queued, began, is being stopped, ended or was taken off the queue."""


class InputRequested(SessionEvent, frozen=True):
    """A cell is waiting in `input()`."""

    cell_id: str
    prompt: str
    password: bool


class JobStarted(SessionEvent, frozen=True):
    """An environment job began."""

    job: Job


class JobProgressed(SessionEvent, frozen=True):
    """An environment job's log grew."""

    job: Job


class JobFinished(SessionEvent, frozen=True):
    """An environment job ended. `warnings` and `imported_count` come with an import."""

    job: Job
    warnings: Sequence[str] | None = None
    imported_count: int | None = None


class Broadcast(SessionEvent, frozen=True):
    """A frame for every client, from a feature that needs no event of its own."""

    payload: WireModel
    needs_execute_scope: bool = False


class SessionClosed(SessionEvent, frozen=True):
    """The session takes no more work."""

    reason: CloseReason


Event = RunEvent | SessionEvent
