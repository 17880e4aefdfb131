"""Keeps the local copies of buckets in step around the cells that use them."""

from __future__ import annotations

import asyncio
from collections import defaultdict
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping, Sequence
from contextlib import AsyncExitStack, asynccontextmanager
from functools import cached_property
from typing import TYPE_CHECKING, Any

from msgspec.structs import asdict

from strata.cache.trace import Trace
from strata.kernels.executor import CANCELLED
from strata.kernels.outputs import OutputCollector
from strata.languages.mounts import Mount
from strata.notebook.errors import CellError
from strata.notebook.secrets import passwords_in
from strata.scheduler.steps import Step
from strata_kernel.common.variables import redact

if TYPE_CHECKING:
    from strata.environments.mount_copier import MountCopier
    from strata.scheduler.cell.execution import Execution, Outcome
    from strata.scheduler.workbench import Workbench

_VERBS = {"check": "Checking", "fetch": "Fetching", "upload": "Uploading"}
_PROGRESS = {"display_id": "strata-mount"}


class Mirrors:
    def __init__(self, bench: Workbench) -> None:
        self._bench = bench
        self._current: set[str] = set()  # Read-only ones that were listed since `forget`.
        self._writers: dict[str, asyncio.Lock] = defaultdict(asyncio.Lock)

    def forget(self) -> None:
        """A run begins, or a cell may have changed a bucket."""
        self._current.clear()

    async def close(self) -> None:
        if "_courier" in vars(self):
            await self._courier.close()

    async def vouch_for(self, trace: Trace) -> bool:
        """Whether the buckets that a trace read are seen to be as their mirrors have them."""
        bench, step = self._bench, self._bench.steps.by_id[trace.cell]
        relative = bench.ledger.disk.relative
        mounts = [
            mount
            for mount in bench.steps.mirrored.values()
            if (index := mount.use["index"]) and relative(index) in trace.files_read
        ]

        async def check() -> None:
            for mount in mounts:
                if (
                    mount.path not in self._current
                    and (await self._do("check", mount, step))["same"]
                ):
                    self._current.add(mount.path)

        if self._current.issuperset(mount.path for mount in mounts):
            return True
        bench.host.resume()
        await bench.host.supervise(check(), bench.timeout_of(step))
        return self._current.issuperset(mount.path for mount in mounts)

    async def around(self, execution: Execution, run: Callable[[], Awaitable[Outcome]]) -> Outcome:
        """Fetch what the cell uses, run it, and upload what it changed if it succeeded."""
        order, step, collector = execution.order(), execution.step, execution.collector
        mounts = sorted((mount for mount in order.mounts if mount.home), key=lambda m: m.path)
        writable = [mount for mount in mounts if mount.spec.mode == "rw"]
        if not mounts:
            return await run()
        host, timeout = execution.host, self._bench.timeout_of(step)
        async with AsyncExitStack() as held:

            async def fetch() -> None:
                for mount in writable:
                    await held.enter_async_context(self._holding(mount))
                await self._fetch(mounts, step, collector)

            failure = await host.supervise(fetch(), timeout)
            self._bench.look_again()
            if failure:
                return order.trace({}, [], 0.0, failure)
            if not execution.is_current:
                return order.trace({}, [], 0.0, CANCELLED)
            outcome = await run()
            if isinstance(outcome, str) or outcome.failure or not writable:
                return outcome
            failure = await host.supervise(self._upload(writable, step, collector), timeout)
            self.forget()
            return outcome.failed(asdict(failure)) if failure else outcome

    @asynccontextmanager
    async def _holding(self, mount: Mount) -> AsyncIterator[None]:
        """A second cell's fetch would wipe out what the first has yet to upload."""
        async with self._writers[mount.path]:
            try:
                yield
            finally:
                self._courier.post({"action": "release", "root": mount.path})

    async def _fetch(self, mounts: Sequence[Mount], step: Step, collector: OutputCollector) -> None:
        warnings = []
        try:
            for mount in mounts:
                if mount.path in self._current:
                    continue
                if skipped := (await self._do("fetch", mount, step, collector))["skipped"]:
                    names = ", ".join(map(repr, skipped))
                    warnings.append(
                        f"Mount {mount.spec.name} leaves out, for their names: {names}\n"
                    )
                if mount.spec.mode == "ro":
                    self._current.add(mount.path)
        finally:
            if collector.outputs:
                collector.clear()
        for text in warnings:
            collector.take("stream", {"name": "stderr", "text": text}, {}, ())

    async def _upload(
        self, mounts: Sequence[Mount], step: Step, collector: OutputCollector
    ) -> None:
        outputs = collector.outputs
        try:
            for mount in mounts:
                await self._do("upload", mount, step, collector)
        finally:
            if len(collector.outputs) != len(outputs):  # The progress is no part of the result.
                collector.clear()
                for output in outputs:
                    collector.take(output["output_type"], output, {}, ())

    async def _do(
        self, action: str, mount: Mount, step: Step, collector: OutputCollector | None = None
    ) -> Mapping[str, Any]:
        spec = mount.spec

        def show(counts: Sequence[int]) -> None:
            files, all_files, size, all_size = counts
            text = f"{_VERBS[action]} {spec.name}: {files:,} of {all_files:,} files, "
            text += f"{size / 1e6:,.1f} of {all_size / 1e6:,.1f} MB"
            content = {"data": {"text/plain": text}, "transient": _PROGRESS}
            if collector:
                collector.take("update_display_data", content, {}, ())

        job = {
            "action": action,
            "root": mount.path,
            "pinned": spec.pin is not None and spec.mode == "ro",
            "hold": spec.mode == "rw",
            **spec.model_dump(mode="json", include={"uri", "options"}),
        }
        variables = {**self._bench.ledger.variables, **step.variables}
        answer = await self._courier.send(job, variables, show)
        if error := answer.get("error"):
            text = f"{_VERBS[action]} mount {spec.name} ({spec.uri}) failed: {error}"
            raise CellError(redact(text, passwords_in(spec.uri)))
        return answer

    @cached_property
    def _courier(self) -> MountCopier:
        from strata.environments.mount_copier import MountCopier

        return MountCopier(self._bench.notebook.path, self._bench.options.sandbox)
