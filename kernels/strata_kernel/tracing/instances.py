"""Reducing the instances for which pickle's own way would lose or change something."""

from __future__ import annotations

import copyreg
import types
from typing import Any

from strata_kernel.tracing import object_types, reduction, restore

_NEW_OBJECT = copyreg.__newobj__  # type: ignore[attr-defined]


def needs_a_look(cls: type) -> bool:
    """Whether its instances cannot simply be left to pickle."""
    return bool(
        reduction.reduces_itself(cls)
        or must_go_by_layout(cls)
        or object_types.cached_properties(cls)
        or (reduction.has_own_new(cls) and cls.__reduce__ is object.__reduce__)
    )


def must_go_by_layout(cls: type) -> bool:
    """Whether pickle's own way would run code that changes the copy, or wakes a lazy object."""
    reduces_itself = reduction.reduces_itself(cls)
    if object_types.is_proxy(cls) and (reduces_itself or object_types.native_base(cls)):
        return True
    if reduction.may_convert_content(cls):
        return True
    return object_types.intercepts_attributes(cls) and not reduces_itself


def with_checked_new(cls: type, reduced: tuple[Any, ...]) -> tuple[Any, ...]:
    """A class's own `__new__` may pick another class, or simplify its arguments."""
    if reduced[0] is _NEW_OBJECT and reduction.has_own_new(cls):
        return restore.new_instance, *reduced[1:]
    return reduced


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
    hides_dict = any(type(vars(each).get("__dict__")) is property for each in cls.__mro__)
    is_value = base in reduction.VALUE_TYPES
    if not (is_value or base in (None, dict, list)) or hides_dict:
        return None
    state: Any = object_types.attributes_of(obj) or None
    if is_value:
        content = base.__getnewargs__(obj)
        return base.__new__, (cls, *content), state, None, None, restore.put_attributes
    # Given `__newobj__`, pickle asks the instance for its `__class__`.
    make = (base or object).__new__ if object_types.is_proxy(cls) else _NEW_OBJECT
    if base is None:
        return make, (cls,), state, None, None, restore.put_attributes
    items = list.copy(obj) if base is list else dict(dict.items(obj))
    attributes = None if object_types.instance_dict(obj) is obj else state or {}
    return make, (cls,), (items, attributes), None, None, restore.put_items


def reduce_exception(error: BaseException) -> Any:
    """As pickle does, but with the exceptions that led to it."""
    reduced: Any = error.__reduce_ex__(5)
    make, arguments, *state = reduced
    cls = type(error)
    is_plain = cls.__reduce__ is BaseException.__reduce__ and make is cls
    has_own_init = type(cls.__init__) is types.FunctionType
    if is_plain and has_own_init and object_types.native_base(cls) is BaseException:
        # Its `__init__` may have made the message from other arguments than these.
        make, arguments = BaseException.__new__, (cls, *arguments)
    elif not (error.__cause__ or error.__context__) or state not in ([], [vars(error)]):
        return NotImplemented
    chain = ("__cause__", "__context__", "__suppress_context__")
    attributes = object_types.attributes_of(error) | {name: getattr(error, name) for name in chain}
    return make, arguments, attributes, None, None, restore.set_attributes
