"""A cell's display as text for a terminal, which cannot draw pictures, charts or widgets."""

from __future__ import annotations

import json
import re
from collections.abc import Mapping
from typing import Any

from strata.cli.outcome import shortened
from strata.wording import plural

_MAX_LINES = 40
_MAX_LINE_CHARACTERS = 2000
_CAPTION_CHARACTERS = 72
_MAX_HTML_CHARACTERS = 200_000
_ESCAPED = re.compile(r"\\([!-/:-@\[-`{-~])")
# A `repr` that says only what type its object has, or that quotes the markup.
_SAYS_NOTHING = re.compile(r"""<[\w.]+(?: object)?(?: at 0x[\da-f]+)?>$|['"](?:\s|\\n)*<|$""")
_DRAWN = {
    "widget": re.compile(r"application/vnd\.jupyter\.widget-view"),
    "chart": re.compile(r"application/vnd\.(?:plotly|vega|bokehjs|holoviews)"),
    "picture": re.compile(r"image/"),
}


def display_text(bundle: Mapping[str, Any]) -> str:
    lines = _text_of(bundle).split("\n")
    if (extra := len(lines) - _MAX_LINES) > 0:
        lines[_MAX_LINES:] = [f"[{plural(extra, 'more line')}]"]
    return "".join(f"{shortened(line, _MAX_LINE_CHARACTERS)}\n" for line in lines)


def _text_of(bundle: Mapping[str, Any]) -> str:
    if markdown := str(bundle.get("text/markdown") or ""):
        is_table = markdown.startswith("|")  # Such as a query's result.
        return _ESCAPED.sub(r"\1", markdown) if is_table else markdown
    plain = str(bundle.get("text/plain") or "")
    says_nothing = _SAYS_NOTHING.match(plain)
    # Beside a picture of a formula, its text is still the best that a terminal can show.
    for kind, pattern in () if "text/latex" in bundle else _DRAWN.items():
        if any(map(pattern.match, bundle)):
            caption = "" if says_nothing or kind == "chart" else " ".join(plain[:1000].split())
            return f"[{kind}] {shortened(caption, _CAPTION_CHARACTERS)}".rstrip()
    if not says_nothing:
        return plain
    if "text/html" in bundle:
        return _html_text(str(bundle["text/html"])[:_MAX_HTML_CHARACTERS]) or "[HTML]"
    if "application/json" in bundle:
        return json.dumps(bundle["application/json"], indent=1, ensure_ascii=False)
    return str(bundle.get("text/latex") or plain or f"[{', '.join(bundle)}]")


def _html_text(html: str) -> str:
    from strata.cli.html_text import text_of_html  # Its parser would slow down every start.

    return text_of_html(html)
