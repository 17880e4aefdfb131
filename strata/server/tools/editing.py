"""Tools that change cells, and run none."""

from __future__ import annotations

from pydantic import Field

from strata.notebook.errors import InvalidEdit
from strata.notebook.models import Language
from strata.notebook.protocol.base import Source
from strata.notebook.secrets import MASK
from strata.notebook.ws_payloads import AgentNotePayload
from strata.server.tools import reports
from strata.server.tools.tool import Data, InSession, OnCell, Use
from strata.session.events import Announced


class Add(InSession):
    source: Source
    language: Language = "python"
    after: str | None = Field(default=None, description="A cell's id. By default it goes last")
    before: str | None = Field(default=None, description="A cell's id")


class Edit(OnCell):
    source: Source = Field(description="The whole new source, or what takes the place of `replace`")
    replace: Source | None = Field(default=None, description="Text that the cell has exactly once")
    base_hash: str | None = Field(
        default=None, description="The source_hash that you read; refuses if it has changed since"
    )


class Move(OnCell):
    index: int = Field(ge=0, description="Its new position, counted from 0")


class Tests(OnCell):
    source: Source = Field(description="A pytest file. Blank deletes it")


class Note(InSession):
    text: str = Field(min_length=1, max_length=4000)


async def add_cell(use: Use, given: Add) -> Data:
    """Add a cell, without running it.

    Leading comments set options, such as `# @name load` and `# @timeout 600`.
    """
    for neighbour in filter(None, (given.after, given.before)):
        use.cell(neighbour)
    cell = await use.session.cells.add(
        _unmasked(given.source),
        given.language,
        after=given.after or None,
        before=given.before or None,
        author=use.author,
    )
    use.on_write(cell.id, "source")
    use.session.presence.visit(use.author, cell.id)
    return reports.outline(use, use.cell(cell.id))


def edit_cell(use: Use, given: Edit) -> Data:
    """Replace a cell's source, or one piece of it, without running it."""
    cell, source = use.cell(given.cell_id), _unmasked(given.source)
    if given.replace:
        if (count := cell.source.count(_unmasked(given.replace))) != 1:
            raise InvalidEdit(f"the cell has the text of `replace` {count} times, and not once")
        source = cell.source.replace(given.replace, source)
    use.session.cells.edit(cell.id, source, use.author, base_hash=given.base_hash or None)
    use.on_write(cell.id, "source")
    stale = [each.id for each in use.call.views.cells() if each.status == "stale"]
    return reports.outline(use, use.cell(cell.id)) | {"stale_cells": stale}


async def move_cell(use: Use, given: Move) -> Data:
    """Move a cell. A cell sees only what the cells above it define."""
    ids = [cell.id for cell in use.session.notebook.cells if cell.id != given.cell_id]
    ids.insert(min(given.index, len(ids)), given.cell_id)
    await use.session.cells.reorder(ids)
    return {"cell_ids": [cell.id for cell in use.session.notebook.cells]}


async def delete_cell(use: Use, given: OnCell) -> Data:
    """Delete a cell. Its source stays in the notebook's history."""
    needed_by = use.cell(given.cell_id).downstream_ids
    await use.session.cells.delete(given.cell_id)
    return {"deleted": given.cell_id, "was_needed_by": needed_by}


async def set_tests(use: Use, given: Tests) -> Data:
    """Save a Python cell's tests. Their `cell` fixture has its variables, as `cell.total`."""
    await use.session.cells.set_tests(given.cell_id, _unmasked(given.source))
    use.on_write(given.cell_id, "tests")
    return {"cell_id": given.cell_id, "has_tests": bool(given.source.strip())}


def agent_note(use: Use, given: Note) -> Data:
    """Show a short message to those who are watching the notebook now. It is not saved."""
    note = AgentNotePayload(source=use.source, text=use.redactor.text(given.text))
    use.session.emit(Announced(note))
    return {"viewers": len(use.call.channel.connections)}


def _unmasked(text: str) -> str:
    if MASK in text:
        raise InvalidEdit(
            f"{MASK} stands for a secret, which saving it would destroy. Use `replace` on the "
            "text around it, or read the secret from os.environ"
        )
    return text
