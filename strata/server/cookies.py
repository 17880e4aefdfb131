"""Signed cookies, which hold who has signed in to the web UI."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TypeVar
from urllib.parse import urlsplit

import msgspec
from tornado.httputil import parse_cookie
from tornado.web import create_signed_value, decode_signed_value

Value = TypeVar("Value")
_DAY = 86_400


class SignedCookie:
    """One cookie, whose value a browser cannot change and a script cannot read."""

    def __init__(self, name: str, secret: str, seconds: int) -> None:
        self._name, self._secret, self._seconds = name, secret, seconds

    def read(self, headers: Mapping[str, str], kind: type[Value]) -> Value | None:
        name = self._name_on(headers.get("Host", ""))
        signed = parse_cookie(headers.get("Cookie", "")).get(name)
        text = decode_signed_value(self._secret, name, signed, self._seconds / _DAY, min_version=2)
        return msgspec.json.decode(text, type=kind) if text else None

    def header(self, address: str, value: object) -> dict[str, str]:
        """The header that sets it for the server at `address`. None removes it."""
        url = urlsplit(address)
        name = self._name_on(url.netloc)
        signed = create_signed_value(self._secret, name, msgspec.json.encode(value)).decode()
        content, age = (signed, self._seconds) if value is not None else ("", 0)
        rules = f"Max-Age={age}; Path={url.path or '/'}; HttpOnly; SameSite=Lax"
        secure = "; Secure" if url.scheme == "https" else ""
        return {"Set-Cookie": f"{name}={content}; {rules}{secure}"}

    def _name_on(self, host: str) -> str:
        """A host's servers share its cookies, so each names its own after its port."""
        port = host.rpartition(":")[2]
        return f"{self._name}_{port}" if port.isascii() and port.isdecimal() else self._name
