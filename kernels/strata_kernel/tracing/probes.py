"""Process state that a cell can change and a later cell can notice.

Each probe reads one piece of it as its difference from the start-up state, and can put such a
difference back. What importing a library changes becomes part of the start-up state.
"""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable, Collection
from dataclasses import dataclass
from itertools import chain
from operator import is_
from typing import Any

from strata_kernel.common.records import NameKind, is_local, is_third_party
from strata_kernel.rules import libraries

Settings = dict[Any, Any]
REMOVED = ("removed",)  # In a difference, the value of a deleted key. Stored, so compare by `same`.


@dataclass(frozen=True)
class CellUsage:
    """What a cell used, from which a probe judges whether the cell could have read its state."""

    packages: Collection[str]
    did_io: bool

    def uses(self, packages: Collection[str]) -> bool:
        """Local code counts too, since it may use any package."""
        return any(each in packages or is_local(each) for each in self.packages)

    def uses_third_party(self) -> bool:
        return any(is_local(each) or is_third_party(each) for each in self.packages)

    def uses_anything(self) -> bool:
        return bool(self.packages) or self.did_io


class CachedReader:
    """A slow reader of nested dicts and lists, called again only when they hold other objects."""

    def __init__(self, read: Callable[[Settings], Settings]) -> None:
        self._read = read
        self._dicts: list[Settings] = []
        self._lists: list[list[Any]] = []
        self._entries: list[object] = []
        self._reading: Settings = {}

    def __call__(self, source: Settings) -> Settings:
        now, then = self._current_entries(source), self._entries
        if len(now) != len(then) or not all(map(is_, now, then)):
            self._entries = []  # In case of an interrupt.
            self._dicts, self._lists = [source], []
            for each in self._dicts:
                self._dicts += [value for value in dict.values(each) if type(value) is dict]
                self._lists += [value for value in dict.values(each) if type(value) is list]
            now = self._current_entries(source)
            self._reading, self._entries = self._read(source), now
        return self._reading.copy()

    def _current_entries(self, source: Settings) -> list[object]:
        sizes = map(len, self._lists)
        return [source, *sizes, *chain(*map(dict.values, self._dicts), *self._lists)]


class StateProbe:
    """One piece of process state: a dict that `read` copies and `write` changes key by key."""

    depends_on_earlier_state = True  # Whether a cell that changes the state also reads it.

    def __init__(
        self,
        name: str,
        module: str,
        read: Callable[[Any], Any],
        write: Callable[..., object],
        observed: Callable[[CellUsage], bool] = CellUsage.uses_anything,
    ) -> None:
        self.name, self.module_name = NameKind.STATE.name_for(name), module
        self._read, self._write, self._observed = read, write, observed
        self.module: Any = None  # Until the library is imported.
        self.applied: str | None = None  # The id of the group whose difference is in force.

    def start(self, module: Any) -> None:
        self.module = module
        self._baseline = self._read(module)
        self.begin_cell()

    def begin_cell(self) -> None:
        self._before = self._read(self.module)

    def read(self) -> Any:
        return self._read(self.module)

    def changed(self) -> bool:
        return not same(self._read(self.module), self._before)

    def observed(self, usage: CellUsage) -> bool:
        return self._observed(usage)

    def difference(self) -> Any:
        return _difference(self._baseline, self._read(self.module))

    def apply(self, difference: Any) -> None:
        merged = self._baseline | (difference or {})
        wanted = {key: value for key, value in merged.items() if not same(value, REMOVED)}
        for key, value in _difference(self._read(self.module), wanted).items():
            self._write(self.module, key, value[:] if type(value) is list else value)

    def begin_untraced(self) -> Callable[[], None]:
        """Returns a function that folds the changes made until then into the start-up state."""
        earlier = self._read(self.module)

        def end() -> None:
            for key, value in _difference(earlier, self._read(self.module)).items():
                for settings in (self._baseline, self._before):
                    if value is REMOVED:
                        settings.pop(key, None)
                    else:
                        settings[key] = value

        return end


class ListProbe(StateProbe):
    """A search list, to whose ends cells and imports add entries."""

    def difference(self) -> Any:
        now = self._read(self.module)
        kept = [index for index, entry in enumerate(now) if entry in self._baseline]
        split = kept[0] if kept else len(now)
        # An entry moved to the front is in `front`, and once only in the list.
        while split < len(now) and now[split] in now[split + 1 :]:
            split += 1
        front, rest = now[:split], now[split:]
        added = [entry for entry in rest if entry not in self._baseline]
        if [e for e in rest if e in self._baseline] != [e for e in self._baseline if e in rest]:
            # The start-up entries were reordered, so record the whole list.
            return {"front": now, "back": [], "removed": list(self._baseline)}
        removed = [entry for entry in self._baseline if entry not in rest]
        return {"front": front, "back": added, "removed": removed}

    def apply(self, difference: Any) -> None:
        parts = difference or {"front": [], "back": [], "removed": []}
        kept = [entry for entry in self._baseline if entry not in parts["removed"]]
        self._write(self.module, [*parts["front"], *kept, *parts["back"]])

    def begin_untraced(self) -> Callable[[], None]:
        earlier = self._read(self.module)

        def end() -> None:
            now = self._read(self.module)
            if now != earlier:
                self._baseline = _with_changes(self._baseline, earlier, now)
                self._before = _with_changes(self._before, earlier, now)

        return end


class GeneratorProbe(StateProbe):
    """A global random generator. Until a cell seeds it, all of its states count as the same."""

    depends_on_earlier_state = False

    def __init__(
        self, name: str, module: str, get: Callable[[Any], Any], setter: str, *seeders: str
    ) -> None:
        super().__init__(name, module, get, lambda *_: None)
        self._setter, self._seeders = setter, seeders
        self._seeded = False  # By this cell or one above.
        self._reseeded = False  # By this cell.
        self._drew_first = False  # This cell drew numbers before it seeded.

    def start(self, module: Any) -> None:
        self._originals = {name: getattr(module, name) for name in (self._setter, *self._seeders)}
        for name, original in self._originals.items():
            wrapper = self._wrap_seeder(original)
            wrapper.__module__, wrapper.__qualname__ = module.__name__, name
            for holder in (module, sys.modules[module.__name__.partition(".")[0]]):
                if vars(holder).get(name) is original:
                    setattr(holder, name, wrapper)
        super().start(module)

    def _wrap_seeder(self, original: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(original)
        def seed(*arguments: Any, **options: Any) -> Any:
            if not self._reseeded:
                self._drew_first = StateProbe.changed(self)
            self._reseeded = self._seeded = True
            return original(*arguments, **options)

        return seed

    def begin_cell(self) -> None:
        super().begin_cell()
        self._reseeded = self._drew_first = False

    def changed(self) -> bool:
        return self._reseeded or (self._seeded and super().changed())

    @property
    def is_seeded(self) -> bool:
        return self._seeded

    def observed(self, usage: CellUsage) -> bool:
        return self._drew_first if self._reseeded else super().changed()

    def difference(self) -> Any:
        state = self._read(self.module)
        return state.numpy().tobytes() if self.module_name == "torch.random" else state

    def apply(self, difference: Any) -> None:
        if difference is None:
            self._originals[self._seeders[0]]()
        elif self.module_name == "torch.random":
            torch = sys.modules["torch"]
            self._originals[self._setter](torch.ByteTensor(list(difference)))
        else:
            self._originals[self._setter](difference)
        self._seeded = difference is not None

    def begin_untraced(self) -> Callable[[], None]:
        state, flags = self._read(self.module), (self._seeded, self._reseeded, self._drew_first)

        def undo() -> None:  # An import's draws and seeds must not affect the cell's.
            if not same(self._read(self.module), state):
                self._originals[self._setter](state)
            self._seeded, self._reseeded, self._drew_first = flags

        return undo


class StyleProbe(StateProbe):
    """Matplotlib's settings, which only a cell that looks one up can notice."""

    def start(self, module: Any) -> None:
        self._lookup = module.RcParams.__getitem__
        self._looked_up = True
        super().start(module)

    def begin_cell(self) -> None:
        super().begin_cell()
        if not self._looked_up:
            return

        def first_lookup(settings: Any, key: str) -> Any:  # It removes itself, for speed.
            if key not in libraries.AUTOMATIC_RC_PARAMS:
                self._looked_up = True
                self.module.RcParams.__getitem__ = self._lookup
            return self._lookup(settings, key)

        self._looked_up = False
        self.module.RcParams.__getitem__ = first_lookup

    def observed(self, usage: CellUsage) -> bool:
        return self._looked_up or usage.uses(libraries.USE_MATPLOTLIB)


class PrintOptionsProbe(StateProbe):
    """NumPy's print options, which only a cell that turns an array into text can notice."""

    def start(self, module: Any) -> None:
        printing: Any = (
            sys.modules.get("numpy._core.arrayprint") or sys.modules["numpy.core.arrayprint"]
        )
        original = printing._array2string

        def _array2string(*arguments: Any, **options: Any) -> Any:
            self._was_used = True
            return original(*arguments, **options)

        printing._array2string = _array2string
        super().start(module)

    def begin_cell(self) -> None:
        super().begin_cell()
        self._was_used = False

    def observed(self, usage: CellUsage) -> bool:
        return self._was_used or usage.uses(libraries.USE_PANDAS)


def _with_changes(entries: list[Any], earlier: list[Any], now: list[Any]) -> list[Any]:
    """`entries`, with the additions and removals that turned `earlier` into `now`."""
    present = [each for each in now if each in entries or each not in earlier]
    return present + [each for each in entries if each not in now and each not in earlier]


def same(one: Any, other: Any) -> bool:
    if one is other:
        return True
    try:
        return type(one) is type(other) and bool(one == other)
    except (ValueError, RuntimeError):  # Arrays, whose comparison is an array.
        if isinstance(one, dict):
            return not _difference(one, other)
        if isinstance(one, list | tuple):
            return len(one) == len(other) and all(map(same, one, other))
        return one.shape == other.shape and bool((one == other).all())


def _difference(before: Settings, after: Settings) -> Settings:
    changed = {k: v for k, v in after.items() if k not in before or not same(before[k], v)}
    return changed | dict.fromkeys(before.keys() - after.keys(), REMOVED)
