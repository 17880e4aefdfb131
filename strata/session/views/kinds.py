"""What the protocol shows of widget cells and loops."""

from __future__ import annotations

from contextlib import suppress
from typing import TYPE_CHECKING

from msgspec.structs import asdict

from strata.languages import widget
from strata.notebook.document import Cell
from strata.notebook.files import artifact_uri
from strata.notebook.protocol.cells import Widget, WidgetDescriptor
from strata.notebook.protocol.replies import Iteration, IterationsReply
from strata.session.controls import LANGUAGE
from strata_kernel.common.records import Group, blobs_of

if TYPE_CHECKING:
    from strata.session.session import Session


def widget_view(session: Session, cell: Cell) -> Widget | None:
    if cell.language != LANGUAGE:
        return None
    controls = widget.read_controls(cell.source)[0]
    return Widget(
        descriptors=[WidgetDescriptor(name=name, **asdict(c)) for name, c in controls.items()],
        values=widget.current_values(controls, session.controls.chosen(cell)),
    )


def iterations(session: Session, cell_id: str, variable: str | None) -> IterationsReply:
    """The passes of a loop's last run in which a variable, by default the carry, was stored."""
    loop = session.cells.find(cell_id).annotations.loop
    variable = variable or (loop.carry if loop else None)
    found = []
    for each in session.runner.passes(cell_id, variable) if loop and variable else ():
        if each.group and "stored" in each.group:
            notes = each.trace.notes if loop and variable == loop.carry else {}
            artifact_id = notes.get("table") or each.group["hashes"][variable or ""]
            found.append(
                Iteration(
                    iteration=each.number,
                    artifact_uri=artifact_uri(artifact_id),
                    artifact_id=artifact_id,
                    version=1,
                    content_type=notes.get("content_type") or "pickle/object",
                    byte_size=_size(session, each.group),
                    row_count=notes.get("rows"),
                    created_at=each.trace.created,
                )
            )
    return IterationsReply(cell_id=cell_id, variable=variable, iterations=found)


def _size(session: Session, group: Group) -> int:
    size = len(group["stored"].get("inline", "").rstrip("=")) * 3 // 4
    for blob in blobs_of(group):
        with suppress(OSError):
            size += session.runner.store.blobs.path(blob).stat().st_size
    return size
