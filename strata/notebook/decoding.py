"""Between a file's bytes and its text: UTF-8, the BOM and line endings."""

from __future__ import annotations

import codecs
import re
from pathlib import Path

from msgspec import Struct

from strata.notebook.errors import InvalidEdit, NotebookError


class TextStyle(Struct, frozen=True):
    """A file's BOM and line ending, which reading strips and saving restores."""

    bom: bool = False
    newline: str = "\n"

    @classmethod
    def of(cls, raw: bytes) -> TextStyle:
        mostly_crlf = 2 * raw.count(b"\r\n") > raw.count(b"\n")
        return cls(raw.startswith(codecs.BOM_UTF8), "\r\n" if mostly_crlf else "\n")

    def encode(self, text: str) -> bytes:
        try:
            return text.replace("\n", self.newline).encode("utf-8-sig" if self.bom else "utf-8")
        except UnicodeEncodeError:
            raise InvalidEdit("the text holds a character that is not valid Unicode") from None


def normalize(text: str) -> str:
    """`text` as it will read back from a file: LF line ends and no BOM."""
    text = text.lstrip("\ufeff")
    return text.replace("\r\n", "\n").replace("\r", "\n") if "\r" in text else text


def lines_of(text: str) -> list[str]:
    """With their line ends. Unlike in `str.splitlines`, a form feed ends no line."""
    return re.findall(r"[^\r\n]*(?:\r\n?|\n)|[^\r\n]+", text)


def decode(raw: bytes, path: Path | str) -> str:
    try:
        return normalize(raw.decode())
    except UnicodeDecodeError as error:
        line = raw.count(b"\n", 0, error.start) + 1
        raise NotebookError("this is not UTF-8 text; save it as UTF-8", path, line) from None
