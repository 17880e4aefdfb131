"""What a kernel calls around each cell: arrange its state first, and report on it afterwards."""

from __future__ import annotations

import contextlib
import io
import sys
import traceback
import warnings
from collections.abc import Iterator
from typing import Any

from strata_kernel.common.records import (
    Report,
    Request,
)
from strata_kernel.tracing.inputs import InputRestorer
from strata_kernel.tracing.outputs import OutputRecorder
from strata_kernel.tracing.passes import conclude_pass
from strata_kernel.tracing.workspace import Workspace

_tracer: Tracer | None = None


def keep_table(value: object) -> str | None:
    """Store a displayed table so that it can be paged later, and return a handle for it."""
    return _tracer.run.observation.keep(value) if _tracer and _tracer.run else None


class Tracer(Workspace):
    def __init__(self, shell: Any) -> None:
        global _tracer
        super().__init__(shell)
        self.run: CellRun | None = None
        _tracer = self

    def begin(self, request: Request, code: str) -> CellRun:
        self.run = run = CellRun(self, request)
        try:
            with _muted():
                run.refusal = run.arrangement.arrange()
        except BaseException:  # An interrupt included: the state is unknown either way.
            run.refusal = {"fault": traceback.format_exc()}
        return run

    def expose(self) -> None:
        """Bind every variable, for completion and for widgets' callbacks."""
        if self.run is None:
            self.scope.namespace.update(self.residents.expose())


class CellRun:
    def __init__(self, tracer: Tracer, request: Request) -> None:
        self._tracer, self.request = tracer, request
        self.arrangement = InputRestorer(tracer, request)
        self.observation = OutputRecorder(tracer, self.arrangement)
        self.refusal: Report | None = None

    def finish(self, succeeded: bool) -> Report:
        tracer = self._tracer
        ending: Report = {}
        if succeeded and self.refusal is None and (loop := self.request.get("loop")):
            ending = conclude_pass(*loop, tracer.scope.namespace)
        tracer.outside.activity = None
        try:
            if self.refusal is not None or not self.request.get("observe", True):
                report = self.refusal or {}
            else:
                with _muted():
                    report = self.observation.report(succeeded and "error" not in ending) | ending
        except BaseException:
            report = {"fault": traceback.format_exc()}
        if self.request.get("observe", True):
            self.arrangement.set_variables(self.arrangement.shadowed)
        tracer.run = None
        self.arrangement.release()
        report["resident"] = [*tracer.residents.unstored_ids, *tracer.setups.applied.values()]
        return report


@contextlib.contextmanager
def _muted() -> Iterator[None]:
    """What loading and pickling print or warn of is no part of the cell's output."""
    show, stdout = warnings._showwarnmsg_impl, sys.stdout  # type: ignore[attr-defined]
    warnings._showwarnmsg_impl = lambda message: None  # type: ignore[attr-defined]
    quiet = hasattr(stdout, "__dict__") and "write" not in vars(stdout)
    if quiet:
        stdout.write = io.StringIO().write  # type: ignore[method-assign]
    try:
        yield
    finally:
        warnings._showwarnmsg_impl = show  # type: ignore[attr-defined]
        if quiet:
            vars(stdout).pop("write", None)
