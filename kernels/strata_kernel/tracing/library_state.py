"""Finding changes to what is reachable from a library's modules."""

from __future__ import annotations

import gc
import sys
import types
from collections.abc import Iterable, Mapping
from functools import cached_property
from itertools import chain
from operator import is_
from typing import Any

from strata_kernel.rules import libraries
from strata_kernel.tracing import statements
from strata_kernel.tracing.object_types import ATOMS

_DEPTH = 3
_LARGEST_CONTAINER = 2000
_MOST_ENTRIES = 300_000
_LARGEST_ARGUMENT = 50
_PLAIN = (bool, int, float, str)


class Arguments:
    """The plain values and the words in a cell's statements, and in the variables that they read.

    They tell a setting that the cell made from what a library notes down for itself.
    """

    def __init__(self, codes: list[types.CodeType], namespace: Mapping[str, Any]) -> None:
        self._codes, self._namespace = codes, namespace

    @cached_property
    def _found(self) -> tuple[set[tuple[type, object]], set[str]]:
        values: list[Any] = []
        words: set[str] = set()
        for statement in self._codes:
            for code, scope in statements.reachable_code(statement, self._namespace):
                words.update(code.co_names)
                values += (*code.co_consts, *map(scope.get, code.co_names))
        for each in values[:]:
            if type(each) in (tuple, list, dict) and len(each) <= _LARGEST_ARGUMENT:
                values += chain(each, each.values()) if type(each) is dict else each
        words.update(each for each in values if type(each) is str and each.isidentifier())
        plain = {(type(each), each) for each in values if type(each) in _PLAIN}
        return plain, {part for word in words for part in (word.lower(), *word.lower().split("_"))}

    def gave(self, key: object, value: object, old: object = None) -> bool:
        """Whether the cell passed this value. A flag or a count could match by chance, as could
        any value that had none before it, so the cell must name the key of those too."""
        if type(value) not in _PLAIN or (type(value), value) not in self._found[0]:
            return False
        rise = value - old if type(old) is int and type(value) is int else 0
        is_count = rise == 1 or (rise > 0 and libraries.COUNTER_NAME.search(str(key)))
        if old is None or is_count or type(value) is bool:
            return type(key) is str and key.strip("_").lower() in self._found[1]
        return True


class LibraryState:
    """The dicts and lists that a package's public names lead to, and what they last held.

    A library fills caches and loads parts of itself as it is used. So only two kinds of change
    count as configuration: replacing a value, and adding something of the user's own. Of its
    private state only two things count: a value that the cell passed, and *registries*, which are
    dicts that keep the user's code under a string.
    """

    def __init__(self, package: str) -> None:
        self._package = package
        self._modules_seen = -1
        self._dicts: list[dict[Any, Any]] = []
        self._lists: list[list[Any]] = []
        self._private: set[int] = set()  # The ids of the dicts that have private names.

    def remember(self) -> None:
        if self._modules_seen != len(sys.modules):
            self._modules_seen = len(sys.modules)
            self._find_containers()
        elif self._is_unchanged():
            return
        self._copies = [*map(dict.copy, self._dicts), *map(list.copy, self._lists)]
        self._entries = list(self._current_entries())

    def forget(self) -> None:
        """Configuring a library may have given it new containers."""
        self._modules_seen = -1

    def release(self) -> None:
        """Stop keeping alive what the containers held, until the next `remember`."""
        self._copies, self._entries = [], []

    def changes(self, arguments: Arguments) -> list[tuple[object, object]]:
        """Each changed key and its new value, since `remember`."""
        if self._is_unchanged():
            return []
        found: list[tuple[object, object]] = []
        now: Any
        before: Any
        for now, before in zip((*self._dicts, *self._lists), self._copies, strict=True):
            if isinstance(before, list):
                added = (each for each in now if not any(each is old for old in before))
                found += (("", each) for each in added if _is_users(each))
                continue
            for key, value in dict.copy(now).items():
                old = before.get(key)
                if value is old:
                    continue
                is_public = id(now) not in self._private and _is_public(key)
                is_entry = type(key) is str and (is_public or id(now) in self._private)
                if (
                    (is_public and _is_setting(old, value))
                    or (is_entry and _has_users_code(value))
                    or (key in before and _was_passed(key, old, value, arguments))
                ):
                    found.append((key, value))
        return found

    def _current_entries(self) -> Iterable[object]:
        return chain(chain.from_iterable(map(dict.values, self._dicts)), *self._lists)

    def _is_unchanged(self) -> bool:
        now = list(self._current_entries())
        return len(now) == len(self._entries) and all(map(is_, now, self._entries))

    def _find_containers(self) -> None:
        prefix = self._package + "."
        names = [name for name in list(sys.modules) if (name + ".").startswith(prefix)]
        level = [own_dict(sys.modules[name]) for name in names]
        self._dicts, self._lists = [], []
        seen, entries, private = set[int](), 0, dict[int, Any]()
        for _ in range(_DEPTH):
            below = []
            for container in level:
                if container is None or id(container) in seen or entries > _MOST_ENTRIES:
                    continue
                seen.add(id(container))
                entries += len(container)
                if isinstance(container, list):
                    self._lists.append(container)
                    continue
                self._dicts.append(container)
                pairs = dict.copy(container).items()
                below += [self._inside(value) for key, value in pairs if _is_public(key)]
                hidden = (self._inside(value) for key, value in pairs if _is_private(key))
                private |= {id(each): each for each in hidden if type(each) is dict}
            level = below
        self._private = private.keys() - seen
        self._dicts += (private[each] for each in self._private)

    def _inside(self, value: Any) -> Any:
        cls = type(value)
        if cls in ATOMS or cls in (types.FunctionType, types.ModuleType):
            return None
        if issubclass(cls, (dict, list)):
            base: Any = dict if issubclass(cls, dict) else list
            return value if base.__len__(value) <= _LARGEST_CONTAINER else None
        owner = value if issubclass(cls, type) else cls
        module = type.__getattribute__(owner, "__module__")
        is_own = type(module) is str and module.partition(".")[0] == self._package
        return own_dict(value) if is_own else None


def own_dict(owner: Any) -> dict[str, Any] | None:
    """An object's own dict, found without running any of its code."""
    try:
        if issubclass(type(owner), type):
            return gc.get_referents(type.__getattribute__(owner, "__dict__"))[0]
        found = object.__getattribute__(owner, "__dict__")
    except Exception:  # It has none, or has made `__dict__` a property.
        return None
    return found if type(found) is dict else None


def _is_public(key: object) -> bool:
    if type(key) is not str:
        return True
    return not key.startswith("_") and not libraries.CACHE_NAME.search(key)


def _is_private(key: object) -> bool:
    if type(key) is not str or not key.startswith("_") or key.endswith("__"):
        return False
    return not libraries.CACHE_NAME.search(key)


def _was_passed(key: object, old: object, new: object, arguments: Arguments) -> bool:
    if type(key) is not str or type(old) not in ATOMS or libraries.CACHE_NAME.search(key):
        return False
    return arguments.gave(key, new, old) and (type(old) is not type(new) or old != new)


def _has_users_code(value: Any) -> bool:
    """Whether this is a function or a class of the notebook's, or a plain collection with one."""
    parts = value if type(value) in (list, tuple, set) else [value]
    parts = list(value.values()) if type(value) is dict else parts
    return any(issubclass(type(p), (type, types.FunctionType)) and _is_users(p) for p in parts)


def _is_users(value: object) -> bool:
    """Whether this is a function, a class or an instance that the notebook defines."""
    owner = value if issubclass(type(value), (type, types.FunctionType)) else type(value)
    return owner.__module__ == "__main__"


def _is_setting(old: object, new: object) -> bool:
    if _is_users(new):
        return True
    return old is not None and type(new) in ATOMS and (type(old) is not type(new) or old != new)
