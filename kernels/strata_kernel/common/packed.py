"""A display's large JSON and markup, compressed, so that a server can pass them on unparsed.

Parsing a million records holds Python's global lock for most of a second, even in a thread.
"""

from __future__ import annotations

import base64
import zlib
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any

from strata_kernel.common.large_json import loads

PACKED_MIME = "application/vnd.strata.packed+json"
"""A bundle's item that holds others: for each MIME type, its size and its base64 of zlib."""
VARIABLE = "STRATA_PACK_DISPLAYS"  # Set for the kernels of a server that many people share.
SMALLEST_BYTES = 1 << 20
LARGEST_BYTES = 128 << 20  # Of any display. The server makes several copies of one.
MARKUP = ("text/html", "image/svg+xml", "application/javascript")  # Packed as text, not as JSON.


def pack(bundle: Mapping[str, Any], encode: Callable[[Any], bytes]) -> dict[str, Any]:
    kept, packed = dict(bundle), {}
    for mime, item in bundle.items():
        is_json = isinstance(item, (dict, list)) and not mime.startswith("application/vnd.strata.")
        if mime in MARKUP:
            raw = item.encode(errors="replace") if isinstance(item, str) else b""
        else:
            raw = encode(item) if is_json else b""
        if len(raw) >= SMALLEST_BYTES:
            packed[mime] = [len(raw), base64.b64encode(zlib.compress(raw, 1)).decode()]
            del kept[mime]
    return kept | {PACKED_MIME: packed} if packed else kept


def packed_items(bundle: Mapping[str, Any]) -> dict[str, tuple[int, str]]:
    """Those that are well formed, since a cell can publish any bundle."""
    found, items = {}, bundle.get(PACKED_MIME)
    for mime, item in items.items() if isinstance(items, dict) else ():
        match item:
            case [int(size), str(text)] if 0 < size <= LARGEST_BYTES:
                found[mime] = size, text
    return found


def content_of(size: int, text: str) -> bytes:
    """A packed item's bytes. It is never longer than it claimed to be, and empty if damaged."""
    with suppress(ValueError, zlib.error):
        return zlib.decompressobj().decompress(base64.b64decode(text), size)
    return b""


def without_packed(bundle: Mapping[str, Any]) -> dict[str, Any]:
    return {mime: item for mime, item in bundle.items() if mime != PACKED_MIME}


def unpack(bundle: Mapping[str, Any]) -> dict[str, Any]:
    """The bundle as the cell displayed it."""
    whole = without_packed(bundle)
    for mime, item in packed_items(bundle).items():
        with suppress(ValueError, RecursionError):
            raw = content_of(*item)
            whole[mime] = raw.decode(errors="replace") if mime in MARKUP else loads(raw)
    return whole
