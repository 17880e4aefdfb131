"""Every export format behind one call, and the writers of Markdown and .ipynb."""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import Any, BinaryIO

from msgspec import Struct

from strata.interchange import markup
from strata.interchange.export_model import ExportOptions as ExportOptions
from strata.interchange.export_model import NotebookExport, terminal_text
from strata.kernels import specs
from strata.kernels.outputs import Output, without_colours
from strata.notebook.document import Cell, Notebook, source_hash
from strata.notebook.errors import InvalidEdit
from strata.notebook.scaffold import is_plain_id
from strata.scheduler.statuses import CellResult

_FENCE_LANGUAGES = {"widget": "python", "prompt": "text"}


class ExportFormat(Struct, frozen=True):
    """The file suffix and content type of an export format."""

    suffix: str
    content_type: str


FORMATS = {
    "markdown": ExportFormat(".md", "text/markdown; charset=utf-8"),
    "html": ExportFormat(".html", "text/html; charset=utf-8"),
    "ipynb": ExportFormat(".ipynb", "application/x-ipynb+json"),
    "zip": ExportFormat(".zip", "application/zip"),
    "snapshot": ExportFormat(".snapshot.zip", "application/zip"),
}


def export(
    notebook: Notebook,
    results: Mapping[str, CellResult | None],
    fmt: str,
    out: BinaryIO,
    options: ExportOptions | None = None,
    statuses: Mapping[str, str] | None = None,
) -> None:
    """Write `notebook` to `out`. `statuses` tells which cells' outputs are out of date.

    It runs nothing. Libraries that are slow to load are imported on use.
    """
    exported = NotebookExport(notebook, results, statuses or {}, options or ExportOptions())
    if unknown := [c for c in exported.options.cells if c not in notebook.positions]:
        raise InvalidEdit(f"no cell has the id {unknown[0]!r}")
    match fmt:
        case "zip" | "snapshot":
            from strata.interchange.snapshot import write_archive

            write_archive(exported, out, with_results=fmt == "snapshot")
        case "html":
            from strata.interchange.html_writer import to_html

            out.write(to_html(exported).encode(errors="replace"))
        case "markdown" | "ipynb":
            render = _to_markdown if fmt == "markdown" else _to_ipynb
            out.write(render(exported).encode(errors="replace"))
        case _:
            raise InvalidEdit(f"the format is one of {', '.join(FORMATS)}, not {fmt!r}")


def _to_markdown(export: NotebookExport) -> str:
    """One Markdown file, with its pictures inside."""
    blocks = []
    for cell in export.cells():
        if cell.language == "markdown":
            blocks.append(cell.source.strip("\n"))
            continue
        if cell.source.strip() and not export.options.app_view:
            if not cell.active:
                blocks.append("*Inactive variant*")
            language = _FENCE_LANGUAGES.get(cell.language, cell.language)
            blocks.append(markup.fenced(cell.source, language))
        outputs = export.outputs(cell.id)
        if outputs and not export.is_current(cell.id):
            blocks.append("*Out of date: this ran before a change.*")
        blocks += (_markdown_output(export, output) for output in outputs)
    if not any(block.startswith("# ") for block in blocks[:3]):
        name = " ".join(export.notebook.manifest.name.split())
        blocks.insert(0, "# " + re.sub(r"([\\`*\[\]<>&])", r"\\\1", name))
    return "\n\n".join(filter(None, blocks)) + "\n"


def _markdown_output(export: NotebookExport, output: Output) -> str:
    if "data" not in output:
        return markup.fenced(without_colours(export.truncate(terminal_text(output))), "text")
    bundle, text = export.within_limit(output)
    for mime in markup.PICTURES:
        if mime in bundle:
            return f"![output]({markup.picture_url(mime, bundle[mime])})"
    for mime in ("text/markdown", "text/latex"):
        if mime in bundle:
            return _without_html(bundle[mime])
    if "<table" in (html := bundle.get("text/html", "")) and "sk-top-container" not in html:
        # On one line and in one element, so that none of it is read as Markdown.
        safe = " ".join(markup.sanitize(html, export.notebook).split())
        if not markup.is_blank(safe):
            return f"<div>{safe}</div>"
    return markup.fenced(without_colours(text), "text") if text else ""


def _without_html(markdown: str) -> str:
    """Markdown that a cell computed. If it holds tags or script links, it is shown as text."""
    risky = re.search(r"<[A-Za-z/!?]|(?:\]\(|\]:)\s*+(?!https?:|data:image/|#)", markdown)
    return markup.fenced(markdown, "markdown") if risky else markdown.strip("\n")


def _to_ipynb(export: NotebookExport) -> str:
    """Outputs from before a change are left out: Jupyter would show them as current."""
    import nbformat

    kernel = _kernelspec(export.notebook)
    language = "r" if kernel.get("language", "").lower() == "r" else "python"
    cells = []
    count = 0
    for cell in export.cells():
        ran = export.is_current(cell.id) and export.results.get(cell.id) is not None
        if ran and cell.language != "markdown":
            count += 1
        cells.append(_ipynb_cell(export, cell, language, count if ran else None))
    metadata: dict[str, Any] = {"kernelspec": kernel, "title": export.notebook.manifest.name}
    if "language" in kernel:
        metadata["language_info"] = {"name": kernel["language"]}
    document = {"nbformat": 4, "nbformat_minor": 5, "metadata": metadata, "cells": cells}
    return nbformat.v4.writes(nbformat.from_dict(document)) + "\n"


def _kernelspec(notebook: Notebook) -> dict[str, str]:
    kernel = notebook.manifest.kernel
    if kernel and ":" not in kernel:  # A running kernel has no name, and its URL may hold a token.
        spec = specs.find(kernel)
        known = {"language": spec.language} if spec and spec.language else {}
        return {"name": kernel, "display_name": spec.display_name if spec else kernel, **known}
    if {cell.language for cell in notebook.cells} - {"markdown"} == {"r"}:
        return {"name": "ir", "display_name": "R", "language": "R"}
    return {"name": "python3", "display_name": "Python 3", "language": "python"}


def _ipynb_cell(
    export: NotebookExport, cell: Cell, language: str, count: int | None
) -> dict[str, Any]:
    """`language` is the kernel's, which a cell's metadata need not repeat."""
    metadata = {"id": cell.id}
    if cell.language not in ("markdown", language):
        metadata["language"] = cell.language
    common = {
        "id": cell.id if is_plain_id(cell.id) else source_hash(cell.id),
        "metadata": {"strata": metadata},
    }
    if cell.language == "markdown":
        source, pictures = markup.extract_attachments(cell.source)
        extra = {"attachments": pictures} if pictures else {}
        return {**common, "cell_type": "markdown", "source": source, **extra}
    outputs = [
        output | {"execution_count": count} if output["output_type"] == "execute_result" else output
        for output in (export.outputs(cell.id) if export.is_current(cell.id) else [])
    ]
    code = {"source": cell.source, "execution_count": count, "outputs": outputs}
    return {**common, "cell_type": "code", **code}
