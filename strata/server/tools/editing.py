"""Tools that change cells, and run none."""

from __future__ import annotations

from pydantic import Field

from strata.notebook.errors import InvalidEdit
from strata.notebook.models import Language
from strata.notebook.protocol.base import Source
from strata.notebook.secrets import MASK
from strata.notebook.ws_payloads import AgentNotePayload
from strata.server.tools import reports
from strata.server.tools.tool import Data, InSession, OnCell, ToolContext
from strata.session.events import Broadcast


class AddArguments(InSession):
    source: Source
    language: Language = "python"
    after: str | None = Field(default=None, description="A cell's id. By default it goes last")
    before: str | None = Field(default=None, description="A cell's id")


class EditArguments(OnCell):
    source: Source = Field(description="The whole new source, or what takes the place of `replace`")
    replace: Source | None = Field(default=None, description="Text that the cell has exactly once")
    base_hash: str | None = Field(
        default=None, description="The source_hash that you read; refuses if it has changed since"
    )


class MoveArguments(OnCell):
    index: int = Field(ge=0, description="Its new position, counted from 0")


class TestsArguments(OnCell):
    source: Source = Field(description="A pytest file. Blank deletes it")


class NoteArguments(InSession):
    text: str = Field(min_length=1, max_length=4000)


async def add_cell(ctx: ToolContext, args: AddArguments) -> Data:
    """Add a cell, without running it.

    Leading comments set options, such as `# @name load` and `# @timeout 600`.
    """
    for neighbour in filter(None, (args.after, args.before)):
        ctx.cell(neighbour)
    cell = await ctx.session.cells.add(
        _unmasked(args.source),
        args.language,
        after=args.after or None,
        before=args.before or None,
        author=ctx.author,
    )
    ctx.on_write(cell.id, "source")
    ctx.session.presence.visit(ctx.author, cell.id)
    return reports.outline(ctx, ctx.cell(cell.id))


def edit_cell(ctx: ToolContext, args: EditArguments) -> Data:
    """Replace a cell's source, or one piece of it, without running it."""
    cell, source = ctx.cell(args.cell_id), _unmasked(args.source)
    if args.replace:
        if (count := cell.source.count(_unmasked(args.replace))) != 1:
            raise InvalidEdit(f"the cell has the text of `replace` {count} times, and not once")
        source = cell.source.replace(args.replace, source)
    ctx.session.cells.edit(cell.id, source, ctx.author, base_hash=args.base_hash or None)
    ctx.on_write(cell.id, "source")
    stale = [each.id for each in ctx.request.views.cells() if each.status == "stale"]
    return reports.outline(ctx, ctx.cell(cell.id)) | {"stale_cells": stale}


async def move_cell(ctx: ToolContext, args: MoveArguments) -> Data:
    """Move a cell. A cell sees only what the cells above it define."""
    ids = [cell.id for cell in ctx.session.notebook.cells if cell.id != args.cell_id]
    ids.insert(min(args.index, len(ids)), args.cell_id)
    await ctx.session.cells.reorder(ids)
    return {"cell_ids": [cell.id for cell in ctx.session.notebook.cells]}


async def delete_cell(ctx: ToolContext, args: OnCell) -> Data:
    """Delete a cell. Its source stays in the notebook's history."""
    needed_by = ctx.cell(args.cell_id).downstream_ids
    await ctx.session.cells.delete(args.cell_id)
    return {"deleted": args.cell_id, "was_needed_by": needed_by}


async def set_tests(ctx: ToolContext, args: TestsArguments) -> Data:
    """Save a Python cell's tests. Their `cell` fixture has its variables, as `cell.total`."""
    await ctx.session.cells.set_tests(args.cell_id, _unmasked(args.source))
    ctx.on_write(args.cell_id, "tests")
    return {"cell_id": args.cell_id, "has_tests": bool(args.source.strip())}


def agent_note(ctx: ToolContext, args: NoteArguments) -> Data:
    """Show a short message to those who are watching the notebook now. It is not saved."""
    note = AgentNotePayload(source=ctx.source, text=ctx.redactor.text(args.text))
    ctx.session.events.emit(Broadcast(note))
    return {"viewers": len(ctx.request.broadcaster.connections)}


def _unmasked(text: str) -> str:
    if MASK in text:
        raise InvalidEdit(
            f"{MASK} stands for a secret, which saving it would destroy. Use `replace` on the "
            "text around it, or read the secret from os.environ"
        )
    return text
