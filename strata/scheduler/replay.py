"""Replay: running a ready cell again, to remake something that the store cannot give back.

That is a value which was not stored (a generator, a connection), a library's configuration,
an untraced kernel's state, or a file that a later cell overwrote.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Awaitable, Callable, Collection

from msgspec import Struct

from strata.cache.dependencies import LibraryConfig
from strata.cache.explain import label
from strata.cache.trace import Failure, Trace
from strata.cache.validator import CacheValidator
from strata.kernels.requests import ExecuteResult, NeedsReplay

_MOST_REPEATS = 3


class ReplayFailed(Struct, frozen=True):
    """The outcome of a replay that did not happen, or did not succeed."""

    needed: NeedsReplay
    reason: str
    interruption: Failure | None = None  # Set if it was cancelled, timed out or lost its kernel.


class ConsentMissing(ReplayFailed, frozen=True):
    """A replay that would have repeated a side effect which the user had not agreed to."""


def unapproved_side_effect(validator: CacheValidator, cell: str, approved: Collection[str]) -> str:
    """The consent rule. Returns what replaying a cell would do without consent, if anything.

    A cell that wrote a file, was volatile or has a partial result is replayed only if it is in
    `approved`: the user asked for that cell, or agreed to a prompt that named it.
    """
    trace = validator.standing_trace(cell) or validator.traces.last_success(cell)
    if cell in approved or trace is None:
        return ""
    if trace.is_partial:
        return f"a new run discards {trace.partial_work}"
    return "" if trace.is_safe_to_repeat else trace.volatile or "it writes files"


def replay_reason(validator: CacheValidator, needed: NeedsReplay, reader: str) -> str:
    """A sentence on what `reader` needs a replay for. Empty if that cell has yet to run."""
    trace = validator.standing_trace(needed.cell) if needed.cell in validator.positions else None
    if trace is None or reader not in validator.positions:
        return ""
    inputs = [n for n, writer in validator.validate(reader).inputs.items() if writer == needed.cell]
    unstored = [name for group in trace.groups if group.stored is None for name in group.hashes]
    lost = needed.missing or [name for name in unstored if name in inputs]
    if lost:
        why = "was not stored" if lost[0] in unstored else "could not be loaded"
        what = f"{label(lost[0])}, which {why}"
    elif needed.cell in validator.overwritten_writers(reader):
        what = "a file as this cell wrote it"
    elif timers := [name for name in inputs if name in trace.timers]:
        what = f"a new reading of the timer {label(timers[0])}"
    elif setups := [name for name in unstored if isinstance(name, LibraryConfig)]:
        what = f"{label(setups[0])}, which was not stored"
    else:
        what = "a value that is not in the store"
    return f"Replayed. Cell {reader} needs {what}."


async def replay(
    needed: NeedsReplay,
    run: Callable[[NeedsReplay], Awaitable[NeedsReplay | ReplayFailed | None]],
    validator: CacheValidator,
    approved: Collection[str],
) -> ReplayFailed | None:
    """Replay a cell, after any replays that it needs in turn. `run` tries one of them."""
    stack = [needed]
    while stack:
        if effect := unapproved_side_effect(validator, stack[-1].cell, approved):
            return ConsentMissing(stack[-1], effect)
        match await run(stack[-1]):
            case NeedsReplay() as earlier:
                stack.append(earlier)
            case ReplayFailed() as failed:
                return failed
            case None:
                stack.pop()
    return None


class UnrecordedReplay:
    """Replays in a kernel that is not the cell's own, which leave no trace and show no output.

    An unstored value is identified by all that went into it, so the kernel accepts a replayed one
    only if its inputs were the same. `execute` runs the cell of a trace in that kernel, and
    `objection` says why a cell cannot run there, if it cannot.
    """

    def __init__(
        self,
        validator: CacheValidator,
        execute: Callable[[Trace], Awaitable[ExecuteResult]],
        objection: Callable[[Trace], str | None],
        approved: Collection[str] = (),
    ) -> None:
        self._validator, self._approved = validator, approved
        self._execute, self._objection = execute, objection
        self._repeats: Counter[str] = Counter()

    async def replay(self, needed: NeedsReplay) -> ReplayFailed | None:
        return await replay(needed, self._run, self._validator, self._approved)

    async def _run(self, needed: NeedsReplay) -> NeedsReplay | ReplayFailed | None:
        trace = self._validator.ready_trace(needed.cell)
        if trace is None:
            return ReplayFailed(needed, "it is no longer ready")
        if trace.is_partial:
            return ReplayFailed(needed, "its result is partial")
        if self._repeats[needed.cell] >= _MOST_REPEATS:
            return ReplayFailed(needed, "it finds other files or variables there")
        if objection := self._objection(trace):
            return ReplayFailed(needed, objection)
        result = await self._execute(trace)
        if isinstance(result, NeedsReplay):
            return result
        self._repeats[needed.cell] += 1
        if failure := result.failure:
            interruption = failure if failure.code else None
            return ReplayFailed(needed, f"it fails there with {failure.message}", interruption)
        return None
