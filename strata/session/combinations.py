"""Running a notebook once for each of several combinations of parameters."""

from __future__ import annotations

import asyncio
from collections import deque
from collections.abc import Awaitable, Callable, Mapping, Sequence
from typing import Any

from strata import system
from strata.interchange.run_report import RunRecord, RunRecorder
from strata.kernels.executor import Stop
from strata.scheduler.batch import Batch, BatchMember
from strata.scheduler.runner import Runner
from strata.session.session import Session

Values = Mapping[str, Any]


class CombinationRuns:
    """The runs of one `--each`. A few runners work through the combinations, in order.

    `on_done` gets each one's index and record. It gets them again if the combination has to be
    repeated, which `on_repeat` announces with the file that was the cause.
    """

    def __init__(
        self,
        session: Session,
        combinations: Sequence[Values],
        rerun: bool,
        on_done: Callable[[int, RunRecord], Awaitable[None]],
        on_repeat: Callable[[int, str], None],
    ) -> None:
        self._session, self._combinations, self._rerun = session, combinations, rerun
        self._on_done, self._on_repeat = on_done, on_repeat
        first = combinations[0]
        self._varying = [n for n in first if any(each[n] != first[n] for each in combinations)]
        self._members: dict[int, BatchMember] = {}
        self._runners: list[Runner] = []
        self._is_cancelled = False

    async def run(self) -> None:
        runner, count = self._session.runner, len(self._combinations)
        width = min(count, runner.planner.most_at_once(system.usable_cores()))
        batch, queue = Batch(runner.store), deque(range(count))
        try:
            async with asyncio.TaskGroup() as lanes:
                for _ in range(width):
                    lanes.create_task(self._work_through(batch, queue))
            batch.drop_spoiled_traces()
            spoiled = {i: m.spoiled_by for i, m in sorted(self._members.items()) if m.spoiled_by}
            if spoiled and not self._is_cancelled:
                for index, file in spoiled.items():
                    self._on_repeat(index, file)
                await self._work_through(batch, deque(spoiled))
        finally:
            await batch.pools.close()

    async def cancel(self, reason: str) -> None:
        self._is_cancelled = True
        await asyncio.gather(*(runner.cancel(Stop(reason)) for runner in self._runners))

    async def _work_through(self, batch: Batch, queue: deque[int]) -> None:
        recorder = RunRecorder()
        self._runners.append(runner := self._session.runner.branch(recorder, batch))
        try:
            while queue and not self._is_cancelled:
                values = self._combinations[index := queue.popleft()]
                labels = [str(values[name]) for name in self._varying]
                member = self._members[index] = BatchMember(batch, labels)
                runner.set_parameters(values)
                runner.update()
                recorder.begin()
                results = await runner.run_all(self._rerun, member=member)
                await self._on_done(index, recorder.record(runner, results, self._is_cancelled))
        finally:
            await runner.close()
