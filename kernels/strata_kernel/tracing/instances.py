"""Reducing the instances for which pickle's own way would lose or change something."""

from __future__ import annotations

import copyreg
from typing import Any

from strata_kernel.tracing import object_types, restore


def needs_a_look(cls: type) -> bool:
    """Whether its instances cannot simply be left to pickle."""
    return bool(
        object_types.reduces_itself(cls)
        or must_go_by_layout(cls)
        or object_types.cached_properties(cls)
    )


def must_go_by_layout(cls: type) -> bool:
    """Whether pickle's own way would run a `__getattr__`, or make a lazy object before its time."""
    reduces_itself = object_types.reduces_itself(cls)
    if object_types.is_proxy(cls) and (reduces_itself or object_types.native_base(cls)):
        return True
    return object_types.intercepts_attributes(cls) and not reduces_itself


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
    base = object_types.native_base(cls)
    hides_dict = any(type(vars(each).get("__dict__")) is property for each in cls.__mro__)
    if base not in (None, dict, list) or hides_dict or object_types.instance_dict(obj) is obj:
        return None
    items = list.__iter__(obj) if base is list else None
    pairs = iter(dict.items(obj)) if base is dict else None
    state: Any = object_types.attributes_of(obj) or None
    # Given `__newobj__`, pickle asks the instance for its `__class__`.
    make = (base or object).__new__ if object_types.is_proxy(cls) else copyreg.__newobj__  # type: ignore[attr-defined]
    return make, (cls,), state, items, pairs, restore.put_attributes


def reduce_exception(error: BaseException) -> Any:
    """As pickle does, but with the exceptions that led to it."""
    reduced: Any = error.__reduce_ex__(5)
    make, arguments, *state = reduced
    if not (error.__cause__ or error.__context__) or state not in ([], [vars(error)]):
        return NotImplemented
    chain = ("__cause__", "__context__", "__suppress_context__")
    attributes = vars(error) | {name: getattr(error, name) for name in chain}
    return make, arguments, attributes, None, None, restore.set_attributes
