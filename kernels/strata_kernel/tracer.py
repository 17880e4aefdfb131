"""What the kernel calls around each cell: restore its inputs, and afterwards report what it did."""

from __future__ import annotations

import contextlib
import io
import os
import sys
import traceback
import warnings
from collections.abc import Callable, Iterator
from typing import Any

from strata_kernel.common.records import SUMMARIES, Report, Request, is_variable
from strata_kernel.displays import describe
from strata_kernel.summaries import summarise
from strata_kernel.tracing.cell import RunningCell
from strata_kernel.tracing.clocks import AmbientTracer
from strata_kernel.tracing.definitions import ClassRegistry
from strata_kernel.tracing.files import IOTracer
from strata_kernel.tracing.imports import ImportTracer
from strata_kernel.tracing.inputs import InputRestorer
from strata_kernel.tracing.late_changes import LateChangeRecorder
from strata_kernel.tracing.library_config import ConfigTracer
from strata_kernel.tracing.live_values import LiveValues
from strata_kernel.tracing.lookups import LookupTracer
from strata_kernel.tracing.outputs import OutputRecorder
from strata_kernel.tracing.process_state import ProcessProbes
from strata_kernel.tracing.shell import ShellState
from strata_kernel.tracing.snapshot import NotebookScope
from strata_kernel.tracing.source_text import SourceTracer
from strata_kernel.tracing.threads import BackgroundWork, has_threads

current: Tracer | None = None  # This process's tracer. It installs hooks, so there is only one.


def keep_table(value: object, options: dict[str, Any]) -> str | None:
    """Store a displayed table so that it can be paged later, and return a handle for it."""
    if current is None or current.cell is None:
        return None
    return current.recorder.store_table(current.cell, value, options)


class Tracer:
    """The entry point of tracing. It owns all that is kept from one cell to the next."""

    def __init__(self, ipython: Any, output_mark: Callable[[], object]) -> None:
        global current
        self._first_environ = set(os.environ._data.items())  # type: ignore[attr-defined]
        self._namespace = ipython.user_ns
        shell = ShellState(ipython)
        scope = NotebookScope(ipython.user_ns, ClassRegistry())
        self._values = LiveValues(scope)
        self.io = IOTracer()
        SourceTracer(shell, self.io)
        state = ProcessProbes()
        self.imports = imports = ImportTracer(self.io, state)
        self._config = ConfigTracer(imports, scope, state, shell, output_mark)
        background = BackgroundWork()
        self._late = LateChangeRecorder(shell, scope, self._values, imports, background)
        parts = shell, scope, self._values, self.io, state, imports, self._config, background
        ambient = AmbientTracer(lambda: self.io.activity)
        self._lookups = LookupTracer(self.io.listeners)
        self._restorer = InputRestorer(*parts, ambient, self._lookups)
        self.recorder = OutputRecorder(*parts, ambient)
        self.cell: RunningCell | None = None
        current = self

    def begin(self, request: Request) -> RunningCell:
        """Restore a cell's inputs. The cell must not run if the result has a `refusal`."""
        self.cell = cell = RunningCell(request)
        try:
            with _muted():
                self._late.before_cell(request["cell"])
                cell.refusal = self._restorer.restore(cell)
        except BaseException:  # An interrupt included: the state is unknown either way.
            cell.refusal = {"fault": traceback.format_exc()}
        return cell

    def finish(self, cell: RunningCell, succeeded: bool, was_stopped: bool = False) -> Report:
        observe = cell.request.get("observe", True)
        ending: Report = {}
        if succeeded and cell.refusal is None and (loop := cell.request.get("loop")):
            ending = self._end_loop_pass(*loop)
        self.io.activity = None
        self._lookups.watch(None)
        report: Report = cell.refusal or {}
        if observe and cell.refusal is None:
            try:
                with _muted():
                    report = self.recorder.report(
                        cell, succeeded and "error" not in ending, was_stopped
                    )
                    report |= ending
                    self._add_summaries(cell, report)
            except BaseException:
                report = {"fault": traceback.format_exc()}
        if changed := os.environ._data.items() - self._first_environ:  # type: ignore[attr-defined]
            report["environ"] = {os.fsdecode(name): os.fsdecode(value) for name, value in changed}
        if observe:
            self._restorer.end_cell(cell)
        self.cell = None
        self._late.after_cell(cell)
        cell.release()
        if self.io.handles.by_path:
            report["has_open_files"] = True
        if has_threads():
            report["has_threads"] = True
        return report | self._holdings()

    def expose(self, to_callback: bool) -> None:
        """Bind every variable, for completion and for widgets' callbacks."""
        if self.cell is None:
            self._late.expose(to_callback)

    def release_copies(self) -> None:
        """Hold nothing only because a library did, such as ipywidgets' list of all widgets."""
        self._config.release()

    def resume(self, request: Request) -> None:
        with _muted():
            self._late.resume(request)

    def late_changes(self, seen: int, with_threads: bool) -> Report:
        with _muted():
            return self._late.collect(seen, with_threads) | self._holdings()

    def _holdings(self) -> Report:
        report: Report = {"resident": [*self._values.unstored_ids, *self._config.applied.values()]}
        if self._late.is_watching:
            report["has_late_work"] = True
        return report

    def _add_summaries(self, cell: RunningCell, report: Report) -> None:
        notes = report.get("notes", {})
        written = (name for group in report.get("groups", ()) for name in group["hashes"])
        # A variant's groups have private names, and its notes the public ones.
        names = notes["changed"] if "changed" in notes else filter(is_variable, written)
        if summaries := summarise(names, self._namespace, cell.request.get("secrets", ())):
            report["notes"] = {**notes, SUMMARIES: summaries}

    def _end_loop_pass(self, carry: str, until: str | None) -> Report:
        """Whether the loop is done and what its carried variable is like, or else an error."""
        if carry not in self._namespace:
            reason = f"The loop carries {carry}, and neither it nor a cell above sets that."
            return {"error": reason}
        try:
            done = until is not None and bool(eval(until, self._namespace))
        except BaseException as error:  # An interrupt included: the pass must still be reported.
            return {"error": f"@loop_until {until}: {type(error).__name__}: {error}"}
        described = describe(self._namespace[carry], {})
        summary = {key: described.get(key) for key in ("content_type", "rows", "table")}
        return {"notes": {"done": done, **summary}}


@contextlib.contextmanager
def _muted() -> Iterator[None]:
    """Drop what loading and pickling print or warn of, which is no part of the cell's output."""
    show, stdout = warnings._showwarnmsg_impl, sys.stdout  # type: ignore[attr-defined]
    warnings._showwarnmsg_impl = lambda message: None  # type: ignore[attr-defined]
    can_patch = hasattr(stdout, "__dict__") and "write" not in vars(stdout)
    if can_patch:
        stdout.write = io.StringIO().write  # type: ignore[method-assign]
    try:
        yield
    finally:
        warnings._showwarnmsg_impl = show  # type: ignore[attr-defined]
        if can_patch:
            vars(stdout).pop("write", None)
