"""Version 2 of R's serialization format, for vectors, lists and their attributes alone."""

from __future__ import annotations

import struct
import sys
from array import array
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

NULL, LOGICAL, INTEGER, DOUBLE, TEXT, LIST, RAW = 254, 10, 13, 14, 16, 19, 24
NA_INTEGER = -(2**31)
NA_DOUBLE: float = struct.unpack(">d", b"\x7f\xf8\0\0\0\0\x07\xa2")[0]

_SYMBOL, _PAIR, _STRING, _REFERENCE = 1, 2, 9, 255
_IS_OBJECT, _HAS_ATTRIBUTES, _HAS_TAG = 1 << 8, 1 << 9, 1 << 10
_LATIN_1, _UTF_8 = 4 << 12, 8 << 12
_TYPE_CODES = {LOGICAL: "i", INTEGER: "i", DOUBLE: "d"}
_HEADER = b"X\n" + struct.pack(">3i", 2, 0x040000, 0x020300)
_INT, _TWO_INTS = struct.Struct(">i"), struct.Struct(">2i")


@dataclass
class Vector:
    """An R value. `data` is an array, bytes, a list of strings and Nones, or a list of vectors."""

    kind: int
    data: Any = ()
    attributes: dict[str, Vector] = field(default_factory=dict)

    def get(self, attribute: str) -> Any:
        return self.attributes[attribute].data if attribute in self.attributes else ()


def text(strings: Iterable[str | None]) -> Vector:
    return Vector(TEXT, list(strings))


def numbers(kind: int, values: Iterable[float] | bytes) -> Vector:
    """From the values, or from their bytes in this machine's order."""
    return Vector(kind, array(_TYPE_CODES[kind], values))


def is_na(number: float) -> bool:
    """R's NA is one particular NaN."""
    return number != number and struct.pack(">d", number)[4:] == b"\0\0\x07\xa2"


def dumps(vector: Vector) -> bytes:
    parts = [_HEADER]
    _write(vector, parts)
    return b"".join(parts)


def _write(vector: Vector, parts: list[bytes]) -> None:
    kind, data, attributes = vector.kind, vector.data, vector.attributes
    if kind == NULL:
        parts.append(_INT.pack(NULL))
        return
    flags = kind | _HAS_ATTRIBUTES if attributes else kind
    if "class" in attributes:
        flags |= _IS_OBJECT
    parts.append(_TWO_INTS.pack(flags, len(data)))
    if kind == TEXT:
        parts += map(_string, data)
    elif kind == LIST:
        for item in data:
            _write(item, parts)
    else:
        parts.append(data if kind == RAW else _swap_big_endian(data[:]).tobytes())
    for name, value in attributes.items():
        parts += (_TWO_INTS.pack(_PAIR | _HAS_TAG, _SYMBOL), _string(name))
        _write(value, parts)
    if attributes:
        parts.append(_INT.pack(NULL))


def _string(value: str | None) -> bytes:
    if value is None:
        return _TWO_INTS.pack(_STRING, -1)
    if "\0" in value:
        raise ValueError("R's strings cannot hold a null character")
    content = value.encode(errors="replace")
    return _TWO_INTS.pack(_STRING | _UTF_8, len(content)) + content


def _swap_big_endian(values: Any) -> Any:
    if sys.byteorder == "little":
        values.byteswap()
    return values


def loads(content: bytes) -> Vector:
    """Raises ValueError."""
    try:
        return _RdsReader(content).vector()
    except (struct.error, IndexError, RecursionError) as error:
        raise ValueError("R's value is damaged") from error


class _RdsReader:
    """A parser of one serialized R value."""

    def __init__(self, content: bytes) -> None:
        self._content, self._offset = content, len(_HEADER)
        self._symbols: list[str] = []

    def vector(self) -> Vector:
        flags = self._integer()
        if (kind := flags & 0xFF) == NULL:
            return Vector(NULL)
        vector = Vector(kind, self._data(kind, self._integer()))
        while flags & _HAS_ATTRIBUTES and self._integer() != NULL:
            name = self._symbol()
            vector.attributes[name] = self.vector()
        return vector

    def _data(self, kind: int, length: int) -> Any:
        if kind in (TEXT, LIST):
            read = self._string if kind == TEXT else self.vector
            return [read() for _ in range(length)]
        if kind == RAW:
            return self._take(length)
        if kind not in _TYPE_CODES:
            raise ValueError(f"R's type {kind} has no Python form")
        values = array(_TYPE_CODES[kind])
        values.frombytes(self._take(length * values.itemsize))
        return _swap_big_endian(values)

    def _symbol(self) -> str:
        if (flags := self._integer()) & 0xFF == _REFERENCE:
            return self._symbols[(flags >> 8) - 1]
        self._symbols.append(self._string() or "")
        return self._symbols[-1]

    def _string(self) -> str | None:
        flags, length = _TWO_INTS.unpack_from(self._content, self._offset)
        self._offset += _TWO_INTS.size
        encoding = "latin-1" if flags & _LATIN_1 else "utf-8"
        return None if length < 0 else self._take(length).decode(encoding, "replace")

    def _integer(self) -> int:
        return _INT.unpack(self._take(_INT.size))[0]

    def _take(self, size: int) -> bytes:
        self._offset += size
        return self._content[self._offset - size : self._offset]
