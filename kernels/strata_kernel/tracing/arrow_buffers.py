"""Where a table's columns are in memory, asked through Arrow's C stream interface.

Any library may implement that, and it needs no PyArrow.
"""

from __future__ import annotations

import ctypes
from collections.abc import Iterator
from typing import Any

_POINTER = ctypes.c_void_p


class _Array(ctypes.Structure):
    """`struct ArrowArray`."""

    _fields_ = (
        *((name, ctypes.c_int64) for name in ("length", "nulls", "offset", "n_buffers", "n_kids")),
        ("buffers", ctypes.POINTER(_POINTER)),
        ("children", ctypes.POINTER(_POINTER)),
        ("dictionary", _POINTER),
        ("release", ctypes.CFUNCTYPE(None, _POINTER)),
        ("private_data", _POINTER),
    )


class _Stream(ctypes.Structure):
    """The start of `struct ArrowArrayStream`."""

    _fields_ = (
        ("get_schema", _POINTER),
        ("get_next", ctypes.CFUNCTYPE(ctypes.c_int, _POINTER, _POINTER)),
    )


def addresses_of(table: Any) -> list[int]:
    """Where each of its buffers starts. Raises whatever its library does."""
    capsule = table.__arrow_c_stream__()  # It releases the stream when it is freed.
    unwrap = ctypes.PYFUNCTYPE(_POINTER, ctypes.py_object, ctypes.c_char_p)
    stream = unwrap(("PyCapsule_GetPointer", ctypes.pythonapi))(capsule, b"arrow_array_stream")
    found: list[int] = []
    while True:
        chunk = _Array()
        if _Stream.from_address(stream).get_next(stream, ctypes.byref(chunk)):
            raise OSError("the stream failed")
        if not chunk.release:
            return found
        try:
            found += _addresses_in(chunk)
        finally:
            chunk.release(ctypes.byref(chunk))


def _addresses_in(array: _Array) -> Iterator[int]:
    yield from filter(None, (array.buffers[index] for index in range(array.n_buffers)))
    children = [array.children[index] for index in range(array.n_kids)]
    for child in filter(None, (*children, array.dictionary)):
        yield from _addresses_in(_Array.from_address(child))
