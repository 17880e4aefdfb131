"""R cells. `bridge.R` runs before and after each, and files in the kernel's folder carry values."""

from __future__ import annotations

import asyncio
import json
import time
from collections.abc import Mapping
from typing import TYPE_CHECKING, cast

from msgspec.structs import replace

from strata import system
from strata.backends.jupyter import values
from strata.backends.jupyter.chain import ChainHost
from strata.backends.jupyter.r_outside import outside_of
from strata.environments.sandbox import KERNEL_PACKAGE
from strata.kernels.executor import Attempt, failure_of
from strata.kernels.outputs import Failure, OutputCollector
from strata.kernels.pool import KernelDied
from strata.languages.program import is_variable
from strata_kernel.common import strings
from strata_kernel.common.records import Group, Report, Request
from strata_kernel.exchange.from_r import from_r

if TYPE_CHECKING:
    from strata.backends.jupyter.client import JupyterKernel
    from strata.backends.jupyter.launch import KernelspecProcess

_BRIDGE = 'base::getOption("strata.bridge")'


class RHost(ChainHost):
    _bridged: JupyterKernel | None = None
    _given: dict[str, str]  # The Python values that R has, by their hashes.
    _refused: Mapping[str, str]
    _withheld: list[str]  # What R's last cell offered, and the store did not take.
    _was_disturbed = True  # Whether passing values to that cell changed anything.
    _began = 0

    async def _prepare(
        self, kernel: JupyterKernel, request: Request, timeout: float
    ) -> Attempt | None:
        if self._bridged is not kernel:
            source = (KERNEL_PACKAGE / "exchange" / "bridge.R").read_text("utf-8")
            await self._call(kernel, source)
            self._bridged, self._given, self._withheld = kernel, {}, []
        writers = values.from_elsewhere(self._bench, request)
        hashes = {name: values.group_of(request, name)["hashes"][name] for name in writers}
        libraries = [
            n for n in writers if "library" in values.group_of(request, n).get("traits", ())
        ]
        wanted = {
            name: cell
            for name, cell in writers.items()
            if self._given.get(name) != hashes[name] and name not in libraries
        }
        offers = await values.collect(self._bench, request, wanted, "r", timeout)
        if offers.obstacle or self._stopped:
            return offers.obstacle or Attempt()
        self._refused = offers.refused
        step = self._bench.steps.by_id.get(request["cell"])
        order = {
            "given": list(offers.encoded),
            "outdated": [*offers.refused, *libraries],
            "absent": request["absent"],
            "withheld": self._withheld,
            "read": [name for name in request["values"] if name[0] != "@"],
            "sure": list(step.node.analysis.sure) if step else [],
            "variables": request["variables"],
        }
        folder = _folder(kernel)
        files = {f"{n}.rds": content for n, content in enumerate(offers.encoded.values(), 1)}
        try:
            await asyncio.to_thread(
                folder.write, files | {"order.json": json.dumps(order).encode()}
            )
        except OSError as error:
            self.retire()
            raise KernelDied(f"Values could not be passed to R: {error}") from error
        self._began = time.time_ns()
        await self._call(kernel, f"{_BRIDGE}$begin({json.dumps(folder.path, ensure_ascii=False)})")
        for name in (*order["outdated"], *order["absent"]):
            self._given.pop(name, None)
        self._given |= {name: hashes[name] for name in offers.encoded}
        return None

    async def _conclude(self, kernel: JupyterKernel, request: Request, attempt: Attempt) -> None:
        await self._call(kernel, f"{_BRIDGE}$end({'FALSE' if attempt.failure else 'TRUE'})")
        try:
            report = await asyncio.to_thread(self._report, _folder(kernel), request)
        except (OSError, ValueError, KeyError, TypeError) as error:
            raise KernelDied(f"Strata could not follow this R cell: {error}") from error
        attempt.report = report | attempt.report
        for name in (*report["deleted"], *(n for g in report["groups"] for n in g["hashes"])):
            self._given.pop(name, None)
        if failure := attempt.failure:
            message = failure.message.removeprefix("ERROR: ")
            for name, why in self._refused.items():
                if f"'{name}'" in message or f'"{name}"' in message:
                    message += f"\nPython's {name} cannot pass to R: {why}."
            attempt.failure = replace(failure, message=message)

    def _ran_nothing(self, failure: Failure) -> bool:
        is_syntax_error = failure.message.startswith("Error in parse(text = x, srcfile = src)")
        return is_syntax_error and not self._was_disturbed

    def _group(self, request: Request, report: Report, collector: OutputCollector) -> Group:
        """Functions find their globals when they are called, which may be in any later cell."""
        group = super()._group(request, report, collector)
        above = request["groups"].get(request["values"].get(self._variable, ""), {})
        step = self._bench.steps.by_id.get(request["cell"])
        later = step.program.arguments["later"] if step else {}
        group["needs"] = sorted({*above.get("needs", ()), *later.get("needs", ())})
        group["traits"] = sorted({*above.get("traits", ()), *later.get("traits", ())})
        return group

    async def _call(self, kernel: JupyterKernel, code: str) -> None:
        reply = await kernel.execute(code, {}, lambda *_: None)
        if reply.content["status"] != "ok":
            self.retire()
            problem = failure_of(reply.content).message
            raise KernelDied(f"Strata could not follow this R cell. {problem}")

    def _report(self, folder: _Folder, request: Request) -> Report:
        said, bench = json.loads(folder.take("report.json")), self._bench
        groups, self._withheld, self._was_disturbed = [], [], said["disturbed"] != [False]
        for number, (name, shape) in enumerate(zip(said["names"], said["shapes"], strict=True), 1):
            content = folder.take(f"{number}.rds")
            group = is_variable(name) and values.store(
                bench, request["secrets"], name, content, from_r
            )
            if group:
                groups.append(group | _traits(shape, content))
            else:
                self._withheld.append(name)
        report = outside_of(said, request["hints"].get("paths", ()), bench.ledger.disk, self._began)
        report["groups"] = groups
        report["deleted"] = list(filter(is_variable, (*said["gone"], *self._withheld)))
        report["variables_read"] = sorted(set(said["variables"]) - request["variables"].keys())
        return report


def _traits(shape: str, content: bytes) -> Group:
    if shape == "text" and len(content) < 1000:
        return {"paths": strings.paths_in(str(from_r(content)))}
    if shape in ("scalar", "text"):
        return {}
    return {
        "traits": ["mutable"],
        "packages": {"frame": ["pandas"], "array": ["numpy"]}.get(shape, []),
    }


def _folder(kernel: JupyterKernel) -> _Folder:
    return _Folder(cast("KernelspecProcess", kernel.connection))


class _Folder:
    """The kernel's own folder. A tenant can write there, so no link in it is followed."""

    def __init__(self, process: KernelspecProcess) -> None:
        self.path, self._process = str(process.directory), process

    def write(self, files: Mapping[str, bytes]) -> None:
        for name, content in files.items():
            system.write_new_file(self._process.folder_descriptor, f"in-{name}", content)

    def take(self, name: str) -> bytes:
        content = system.take_file(self._process.folder_descriptor, f"out-{name}")
        if content is None:
            raise ValueError(f"{name} is no plain file")
        return content
