"""Questions about how pickle treats a type: whose code it runs, and what it may lose."""

from __future__ import annotations

import collections
import copyreg
import datetime
import enum
import io
import sys
import types
import weakref
from typing import Any

from strata_kernel.rules import calls, objects
from strata_kernel.tracing.object_types import (
    ancestry,
    attribute,
    cached_by_type,
    file_of,
    is_immutable,
    is_standard,
    native_base,
    package_of,
    slots_of,
)

VALUE_TYPES = frozenset({int, float, complex, str, bytes, tuple})  # `__new__` sets their content.
FOLDING_TYPES = frozenset({datetime.datetime, datetime.time})  # `__reduce_ex__` keeps their `fold`.
TIME_TYPES = FOLDING_TYPES | {datetime.date, datetime.timedelta}
CONTAINER_TYPES = frozenset({dict, list, collections.defaultdict})
_DICT_VIEWS: Any = ({}.keys(), {}.values(), {}.items())
# The standard types whose copies come apart from what they viewed.
_COPIED_APART = (memoryview, weakref.WeakSet, *map(type, (*_DICT_VIEWS, *map(iter, _DICT_VIEWS))))


@cached_by_type
def reduces_itself(cls: type) -> bool:
    """Whether a library's own code decides what is in an instance's pickle, and needs checking."""
    if is_immutable(cls) or package_of(cls) in objects.FAITHFUL_PACKAGES:
        return False
    if native_base(cls) is cls and is_standard(cls):
        return False
    return _overrides_reduction(cls) or has_unseen_state(cls)


def _overrides_reduction(cls: type, apart_from: type | None = None) -> bool:
    methods = ("__reduce_ex__", "__reduce__", "__getstate__")
    bases = (base for base in cls.__mro__[:-1] if base is not apart_from)
    overrides = (name in vars(base) for base in bases for name in methods)
    return cls in copyreg.dispatch_table or any(overrides)


@cached_by_type
def has_own_new(cls: type) -> bool:
    """Whether its `__new__` is Python code, other than what every named tuple has."""
    new = attribute(cls, "__new__")
    return type(new) is types.FunctionType and not package_of(new).startswith("namedtuple_")


@cached_by_type
def may_drop_attributes(cls: type) -> bool:
    """Whether it is immutable, so that no copy is compared, yet may have public attributes."""
    if not (is_immutable(cls) and has_own_new(cls)) or issubclass(cls, type | enum.Enum):
        return False
    return bool(cls.__dictoffset__) or any(slot.__name__[0] != "_" for slot in slots_of(cls))


@cached_by_type
def may_convert_content(cls: type) -> bool:
    """Whether it is a subclass of a built-in type that pickle would fill by the subclass's code.

    That code, such as a `__new__` or a `__setitem__`, may have converted the content once already.
    """
    if (base := native_base(cls)) is cls or issubclass(cls, enum.Enum):
        return False
    # A time's own `__reduce__` is passed over, since it may leave out the `fold` attribute.
    if base not in FOLDING_TYPES and _overrides_reduction(cls, base):
        return False
    is_filled = base in CONTAINER_TYPES | TIME_TYPES or (base in VALUE_TYPES and has_own_new(cls))
    return is_filled and not hasattr(cls, "__setstate__")


@cached_by_type
def has_unseen_state(cls: type) -> bool:
    """Whether an instance has native state, which its pickle may or may not hold all of."""
    base = native_base(cls)
    if base is None or is_standard(base):
        return False
    packages = {package_of(each) for each in cls.__mro__}
    return packages.isdisjoint(objects.FAITHFUL_PACKAGES | objects.FAITHFUL_NATIVE_PACKAGES)


def _is_local(function: object) -> bool:
    """Whether this is a function from a module of the user's own."""
    if type(function) is not types.FunctionType or package_of(function) in sys.stdlib_module_names:
        return False
    return bool(file := file_of(function)) and "-packages" not in file


@cached_by_type
def customises_pickling(cls: type) -> bool:
    """Whether pickling or loading an instance would run the notebook's own code, or lose data."""
    own = [base for base in cls.__mro__ if package_of(base) == "__main__"]
    called = set(calls.PICKLING_METHODS)
    if issubclass(cls, dict | list | collections.deque):
        called |= calls.CONTAINER_PICKLING_METHODS
    if cls.__reduce__ is not object.__reduce__:  # Such as an exception's, which calls the class.
        called.add("__init__")
    if may_convert_content(cls):  # It is stored by its layout, which runs none of these.
        called -= {"__new__", "__init__", *calls.CONTAINER_PICKLING_METHODS}
    methods = (attribute(base, name) for base in own for name in called & vars(base).keys())
    if any(package_of(method) == "__main__" for method in methods if method):
        return True
    return bool(own) and "numpy.ndarray" in ancestry(cls)  # NumPy leaves out its attributes.


@cached_by_type
def _reloads_by_local_code(cls: type) -> bool:
    """Whether a base such as `set` would reload its content through a local subclass's methods."""
    if native_base(cls) is None or issubclass(cls, BaseException | enum.Enum):
        return False
    reduce = attribute(cls, "__reduce__")
    if may_convert_content(cls) or package_of(reduce) not in sys.stdlib_module_names:
        return False
    names = {"__new__", *calls.CONTAINER_PICKLING_METHODS}
    if reduce is not object.__reduce__:
        names.add("__init__")
    elif not _overrides_reduction(cls) and not hasattr(cls, "__setstate__"):
        return False
    return any(_is_local(attribute(cls, name)) for name in names)


@cached_by_type
def _is_completed_by_instances(cls: type) -> bool:
    """Whether an instance's method gave a library's class a property, which loading would not."""
    if package_of(cls) == "__main__":  # Such a class is stored with its properties.
        return False
    bases: Any = {base.__qualname__: vars(base) for base in cls.__mro__}
    for member in vars(cls).values():
        if type(member) is property and type(member.fget) is types.FunctionType:
            maker, is_local, _ = member.fget.__qualname__.partition(".<locals>.")
            owner, _, method = maker.rpartition(".")
            code = attribute(bases.get(owner, {}).get(method), "__code__")
            if is_local and code and code.co_varnames[:1] == ("self",):
                return True
    return False


def pickles_unfaithfully(cls: type) -> bool:
    if customises_pickling(cls) or _reloads_by_local_code(cls) or issubclass(cls, _COPIED_APART):
        return True
    if _is_completed_by_instances(cls):
        return True
    if "argparse.ArgumentParser" in ancestry(cls):  # It compares strings by identity.
        return True
    if issubclass(cls, io.IOBase):
        return not issubclass(cls, io.StringIO | io.BytesIO)
    return not objects.PICKLE_UNFAITHFULLY.isdisjoint(ancestry(cls))
