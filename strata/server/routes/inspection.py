"""The data viewer and cell tests."""

from __future__ import annotations

from strata.notebook.errors import InvalidEdit
from strata.notebook.protocol import replies, requests
from strata.server.routing import Download, RouteRequest
from strata.session.cell_tests import CellTests
from strata.session.queue import RunRequest
from strata.session.tables.lookup import TableLookup, in_thread

_MAX_PAGE_ROWS = 500
_MEDIA_TYPES = {"csv": "text/csv; charset=utf-8", "parquet": "application/vnd.apache.parquet"}


async def page(
    request: RouteRequest, query: requests.TablePageQuery, cell_id: str
) -> replies.TablePage:
    """Rows of a displayed table or a stored variable"""
    table = await request.session.feature(TableLookup).find(cell_id, query.artifact_uri)
    reply = replies.TablePage(
        cell_id=cell_id,
        artifact_uri=query.artifact_uri,
        pageable=table is not None,
        offset=query.offset,
        limit=min(max(query.limit, 1), _MAX_PAGE_ROWS),
        sort_dir=query.sort_dir,
    )
    if table:
        reply.rows, reply.total = await in_thread(table.page, query, reply.offset, reply.limit)
        reply.columns = list(table.columns)
        reply.sort_by = query.sort_by if query.sort_by in table.columns else None
    return reply


async def summary(
    request: RouteRequest, query: requests.ArtifactQuery, cell_id: str
) -> replies.TableSummary:
    """Each column's type, nulls, distinct values and range"""
    table = await request.session.feature(TableLookup).find(cell_id, query.artifact_uri)
    reply = replies.TableSummary(
        cell_id=cell_id, artifact_uri=query.artifact_uri, pageable=table is not None
    )
    if table:
        reply.total, reply.columns = table.total, await in_thread(table.summary)
    return reply


async def export(request: RouteRequest, query: requests.TableExportQuery, cell_id: str) -> Download:
    """Every row of a view, as CSV or Parquet"""
    table = await request.session.feature(TableLookup).find(cell_id, query.artifact_uri)
    if table is None:
        raise InvalidEdit("this artifact is not a table")
    content = await in_thread(table.export, query.fmt, query)
    return Download(content, _MEDIA_TYPES[query.fmt], f"{cell_id}.{query.fmt}")


async def run_tests(
    request: RouteRequest, query: requests.RunQuery, cell_id: str
) -> replies.TestsReply:
    """Run a cell's tests, and the cell first unless it is ready"""
    tests, owner = request.session.feature(CellTests), request.caller.identity(query.author)
    result = await tests.result(tests.submit(RunRequest("tests", cell_id, owner, query.background)))
    return replies.TestsReply(cell_id=cell_id, **vars(result))
