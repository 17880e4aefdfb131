"""Markdown and HTML in imports and exports: pictures, code blocks, and making HTML safe."""

from __future__ import annotations

import os
import re
from base64 import b64encode
from contextlib import suppress
from functools import partial
from html import escape, unescape
from urllib.parse import unquote
from xml.parsers import expat

from strata import system
from strata.notebook import files, locations
from strata.notebook.attachments import embed_attachments
from strata.notebook.document import Cell, Notebook
from strata.notebook.errors import NotebookError

# By suffix. An export shows the first of these types that an output has.
PICTURE_TYPES = {
    ".svg": "image/svg+xml",
    ".png": "image/png",
    ".jpg": "image/jpeg",
    ".jpeg": "image/jpeg",
    ".gif": "image/gif",
    ".webp": "image/webp",
}
_HAS_SCHEME = re.compile(r"[^/?#]*:|//")
_SHAPE = re.compile(r"<(?:circle|ellipse|image|line|path|polygon|polyline|rect|text)\b")

PICTURES = tuple(PICTURE_TYPES.values())

_MATHML = "math menclose merror mfrac mi mn mo mover mpadded mphantom mroot mrow mspace msqrt"
_MATHML += " mstyle msub msubsup msup mtable mtd mtext mtr munder munderover"
_MORE_TAGS = {"tfoot", "font", "audio", "video", "source", "progress", "label"}
_ATTRIBUTES = "align alt border class color colspan controls height href id max open rowspan src"
_ATTRIBUTES += " start style title type valign value width"
_ATTRIBUTES += " accent columnalign display displaystyle fence form linebreak linethickness"
_ATTRIBUTES += " lspace mathvariant maxsize minsize movablelimits notation rspace stretchy"


def local_picture(notebook: Notebook, relative: str) -> tuple[bytes, str] | None:
    """A picture's bytes and type, if it is in the working folder or the notebook and not hidden.

    Symlinks are resolved first, so that a link cannot pass off another file as a picture.
    """
    for folder, start in (
        (notebook.working_dir, ""),
        (notebook.folder, ""),
        (notebook.folder, locations.CELLS),
    ):
        with suppress(OSError, ValueError, NotebookError):
            path = locations.inside(folder, os.path.join(start, relative))
            is_hidden = any(part.startswith(".") for part in path.relative_to(folder).parts)
            if (mime := PICTURE_TYPES.get(path.suffix.lower())) and not is_hidden:
                return files.read_bytes(path, system.NO_FOLLOW), mime
    return None


def prose_of(cell: Cell) -> str:
    """A Markdown cell as Markdown that needs nothing else. A raw one is a code block."""
    if cell.entry.raw:
        return fenced(cell.source) if cell.source.strip() else ""
    return embed_attachments(cell.source, cell.entry.attachments)


def fenced(text: str, language: str = "") -> str:
    """A Markdown code block that nothing in `text` can end."""
    fence = "`" * max(3, 1 + max(map(len, re.findall("`+", text)), default=0))
    return f"{fence}{language}\n{text.removesuffix(chr(10))}\n{fence}"


def sanitize(html: str, notebook: Notebook, notes: list[str], *, styles: bool = False) -> str:
    """`html` without anything that could run or navigate. `notes` gets the pictures that it lacks.

    With `styles`, style sheets stay, and the caller must isolate them from the page.
    """
    import nh3

    return nh3.clean(
        _drawings_as_pictures(html, notes),
        # Never both: browsers read a <style> inside <math> differently from one outside.
        tags=nh3.ALLOWED_TAGS | _MORE_TAGS | ({"style"} if styles else set(_MATHML.split())),
        clean_content_tags={"script"} if styles else {"script", "style"},
        attributes={"*": set(_ATTRIBUTES.split())},
        url_schemes={"http", "https", "mailto", "data"},
        attribute_filter=partial(_filter_attribute, notebook, notes),
    )


def is_blank(html: str) -> bool:
    """Whether nothing is left to see, as when a script was to draw the output."""
    visible = re.sub(r"<style.*?</style>|<(?!img|audio|video|hr|math)[^>]*>", "", html, flags=re.S)
    return not visible.strip()


def picture_url(mime: str, data: str) -> str:
    """A data URL. As a picture, even an SVG runs no script."""
    encoded = b64encode(data.encode(errors="replace")).decode() if "svg" in mime else data
    return f"data:{mime};base64,{re.sub(r'[^A-Za-z0-9+/=]', '', encoded)}"


def embedded_picture(notebook: Notebook, address: str, notes: list[str]) -> str | None:
    """A data URL for the picture at a relative address. Says in `notes` if there is none."""
    if re.match("(?i)(https?:)?//", address):
        notes.append(network_note(address))
    if _HAS_SCHEME.match(address) or not address:
        return None
    if found := local_picture(notebook, path_of(address)):
        return f"data:{found[1]};base64,{b64encode(found[0]).decode()}"
    notes.append(f"The picture {address[:200]!r} is not in the notebook's folder.")
    return None


def path_of(address: str) -> str:
    return unquote(re.split("[?#]", address)[0])


def network_note(url: str) -> str:
    host = re.split(r"[/?#\\]", url.partition("//")[2])[0].rpartition("@")[2]
    return f"This needs the network, to load from {host[:200]}."


def _filter_attribute(
    notebook: Notebook, notes: list[str], tag: str, attribute: str, value: str
) -> str | None:
    if attribute == "href":
        is_safe = not _HAS_SCHEME.match(value) or re.match("(?i)https?:|mailto:", value)
        return value if is_safe else None
    if attribute == "src" and tag == "img":
        return embedded_picture(notebook, value, notes) or value
    if attribute == "src" and not value.startswith("data:"):
        notes.append(f"The recording {value[:200]!r} is linked, and is not in this file.")
    return value


def _drawings_as_pictures(html: str, notes: list[str]) -> str:
    """Turn each inline SVG, which the sanitizer would remove, into a picture."""
    pieces, depth, start = [], 0, 0
    for tag in re.finditer(r"(?i)<(/?)svg\b[^<>]*>", html):
        if not tag[1] and not tag[0].endswith("/>"):
            if not depth:
                pieces.append(html[start : tag.start()])
                start = tag.start()
            depth += 1
        elif tag[1] and depth and not (depth := depth - 1):
            pieces.append(_drawing(html[start : tag.end()], notes))
            start = tag.end()
    return "".join(pieces) + html[start:]


def _drawing(svg: str, notes: list[str]) -> str:
    if not _SHAPE.search(re.sub(r"(?s)<symbol\b.*</symbol>", "", svg)):
        return ""  # An icon that refers to another drawing, or the definitions for such icons.
    for prefix, name in (("xmlns", "2000/svg"), ("xmlns:xlink", "1999/xlink")):
        if f"{prefix}=" not in svg.partition(">")[0]:
            svg = f'<svg {prefix}="http://www.w3.org/{name}"{svg[4:]}'
    # A picture is read as XML, which has few of HTML's named characters.
    svg = re.sub(r"&[A-Za-z]\w*;", lambda entity: escape(unescape(entity[0])), svg)
    try:
        expat.ParserCreate().Parse(svg.encode(errors="replace"), True)
    except expat.ExpatError:
        notes.append("An inline SVG is left out, as it is not well-formed XML.")
        return ""
    return f'<img alt="A drawing" src="{picture_url("image/svg+xml", svg)}">'
