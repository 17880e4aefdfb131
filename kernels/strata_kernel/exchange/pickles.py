"""Pickles for another Python. This is also sent as text to a running kernel, so it stands alone."""

from __future__ import annotations

import base64
import importlib
import io
import pickle
import types
from typing import Any

LARGEST_BYTES = 256 << 20
_IMMUTABLE = (type(None), bool, int, float, complex, str, bytes, types.ModuleType)

_received = bytearray()

loads = pickle.loads


class _BoundedBuffer(io.BytesIO):
    """A buffer that refuses to grow past `LARGEST_BYTES`."""

    def write(self, content: Any) -> int:
        if self.tell() + memoryview(content).nbytes > LARGEST_BYTES:
            raise ValueError(f"it is over {LARGEST_BYTES >> 20} MiB")
        return super().write(content)


class _PortablePickler(pickle.Pickler):
    """A pickler that sends modules by name, and refuses code that a cell defined."""

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, types.ModuleType):
            return importlib.import_module, (value.__name__,)
        is_code = isinstance(value, (type, types.FunctionType))
        if is_code and value.__module__ == "__main__":
            raise ValueError(f"it needs {value.__name__}, which is defined in a cell")
        return NotImplemented


def dumps(value: Any) -> bytes:
    file = _BoundedBuffer()
    _PortablePickler(file, protocol=5).dump(value)
    return file.getvalue()


def copy(namespace: dict[str, Any], name: str) -> str:
    """A variable's pickle in base64, after "m" (mutable) or "i". Empty if it will not pickle."""
    try:
        value = namespace[name]
        kind = "i" if isinstance(value, _IMMUTABLE) else "m"
        return kind + base64.b64encode(dumps(value)).decode()
    except Exception:
        return ""


def receive(start: int, part: str) -> str:
    _received[start:] = base64.b64decode(part)
    return ""


def bind(namespace: dict[str, Any], name: str) -> str:
    """Load the received pickle into a variable. Returns the error, or else an empty string."""
    try:
        namespace[name] = loads(_received)
    except Exception as error:
        return f"{type(error).__name__}: {error}"
    finally:
        _received.clear()
    return ""
