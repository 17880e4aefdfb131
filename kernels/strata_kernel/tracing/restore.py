"""The functions that stored pickles call when they are loaded.

Their names and arguments are part of the store's format.
"""

from __future__ import annotations

import importlib
import io
import linecache
import pickle
import sys
import types
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class LoadContext:
    """The notebook-specific data that a pickle needs while it is being loaded."""

    namespace: dict[str, Any]
    locations: Sequence[tuple[str, int]]  # The file and first line of each of its functions.
    find_class: Callable[[str], type]
    register_class: Callable[[str, type], None]


REGISTERED = "@registered"  # Among an abstract class's attributes: its virtual subclasses.
_active: list[LoadContext] = []


@contextmanager
def loading(context: LoadContext, sources: dict[str, list[str]]) -> Iterator[None]:
    for name, lines in sources.items():
        linecache.cache[name] = (sum(map(len, lines)), None, lines, name)
    _active.append(context)
    try:
        yield
    finally:
        _active.pop()


def attribute(module: str, name: str) -> object:
    """As `from module import name`."""
    found = importlib.import_module(module)
    if hasattr(found, name):
        return getattr(found, name)
    return importlib.import_module(f"{module}.{name}")


def module(name: str) -> types.ModuleType:
    return sys.modules.get(name) or importlib.import_module(name)


def shell() -> object:
    return attribute("IPython", "get_ipython")()  # type: ignore[operator]


def decimal_context() -> object:
    return module("decimal").getcontext()


def relocate(code: types.CodeType, file: str, shift: int) -> types.CodeType:
    constants = tuple(
        relocate(each, file, shift) if isinstance(each, types.CodeType) else each
        for each in code.co_consts
    )
    first_line = code.co_firstlineno + shift
    return code.replace(co_filename=file, co_firstlineno=first_line, co_consts=constants)


def function(code: types.CodeType, index: int, closure: Any) -> types.FunctionType:
    context = _active[-1]
    file, line = context.locations[index]
    code = relocate(code, file, line - code.co_firstlineno)
    return types.FunctionType(code, context.namespace, None, None, closure)


def cell() -> types.CellType:
    return types.CellType()


def set_attributes(target: object, attributes: dict[str, object]) -> None:
    for name, value in attributes.items():
        setattr(target, name, value)


def fill_instance(target: object, attributes: dict[str, object]) -> None:
    vars(target).update(attributes)


def notebook_class(name: str) -> type:
    return _active[-1].find_class(name)


def new_class(name: str, metaclass: Any, class_name: str, bases: Any, body: dict[str, Any]) -> type:
    """Make an empty class, and register it at once so that its attributes can refer to it."""
    made = types.new_class(class_name, bases, {"metaclass": metaclass}, lambda ns: _fill(ns, body))
    _active[-1].register_class(name, made)
    return made


def _fill(namespace: dict[str, Any], body: dict[str, Any]) -> None:
    for key, value in body.items():  # An enum's namespace must see each assignment.
        namespace[key] = value


def fill_class(made: Any, attributes: dict[str, Any]) -> None:
    for subclass in attributes.pop(REGISTERED, ()):
        made.register(subclass)
    for name, value in attributes.items():
        type.__setattr__(made, name, value)


def array(buffer: Any, dtype: Any, shape: Any, order: Any, writeable: bool) -> object:
    import numpy

    made: Any = numpy.ndarray(shape, dtype, buffer, order=order)
    if isinstance(buffer, bytes | bytearray):
        made = made.copy(order)  # A small array owns its memory again, as the original did.
    if not writeable:
        made.flags.writeable = False
    return made


def view(
    root: Any, cls: type, dtype: Any, shape: Any, offset: int, strides: Any, writeable: bool
) -> object:
    import numpy

    made: Any = numpy.ndarray.__new__(cls, shape, dtype, root, offset, strides)
    if not writeable:
        made.flags.writeable = False
    return made


def apart(pickled: bytes, *buffers: Any) -> object:
    """Load a value that was pickled separately, so that it shares nothing with the rest."""
    return pickle.Unpickler(io.BytesIO(pickled), buffers=buffers).load()


def read_only(mapping: Any) -> object:
    return types.MappingProxyType(mapping)


def same(value: object) -> object:
    return value
