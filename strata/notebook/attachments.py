"""The pictures that are attached to a Jupyter Markdown cell."""

from __future__ import annotations

import re
from base64 import b64encode
from urllib.parse import quote, unquote

from strata.notebook.formats.document import Attachments

_ATTACHMENT = re.compile(r"\n+\[attachment:([^\]]+)\]: data:([\w.+/-]+);base64,([\w+/=]+)")


def data_urls(attachments: Attachments) -> dict[str, str]:
    urls = {}
    for name, bundle in attachments.items():
        for mime, data in list(bundle.items())[:1]:
            if data.lstrip().startswith("<"):  # An SVG may be stored as plain text.
                data = b64encode(data.encode(errors="replace")).decode()
            urls[name] = f"data:{mime};base64,{''.join(data.split())}"
    return urls


def embed_attachments(source: str, attachments: Attachments) -> str:
    """Move a Jupyter cell's attachments into its source, in a form that any viewer shows.

    `![alt](attachment:a.png)` becomes `![alt][attachment:a.png]`, defined at the cell's end as a
    data URL, so that the prose stays readable.
    """
    definitions = ""
    for name, url in data_urls(attachments).items():
        label = f"attachment:{quote(name)}"
        for spelling in {f"attachment:{name}", label}:
            source = source.replace(f"]({spelling})", f"][{label}]")
            for opening, closing in ('""', "''", "( "):  # In HTML, or before a title.
                source = source.replace(opening + spelling + closing, opening + url + closing)
        if url not in source or f"[{label}]" in source:
            definitions += f"\n\n[{label}]: {url}"
    return source + definitions


def extract_attachments(source: str) -> tuple[str, dict[str, dict[str, str]]]:
    """The reverse of `embed_attachments`."""
    attachments = {name: {mime: data} for name, mime, data in _ATTACHMENT.findall(source)}
    source = _ATTACHMENT.sub("", source)
    for name in attachments:
        source = source.replace(f"][attachment:{name}]", f"](attachment:{name})")
    return source, {unquote(name): bundle for name, bundle in attachments.items()}
