"""Context managers that a statement enters or leaves without `with`.

Whatever one sets, even in native code, stays in force for the cells below.
"""

from __future__ import annotations

import contextlib
import dis
import types
from collections.abc import Iterator, Mapping
from inspect import getattr_static
from typing import Any

from strata_kernel.common.code import analyse_code
from strata_kernel.rules import libraries
from strata_kernel.tracing.library_state import own_dict
from strata_kernel.tracing.object_types import package_of
from strata_kernel.tracing.statements import reachable_code, resolve

_ENTER, _EXIT = {"__enter__", "__aenter__"}, {"__exit__", "__aexit__"}
_PUSH = {"enter_context", "enter_async_context"}
_START_OR_STOP = {"start", "stop", "stopall"}  # A patch's other names for entering and leaving.
_ANY = frozenset(_ENTER | _EXIT | _PUSH | _START_OR_STOP)
_STACKS = (contextlib.ExitStack, contextlib.AsyncExitStack)
_WITH = {code for name, code in dis.opmap.items() if name.startswith("WITH_EXCEPT")}

Stacked = dict[int, str]  # The package of each context manager on a stack, by its id.


def on_stacks(statement: types.CodeType, namespace: Mapping[str, Any]) -> Stacked:
    """What is on the exit stacks that a statement names."""
    found = {}
    for name in analyse_code(statement).reads:
        if issubclass(type(stack := namespace.get(name)), _STACKS):
            for _, leave in vars(stack).get("_exit_callbacks", ()):
                if type(leave) is types.MethodType:
                    found[id(leave.__self__)] = _package_of(leave.__self__)
    return found


def entered_or_left(
    statement: types.CodeType, namespace: Mapping[str, Any], stacked: Stacked
) -> set[str]:
    """The packages of those of a statement that has run. `stacked` is from before it did."""
    packages = {package for _, package in stacked.items() ^ on_stacks(statement, namespace).items()}
    reached = list(reachable_code(statement, namespace))
    for code in (code for code, _ in reached if not _ANY.isdisjoint(code.co_names)):
        named = [value for each in reached for value in _named_by(*each)]
        if _is_unbalanced(code, callers=[each for each, _ in reached]):
            packages.update(_package_of(each) for each in named if _may_be_manager(each))
            imports = (name for each, _ in reached for name in analyse_code(each).imports)
            packages.update(name.partition(".")[0] for name in imports)
        elif len(_START_OR_STOP.intersection(code.co_names)) == 1:
            packages.update(_package_of(each) for each in named if _is_patch(each))
    return packages - libraries.CONTEXTS_ARE_RESOURCES


def _is_unbalanced(code: types.CodeType, callers: list[types.CodeType]) -> bool:
    names = set(code.co_names)
    if names & _PUSH:  # `with ExitStack() as stack` leaves what it enters, also through a helper.
        makers = (each for each in callers if any(s.__name__ in each.co_names for s in _STACKS))
        return all(_WITH.isdisjoint(each.co_code[::2]) for each in (code, *makers))
    return bool(names & _ENTER) != bool(names & _EXIT)


def _named_by(code: types.CodeType, scope: Mapping[str, Any]) -> Iterator[Any]:
    analysis = analyse_code(code)
    for dotted in analysis.called_now | analysis.dotted:
        first = dotted.partition(".")[0]
        if first in scope:
            found = resolve(dotted, scope)
            yield scope[first] if found is None else found


def _may_be_manager(value: Any) -> bool:
    """Whether it is one, or may make or hold one. A library's data is only an argument."""
    cls = type(value)
    if callable(value) or issubclass(cls, types.ModuleType) or package_of(cls) == "__main__":
        return True
    return any(getattr_static(cls, name, None) for name in _ENTER)


def _is_patch(value: Any) -> bool:
    if type(value) is types.FunctionType:
        return value.__module__ == "unittest.mock"
    return all(getattr_static(type(value), name, None) for name in ("__enter__", "start", "stop"))


def _package_of(value: Any) -> str:
    """For a context manager that is made from a generator, that of the generator's function."""
    cls = type(value)
    if issubclass(cls, types.ModuleType):
        return str(value.__name__).partition(".")[0]
    if issubclass(cls, (type, types.FunctionType, types.BuiltinFunctionType)):
        return str(value.__module__ or "builtins").partition(".")[0]
    generator = (own_dict(value) or {}).get("gen") if package_of(cls) == "contextlib" else None
    if type(generator) is not types.GeneratorType:
        return package_of(cls)
    if generator.gi_frame is None:  # It has been left, and no longer says whose it was.
        return "__main__"
    return str(generator.gi_frame.f_globals.get("__name__")).partition(".")[0]
