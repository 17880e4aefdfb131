"""HTML from cells and outputs, with everything that could run or navigate taken out."""

from __future__ import annotations

import re
from base64 import b64encode
from collections.abc import Callable
from urllib.parse import unquote

import nh3

from strata.interchange.markdown import PICTURE_TYPES, local_picture
from strata.notebook.document import Notebook

PICTURES = tuple(PICTURE_TYPES.values())

_MATHML = "math menclose merror mfrac mi mn mo mover mpadded mphantom mroot mrow mspace msqrt"
_MATHML += " mstyle msub msubsup msup mtable mtd mtext mtr munder munderover"
_TAGS = nh3.ALLOWED_TAGS | {"tfoot", "font", "audio", "video", "source", "progress", "label"}
_ATTRIBUTES = "align alt border class color colspan controls height href id max open rowspan src"
_ATTRIBUTES += " start style title type valign value width"
_ATTRIBUTES += " accent columnalign display displaystyle fence form linebreak linethickness"
_ATTRIBUTES += " lspace mathvariant maxsize minsize movablelimits notation rspace stretchy"


def sanitize(html: str, notebook: Notebook, *, styles: bool = False) -> str:
    """With `styles`, style sheets stay, and the caller must isolate them from the page."""
    return nh3.clean(
        html,
        # Never both: browsers read a <style> inside <math> differently from one outside.
        tags=_TAGS | ({"style"} if styles else set(_MATHML.split())),
        clean_content_tags={"script"} if styles else {"script", "style"},
        attributes={"*": set(_ATTRIBUTES.split())},
        url_schemes={"http", "https", "mailto", "data"},
        attribute_filter=_attribute_filter(notebook),
    )


def is_blank(html: str) -> bool:
    """Whether nothing is left to see, as when a script was to draw the output."""
    visible = re.sub(r"<style.*?</style>|<(?!img|audio|video|hr|math)[^>]*>", "", html, flags=re.S)
    return not visible.strip()


def picture_url(mime: str, data: str) -> str:
    """A data URL. As a picture, even an SVG runs no script."""
    encoded = b64encode(data.encode(errors="replace")).decode() if "svg" in mime else data
    return f"data:{mime};base64,{re.sub(r'[^A-Za-z0-9+/=]', '', encoded)}"


def _attribute_filter(notebook: Notebook) -> Callable[[str, str, str], str | None]:
    def filter_attribute(tag: str, attribute: str, value: str) -> str | None:
        has_scheme = re.match(r"[^/?#]*:|//", value)
        if attribute == "href":
            return None if has_scheme and not re.match("(?i)https?:|mailto:", value) else value
        if attribute == "src" and tag == "img" and not has_scheme:
            found = local_picture(notebook, unquote(re.split("[?#]", value)[0]))
            return f"data:{found[1]};base64,{b64encode(found[0]).decode()}" if found else value
        return value

    return filter_attribute
