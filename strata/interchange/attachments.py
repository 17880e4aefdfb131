"""A Markdown cell's pictures, which Jupyter keeps beside the source and we keep in it.

`![alt](attachment:a.png)` becomes `![alt][attachment:a.png]`, defined at the cell's end as a data
URL. That is plain Markdown, so any viewer shows it, and the prose stays readable.
"""

from __future__ import annotations

import base64
import re
from collections.abc import Mapping
from urllib.parse import quote, unquote

_DEFINITION = re.compile(r"\n+\[attachment:([^\]]+)\]: data:([\w.+/-]+);base64,([\w+/=]+)")


def embed(source: str, attachments: Mapping[str, Mapping[str, str]]) -> str:
    definitions = ""
    for name, bundle in attachments.items():
        for mime, data in list(bundle.items())[:1]:
            if data.lstrip().startswith("<"):  # An SVG may be there as text.
                data = base64.b64encode(data.encode(errors="replace")).decode()
            url = f"data:{mime};base64,{''.join(data.split())}"
            label = f"attachment:{quote(name)}"
            for spelling in {f"attachment:{name}", label}:
                source = source.replace(f"]({spelling})", f"][{label}]")
                for opening, closing in ('""', "''", "( "):  # In HTML, or before a title.
                    source = source.replace(opening + spelling + closing, opening + url + closing)
            if url not in source or f"[{label}]" in source:
                definitions += f"\n\n[{label}]: {url}"
    return source + definitions


def extract(source: str) -> tuple[str, dict[str, dict[str, str]]]:
    """The reverse of `embed`."""
    attachments = {name: {mime: data} for name, mime, data in _DEFINITION.findall(source)}
    source = _DEFINITION.sub("", source)
    for name in attachments:
        source = source.replace(f"][attachment:{name}]", f"](attachment:{name})")
    return source, {unquote(name): bundle for name, bundle in attachments.items()}
