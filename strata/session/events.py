"""What a session reports, beside the runner's own events."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

from msgspec import Struct

from strata.scheduler.statuses import CellResult, RunEvent

if TYPE_CHECKING:
    from strata.notebook.protocol.base import CloseReason, WireModel
    from strata.notebook.protocol.environment import Job


class NotebookChanged(Struct, frozen=True):
    """Cells came, went or moved, or more changed than is worth listing."""


class GraphChanged(Struct, frozen=True):
    """The sources of `edited` changed, or a variant was switched.

    `editor` is the `Participant` who made the change, and so has the text already.
    """

    edited: Sequence[str] = ()
    editor: object = None


class DiagnosticsChanged(Struct, frozen=True):
    """The files on disk became unusable or recovered, or the unlisted ones changed."""


class SavedOutside(Struct, frozen=True):
    """Another program changed the notebook, and gave these cells new code.

    This is heard just before the session takes the change up.
    """

    cell_ids: Sequence[str]


class SecretManagerChanged(Struct, frozen=True):
    """Another program changed the manifest's `[secret_manager]`."""


class FilesUsed(Struct, frozen=True):
    """A run is ending in a notebook whose cells use files, so which files may have changed."""


class NothingToRun(Struct, frozen=True):
    """A save left nothing to run."""


class PresenceChanged(Struct, frozen=True):
    pass


class Abandoned(Struct, frozen=True):
    """The last connection left, and none came back within the grace window."""


class RunStarted(Struct, frozen=True):
    cell_ids: Sequence[str]


class CascadeProgressed(Struct, frozen=True):
    plan_id: str
    cell_id: str
    completed: int
    total: int


class RunFinished(Struct, frozen=True):
    """The session is free for the next run by the time this is heard."""

    results: Mapping[str, CellResult]
    success: bool
    cancelled: bool


class InputRequested(Struct, frozen=True):
    cell_id: str
    prompt: str
    password: bool


class JobStarted(Struct, frozen=True):
    job: Job


class JobProgressed(Struct, frozen=True):
    job: Job


class JobFinished(Struct, frozen=True):
    """`warnings` and `imported_count` come with an import."""

    job: Job
    warnings: Sequence[str] | None = None
    imported_count: int | None = None


class Broadcast(Struct, frozen=True):
    """A frame for every client, from a feature that needs no event of its own."""

    payload: WireModel
    needs_execute_scope: bool = False  # Only for those who may run code.


class SessionClosed(Struct, frozen=True):
    reason: CloseReason


Event = (
    RunEvent
    | NotebookChanged
    | GraphChanged
    | DiagnosticsChanged
    | SavedOutside
    | SecretManagerChanged
    | FilesUsed
    | NothingToRun
    | PresenceChanged
    | Abandoned
    | RunStarted
    | CascadeProgressed
    | RunFinished
    | InputRequested
    | JobStarted
    | JobProgressed
    | JobFinished
    | Broadcast
    | SessionClosed
)
