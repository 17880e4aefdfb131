"""The items of a display's MIME bundle: which is drawn, and how nbformat must have them."""

from __future__ import annotations

import json
import math
import re
from collections.abc import Mapping
from typing import Any, Literal

from strata.interchange.markup import PICTURES
from strata.kernels.outputs import Output
from strata_kernel.common.widget_views import VIEW_MIME

PRIVATE_MIME_PREFIX = "application/vnd.strata."
VEGA = re.compile(r"application/vnd\.(vega|vegalite)\.v(\d+)[+.]json")
_NEWEST_VEGA = 5  # That JupyterLab 4 has a MIME type for. It draws later specifications under it.

Kind = Literal[
    "widget", "plotly", "vega", "html", "markdown", "latex", "picture", "json", "javascript", "text"
]

# Richest first, as in mime.ts and Bundle.tsx of static/src/outputs.
_KINDS: dict[Kind, str] = {
    "widget": re.escape(VIEW_MIME),
    "plotly": r"application/vnd\.plotly\.v1\+json",
    "vega": VEGA.pattern,
    "html": "text/html",
    "markdown": "text/markdown",
    "latex": "text/latex",
    "picture": "|".join(map(re.escape, PICTURES)),
    "javascript": "application/javascript",
    "json": r"application/([\w.]+\+)?json",
    "text": "text/plain",
}


def items_by_kind(bundle: Mapping[str, Any]) -> dict[Kind, str]:
    """The MIME type of each kind of item that a bundle has, richest first."""
    found: dict[Kind, str] = {}
    for kind, pattern in _KINDS.items():
        for mime in bundle:
            if re.fullmatch(pattern, mime) and mime not in found.values():
                found.setdefault(kind, mime)
    return found


def needs_scripts(html: str) -> bool:
    """Whether HTML relies on scripts or embedded pages, and so is drawn in a sandbox."""
    return bool(re.search(r"(?i)<(script|iframe|object|embed)\b", html))


def public_items(bundle: Mapping[str, Any]) -> dict[str, Any]:
    """A bundle without the items that only Strata reads."""
    return {mime: item for mime, item in bundle.items() if not mime.startswith(PRIVATE_MIME_PREFIX)}


def strict_json(value: Any) -> Any:
    """`value` with null for NaN and the infinities, which browsers refuse to parse."""
    if isinstance(value, dict):
        return dict(zip(value, map(strict_json, value.values()), strict=True))
    if isinstance(value, list | tuple):
        return list(map(strict_json, value))
    return None if isinstance(value, float) and not math.isfinite(value) else value


def as_nbformat(output: Output) -> Output:
    return output | {"data": _valid_bundle(output["data"])} if "data" in output else output


def _valid_bundle(bundle: Mapping[str, Any]) -> dict[str, Any]:
    """nbformat allows objects only under a type that ends in `+json`, which Altair's does not."""
    valid = {}
    for mime, item in public_items(bundle).items():
        if vega := VEGA.fullmatch(mime):
            mime = f"application/vnd.{vega[1]}.v{min(int(vega[2]), _NEWEST_VEGA)}+json"
        is_json = re.fullmatch(r"application/(.*\+)?json", mime)
        valid[mime] = (
            item if isinstance(item, str) else (strict_json if is_json else json.dumps)(item)
        )
    return valid
