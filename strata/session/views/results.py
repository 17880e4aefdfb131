"""A cell's status, result and displays, in each of the shapes that the protocol gives them."""

from __future__ import annotations

import base64
import json
import re
import struct
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

from msgspec.structs import asdict
from pydantic import ValidationError

from strata.cache.explain import Cause
from strata.cache.trace import Failure
from strata.interchange.export_model import terminal_text
from strata.kernels.outputs import Output, without_colours
from strata.notebook.document import source_hash
from strata.notebook.errors import NotFound
from strata.notebook.files import artifact_uri
from strata.notebook.protocol import cells as wire
from strata.notebook.protocol.base import CellStatus, StalenessReason
from strata.notebook.protocol.replies import ExecuteReply
from strata.notebook.ws_payloads import CellErrorPayload, CellOutputPayload, CellStatusPayload
from strata.scheduler.statuses import CellChanged, CellResult, CellState
from strata.session.session import Session
from strata_kernel.common import packed

OutputUrl = Callable[[str, int, str, str], str]
"""Where to fetch a large item, given the cell's id, the display's index, its type and digest."""

_CANCELLED = Failure("the run was cancelled", code="cancelled")
_SKIPPED = Failure("a cell that this one needs failed", code="upstream_failed")
_VALUE_FIELDS = ("content_type", "bytes", "preview", "type", "rows", "columns", "width", "height")
_MUTATED = "{} was changed in place, and the cells below see it as changed"
VALUE_MIME = "application/vnd.strata.value+json"
EXACT_JSON = "text/x-json-source"
MAX_INLINE_CHARACTERS = 256 * 2**10

_MAX_DATA_URL_CHARACTERS = 8 * 2**20
_MAX_PREVIEW_CHARACTERS = 10_000
_LONG_INTEGER = re.compile(r"(?:^|[ \[-])\d{16}")
_PLAIN_JSON = re.compile(r"application/((?!vnd\.)[\w.]+\+)?json")
_DESCRIBED = ("content_type", "preview", "type", "rows", "columns", "formatted")

ItemUrl = Callable[[str, str], str]
"""Where to fetch an item, given its MIME type and a digest that tells its versions apart."""


class ResultViews:
    """The payloads that describe cells' statuses and results."""

    def __init__(self, session: Session, url: OutputUrl | None) -> None:
        self._document, self._runner, self._output_url = session.document, session.runner, url

    def status(self, change: CellChanged) -> CellStatusPayload:
        cell_id, status, causes = change.cell_id, change.status, change.causes
        worker = self._runner.worker_of(cell_id) if status == "running" else ()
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
            refused_replay=result.refused_replay,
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
    return {"partial": state.is_partial or None, "interruption": interruption}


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


def display_view(output: Output, item_url: ItemUrl | None) -> wire.Display:
    """Without `item_url`, every item is inline however large."""
    bundle = _with_exact_json(output["data"] if item_url else packed.unpack(output["data"]))
    packed_items = _take_packed(bundle)
    described = bundle.pop(VALUE_MIME, None)
    display = described_value(described) or _described_by_bundle(bundle)
    texts = {mime: _text(item) for mime, item in bundle.items()}
    digests = {mime: source_hash(text) for mime, text in texts.items()}
    for mime, text in texts.items():
        if item_url and len(text) > MAX_INLINE_CHARACTERS:
            display.data_urls[mime] = item_url(mime, digests[mime])
            del bundle[mime]
    for mime, (_, text) in packed_items.items():
        digests[mime] = source_hash(text)
        display.data_urls[mime] = item_url(mime, digests[mime]) if item_url else ""
    display.data = bundle
    display.metadata = output.get("metadata") or {}
    display.display_id = (output.get("transient") or {}).get("display_id")
    table = described.get("table") if isinstance(described, dict) else None
    own = [mime for mime in digests if mime != EXACT_JSON]
    display.artifact_uri = artifact_uri(str(table or source_hash("".join(digests[m] for m in own))))
    display.bytes = sum(len(texts[m]) if m in texts else packed_items[m][0] for m in own)
    if display.content_type == "text/markdown":
        display.markdown_text = texts.get("text/markdown")
    elif display.content_type == "image/png":
        _add_picture(display, texts.get("image/png", ""))
    return display


def item_bytes(output: Output, mime: str | None) -> tuple[bytes, str]:
    """One item of a display, by default the one that stands for the value, and its type."""
    bundle = _with_exact_json(output["data"])
    if item := _take_packed(bundle).get(mime or ""):
        return packed.json_of(*item), "application/json; charset=utf-8"
    display = described_value(bundle.get(VALUE_MIME)) or _described_by_bundle(bundle)
    if mime is None and display.content_type == "json/object":
        return json.dumps(display.preview).encode(), "application/json"
    mime = mime or next((m for m in (display.content_type, *bundle) if m in bundle), "")
    if mime not in bundle or not (mime.isascii() and mime.isprintable()):
        raise NotFound(f"this output has no {mime!r} item")
    text = _text(bundle[mime])
    if mime.startswith("text/") or mime.endswith(("json", "xml", "javascript")):
        return text.encode(errors="replace"), f"{mime}; charset=utf-8"
    try:
        return base64.b64decode(text), mime
    except ValueError:
        return text.encode(errors="replace"), mime


def _take_packed(bundle: dict[str, Any]) -> dict[str, tuple[int, str]]:
    """Remove the packed items. Plain JSON is offered as text too, as its integers may be long."""
    items = packed.packed_items(bundle)
    bundle.pop(packed.PACKED_MIME, None)
    plain = next((item for mime, item in items.items() if _PLAIN_JSON.fullmatch(mime)), None)
    return {**items, EXACT_JSON: plain} if plain else items


def _with_exact_json(bundle: Mapping[str, Any]) -> dict[str, Any]:
    """A copy, which has its JSON as text too if a browser would round an integer in it."""
    texts = (json.dumps(item) for mime, item in bundle.items() if _PLAIN_JSON.fullmatch(mime))
    text = next(texts, "")
    return {**bundle, EXACT_JSON: text} if _LONG_INTEGER.search(text) else dict(bundle)


def _text(item: Any) -> str:
    return item if isinstance(item, str) else json.dumps(item)


def described_value(description: object) -> wire.Display | None:
    """The kernel's description of a value, validated since a cell can publish any bundle."""
    if isinstance(description, dict):
        with suppress(ValidationError):
            return wire.Display(
                **{key: description[key] for key in _DESCRIBED if key in description}
            )
    return None


def _described_by_bundle(bundle: Mapping[str, Any]) -> wire.Display:
    """For other kernels' outputs, and for bundles that were published raw."""
    for content_type in ("image/png", "text/markdown"):
        if content_type in bundle:
            return wire.Display(content_type=content_type)
    if "application/json" in bundle:
        return wire.Display(content_type="json/object", preview=bundle["application/json"])
    text = _text(bundle.get("text/plain", ""))
    return wire.Display(content_type="pickle/object", preview=text[:_MAX_PREVIEW_CHARACTERS])


def _add_picture(display: wire.Display, encoded: str) -> None:
    encoded = encoded.replace("\n", "")
    display.bytes = len(encoded.rstrip("=")) * 3 // 4
    if len(encoded) <= _MAX_DATA_URL_CHARACTERS:
        display.inline_data_url = f"data:image/png;base64,{encoded}"
    with suppress(ValueError, struct.error):
        display.width, display.height = struct.unpack(">16xII", base64.b64decode(encoded[:32]))
