"""Outputs for documents that run no script: script-free HTML, and Markdown."""

from __future__ import annotations

import re
from collections.abc import Iterator
from typing import Literal

from msgspec import Struct

from strata.interchange import markup
from strata.interchange.bundles import Kind, items_by_kind, needs_scripts, public_items
from strata.interchange.export_model import NotebookExport, as_text, terminal_text
from strata.interchange.saved_widgets import widget_outputs
from strata.kernels.outputs import Output

_SCRIPTED: dict[Kind, str] = {
    "plotly": "A Plotly chart",
    "vega": "A Vega chart",
    "html": "An interactive output",
    "javascript": "A JavaScript output",
}


class StaticOutput(Struct, frozen=True):
    """What stands for an output. HTML is sanitized, and a picture's content is its data URL."""

    kind: Literal["stdout", "stderr", "error", "text", "html", "markdown", "picture"]
    content: str
    description: str = ""  # Of a picture.
    width: int | None = None


def static_outputs(
    export: NotebookExport, output: Output, notes: list[str], *, styles: bool
) -> Iterator[StaticOutput]:
    """The richest form of an output that needs no script. `notes` gets whatever that lacks.

    With `styles`, HTML keeps its style sheets.
    """
    if "data" not in output:
        text, stream = export.truncate(terminal_text(output), notes), output.get("name")
        yield StaticOutput(
            "stdout" if stream == "stdout" else "stderr" if stream else "error", text
        )
        return
    bundle = public_items(export.within_limit(output["data"], notes))
    items = items_by_kind(bundle)
    plain = bundle.get("text/plain", "")
    if bundle and not items:
        notes.append(f"No export can show {', '.join(bundle)}.")
    for kind, mime in items.items():
        content = as_text(bundle[mime])
        if kind == "widget":
            if (parts := widget_outputs(bundle, notes)) is None:
                continue
            for part in parts:
                yield from static_outputs(export, part, notes, styles=styles)
        elif kind == "picture":
            sizes = output["metadata"].get(mime)
            width = sizes.get("width") if isinstance(sizes, dict) else None
            url = markup.picture_url(mime, content)
            yield StaticOutput(kind, url, plain[:200], width if isinstance(width, int) else None)
        elif kind == "markdown":
            yield StaticOutput(kind, content)
        elif kind == "latex":
            yield StaticOutput("markdown", _with_delimiters(content))
        elif kind in ("json", "text"):
            yield StaticOutput("text", export.truncate(content, notes) if kind == "json" else plain)
        elif kind == "html" and "sk-top-container" in content:
            continue  # scikit-learn's diagram folds with form controls, and its text says as much.
        else:
            is_scripted = kind != "html" or needs_scripts(content)
            if is_scripted and "picture" in items:
                continue
            safe = _safe_html(export, content, notes, styles) if kind == "html" else None
            if is_scripted and not any("needs scripts" in note for note in notes):
                what = "Part of this output" if safe else _SCRIPTED[kind]
                notes.append(f"{what} is left out, as it needs scripts.")
            if safe is None:
                continue
            yield StaticOutput("html", safe)
        return


def _safe_html(export: NotebookExport, html: str, notes: list[str], styles: bool) -> str | None:
    html = re.sub(r"<style scoped>.*?</style>", "", html, flags=re.DOTALL)  # pandas' defaults.
    safe = markup.sanitize(html, export.notebook, notes, styles=styles and "<style" in html.lower())
    return None if markup.is_blank(safe) else safe


def _with_delimiters(latex: str) -> str:
    """A `text/latex` item may or may not have its own."""
    latex = re.sub(r"(?s)\\\((.+?)\\\)", lambda found: f"${found[1].strip()}$", latex.strip())
    latex = re.sub(r"(?s)(?<!\\)\\\[(.+?)\\\]", r"$$\1$$", latex)
    return latex if "$" in latex else f"$${latex}$$"
