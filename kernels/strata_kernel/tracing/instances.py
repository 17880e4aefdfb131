"""Reducing the instances for which pickle's own way would lose or change something."""

from __future__ import annotations

import collections
import copyreg
import types
from typing import Any

from strata_kernel.rules import calls
from strata_kernel.tracing import object_types, reduction, restore

_NEW_OBJECT = copyreg.__newobj__  # type: ignore[attr-defined]
# What pickle may call on an instance, as it stores or loads it.
_CALLED = {
    *calls.PICKLING_METHODS,
    *calls.CONTAINER_PICKLING_METHODS,
    *("__class__", "__getattr__", "__getattribute__", "__setattr__"),
    *("__getnewargs__", "__getnewargs_ex__"),
}


def needs_a_look(cls: type) -> bool:
    """Whether its instances cannot simply be left to pickle."""
    return bool(
        reduction.reduces_itself(cls)
        or reduction.may_drop_attributes(cls)
        or object_types.cached_properties(cls)
        or (reduction.has_own_new(cls) and cls.__reduce__ is object.__reduce__)
    )


@object_types.cached_by_type
def must_go_by_layout(cls: type) -> bool:
    """Whether pickle's own way would run code that changes the copy, or wakes a lazy object."""
    reduces_itself = reduction.reduces_itself(cls)
    if object_types.is_proxy(cls) and (reduces_itself or object_types.native_base(cls)):
        return True
    if reduction.may_convert_content(cls):
        return True
    return object_types.intercepts_attributes(cls) and not reduces_itself


def with_checked_new(obj: object, reduced: tuple[Any, ...]) -> tuple[Any, ...]:
    """A class's own `__new__` may pick another class, simplify its arguments, or lack some."""
    if not reduction.has_own_new(cls := type(obj)):
        return reduced
    make, arguments, *rest = reduced
    expected = None
    if make is _NEW_OBJECT:
        make = restore.new_instance
        expected = arguments if len(arguments) > 1 else None  # The first is only the class.
    if any(each is not None for each in rest):  # Its state replaces what `__new__` made.
        return make, arguments, *rest
    shown = {}
    if reduction.may_drop_attributes(cls):
        cached = object_types.cached_properties(cls)
        shown = {
            name: restore.outline(value)
            for name, value in object_types.attributes_of(obj).items()
            if not (name.startswith("_") or name in cached)
        }
    if not (expected or shown):
        return make, arguments
    return make, arguments, (expected, shown), None, None, restore.check_instance


def shows_all_attributes(obj: object, reduced: tuple[Any, ...]) -> bool:
    """Whether each attribute is in the reduced state as it is, as most `__getstate__` have it."""
    state = reduced[2] if len(reduced) > 2 else None
    parts = [each for each in (state if type(state) is tuple else [state]) if type(each) is dict]
    parts += [each["__dict__"] for each in parts if type(each.get("__dict__")) is dict]
    return all(
        any(part.get(name, part) is value for part in parts)
        for name, value in object_types.attributes_of(obj).items()
    )


def reduce_by_layout(obj: Any, cls: type) -> tuple[Any, ...] | None:
    """As pickle does by default, but neither this nor loading looks anything up on the instance."""
    base: Any = object_types.native_base(cls)
    if _hides_dict(cls):
        return None
    is_own_dict = object_types.instance_dict(obj) is obj
    if _fills_as_its_base(cls) and not is_own_dict:  # Pickle's own way is quicker, and smaller.
        return object.__reduce_ex__(obj, 5)  # type: ignore[return-value]
    attributes = object_types.attributes_of(obj)
    make: Any = (base or object).__new__
    if base in reduction.CONTAINER_TYPES:
        items = list.copy(obj) if base is list else dict(dict.items(obj))
        if base is collections.defaultdict:
            attributes["default_factory"] = vars(base)["default_factory"].__get__(obj)
        state = items, None if is_own_dict else attributes
        return make, (cls,), state, None, None, restore.put_items
    if base in reduction.FOLDING_TYPES:
        content = base.__reduce_ex__(obj, 5)[1]
    elif base in reduction.TIME_TYPES:
        content = base.__reduce__(obj)[1]
    elif base in reduction.VALUE_TYPES:
        content = base.__getnewargs__(obj)
        if base is not tuple and object_types.package_of(cls) != "__main__":
            make, content = restore.interned, (base, *content)
    elif base is None:
        # Given `__newobj__`, pickle asks the instance for its `__class__`.
        make = make if object_types.is_proxy(cls) else _NEW_OBJECT
        content = ()
    else:
        return None
    return make, (cls, *content), attributes or None, None, None, restore.put_attributes


@object_types.cached_by_type
def _fills_as_its_base(cls: type) -> bool:
    """Whether it is a `dict` or a `list` that overrides nothing that pickle calls."""
    if (base := object_types.native_base(cls)) not in (dict, list):
        return False
    return all(_CALLED.isdisjoint(vars(each)) for each in cls.__mro__[:-1] if each is not base)


@object_types.cached_by_type
def _hides_dict(cls: type) -> bool:
    return any(type(vars(each).get("__dict__")) is property for each in cls.__mro__)


def reduce_exception(error: BaseException) -> Any:
    """As pickle does, but with the exceptions that led to it."""
    reduced: Any = error.__reduce_ex__(5)
    make, arguments, *state = reduced
    cls = type(error)
    is_plain = type(cls.__reduce__) is types.MethodDescriptorType and make is cls
    attributes = object_types.attributes_of(error)
    if is_plain and type(cls.__init__) is types.FunctionType:
        # Its `__init__` may have made the message from other arguments than these.
        base: Any = cls
        while not (object_types.is_standard(base) and "__new__" in vars(base)):
            base = base.__base__
        make, arguments = base.__new__, (cls, *error.args)
        attributes |= {"args": error.args, **_native_fields(error)}
    elif not (error.__cause__ or error.__context__) or state not in ([], [vars(error)]):
        return NotImplemented
    chain = ("__cause__", "__context__", "__suppress_context__")
    attributes |= {name: getattr(error, name) for name in chain}
    return make, arguments, attributes, None, None, restore.set_attributes


def _native_fields(error: BaseException) -> dict[str, object]:
    """Such as `errno`. One that is None is left unset, or the message would show it."""
    base = object_types.native_base(type(error))
    if base is None or base.__name__ == "BaseExceptionGroup":  # Its `__new__` sets its fields.
        return {}
    members = (each for each in vars(base).values() if type(each) is types.MemberDescriptorType)
    fields = {each.__name__: each.__get__(error) for each in members}
    return {name: value for name, value in fields.items() if value is not None}
