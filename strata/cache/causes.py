"""A cell's status, and the reasons why its stored result no longer holds."""

from __future__ import annotations

from typing import Literal

from msgspec import Struct

from strata.notebook.protocol.base import CauseKind, CellStatus

Status = CellStatus


class Cause(Struct, frozen=True, gc=False):
    """One thing that changed. `message` says it in words."""

    kind: CauseKind
    message: str
    cell_id: str | None = None
    variable: str | None = None
    path: str | None = None
    package: str | None = None

    @property
    def reason(self) -> Literal["self", "upstream", "env"]:
        """The protocol's coarser name for this cause."""
        if self.kind == "source_changed":
            return "self"
        return "env" if self.kind == "env_changed" else "upstream"
