"""The values of a sweep's variants, as the cells below it see them.

Stored pickles may name `VariantFunction` and its attributes, so it must stay in this module.
"""

from __future__ import annotations

import sys
import types
from collections.abc import Callable
from typing import Any

from strata_kernel.common.records import Stored


def gather(stored: Stored, value_of: Callable[[str], Any]) -> Any:
    """The value of a variable that stands for one variant's value, or for a dict of them all."""
    if "alias" in stored:
        return value_of(stored["alias"])
    values = {variant: value_of(private) for variant, private in stored["gathered"].items()}
    for variant, value in values.items():
        if isinstance(value, types.FunctionType) and "swept" in stored:
            values[variant] = VariantFunction(value, variant, stored["swept"])
    return values


class VariantFunction:
    """A variant's function. While it runs, each swept global is that variant's value."""

    def __init__(self, function: Callable[..., Any], variant: str, swept: list[str]) -> None:
        self.__wrapped__, self._variant, self._swept = function, variant, swept

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        __tracebackhide__ = True
        namespace = vars(sys.modules["__main__"])
        dicts = {n: namespace[n] for n in self._swept if type(namespace.get(n)) is dict}
        own = {name: each[self._variant] for name, each in dicts.items() if self._variant in each}
        namespace.update({name: _unwrapped(value) for name, value in own.items()})
        try:
            return self.__wrapped__(*args, **kwargs)
        finally:
            namespace.update(dicts)

    def __repr__(self) -> str:
        return f"<function {self.__wrapped__.__name__} of variant {self._variant}>"


def _unwrapped(value: Any) -> Any:
    return value.__wrapped__ if isinstance(value, VariantFunction) else value
