"""Tools that change nothing."""

from __future__ import annotations

from pydantic import Field

from strata.server.tools import reports
from strata.server.tools.tool import Data, InSession, Offset, OnCell, ToolContext

_OVERVIEW_CHARACTERS = 30_000
_SOURCE_CHARACTERS = 1500  # Of each cell in an overview.


class NotebookPage(InSession):
    offset: Offset = 0


class CellPage(OnCell):
    offset: Offset = 0
    tests: bool = Field(default=False, description="Give its tests instead of its source")


class OutputPage(OnCell):
    offset: Offset = 0
    picture: int = Field(default=0, ge=0, description="The next_picture of the page before")


def get_notebook(ctx: ToolContext, args: NotebookPage) -> Data:
    """List the cells in order, with the start of their sources, statuses, causes and errors."""
    return overview(ctx, args.offset)


def get_cell(ctx: ToolContext, args: CellPage) -> Data:
    """Read one cell's source, its status, and the cells that it needs and that need it."""
    cell = ctx.cell(args.cell_id)
    part, text = ("tests", cell.test_source) if args.tests else ("source", cell.source)
    return reports.outline(ctx, cell) | {
        part: reports.page(ctx, text, args.offset),
        "file": f"cells/{cell.file}",
        "needs": cell.upstream_ids,
        "needed_by": cell.downstream_ids,
        "has_tests": bool(cell.test_source.strip()),
    }


def get_output(ctx: ToolContext, args: OutputPage) -> Data:
    """See what a cell printed and displayed, its pictures and its traceback, without running it.

    A running cell gives what it has so far, and a stale one gives an outdated result.
    """
    result = ctx.session.runner.state(args.cell_id).result
    output = reports.output(ctx, result, args.offset, args.picture)
    return reports.status_report(ctx, ctx.cell(args.cell_id)) | {"output": output}


def get_dag(ctx: ToolContext, args: InSession) -> Data:
    """Which cells need which, through which variables, and why each cell is not ready."""
    views = ctx.request.views
    waiting = set(ctx.session.runs.not_ready())
    not_ready = [reports.status_report(ctx, cell) for cell in views.cells() if cell.id in waiting]
    return views.dag().model_dump() | {"not_ready": not_ready}


def overview(ctx: ToolContext, offset: int = 0) -> Data:
    session, views = ctx.session, ctx.request.views
    cells = views.cells()
    report: Data = {"name": session.notebook.manifest.name, "cell_count": len(cells)}
    report |= reports.without_blanks(
        running=session.runner.running,
        environment_problem=session.environment.problem,
        diagnostics=[each.model_dump() for each in views.diagnostic_fields()["diagnostics"]],
        environment_variables=sorted(session.secrets.env(session.notebook.manifest)),
        connections=[connection.name for connection in session.notebook.manifest.connections],
        present=[
            {"name": participant.identity, "cell_id": participant.cell_id}
            for participant in session.presence.participants()
        ],
    )
    report["cells"], room = [], _OVERVIEW_CHARACTERS
    for index, cell in enumerate(cells[offset:], offset):
        if room < 0:
            return report | {"next_offset": index}
        source = reports.page(ctx, cell.source, size=_SOURCE_CHARACTERS)
        report["cells"].append(entry := reports.outline(ctx, cell) | {"source": source})
        room -= len(str(entry))
    return report
