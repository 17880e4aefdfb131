"""Markdown and HTML in imports and exports: pictures, code blocks, and making HTML safe."""

from __future__ import annotations

import os
import re
from base64 import b64encode
from contextlib import suppress
from functools import partial
from urllib.parse import unquote

from strata import system
from strata.notebook import files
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
        (notebook.folder, files.CELLS),
    ):
        with suppress(OSError, ValueError, NotebookError):
            path = files.inside(folder, os.path.join(start, relative))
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


def sanitize(html: str, notebook: Notebook, *, styles: bool = False) -> str:
    """`html` without anything that could run or navigate.

    With `styles`, style sheets stay, and the caller must isolate them from the page.
    """
    import nh3

    return nh3.clean(
        html,
        # Never both: browsers read a <style> inside <math> differently from one outside.
        tags=nh3.ALLOWED_TAGS | _MORE_TAGS | ({"style"} if styles else set(_MATHML.split())),
        clean_content_tags={"script"} if styles else {"script", "style"},
        attributes={"*": set(_ATTRIBUTES.split())},
        url_schemes={"http", "https", "mailto", "data"},
        attribute_filter=partial(_filter_attribute, notebook),
    )


def is_blank(html: str) -> bool:
    """Whether nothing is left to see, as when a script was to draw the output."""
    visible = re.sub(r"<style.*?</style>|<(?!img|audio|video|hr|math)[^>]*>", "", html, flags=re.S)
    return not visible.strip()


def picture_url(mime: str, data: str) -> str:
    """A data URL. As a picture, even an SVG runs no script."""
    encoded = b64encode(data.encode(errors="replace")).decode() if "svg" in mime else data
    return f"data:{mime};base64,{re.sub(r'[^A-Za-z0-9+/=]', '', encoded)}"


def _filter_attribute(notebook: Notebook, tag: str, attribute: str, value: str) -> str | None:
    has_scheme = re.match(r"[^/?#]*:|//", value)
    if attribute == "href":
        return None if has_scheme and not re.match("(?i)https?:|mailto:", value) else value
    if attribute == "src" and tag == "img" and not has_scheme:
        found = local_picture(notebook, unquote(re.split("[?#]", value)[0]))
        return f"data:{found[1]};base64,{b64encode(found[0]).decode()}" if found else value
    return value
