"""The tools for named results. A function's docstring is what the model reads."""

from __future__ import annotations

from pydantic import Field

from strata.notebook.protocol import Scope, requests
from strata.notebook.protocol.requests import ShortText
from strata.server.routes import named
from strata.server.tools import reports
from strata.server.tools.functions import WithWait, wait_until_done
from strata.server.tools.tool import Data, InSession, ToolContext

_SOURCE_CHARACTERS = 1500
_MOST_LISTED = 50  # Of a name's versions or events, and of a lineage's cells or files.


class OnResult(InSession):
    reference: ShortText = Field(description="NAME for the newest, NAME@3, or NAME@alias")


class SetAliasArguments(OnResult):
    alias: ShortText = Field(description="Such as champion")


class RemoveAliasArguments(InSession):
    name: ShortText
    alias: ShortText


class DeleteArguments(InSession):
    reference: ShortText = Field(description="NAME@3, or NAME for all its versions")
    confirm: bool = Field(default=False, description="Must be true, as this cannot be undone")


class SaveArguments(requests.ValueToSave, WithWait):
    pass


async def list_named_results(ctx: ToolContext, args: InSession) -> Data:
    """List the values that were saved under a name. A cell loads one with strata.load("NAME@3")."""
    found = await named.list_results(ctx.request, _query(ctx, args))
    for result in found.results:
        del result.versions[_MOST_LISTED:]
    return found.model_dump(exclude_none=True)


async def get_named_result(ctx: ToolContext, args: OnResult) -> Data:
    """See what one version of a named result was made from, and the log of its name."""
    detail = await named.show(ctx.request, _query(ctx, args), args.reference)
    log = await named.log(ctx.request, _query(ctx, args), args.reference)
    data = detail.model_dump(exclude_none=True)
    lineage = data["lineage"]
    lineage |= {f"{part}_count": len(lineage[part]) for part in ("cells", "files")}
    lineage |= {part: lineage[part][-_MOST_LISTED:] for part in ("cells", "files")}
    for cell in lineage["cells"]:
        cell["source"] = reports.shortened(ctx, cell["source"], _SOURCE_CHARACTERS)
    return data | {"log": log.model_dump(exclude_none=True)["events"][-_MOST_LISTED:]}


async def save_named_result(ctx: ToolContext, args: SaveArguments) -> Data:
    """Run what a variable needs, and keep its value as the next version of a name, for good."""
    ctx.request.caller.require(Scope.WRITE)
    fields = args.model_dump(exclude=set(WithWait.model_fields))
    body = requests.SaveResultRequest(**fields, author=ctx.author)
    task = ctx.session.tasks.start(named.save(ctx.request, body))
    if not await wait_until_done(task, args):
        advice = "It goes on. Call wait_for_run, and then look in list_named_results."
        return {"finished": False, "advice": advice}
    return {"finished": True} | task.result().model_dump(exclude={"lineage"})


async def set_result_alias(ctx: ToolContext, args: SetAliasArguments) -> Data:
    """Point an alias at a version of a named result. Cells that load the alias go stale."""
    changed = await named.set_alias(ctx.request, _query(ctx, args), args.reference, args.alias)
    return changed.model_dump(exclude_none=True)


async def remove_result_alias(ctx: ToolContext, args: RemoveAliasArguments) -> Data:
    """Remove an alias of a named result. Its version stays."""
    changed = await named.remove_alias(ctx.request, _query(ctx, args), args.name, args.alias)
    return changed.model_dump(exclude_none=True)


async def delete_named_result(ctx: ToolContext, args: DeleteArguments) -> Data:
    """Delete versions of a named result for good, when the user asks for that."""
    query = requests.DeleteResultQuery(**vars(_query(ctx, args)), confirm=args.confirm)
    return (await named.delete(ctx.request, query, args.reference)).model_dump(exclude_none=True)


def _query(ctx: ToolContext, args: InSession) -> requests.NamedResultsQuery:
    return requests.NamedResultsQuery(session_id=args.session_id, author=ctx.author)
