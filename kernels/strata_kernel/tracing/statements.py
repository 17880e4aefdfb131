"""What one top-level statement of a cell asks of libraries, read from its bytecode."""

from __future__ import annotations

import random
import sys
import types
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from inspect import getattr_static
from typing import Any

from strata_kernel.common import effects
from strata_kernel.common.code import Action, analyse_code
from strata_kernel.common.records import CONFIG_ONLY, CONFIG_SEED, is_third_party
from strata_kernel.installed import is_installed
from strata_kernel.rules import calls, libraries, objects
from strata_kernel.tracing import object_types

_ABSENT = object()


@dataclass
class Statement:
    """A statement that has just run, with what it was seen to do."""

    code: types.CodeType
    namespace: Mapping[str, Any]
    is_imported: Callable[[str], bool]  # Whether a variable came from `from library import name`.
    had_visible_effect: bool  # It printed, drew, wrote a file or changed probed process state.
    changed_generator: bool
    changed_context: bool  # It set a context variable.
    result: object  # What it displayed, if it was the cell's last expression.
    reached: list[tuple[types.CodeType, Mapping[str, Any]]] = field(default_factory=list)

    def configured(self) -> set[str]:
        """The subjects of the library configurations that it changed. See `observes_setup`."""
        self.reached = list(reachable_code(self.code, self.namespace))
        found = set()
        for code, scope in self.reached:
            for action in analyse_code(code).actions:
                if subject := self._subject(action, scope, is_own=code is self.code):
                    found.add(subject)
        return found

    def _subject(self, action: Action, scope: Mapping[str, Any], is_own: bool) -> str | None:
        if is_own and action.is_deferred:
            return None
        first, _, rest = action.dotted.partition(".")
        root = scope.get(first, _ABSENT)
        if _is_users_function(resolve(action.dotted, scope)) and action.kind == "call":
            return self._silent_users_function(action, scope) if is_own else None
        owner = _library_name(root, scope is not self.namespace or self.is_imported(first))
        if owner is None:
            return self._silent_callable(action, scope, root) if is_own and not rest else None
        if not rest and callable(root):
            # A generated function's `__name__` may not be the name that the library exports.
            owner = f"{owner.rpartition('.')[0] or owner}.{first}"
        qualified, package = f"{owner}.{rest}".rstrip("."), owner.partition(".")[0]
        if _is_local_module(package) or libraries.PROBED_EFFECT.match(qualified):
            return None  # Both are watched directly.
        if action.kind == "assignment":
            # Assigning into a call's result makes sense only if the library keeps that object.
            if action.is_on_new_object and libraries.NOT_CONFIGURATION.match(qualified):
                return None
            return _scoped(package, is_contained=is_third_party(package) and not action.is_patch)
        last = qualified.rpartition(".")[2]
        if package in libraries.SEED_ONLY_PROBED_GENERATORS and "seed" in last:
            return None
        if is_third_party(package) and (action.seeds or self._gives_generator(action, scope)):
            return None if is_own and self.changed_generator else CONFIG_SEED + package
        if last in calls.CONFIGURE_IPYTHON:
            return "IPython"
        if (
            not calls.RUN_QUERY.isdisjoint(qualified.split(".")[-2:])
            and last not in calls.STORE_RESULT
        ):
            query = action.texts or [scope.get(name) for name in action.names[:1]]
            is_config = not all(map(effects.is_read_only_query, query[:1] or [None]))
        else:
            is_named_so = not action.is_on_new_object and effects.looks_like_configuration(
                qualified
            )
            is_harmless = libraries.NOT_CONFIGURATION.match(qualified)
            is_config = (
                is_named_so
                or (not is_harmless and (self.changed_context or self._is_silent(action, scope)))
                or (last in calls.STORE_RESULT and action.is_on_new_object and not is_harmless)
            )
        return (
            _scoped(package, package in libraries.CONFIGURE_ONLY_THEMSELVES) if is_config else None
        )

    def _gives_generator(self, action: Action, scope: Mapping[str, Any]) -> bool:
        """Whether a call with no visible effect was given a new generator, for later draws."""
        called = (resolve(each, self.namespace) for each in analyse_code(self.code).called_now)
        classes = (each for each in called if issubclass(type(each), type))
        makes_one = any(issubclass(each, random.Random) for each in classes)
        return makes_one and self._is_silent(action, scope)

    def _is_silent(self, action: Action, scope: Mapping[str, Any]) -> bool:
        """Whether a call's result went unused, and nothing that it could have been for was seen."""
        if action.kind != "call" or self.had_visible_effect or action.uses_locals:
            return False
        # Settings often return a handle, a class or a context manager, which is then displayed.
        cls: Any = type(self.result)
        is_handle = cls in (int, bool) or issubclass(cls, type) or hasattr(cls, "__exit__")
        is_handle = is_handle or cls.__repr__ is object.__repr__
        if self.result is not None and not is_handle:
            return False
        return not self._has_data(action.names, scope) or action.dotted.count(".") > 1

    def _has_data(self, names: Any, scope: Mapping[str, Any]) -> bool:
        """Whether one of these variables is something that a call could be meant to change."""
        values = (scope[name] for name in names if name in scope and not self.is_imported(name))
        return any(
            not object_types.is_immutable(type(value)) and type(value) is not types.FunctionType
            for value in values
        )

    def _silent_users_function(self, action: Action, scope: Mapping[str, Any]) -> str | None:
        """It may reach a library through a local variable, which cannot be followed."""
        imports = set().union(*(analyse_code(code).imports for code, _ in self.reached[1:]))
        packages = sorted(filter(is_third_party, (name.partition(".")[0] for name in imports)))
        return packages[0] if packages and self._is_silent(action, scope) else None

    def _silent_callable(
        self, action: Action, scope: Mapping[str, Any], root: object
    ) -> str | None:
        """A library's wrapper around a notebook function, such as a compiled one."""
        package = object_types.package_of(type(root))
        if not is_third_party(package) or package == "__main__" or _is_local_module(package):
            return None
        if not self._is_silent(action, scope):
            return None
        return CONFIG_SEED + package if action.seeds else _scoped(package, is_contained=True)


def reachable_code(
    statement: types.CodeType, namespace: Mapping[str, Any]
) -> Iterator[tuple[types.CodeType, Mapping[str, Any]]]:
    """A statement's code and that of the user's functions which it calls by name, with globals."""
    stack, seen = [(statement, namespace)], {statement}
    while stack:
        yield (found := stack.pop())
        code, scope = found
        analysis = analyse_code(code)
        for dotted in analysis.called_now if code is statement else analysis.dotted:
            function = resolve(dotted, scope)
            if _is_users_function(function) and function.__code__ not in seen:
                seen.add(function.__code__)
                stack.append((function.__code__, function.__globals__))


def may_configure(code: types.CodeType, namespace: Mapping[str, Any]) -> bool:
    """Whether a statement that is about to run is worth watching."""
    analysis = analyse_code(code)
    return (
        bool(analysis.imports)  # Then the namespace does not show yet what its names will be.
        or any(action.dotted.partition(".")[0] in namespace for action in analysis.actions)
        or any(_is_users_function(resolve(each, namespace)) for each in analysis.called_now)
    )


def packages_of_receivers(code: types.CodeType, namespace: Mapping[str, Any]) -> set[str]:
    """The packages of the variables whose methods a statement may call."""
    names = (each.partition(".")[0] for each in analyse_code(code).called_now if "." in each)
    classes = {type(namespace[name]) for name in names if name in namespace}
    return {object_types.package_of(base) for cls in classes for base in cls.__mro__} - {"__main__"}


def _scoped(package: str, is_contained: bool) -> str:
    """A call may patch other packages, as `tqdm.pandas()` does, unless it is known not to."""
    return CONFIG_ONLY + package if is_contained else package


def resolve(dotted: str, scope: Mapping[str, Any]) -> Any:
    """What a dotted name stands for, as far as it goes through modules and classes."""
    first, *rest = dotted.split(".")
    found = scope.get(first)
    for name in rest:
        if not issubclass(type(found), (type, types.ModuleType)):
            return None
        found = getattr_static(found, name, None)
    return found.__func__ if type(found) in (staticmethod, classmethod) else found  # type: ignore[union-attr]


def _is_users_function(value: Any) -> bool:
    if type(value) is not types.FunctionType:
        return False
    module = value.__globals__.get("__name__", "")
    return module == "__main__" or _is_local_module(module)


def _is_local_module(name: str) -> bool:
    path = getattr_static(sys.modules.get(name), "__file__", None)
    return isinstance(path, str) and name != "__main__" and not is_installed(path)


def _library_name(obj: Any, is_imported: bool) -> str | None:
    """Where a library keeps this object, or None if it is one of the notebook's values."""
    cls = type(obj)
    if issubclass(cls, types.ModuleType):
        return None if obj.__name__ == "__main__" else obj.__name__
    for type_name, library_name in objects.LIBRARY_HANDLES.items():
        if type_name in object_types.ancestry(cls):
            return library_name
    if found := object_types.singletons(cls).get(id(obj)):
        return f"{found[0]}.{found[1]}"
    if issubclass(cls, (type, types.FunctionType, types.BuiltinFunctionType)):
        module = getattr(obj, "__module__", None)
        if module is not None and module not in libraries.HAVE_NO_SETTINGS:
            return f"{module}.{obj.__name__}"
    elif cls is types.MethodType and obj.__name__ == "get_ipython":
        return "IPython.shell"
    elif is_imported and is_third_party(package := object_types.package_of(cls)):
        return None if package == "__main__" else f"{cls.__module__}.{cls.__name__}"
    return None
