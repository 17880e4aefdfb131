"""Every export format behind one call, and the writer of Markdown."""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import BinaryIO

from msgspec import Struct

from strata.interchange import converting, markup
from strata.interchange.export_model import ExportOptions as ExportOptions
from strata.interchange.export_model import NotebookExport, terminal_text
from strata.interchange.masking import masked
from strata.kernels.outputs import Output, without_colours
from strata.notebook.document import Notebook
from strata.notebook.errors import InvalidEdit
from strata.notebook.formats.document import Outputs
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
    "script": ExportFormat(".py", "text/x-python; charset=utf-8"),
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
    if options:
        notebook, results = masked(notebook, results, options.redactor)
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
        case "markdown":
            out.write(_to_markdown(exported).encode(errors="replace"))
        case "ipynb":
            out.write(_to_ipynb(exported))
        case "script":
            out.write(converting.to_script(notebook, exported.cells()))
        case _:
            raise InvalidEdit(f"the format is one of {', '.join(FORMATS)}, not {fmt!r}")


def _to_markdown(export: NotebookExport) -> str:
    """One Markdown file, with its pictures inside."""
    blocks = []
    for cell in export.cells():
        if cell.language == "markdown":
            blocks.append(markup.prose_of(cell).strip("\n"))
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


def _to_ipynb(export: NotebookExport) -> bytes:
    """Outputs from before a change are left out: Jupyter would show them as current."""
    cells = list(export.cells())
    current = (c for c in cells if export.is_current(c.id) and export.results.get(c.id))
    ran = (cell.id for cell in current if cell.language != "markdown")
    outputs = {each: Outputs(export.outputs(each), count) for count, each in enumerate(ran, 1)}
    return converting.to_ipynb(export.notebook, cells, outputs)
