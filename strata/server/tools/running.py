"""Tools that run code. They wait only so long, since clients give up on a slow call."""

from __future__ import annotations

import asyncio
from collections import Counter
from functools import partial
from typing import Any, Literal

from pydantic import Field

from strata.notebook.protocol.base import RunMode, Source
from strata.server.tools import reports
from strata.server.tools.tool import Data, InSession, OnCell, ToolContext
from strata.session.cell_tests import CellTests
from strata.session.errors import SessionError
from strata.session.repl import Repls
from strata.session.runs import Results, Run

_MAX_FAILURES = 20


class WithWait(InSession):
    wait_seconds: float = Field(
        default=45, ge=0, le=3600, description="After this the call returns, and the work goes on"
    )


class WithWaitOnCell(WithWait, OnCell):
    pass


class RunCellArguments(WithWaitOnCell):
    mode: RunMode = Field(
        default="normal",
        description="rerun ignores its stored result; force runs it alone, on outdated inputs",
    )
    replay: bool = Field(
        default=False,
        description="let a ready cell that wrote files or used the network run again if needed",
    )


class RunNotebookArguments(WithWait):
    cells: Literal["all", "stale", "rerun"] = Field(
        default="all", description="all uses stored results, and rerun ignores them"
    )


class EvaluateArguments(OnCell):
    code: Source = Field(description="Python statements; the last expression's value is given")


async def run_cell(ctx: ToolContext, args: RunCellArguments) -> Data:
    """Run a cell and the cells that it needs, and see its output."""
    run = _cancel_with(
        ctx, ctx.session.runs.start_cell(args.cell_id, args.mode, replay=args.replay)
    )
    if not await wait_until_done(run.task, args):
        return unfinished(ctx)
    return _run_report(ctx, run)


async def run_notebook(ctx: ToolContext, args: RunNotebookArguments) -> Data:
    """Run every cell, or those that are not ready. A failure skips only the cells that need it."""
    runs = ctx.session.runs
    run = runs.start_stale() if args.cells == "stale" else runs.start_all(args.cells == "rerun")
    if not await wait_until_done(_cancel_with(ctx, run).task, args):
        return unfinished(ctx)
    return _run_report(ctx, run)


async def run_tests(ctx: ToolContext, args: WithWaitOnCell) -> Data:
    """Run a cell's tests, and the cell first unless it is ready."""
    task = ctx.session.feature(CellTests).start(args.cell_id)
    if run := ctx.session.runs.current:
        _cancel_with(ctx, run)
    if not await wait_until_done(task, args):
        return unfinished(ctx)
    return reports.tests(ctx, task.result())


async def evaluate(ctx: ToolContext, args: EvaluateArguments) -> Data:
    """Run Python on a copy of a cell's inputs: the variables above it, and not its own.

    The notebook's values are not changed. What you define stays for your next call on that cell.
    """
    repls = ctx.session.feature(Repls)
    ctx.cancellers.append(partial(repls.abort, args.cell_id))
    if not (opened := await repls.open(args.cell_id)).ok:
        raise SessionError(opened.error or "")
    answer = await repls.evaluate(args.cell_id, args.code)
    texts = answer.model_dump(include={"result", "type", "stdout", "error"})
    return {name: reports.shortened(ctx, t, reports.PAGE_CHARACTERS) for name, t in texts.items()}


async def cancel_run(ctx: ToolContext, args: InSession) -> Data:
    """Stop the run in progress. The cells that it has finished keep their results."""
    return {"cancelled": await ctx.session.runs.cancel()}


async def wait_for_run(ctx: ToolContext, args: WithWait) -> Data:
    """Wait for the run or the change of dependencies that is in progress."""
    session = ctx.session
    if run := session.runs.current:
        return _run_report(ctx, run) if await wait_until_done(run.task, args) else unfinished(ctx)
    if (task := session.environment.task) and not await wait_until_done(task, args):
        return unfinished(ctx)
    job = task and reports.job(ctx, task.result())
    return {"finished": True, "not_ready": session.runs.not_ready()} | (job or {})


async def wait_until_done(task: asyncio.Task[Any], args: WithWait) -> bool:
    await asyncio.wait([task], timeout=args.wait_seconds)
    if task.cancelled():
        raise SessionError("the session was closed meanwhile")
    return task.done()


def unfinished(ctx: ToolContext) -> Data:
    advice = "It goes on. Call wait_for_run; get_output has a cell's output so far."
    running = reports.without_blanks(running=ctx.session.runner.running)
    return {"finished": False, "advice": advice} | running


def _cancel_with(ctx: ToolContext, run: Run) -> Run:
    runs = ctx.session.runs

    async def stop() -> None:
        if runs.current is run:
            await runs.cancel()

    ctx.cancellers.append(stop)
    return run


def _run_report(ctx: ToolContext, run: Run) -> Data:
    results: Results = run.task.result()
    outcomes = {c: "cached" if each.cache_hit else each.outcome for c, each in results.items()}
    present = ctx.session.notebook.positions
    failed = [c for c, outcome in outcomes.items() if outcome == "error" and c in present]
    report: Data = {"finished": True} | reports.without_blanks(
        cancelled=run.cancelled,
        outcomes=dict(Counter(outcomes.values())),
        failures=[
            reports.status_report(ctx, ctx.cell(c))
            for c in failed[:_MAX_FAILURES]
            if c != run.target
        ],
    )
    if run.target and run.target in present:
        cell = ctx.cell(run.target)
        report |= reports.status_report(ctx, cell)
        report["output"] = reports.output(ctx, results.get(cell.id))
        if cell.test_result and not cell.test_result.stale:
            report["tests"] = reports.tests(ctx, cell.test_result)
    return report
