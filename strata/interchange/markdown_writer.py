"""Export as one Markdown file, with its pictures inside."""

from __future__ import annotations

import re

from strata.interchange import markup
from strata.interchange.export_model import NotebookExport
from strata.interchange.static_outputs import StaticOutput, static_outputs
from strata.kernels.outputs import without_colours

_FENCE_LANGUAGES = {"widget": "python", "prompt": "text"}


def to_markdown(export: NotebookExport) -> str:
    blocks = []
    for cell in export.cells():
        source = export.source(cell)
        if cell.language == "markdown":
            blocks.append(source.strip("\n"))
            continue
        if source.strip():
            if not cell.active:
                blocks.append("*Inactive variant*")
            blocks.append(markup.fenced(source, _FENCE_LANGUAGES.get(cell.language, cell.language)))
        if caveat := export.caveat(cell):
            blocks.append(f"*{caveat}*")
        for output in export.shown(cell):
            notes: list[str] = []
            blocks += map(_block, static_outputs(export, output, notes, styles=False))
            blocks += (f"*{_escaped(note)}*" for note in dict.fromkeys(notes))
            export.warn(cell, notes)
    if not any(block.startswith("# ") for block in blocks[:3]):
        blocks.insert(0, f"# {_escaped(export.notebook.manifest.name)}")
    return "\n\n".join(filter(None, blocks)) + "\n"


def _block(output: StaticOutput) -> str:
    match output.kind:
        case "picture":
            return f"![output]({output.content})"
        case "markdown":
            return _without_html(output.content)
        case "html":
            # On one line and in one element, so that none of it is read as Markdown.
            newline = "&#10;" if "<pre" in output.content else " "
            return f"<div>{newline.join(output.content.strip().splitlines())}</div>"
    return markup.fenced(without_colours(output.content), "text") if output.content else ""


def _without_html(markdown: str) -> str:
    """Markdown that a cell computed. If it holds tags or script links, it is shown as text."""
    risky = re.search(r"<[A-Za-z/!?]|(?:\]\(|\]:)\s*+(?!https?:|data:image/|#)", markdown)
    return markup.fenced(markdown, "markdown") if risky else markdown.strip("\n")


def _escaped(text: str) -> str:
    return re.sub(r"([\\`*\[\]<>&])", r"\\\1", " ".join(text.split()))
