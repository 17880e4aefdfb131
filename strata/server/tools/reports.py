"""Cells and their outputs, in pieces that fit a model's context."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from msgspec.structs import replace

from strata.kernels.outputs import overwritten, without_colours
from strata.notebook.protocol.cells import CellView, TestReport
from strata.notebook.protocol.environment import Job
from strata.scheduler.statuses import CellResult
from strata.server.tools.tool import Data, Picture, ToolContext
from strata_kernel.common.packed import packed_items, without_packed

PAGE_CHARACTERS = 8000

MAX_PICTURES = 4
_LARGEST_PICTURE = 5 * 10**6  # In base64; the providers refuse more.
_PICTURE_TYPES = ("image/png", "image/jpeg", "image/gif", "image/webp")
_TEXT_TYPES = ("text/markdown", "text/plain", "text/html", "application/json")
_LONGEST_ERROR = 2000
_MAX_FAILED_TESTS = 20


def page(ctx: ToolContext, text: str, offset: int = 0, size: int = PAGE_CHARACTERS) -> Data:
    """One page of `text`. Secrets are masked first, or a cut could leave half of one showing."""
    text = ctx.redactor.text(text)
    part: Data = {"text": text[offset : offset + size]}
    if offset or len(text) > size:
        part["total_characters"] = len(text)
    if offset + size < len(text):
        part["next_offset"] = offset + size
    return part


def shortened(ctx: ToolContext, text: str, size: int = _LONGEST_ERROR) -> str:
    """The start and end of text that has no pages."""
    text = ctx.redactor.text(without_colours(text))
    if len(text) <= size:
        return text
    half = size // 2
    return f"{text[:half]}\n[{len(text) - 2 * half} characters left out]\n{text[-half:]}"


def status_report(ctx: ToolContext, cell: CellView) -> Data:
    """A cell's status, and whatever explains it."""
    details = cell.causality.details if cell.causality else ()
    origins = dict.fromkeys(detail.cell_id for detail in details)
    return {"cell_id": cell.id, "status": cell.status} | without_blanks(
        causes=[detail.message for detail in details],
        caused_by=[each for each in origins if each not in (None, cell.id)],
        error=cell.error and shortened(ctx, cell.error),
        partial=cell.partial,
        stopped=cell.interruption and cell.interruption.model_dump(),
        missing_package=cell.suggest_install,
        diagnostics=[each.model_dump(exclude_none=True) for each in cell.annotation_diagnostics],
    )


def outline(ctx: ToolContext, cell: CellView) -> Data:
    return status_report(ctx, cell) | without_blanks(
        name=cell.annotations.name,
        language=cell.language,
        defines=cell.defines,
        reads=cell.references,
        inactive_variant=not cell.variant_active,
        source_hash=cell.source_hash,
    )


def output(
    ctx: ToolContext, result: CellResult | None, offset: int = 0, first_picture: int = 0
) -> Data:
    """A page of what a cell printed and displayed, in order. Pictures go to `ctx.pictures`."""
    pictures: list[Picture] = []
    shown = result and replace(result, outputs=list(map(_without_packed, result.outputs)))
    text = "".join(_pieces(shown.masked(ctx.redactor), pictures)) if shown else ""
    report = page(ctx, overwritten(without_colours(text)), offset)
    if first_picture or not offset:
        ctx.pictures += pictures[first_picture : first_picture + MAX_PICTURES]
        if first_picture + MAX_PICTURES < len(pictures):
            report["next_picture"] = first_picture + MAX_PICTURES
    return report


def tests(ctx: ToolContext, result: TestReport) -> Data:
    failed = [case for case in result.tests if case.outcome in ("failed", "error")]
    failures = [
        {"name": case.name, "message": shortened(ctx, case.message)}
        for case in failed[:_MAX_FAILED_TESTS]
    ]
    counts = result.model_dump(include={"passed", "failed", "errored", "skipped"})
    return counts | {"failures": failures}


def job(ctx: ToolContext, ended: Job) -> Data:
    report = ended.model_dump(include={"action", "package", "status"})
    error = ended.error and shortened(ctx, ended.error)
    return report | without_blanks(error=error, stale_cells=ended.stale_cell_ids)


def without_blanks(**fields: Any) -> Data:
    return {name: value for name, value in fields.items() if value}


def _without_packed(output: Data) -> Data:
    """Masking a packed item takes long, and a model could not read that much."""
    if "data" not in output:
        return output
    bundle = output["data"]
    notes = {mime: f"[{item[0]:,} bytes of {mime}]" for mime, item in packed_items(bundle).items()}
    return output | {"data": without_packed(bundle) | notes}


def _pieces(result: CellResult, pictures: list[Picture]) -> Iterator[str]:
    for each in result.outputs:
        if "text" in each:
            yield each["text"]
        elif "data" in each:
            yield displayed(each["data"], pictures) + "\n"
    if result.failure and result.failure.traceback:
        yield result.failure.traceback


def displayed(bundle: dict[str, Any], pictures: list[Picture]) -> str:
    for kind in _PICTURE_TYPES:
        if isinstance(encoded := bundle.get(kind), str):
            if len(encoded) > _LARGEST_PICTURE:
                return "[a picture that is too large to send]"
            pictures.append(Picture(kind, "".join(encoded.split())))
            return f"[picture {len(pictures) - 1}]"
    shown = next((bundle[kind] for kind in _TEXT_TYPES if kind in bundle), None)
    return f"[{', '.join(bundle)}]" if shown is None else str(shown)
