"""A cell's status, result and displays, in each of the shapes that the protocol gives them."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

from msgspec.structs import asdict

from strata.cache.explain import Cause
from strata.cache.store import artifact_uri
from strata.cache.trace import Failure
from strata.interchange.export_model import terminal_text
from strata.kernels.display_views import described_value, display_view
from strata.kernels.outputs import Output, without_colours
from strata.notebook.protocol import cells as wire
from strata.notebook.protocol.base import CellStatus, StalenessReason
from strata.scheduler.statuses import CellChanged, CellResult, CellState
from strata.session.session import Session

if TYPE_CHECKING:
    from strata.notebook.protocol.replies import ExecuteReply
    from strata.notebook.ws_payloads import CellErrorPayload, CellOutputPayload, CellStatusPayload

OutputUrl = Callable[[str, int, str, str], str]
"""Where to fetch a large item, given the cell's id, the display's index, its type and digest."""

_CANCELLED = Failure("the run was cancelled", code="cancelled")
_SKIPPED = Failure("a cell that this one needs failed", code="upstream_failed")
_VALUE_FIELDS = ("content_type", "bytes", "preview", "type", "rows", "columns", "width", "height")
_MUTATED = "{} was changed in place, and the cells below see it as changed"


class ResultViews:
    """The payloads that describe cells' statuses and results."""

    def __init__(self, session: Session, url: OutputUrl | None) -> None:
        self._document, self._runner, self._output_url = session.document, session.runner, url

    def status(self, change: CellChanged) -> CellStatusPayload:
        from strata.notebook.ws_payloads import CellStatusPayload

        cell_id, status, causes = change.cell_id, change.status, change.causes
        worker = self._runner.kernels.worker_of(cell_id) if status == "running" else ()
        return CellStatusPayload(
            **worker_fields(worker, "building"),
            cell_id=cell_id,
            status=status,
            staleness_reasons=staleness_reasons(status, causes),
            causality=self.causality(causes),
            **stop_fields(change),
        )

    def causality(self, causes: Sequence[Cause]) -> wire.Causality | None:
        if not causes:
            return None
        details = [
            wire.CausalityDetail(
                type=cause.kind,
                message=cause.message,
                cell_id=cause.cell_id,
                cell_name=cause.cell_id and self.cell_name(cause.cell_id),
                package=cause.package,
                variable=cause.variable,
                path=cause.path,
            )
            for cause in causes
        ]
        return wire.Causality(reason=causes[0].reason, details=details)

    def cell_name(self, cell_id: str) -> str:
        """The first name that a cell defines, else its id."""
        if cell_id not in self._document.notebook.positions:
            return cell_id
        return next(iter(self._runner.state(cell_id).defines), cell_id)

    def display(self, cell_id: str, index: int, output: Output) -> wire.Display:
        url = self._output_url and partial(self._output_url, cell_id, index)
        return display_view(output, url)

    def displays(self, result: CellResult) -> list[wire.Display]:
        return [self.display(result.cell_id, i, each) for i, each in enumerate(result.displays)]

    def output(self, result: CellResult) -> CellOutputPayload:
        from strata.notebook.ws_payloads import CellOutputPayload

        displays = self.displays(result)
        last = displays[-1] if displays else None
        report = _report(result, last)
        report["duration_ms"] = round(result.duration_ms)
        return CellOutputPayload(**report, displays=displays or None, display=last)

    def error(self, result: CellResult) -> CellErrorPayload:
        from strata.notebook.ws_payloads import CellErrorPayload

        failure = result.failure or _SKIPPED
        return CellErrorPayload(
            cell_id=result.cell_id,
            stdout=result.console("stdout"),
            stderr=result.console("stderr"),
            displays=self.displays(result),
            output_order=output_order(result),
            duration_ms=round(result.duration_ms),
            traceback=failure.traceback,
            refused_replay=result.refused_replay,
            **_failure_fields(failure),
            **_remote_fields(result),
        )

    def execution(self, cell_id: str, results: dict[str, CellResult]) -> ExecuteReply:
        """How the run of `cell_id` ended. If it was never reached, the error says why."""
        from strata.notebook.protocol.replies import ExecuteReply

        result = results.get(cell_id) or CellResult(cell_id, "skipped")
        failure = None if result.outcome == "ok" else _why_not(result, results)
        displays = [] if failure else self.displays(result)
        last = displays[-1] if displays else None
        traceback = failure and failure.traceback
        repeats = {id: each.repeat_reason for id, each in results.items() if each.repeat_reason}
        return ExecuteReply(
            **_report(result, last),
            **(_failure_fields(failure) if failure else {"error": None}),
            status="error" if failure else "ready",
            displays=displays,
            display=last,
            traceback=without_colours(traceback) if traceback else None,
            repeats=repeats or None,
        )

    def cell_fields(self, result: CellResult, failure: Failure | None) -> dict[str, Any]:
        """The part of a `CellView` that comes from its result. `failure` is the one to show."""
        shown = self.displays(result)
        displays = [] if result.failure else shown
        uris = _artifact_uris(result)
        return {
            "artifact_uris": uris,
            "artifact_uri": next(iter(uris.values()), None),
            "display_outputs": displays,
            "display_output": displays[-1] if displays else None,
            "displays_before_failure": shown if result.failure and shown else None,
            "console_stdout": result.console("stdout"),
            "console_stderr": result.console("stderr"),
            "output_order": output_order(result),
            "error": failure and failure.message,
            "traceback": failure and failure.traceback,
            "suggest_install": failure and _suggestion(failure),
            "cache_hit": result.cache_hit,
            "execution_method": _method(result),
            "duration_ms": result.compute_ms or result.duration_ms,
            "volatile": result.volatile,
            "last_provenance_hash": result.provenance,
            **_remote_fields(result),
        }


def staleness_reasons(status: CellStatus, causes: Sequence[Cause]) -> list[StalenessReason]:
    """Only a stale cell has any: an edited one is idle, and its causality says why."""
    if status != "stale":
        return []
    return list(dict.fromkeys(cause.reason for cause in causes)) or ["upstream"]


def stop_fields(state: CellState | CellChanged) -> dict[str, Any]:
    stop = state.interruption
    interruption = wire.Interruption(**asdict(stop)) if stop else None
    return {
        "partial": state.is_partial or None,
        "interruption": interruption,
        "run_discards": state.run_discards or None,
    }


def output_order(result: CellResult) -> list[wire.ConsoleSpan | wire.DisplaySpan]:
    spans: list[wire.ConsoleSpan | wire.DisplaySpan] = []
    index = 0
    for output in result.outputs:
        if output.get("name") in ("stdout", "stderr"):
            spans.append(wire.ConsoleSpan(kind=output["name"], length=len(output["text"])))
        elif "data" in output:
            spans.append(wire.DisplaySpan(index=index))
            index += 1
    return spans


def _report(result: CellResult, last: wire.Display | None) -> dict[str, Any]:
    uris = _artifact_uris(result)
    value = last and wire.Display(**{name: getattr(last, name) for name in _VALUE_FIELDS})
    values = {name: described_value(each) for name, each in result.described.items()} | {"_": value}
    return {
        "cell_id": result.cell_id,
        "stdout": result.console("stdout"),
        "stderr": result.console("stderr"),
        "outputs": {name: each for name, each in values.items() if each},
        "output_order": output_order(result),
        "cache_hit": result.cache_hit,
        "duration_ms": result.duration_ms,
        "execution_method": _method(result),
        "volatile": result.volatile,
        "artifact_uri": next(iter(uris.values()), None),
        "artifact_uris": uris,
        "next_input": result.next_input,
        "mutation_warnings": [
            wire.MutationWarning(var_name=name, message=_MUTATED.format(name))
            for name in result.mutated
            if name in result.values
        ],
        **_remote_fields(result),
    }


def worker_fields(worker: Sequence[str], state: str) -> dict[str, Any]:
    """For a worker's name and transport. Only a signed run has a "build", which is in `state`."""
    if not worker:
        return {}
    name, transport = worker
    build = {"remote_build_state": state} if transport == "signed" else {}
    return {"remote_worker": name, "remote_transport": transport, **build}


def _remote_fields(result: CellResult) -> dict[str, Any]:
    fields = worker_fields(result.worker, "failed" if result.failure else "ready")
    if "remote_build_state" in fields and result.provenance:
        fields["remote_build_id"] = result.provenance
    if fields and result.failure and result.failure.code:
        fields["remote_error_code"] = result.failure.code
    return fields


def _artifact_uris(result: CellResult) -> dict[str, str]:
    return {name: artifact_uri(digest) for name, digest in result.values.items()}


def _method(result: CellResult) -> str:
    if result.outcome != "ok":
        return "error"
    return "cached" if result.cache_hit else result.method


def _why_not(result: CellResult, results: dict[str, CellResult]) -> Failure:
    if result.outcome == "error" and result.failure:
        return result.failure
    failed = next((other for other in results.values() if other.outcome == "error"), None)
    if failed and failed.failure:
        cause = failed.failure
        message = f"cell {failed.cell_id}, which this one needs, failed: {cause.message}"
        return Failure(message, cause.traceback, _SKIPPED.code, cause.missing_module)
    if not results or any(other.outcome == "cancelled" for other in results.values()):
        return _CANCELLED
    return result.failure or _SKIPPED


def _failure_fields(failure: Failure) -> dict[str, Any]:
    package = _suggestion(failure)
    return {
        "error": failure.message,
        "error_code": failure.code,
        "suggest_install": package,
        "suggest_install_language": package and "python",
    }


def _suggestion(failure: Failure) -> str | None:
    if not failure.missing_module:
        return None
    from strata.interchange.packages import distribution_for

    return distribution_for(failure.missing_module)


def saved_output_view(output: Output) -> wire.SavedOutput:
    """A widget is left out, since the kernel that held it is gone."""
    if "data" not in output:
        return wire.SavedOutput(kind=output.get("name", "error"), text=terminal_text(output))
    data = {mime: item for mime, item in output["data"].items() if "jupyter.widget" not in mime}
    return wire.SavedOutput(kind="display", data=data, metadata=output["metadata"])
