"""Cells in a kernel that somebody else started, whose state is theirs and is never arranged."""

from __future__ import annotations

import ast
import asyncio
import base64
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from strata.backends.jupyter import values
from strata.backends.jupyter.chain import ChainHost
from strata.environments.sandbox import KERNEL_PACKAGE
from strata.kernels.executor import FAILED, Attempt, failure_of
from strata.kernels.outputs import Failure, OutputCollector
from strata.kernels.pool import KernelDied
from strata_kernel.common.records import Group, Report, Request
from strata_kernel.exchange.offering import from_guest

if TYPE_CHECKING:
    from strata.backends.jupyter.client import JupyterKernel

_PART_BYTES = 4 << 20  # As base64, below what a Jupyter Server takes in one message.
_MODULE = "_strata_pickles"
_HELPER = f"__import__('sys').modules[{_MODULE!r}]"
_INSTALL = """
import sys, types
sys.modules[name] = module = types.ModuleType(name)
exec(source, vars(module))
"""


class GuestHost(ChainHost):
    _helped: JupyterKernel | None = None

    def _come_to(self, state: str) -> bool:
        return True

    def _group(self, request: Request, report: Report, collector: OutputCollector) -> Group:
        return super()._group(request, report, collector) | {
            "stored": {}
        }  # So it is never replayed.

    async def _prepare(
        self, kernel: JupyterKernel, request: Request, timeout: float
    ) -> Attempt | None:
        async def wait_for_our_turn() -> None:  # A queued cell could not be taken back.
            await asyncio.wait([asking])

        asking = asyncio.ensure_future(kernel.request("kernel_info_request", {}))
        try:
            if failure := await self.supervise(wait_for_our_turn(), timeout):
                return Attempt(failure=failure)
            await asking
        finally:
            asking.cancel()
        writers = values.from_elsewhere(self._bench, request) if kernel.language == "python" else {}
        offers = await values.collect(self._bench, request, writers, "pickle", timeout)
        if offers.obstacle or self._stopped:
            return offers.obstacle or Attempt()
        step = self._bench.steps.by_id.get(request["cell"])
        needed = step.node.analysis.reads.keys() - step.node.analysis.mentions if step else set()
        for name in sorted(needed & offers.refused.keys()):
            return _cannot_pass(name, offers.refused[name])
        for name, content in offers.encoded.items():
            for start in range(0, len(content), _PART_BYTES):
                part = base64.b64encode(content[start : start + _PART_BYTES]).decode()
                await self._ask(kernel, f"receive({start}, {part!r})")
            if why := await self._ask(kernel, f"bind(globals(), {name!r})"):
                return _cannot_pass(name, why)
        return None

    async def _conclude(self, kernel: JupyterKernel, request: Request, attempt: Attempt) -> None:
        """Copy what the cell made, if a cell in another kernel could want it."""
        bench = self._bench
        step = bench.steps.by_id.get(request["cell"])
        if attempt.failure or step is None or kernel.language != "python":
            return
        analysis, groups, deleted = step.node.analysis, list[Group](), list[str]()
        given = values.from_elsewhere(bench, request).keys()
        copied = {name for name in request["values"] if name[0] != "@"} - given
        names = (
            analysis.binds | analysis.mutates | copied | (given & _passed(analysis.passes.values()))
        )
        is_wanted = step.settings.kernel != bench.notebook.manifest.kernel or any(
            other.place != step.place for other in bench.steps.by_id.values()
        )
        for name in sorted(name for name in names if name[0] != "@"):
            text = await self._ask(kernel, f"copy(globals(), {name!r})") if is_wanted else ""
            group = text and await asyncio.to_thread(self._store, request["secrets"], name, text)
            if group:
                groups.append(group | {"traits": ["mutable"]} if text[0] == "m" else group)
            else:
                deleted.append(name)
        attempt.report |= {"groups": groups, "deleted": deleted}

    def _store(self, secrets: Sequence[str], name: str, text: str) -> Group | None:
        return values.store(self._bench, secrets, name, base64.b64decode(text[1:]), from_guest)

    async def _ask(self, kernel: JupyterKernel, call: str) -> Any:
        """Call a function of `exchange.pickles` there. No name is bound to do so."""
        code = ""
        if self._helped is not kernel:
            source = (KERNEL_PACKAGE / "exchange" / "pickles.py").read_text("utf-8")
            code = f"exec({_INSTALL!r}, {dict(name=_MODULE, source=source)!r})"  # noqa: C408
        reply = await kernel.execute_silent(code, f"{_HELPER}.{call}")
        answer = reply.get("user_expressions", {}).get("value", reply)
        try:
            result = ast.literal_eval(answer["data"]["text/plain"])
        except (KeyError, ValueError, SyntaxError):
            problem = failure_of(answer).message
            raise KernelDied(f"Values cannot pass to or from this kernel. {problem}") from None
        self._helped = kernel
        return result


def _passed(arguments: Any) -> set[str]:
    return set().union(*arguments)


def _cannot_pass(name: str, why: str) -> Attempt:
    message = f"{name} cannot pass to the running kernel: {why}. Make it in a cell of that kernel."
    return Attempt(failure=Failure(message, code=FAILED))
