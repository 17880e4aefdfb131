"""Export as one Markdown file, with its pictures inside."""

from __future__ import annotations

import re

from strata.interchange.export_model import NotebookExport, terminal_text
from strata.interchange.markdown import fenced
from strata.interchange.safe_html import PICTURES, is_blank, picture_url, sanitize
from strata.kernels.outputs import Output, without_colours

_FENCE_LANGUAGES = {"widget": "python", "prompt": "text"}


def to_markdown(export: NotebookExport) -> str:
    blocks = []
    for item in export.cells():
        cell = item.cell
        if cell.language == "markdown":
            blocks.append(cell.source.strip("\n"))
            continue
        if cell.source.strip() and not export.options.app_view:
            if not cell.active:
                blocks.append("*Inactive variant*")
            blocks.append(fenced(cell.source, _FENCE_LANGUAGES.get(cell.language, cell.language)))
        if item.outputs and not item.is_current:
            blocks.append("*Out of date: this ran before a change.*")
        blocks += (_output(export, output) for output in item.outputs)
    if not any(block.startswith("# ") for block in blocks[:3]):
        name = " ".join(export.notebook.manifest.name.split())
        blocks.insert(0, "# " + re.sub(r"([\\`*\[\]<>&])", r"\\\1", name))
    return "\n\n".join(filter(None, blocks)) + "\n"


def _output(export: NotebookExport, output: Output) -> str:
    if "data" not in output:
        return fenced(without_colours(export.truncate(terminal_text(output))), "text")
    bundle, text = export.within_limit(output)
    for mime in PICTURES:
        if mime in bundle:
            return f"![output]({picture_url(mime, bundle[mime])})"
    for mime in ("text/markdown", "text/latex"):
        if mime in bundle:
            return _without_html(bundle[mime])
    if "<table" in (html := bundle.get("text/html", "")) and "sk-top-container" not in html:
        # On one line and in one element, so that none of it is read as Markdown.
        safe = " ".join(sanitize(html, export.notebook).split())
        if not is_blank(safe):
            return f"<div>{safe}</div>"
    return fenced(without_colours(text), "text") if text else ""


def _without_html(markdown: str) -> str:
    """Markdown that a cell computed. If it holds tags or script links, it is shown as text."""
    risky = re.search(r"<[A-Za-z/!?]|(?:\]\(|\]:)\s*+(?!https?:|data:image/|#)", markdown)
    return fenced(markdown, "markdown") if risky else markdown.strip("\n")
