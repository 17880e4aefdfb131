"""Knowing that a cell left its large inputs as they were, without hashing them again.

That holds if its syntax changes nothing, and neither does anything that it could call, be that by
name, as an attribute, or through an operator.
"""

from __future__ import annotations

import builtins
import dataclasses
import dis
import re
import reprlib
import sys
import types
from collections.abc import Callable, Collection, Mapping
from functools import partial
from typing import Any

from strata_kernel.common.blobs import is_mapped_blob
from strata_kernel.common.records import Trait, is_variable
from strata_kernel.rules import calls
from strata_kernel.tracing import arrays
from strata_kernel.tracing.cell import RunningCell
from strata_kernel.tracing.live_values import LiveValue
from strata_kernel.tracing.object_types import ATOMS, are_atoms, package_of
from strata_kernel.tracing.records import RecordType

_LARGE_ARRAY_BYTES = 1 << 22
_ORIGINAL_BUILTINS = dict(vars(builtins))
# What may lead to a change when it is taken from a built-in value. Formatting reads any attribute.
_BUILTIN_ATTRIBUTES = {
    *(name for kind in (list, dict, set, types.GeneratorType) for name in dir(kind)),
    *("format", "format_map"),
}
_NEVER_CALLED_BY_READING = {"__init__", "__post_init__", "__setattr__", "__delattr__"}
# Methods that are called without being named: by operators, displays, `dict` and `print`.
_CALLED_IMPLICITLY = re.compile(r"__|_repr_|_ipython_|(?:keys|write|flush)$")
_NAMES_OF_A_CLASS = {"__class__", "__qualname__", "__name__"}
_CHANGES = re.compile(r"(?:STORE|DELETE)_(?!FAST)|IMPORT|INPLACE|MAKE_FUNCTION")


def unchanged_inputs(cell: RunningCell, written: Mapping[str, object]) -> set[LiveValue]:
    """The large inputs that the cell can neither have changed nor have kept a part of."""
    names, inputs = cell.hints.get("looks_at"), set(cell.read.values())
    if not names or cell.rebindable or cell.request.get("keep_result"):
        return set()
    if not (large := set(filter(_is_large, inputs))) or not cell.read.keys().isdisjoint(written):
        return set()
    records = {live.record_type for live in inputs if live.record_type}
    values = [value for live in inputs for value in live.values.values()]
    may_take = partial(_may_take, records, any(map(_is_numeric, values)))
    named = {live for name in names if (live := cell.read.get(name))}
    is_read_only = (
        all(
            _is_data(live)
            or (live not in named and _is_only_for_records(live, records))
            or (not records and _is_only_numpy(live, cell.hints.get("takes", ())))
            for live in inputs
        )
        and all(name in cell.read or _is_harmless(name, cell) for name in names)
        and all(map(may_take, cell.hints.get("takes", ())))
        and all(_operators_only_read(each.cls, may_take) for each in records)
        and all(_is_new(value, values) for value in written.values())
    )
    return large if is_read_only else set()


def _is_large(live: LiveValue) -> bool:
    if live.has(Trait.PLAIN) or live.record_type:
        return True
    return any(
        _is_numeric(value) and value.nbytes >= _LARGE_ARRAY_BYTES for value in live.values.values()
    )


def _is_data(live: LiveValue) -> bool:
    if live.has(Trait.PLAIN) or live.record_type or are_atoms(live.values):
        return True
    return all(map(_is_numeric, live.values.values()))


def _is_only_for_records(live: LiveValue, records: Collection[RecordType]) -> bool:
    """Whether it is only there as the records' class, or as a constant or module that this uses."""
    classes = [base for each in records for base in each.cls.__mro__]
    if all(any(value is cls for cls in classes) for value in live.values.values()):
        return True
    is_code = live.has(Trait.CODE) or not all(map(is_variable, live.values))
    return bool(records) and not (is_code or live.has(Trait.MUTABLE))


def _is_only_numpy(live: LiveValue, attributes: Collection[str]) -> bool:
    """Whether it is that module, whose functions do what arrays' methods of the same names do."""
    numpy = sys.modules.get("numpy")
    if numpy is None or any(value is not numpy for value in live.values.values()):
        return False
    names = vars(numpy).keys() & {each.removesuffix("()") for each in attributes}
    members = map(vars(numpy).get, names)
    # A patch would be a plain function, even if it has taken over the original's names.
    return all(package_of(m) == "numpy" and type(m) is not types.FunctionType for m in members)


def _is_numeric(value: Any) -> bool:
    """Whether it is a NumPy number, or an array of them that no other process can write to."""
    numpy, cls = sys.modules.get("numpy"), type(value)
    if numpy is None or cls is not numpy.ndarray:
        is_number = numpy is not None and issubclass(cls, numpy.number | numpy.bool_)
        return is_number and cls.__module__ == "numpy"
    root = arrays.root_of(value)
    return not value.dtype.hasobject and (root.flags.owndata or is_mapped_blob(root.base))


def _is_new(value: Any, inputs: Collection[object]) -> bool:
    """Whether it is sure to share nothing with the inputs."""
    if type(value) in ATOMS:
        return True
    if type(value) is types.FunctionType:  # The analysis has seen its body.
        holds = value.__closure__ or value.__defaults__ or value.__kwdefaults__
        return not (holds or vars(value)) and value.__module__ == "__main__"
    return _is_numeric(value) and value.base is None and not any(value is each for each in inputs)


def _is_harmless(name: str, cell: RunningCell) -> bool:
    """Whether a name that no cell above provides is the cell's own, or a read-only built-in."""
    expected = _ORIGINAL_BUILTINS[name] if name in calls.READ_ONLY_BUILTINS else None
    return name not in cell.before and vars(builtins).get(name) is expected


def _may_take(records: Collection[RecordType], has_arrays: bool, attribute: str) -> bool:
    """Whether an attribute is harmless on any object within reach. See `Hints.takes`."""
    name = attribute.removesuffix("()")
    if not all(each.is_plain_attribute(name) for each in records):
        return False
    if name in calls.READ_ONLY_CONTAINER_METHODS or attribute in calls.READ_ONLY_ARRAY_ATTRIBUTES:
        return True
    if name in _BUILTIN_ATTRIBUTES or name.startswith("_"):
        return False
    if has_arrays and hasattr(sys.modules["numpy"].ndarray, name):
        return False
    return any(name in each.fields for each in records)


def _operators_only_read(cls: type, may_take: Callable[[str], bool]) -> bool:
    """Whether comparing, printing or otherwise using an instance is sure to change nothing."""
    return all(
        _only_reads(member, may_take)
        for base in cls.__mro__[:-1]
        for name, member in vars(base).items()
        if _CALLED_IMPLICITLY.match(name) and name not in _NEVER_CALLED_BY_READING
        if name not in ("__dict__", "__weakref__", "__replace__", "__annotate_func__")
        if callable(member) or hasattr(type(member), "__get__")
    )


def _only_reads(method: Any, may_take: Callable[[str], bool]) -> bool:
    if type(method) is not types.FunctionType:
        return False
    if method.__code__.co_filename in (dataclasses.__file__, reprlib.__file__):
        return _only_reads(vars(method).get("__wrapped__"), may_take)  # A guard against recursion.
    code = method.__code__
    if code.co_freevars or method.__defaults__ or method.__kwdefaults__:
        return False
    for step in dis.get_instructions(code):
        if step.opname == "LOAD_GLOBAL":
            is_safe = step.argval in ("NotImplemented", "hash")
            is_safe = is_safe and step.argval not in method.__globals__
        elif step.opcode in dis.hasname and step.opname.startswith("LOAD"):
            is_safe = may_take(step.argval) or step.argval in _NAMES_OF_A_CLASS
        elif step.opname.startswith("CALL"):
            is_safe = "__class__" not in code.co_names
        else:
            is_in_place = step.opname == "BINARY_OP" and step.argrepr.endswith("=")
            is_safe = not (is_in_place or _CHANGES.match(step.opname))
        if not is_safe:
            return False
    return True
