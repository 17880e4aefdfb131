"""Export as one HTML file that needs nothing else, and in which no script can run."""

from __future__ import annotations

import re
from functools import cache
from html import escape
from importlib.resources import files
from typing import Any

from latex2mathml.converter import convert
from markdown_it import MarkdownIt
from mdit_py_plugins.amsmath import amsmath_plugin
from mdit_py_plugins.anchors import anchors_plugin
from mdit_py_plugins.dollarmath import dollarmath_plugin
from pygments import highlight
from pygments.formatters import HtmlFormatter
from pygments.lexer import Lexer
from pygments.lexers import TextLexer, get_lexer_by_name
from pygments.util import ClassNotFound
from rich.console import Console
from rich.style import Style
from rich.text import Text

from strata.interchange.export_model import NotebookExport, terminal_text
from strata.interchange.markup import PICTURES, is_blank, picture_url, prose_of, sanitize
from strata.kernels.outputs import Output
from strata.notebook.document import Cell

# A second defence, should anything get past the sanitizer.
_CONTENT_SECURITY_POLICY = (
    "default-src 'none'; style-src 'unsafe-inline'; img-src data: https:; media-src data: https:; "
    "base-uri 'none'; form-action 'none'"
)


def to_html(export: NotebookExport) -> str:
    name = escape(export.notebook.manifest.name)
    cells = [_cell(export, cell) for cell in export.cells()]
    has_title = any(re.search("<h1[ >]", cell) for cell in cells[:3])
    dark = HtmlFormatter(style="github-dark").get_token_style_defs(".source")
    light = HtmlFormatter(style="xcode").get_token_style_defs(".source")
    return "\n".join(
        [
            '<!doctype html>\n<html>\n<head>\n<meta charset="utf-8">',
            f'<meta http-equiv="Content-Security-Policy" content="{_CONTENT_SECURITY_POLICY}">',
            '<meta name="viewport" content="width=device-width, initial-scale=1">',
            f"<title>{name}</title>\n<style>\n{_style_sheet('page')}{_style_sheet('tables')}",
            *("@media not (prefers-color-scheme: dark) {", *light, "}"),
            *("@media (prefers-color-scheme: dark) {", *dark, "}"),
            "</style>\n</head>\n<body>\n<main>",
            "" if has_title else f"<h1>{name}</h1>",
            *filter(None, cells),
            "</main>\n</body>\n</html>\n",
        ]
    )


def _cell(export: NotebookExport, cell: Cell) -> str:
    if cell.language == "markdown":
        return f'<section class="prose">{_prose(export, prose_of(cell))}</section>'
    parts = []
    if cell.source.strip() and not export.options.app_view:
        if cell.language != "python" or not cell.active:
            label = cell.language if cell.active else f"{cell.language}, inactive variant"
            parts.append(f'<p class="label">{label}</p>')
        parts.append(_code(cell.source, "python" if cell.language == "widget" else cell.language))
    outputs = export.outputs(cell.id)
    if outputs and not export.is_current(cell.id):
        parts.append('<p class="label outdated">Out of date: this ran before a change.</p>')
    parts += (f'<div class="output">{_output(export, each)}</div>' for each in outputs)
    return f'<section class="cell">{"".join(parts)}</section>' if parts else ""


def _output(export: NotebookExport, output: Output) -> str:
    if "data" not in output:
        style = "error"
        if stream := output.get("name"):
            style = "stdout" if stream == "stdout" else "stderr"
        return f'<pre class="{style}">{_coloured(export.truncate(terminal_text(output)))}</pre>'
    bundle, text = export.within_limit(output)
    picture = next((mime for mime in PICTURES if mime in bundle), None)
    html = bundle.get("text/html", "")
    scripted = "<script" in html.lower()
    # A scikit-learn diagram folds with form controls, which the sanitizer removes.
    usable = html and not (picture and scripted) and "sk-top-container" not in html
    if usable and (safe := _rich_html(export, html)):
        return safe
    if picture:
        sizes = output["metadata"].get(picture)
        width = sizes.get("width") if isinstance(sizes, dict) else None
        size = f' width="{int(width)}"' if isinstance(width, int) else ""
        url = picture_url(picture, bundle[picture])
        return f'<img class="figure" alt="{escape(text[:200])}"{size} src="{url}">'
    for mime in ("text/markdown", "text/latex"):
        if mime in bundle:
            return f'<div class="prose">{_prose(export, bundle[mime])}</div>'
    return f"<pre>{_coloured(text or '[an interactive output]')}</pre>"


def _rich_html(export: NotebookExport, html: str) -> str | None:
    html = re.sub(r"<style scoped>.*?</style>", "", html, flags=re.DOTALL)  # pandas' defaults.
    styled = "<style" in html.lower()
    safe = sanitize(html, export.notebook, styles=styled)
    if is_blank(safe):
        return None
    if not styled:
        return safe
    # A shadow tree keeps the output's style sheet to itself.
    tables = f"<style>{_style_sheet('tables')}</style>"
    return f'<div class="styled"><template shadowrootmode="open">{tables}{safe}</template></div>'


def _prose(export: NotebookExport, markdown: str) -> str:
    return sanitize(_markdown().render(markdown), export.notebook)


@cache
def _markdown() -> MarkdownIt:
    parser = MarkdownIt("commonmark", {"highlight": lambda code, name, _: _code(code, name)})
    parser.enable(["table", "strikethrough"])
    parser.use(dollarmath_plugin, allow_digits=False, double_inline=True, renderer=_math)
    parser.use(amsmath_plugin, renderer=lambda tex: _math(tex, {"display_mode": True}))
    parser.use(anchors_plugin, max_level=6, slug_func=lambda title: title.replace(" ", "-"))
    parser.validateLink = lambda url: True  # type: ignore[method-assign]  # The sanitizer decides.
    return parser


def _math(tex: str, options: dict[str, Any]) -> str:
    try:
        return convert(tex, display="block" if options.get("display_mode") else "inline")
    except Exception:  # The converter has no common base for its errors.
        return f"<code>{escape(tex)}</code>"


def _code(source: str, language: str) -> str:
    marked = highlight(source, _lexer(language), HtmlFormatter(nowrap=True))
    return f'<pre class="source"><code>{marked.rstrip()}</code></pre>'


@cache
def _lexer(language: str) -> Lexer:
    try:
        return get_lexer_by_name("ipython3" if language == "python" else language)
    except ClassNotFound:
        return TextLexer()


def _coloured(text: str) -> str:
    if "\x1b" not in text:
        return escape(text.removesuffix("\n"))
    pieces = Text.from_ansi(text, end="").render(Console())
    return "".join(_span(escape(piece), style or Style()) for piece, style, _ in pieces)


def _span(html: str, style: Style) -> str:
    """Colours are blended with the page's, since a traceback's may suit the other theme."""
    if style.bgcolor and not style.bgcolor.is_default:
        return f"<mark>{html}</mark>"
    if style.color and not style.color.is_default:
        colour = f"color-mix(in oklab, {style.color.get_truecolor().hex} 65%, currentColor)"
        return f'<span style="color: {colour}">{html}</span>'
    return html


@cache
def _style_sheet(name: str) -> str:
    return (files("strata.interchange") / f"{name}.css").read_text("utf-8")
