"""Notebook functions that native code holds, where neither pickle nor the collector sees them."""

from __future__ import annotations

import gc
import pickle
import types
from collections.abc import Iterator
from typing import Any


def notebook_functions(namespace: dict[str, Any]) -> list[types.FunctionType]:
    """Every function of the notebook's that is still alive. This searches the whole heap."""
    functions = (each for each in gc.get_referrers(namespace) if type(each) is types.FunctionType)
    return [function for function in functions if function.__globals__ is namespace]


def code_from(file: str, namespace: dict[str, Any]) -> list[types.CodeType]:
    """The code of one cell's functions that are still alive, even those that no variable holds."""
    codes = (function.__code__ for function in notebook_functions(namespace))
    return [code for code in codes if code.co_filename == file]


def serialised_in(reduced: tuple[Any, ...], namespace: dict[str, Any]) -> list[types.FunctionType]:
    """The functions that an object pickled for itself, as a lazy query does with its UDFs."""
    pickles = [each for each in _bytes_in(reduced[1:3]) if b"__main__" in each]
    return [
        function
        for function in (notebook_functions(namespace) if pickles else ())
        if any(_mentions(each, function) for each in pickles)
    ]


def _mentions(pickled: bytes, function: types.FunctionType) -> bool:
    """Whether the pickle has the function by value, or refers to it by name."""
    name = function.__qualname__.encode()
    references = (name + pickle.MEMOIZE + pickle.STACK_GLOBAL, b"__main__\n" + name + b"\n")
    return any(each in pickled for each in (function.__code__.co_code, *references))


def _bytes_in(parts: Any, depth: int = 3) -> Iterator[bytes]:
    for part in parts:
        if type(part) is bytes:
            yield part
        elif depth and type(part) in (tuple, dict):
            yield from _bytes_in(part.values() if type(part) is dict else part, depth - 1)
