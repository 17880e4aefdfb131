"""Export as one Markdown file, with its pictures inside."""

from __future__ import annotations

import re

from strata.interchange.foreign import fenced
from strata.interchange.safe_html import PICTURES, is_blank, picture_url, sanitize
from strata.interchange.shown import Exported, terminal_text
from strata.kernels.outputs import Output, without_colours

_FENCE_LANGUAGES = {"widget": "python", "prompt": "text"}


def to_markdown(exported: Exported) -> str:
    blocks = []
    for shown in exported.cells():
        cell = shown.cell
        if cell.language == "markdown":
            blocks.append(cell.source.strip("\n"))
            continue
        if cell.source.strip() and not exported.options.app_view:
            blocks += [] if cell.active else ["*Inactive variant*"]
            blocks.append(fenced(cell.source, _FENCE_LANGUAGES.get(cell.language, cell.language)))
        if shown.outputs and not shown.current:
            blocks.append("*Out of date: this ran before a change.*")
        blocks += (_output(exported, output) for output in shown.outputs)
    if not any(block.startswith("# ") for block in blocks[:3]):
        name = " ".join(exported.notebook.manifest.name.split())
        blocks.insert(0, "# " + re.sub(r"([\\`*\[\]<>&])", r"\\\1", name))
    return "\n\n".join(filter(None, blocks)) + "\n"


def _output(exported: Exported, output: Output) -> str:
    if "data" not in output:
        return fenced(without_colours(exported.cut(terminal_text(output))), "text")
    forms, text = exported.fitting(output)
    for mime in PICTURES:
        if mime in forms:
            return f"![output]({picture_url(mime, forms[mime])})"
    for mime in ("text/markdown", "text/latex"):
        if mime in forms:
            return _without_html(forms[mime])
    if "<table" in (html := forms.get("text/html", "")) and "sk-top-container" not in html:
        # On one line and in one element, so that none of it is read as Markdown.
        safe = " ".join(sanitize(html, exported.notebook).split())
        if not is_blank(safe):
            return f"<div>{safe}</div>"
    return fenced(without_colours(text), "text") if text else ""


def _without_html(markdown: str) -> str:
    """Markdown that a cell computed. If it holds tags or script links, it is shown as text."""
    risky = re.search(r"<[A-Za-z/!?]|(?:\]\(|\]:)\s*+(?!https?:|data:image/|#)", markdown)
    return fenced(markdown, "markdown") if risky else markdown.strip("\n")
