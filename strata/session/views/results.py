"""A cell's result, in each of the shapes that the protocol gives it."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from strata.kernels.outputs import Failure, Output, without_colours
from strata.notebook.files import artifact_uri
from strata.notebook.protocol.cells import ConsoleSpan, Display, DisplaySpan, MutationWarning
from strata.notebook.protocol.replies import ExecuteReply
from strata.notebook.ws_payloads import CellErrorPayload, CellOutputPayload
from strata.scheduler.statuses import CellResult
from strata.session.views.displays import described_value, display_view

OutputUrl = Callable[[str, int, str, str], str]
"""Where to fetch a large item, given the cell's id, the display's index, its type and digest."""

_CANCELLED = Failure("the run was cancelled", code="cancelled")
_SKIPPED = Failure("a cell that this one needs failed", code="upstream_failed")
_VALUE_FIELDS = ("content_type", "bytes", "preview", "type", "rows", "columns", "width", "height")
_MUTATED = "{} was changed in place, and the cells below see it as changed"


class ResultViews:
    def __init__(self, output_url: OutputUrl | None) -> None:
        self._output_url = output_url

    def display(self, cell_id: str, index: int, output: Output) -> Display:
        url = self._output_url and partial(self._output_url, cell_id, index)
        return display_view(output, url)

    def displays(self, result: CellResult) -> list[Display]:
        return [self.display(result.cell_id, i, each) for i, each in enumerate(result.displays)]

    def output(self, result: CellResult) -> CellOutputPayload:
        displays = self.displays(result)
        last = displays[-1] if displays else None
        report = _report(result, last)
        report["duration_ms"] = round(result.duration_ms)
        return CellOutputPayload(**report, displays=displays or None, display=last)

    def error(self, result: CellResult) -> CellErrorPayload:
        failure = result.failure or _SKIPPED
        return CellErrorPayload(
            cell_id=result.cell_id,
            stdout=result.console("stdout"),
            stderr=result.console("stderr"),
            displays=self.displays(result),
            output_order=output_order(result),
            duration_ms=round(result.duration_ms),
            traceback=failure.traceback,
            **_failure_fields(failure),
            **_remote_fields(result),
        )

    def execution(self, cell_id: str, results: dict[str, CellResult]) -> ExecuteReply:
        """How the run of `cell_id` ended. If it was never reached, the error says why."""
        result = results.get(cell_id) or CellResult(cell_id, "skipped")
        failure = None if result.outcome == "ok" else _why_not(result, results)
        displays = [] if failure else self.displays(result)
        last = displays[-1] if displays else None
        traceback = failure and failure.traceback
        return ExecuteReply(
            **_report(result, last),
            **(_failure_fields(failure) if failure else {"error": None}),
            status="error" if failure else "ready",
            displays=displays,
            display=last,
            traceback=without_colours(traceback) if traceback else None,
        )

    def cell_fields(self, result: CellResult, failure: Failure | None) -> dict[str, Any]:
        """The part of a `CellView` that comes from its result. `failure` is the one to show."""
        displays = [] if result.failure else self.displays(result)
        uris = _artifact_uris(result)
        return {
            "artifact_uris": uris,
            "artifact_uri": next(iter(uris.values()), None),
            "display_outputs": displays,
            "display_output": displays[-1] if displays else None,
            "console_stdout": result.console("stdout"),
            "console_stderr": result.console("stderr"),
            "output_order": output_order(result, with_displays=bool(displays)),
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


def output_order(result: CellResult, with_displays: bool = True) -> list[ConsoleSpan | DisplaySpan]:
    spans: list[ConsoleSpan | DisplaySpan] = []
    index = 0
    for output in result.outputs:
        if output.get("name") in ("stdout", "stderr"):
            spans.append(ConsoleSpan(kind=output["name"], length=len(output["text"])))
        elif "data" in output and with_displays:
            spans.append(DisplaySpan(index=index))
            index += 1
    return spans


def _report(result: CellResult, last: Display | None) -> dict[str, Any]:
    uris = _artifact_uris(result)
    value = last and Display(**{name: getattr(last, name) for name in _VALUE_FIELDS})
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
        "mutation_warnings": [
            MutationWarning(var_name=name, message=_MUTATED.format(name))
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
    return "error" if result.outcome != "ok" else "cached" if result.cache_hit else result.method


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
