"""A display as the protocol gives it, to the web UI and to reports."""

from __future__ import annotations

import base64
import json
import re
import struct
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any

from pydantic import ValidationError

from strata.cache.store import artifact_uri
from strata.kernels.outputs import Output
from strata.notebook.document import source_hash
from strata.notebook.errors import NotFound
from strata.notebook.protocol import cells as wire
from strata_kernel.common import packed
from strata_kernel.common.records import VALUE_MIME

EXACT_JSON = "text/x-json-source"
MAX_INLINE_CHARACTERS = 256 * 2**10

_MAX_DATA_URL_CHARACTERS = 8 * 2**20
_MAX_PREVIEW_CHARACTERS = 10_000
_LONG_INTEGER = re.compile(r"(?:^|[ \[-])\d{16}")
_PLAIN_JSON = re.compile(r"application/((?!vnd\.)[\w.]+\+)?json")
_DESCRIBED = ("content_type", "preview", "type", "rows", "columns", "formatted")

ItemUrl = Callable[[str, str], str]
"""Where to fetch an item, given its MIME type and a digest that tells its versions apart."""


def display_view(output: Output, item_url: ItemUrl | None) -> wire.Display:
    """Without `item_url`, every item is inline however large."""
    bundle = _with_exact_json(output["data"] if item_url else packed.unpack(output["data"]))
    packed_items = _take_packed(bundle)
    described = bundle.pop(VALUE_MIME, None)
    display = described_value(described) or _described_by_bundle(bundle)
    texts = {mime: _text(item) for mime, item in bundle.items()}
    digests = {mime: source_hash(text) for mime, text in texts.items()}
    for mime, text in texts.items():
        if item_url and len(text) > MAX_INLINE_CHARACTERS:
            display.data_urls[mime] = item_url(mime, digests[mime])
            del bundle[mime]
    for mime, (_, text) in packed_items.items():
        digests[mime] = source_hash(text)
        display.data_urls[mime] = item_url(mime, digests[mime]) if item_url else ""
    display.data = bundle
    display.metadata = output.get("metadata") or {}
    display.display_id = (output.get("transient") or {}).get("display_id")
    table = described.get("table") if isinstance(described, dict) else None
    own = [mime for mime in digests if mime != EXACT_JSON]
    display.artifact_uri = artifact_uri(str(table or source_hash("".join(digests[m] for m in own))))
    display.bytes = sum(len(texts[m]) if m in texts else packed_items[m][0] for m in own)
    if display.content_type == "text/markdown":
        display.markdown_text = texts.get("text/markdown")
    elif display.content_type == "image/png":
        _add_picture(display, texts.get("image/png", ""))
    return display


def item_bytes(output: Output, mime: str | None) -> tuple[bytes, str]:
    """One item of a display, by default the one that stands for the value, and its type."""
    bundle = _with_exact_json(output["data"])
    if item := _take_packed(bundle).get(mime or ""):
        kind = mime if mime in packed.MARKUP else "application/json"
        return packed.content_of(*item), f"{kind}; charset=utf-8"
    display = described_value(bundle.get(VALUE_MIME)) or _described_by_bundle(bundle)
    if mime is None and display.content_type == "json/object":
        return json.dumps(display.preview).encode(), "application/json"
    mime = mime or next((m for m in (display.content_type, *bundle) if m in bundle), "")
    if mime not in bundle or not (mime.isascii() and mime.isprintable()):
        raise NotFound(f"this output has no {mime!r} item")
    text = _text(bundle[mime])
    if mime.startswith("text/") or mime.endswith(("json", "xml", "javascript")):
        return text.encode(errors="replace"), f"{mime}; charset=utf-8"
    try:
        return base64.b64decode(text), mime
    except ValueError:
        return text.encode(errors="replace"), mime


def _take_packed(bundle: dict[str, Any]) -> dict[str, tuple[int, str]]:
    """Remove the packed items. Plain JSON is offered as text too, as its integers may be long."""
    items = packed.packed_items(bundle)
    bundle.pop(packed.PACKED_MIME, None)
    plain = next((item for mime, item in items.items() if _PLAIN_JSON.fullmatch(mime)), None)
    return {**items, EXACT_JSON: plain} if plain else items


def _with_exact_json(bundle: Mapping[str, Any]) -> dict[str, Any]:
    """A copy, which has its JSON as text too if a browser would round an integer in it."""
    texts = (json.dumps(item) for mime, item in bundle.items() if _PLAIN_JSON.fullmatch(mime))
    text = next(texts, "")
    return {**bundle, EXACT_JSON: text} if _LONG_INTEGER.search(text) else dict(bundle)


def _text(item: Any) -> str:
    return item if isinstance(item, str) else json.dumps(item)


def described_value(description: object) -> wire.Display | None:
    """The kernel's description of a value, validated since a cell can publish any bundle."""
    if isinstance(description, dict):
        with suppress(ValidationError):
            return wire.Display(
                **{key: description[key] for key in _DESCRIBED if key in description}
            )
    return None


def _described_by_bundle(bundle: Mapping[str, Any]) -> wire.Display:
    """For other kernels' outputs, and for bundles that were published raw."""
    for content_type in ("image/png", "text/markdown"):
        if content_type in bundle:
            return wire.Display(content_type=content_type)
    if "application/json" in bundle:
        return wire.Display(content_type="json/object", preview=bundle["application/json"])
    text = _text(bundle.get("text/plain", ""))
    return wire.Display(content_type="pickle/object", preview=text[:_MAX_PREVIEW_CHARACTERS])


def _add_picture(display: wire.Display, encoded: str) -> None:
    encoded = encoded.replace("\n", "")
    display.bytes = len(encoded.rstrip("=")) * 3 // 4
    if len(encoded) <= _MAX_DATA_URL_CHARACTERS:
        display.inline_data_url = f"data:image/png;base64,{encoded}"
    with suppress(ValueError, struct.error):
        display.width, display.height = struct.unpack(">16xII", base64.b64decode(encoded[:32]))
