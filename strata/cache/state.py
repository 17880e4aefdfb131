"""What every name stands for at one point of a top-to-bottom run, as far as that is known."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Mapping
from itertools import repeat
from typing import Any

from msgspec import Struct

from strata.analysis.results import Names, StaticAnalysis
from strata.cache.trace import Trace
from strata_kernel.common.records import FILE, RESULT, SETUP, STATE, Group, digest, observes_setup

ANY_NAME = "*"  # Doubted by a star import; looked at by whatever scans all names.
SETTINGS = "@settings"  # Doubted by a cell that visibly sets process state.
NO_FILE = ""


class Binding(Struct, frozen=True, gc=False):
    hash: str
    group: Group
    cell: str

    def has(self, trait: str) -> bool:
        return trait in self.group.get("traits", ())


class Doubt(Struct, frozen=True, gc=False):
    """Cells without a valid trace may have changed a name. The rest is what it may now hold."""

    cells: tuple[str, ...]
    definer: str | None = None  # The last of them that visibly does, not merely could.
    rebound: bool = False  # The value that it had is certainly gone.
    mutable: bool = True
    code: bool = False
    dynamic: bool = False
    effects: Names = frozenset()
    traits: Names = frozenset()
    needs: Names = frozenset()
    assigns: Names = frozenset()
    aliases: Names = frozenset()
    packages: Names = frozenset()
    paths: Names = frozenset()


class Changes(Struct):
    """What one cell does to the state. None removes an entry."""

    values: dict[str, Binding | None] = {}
    doubts: dict[str, Doubt | None] = {}

    @classmethod
    def of(cls, trace: Trace, cell: str) -> Changes:
        values: dict[str, Binding | None] = {
            name: Binding(each, group, cell)
            for group in trace.groups
            for name, each in group["hashes"].items()
        }
        for name in trace.deleted:
            values[name] = None
        for path, fingerprint in trace.files_written.items():
            if path not in trace.logs:
                values[FILE + path] = Binding(fingerprint or NO_FILE, {}, cell)
        return cls(values, dict.fromkeys(values))

    def differences(self, other: Changes) -> set[str]:
        names: set[str] = set()
        pairs: Any = ((self.values, other.values), (self.doubts, other.doubts))
        for mine, theirs in pairs:
            if mine != theirs:
                names.update(n for n in {*mine, *theirs} if mine.get(n, ...) != theirs.get(n, ...))
        return names


class State:
    """Moves up and down the notebook. It notes what is looked at, to know what a change affects."""

    def __init__(self) -> None:
        self._values: dict[str, Binding] = {}
        self._doubts: dict[str, Doubt] = {}
        self._process: dict[str, Binding] = {}  # The few that any cell may read.
        self.looked: set[str] = set()
        self.has_files = False  # Whether any cell has been seen to write one.
        self.has_unstored = False  # Or to make something that only a replay brings back.

    def copy(self) -> State:
        state = State()
        state.apply(Changes({**self._values}, {**self._doubts}))
        return state

    def apply(self, changes: Changes) -> Changes:
        """Returns the changes that undo these."""
        undo = Changes(_swap(self._values, changes.values), _swap(self._doubts, changes.doubts))
        for name, value in changes.values.items():
            if name.startswith((STATE, SETUP)):
                _swap(self._process, {name: value})
            if name.startswith(FILE):
                self.has_files = True
            elif value and "stored" not in value.group and not name.startswith(RESULT):
                self.has_unstored = True
        return undo

    def value(self, name: str) -> Binding | None:
        self.looked.add(name)
        return self._values.get(name)

    def doubt(self, name: str) -> Doubt | None:
        self.looked.add(name)
        return self._doubts.get(name)

    def wildcard(self) -> Doubt | None:
        """The cells that may have bound any name at all."""
        return self._doubts.get(ANY_NAME)

    def process(self, prefix: str) -> dict[str, Binding]:
        """The process state, or the setups, that cells have changed."""
        self.looked.add(SETTINGS)
        return {name: each for name, each in self._process.items() if name.startswith(prefix)}

    def variables(self, doubted: bool = False) -> list[str]:
        self.looked.add(ANY_NAME)
        names = {**self._values, **self._doubts} if doubted else self._values
        return [name for name in names if name[0] not in "@*"]

    def members(self, binding: Binding) -> list[str]:
        """The names of a group that still stand for its values."""
        names = binding.group["hashes"]
        return [n for n in names if (now := self.value(n)) and now.group is binding.group]

    def group_hash(self, binding: Binding) -> str:
        """What a cell that changes a value, or reads two that share, depends on."""
        return digest(binding.group["id"], self.members(binding))

    def setup_hash(self, packages: Collection[str]) -> str | None:
        return setup_hash(self.process(SETUP), packages)

    def reach(self, analysis: StaticAnalysis, also: Iterable[str] = ()) -> tuple[set[str], bool]:
        """All names that a cell may read, through notebook code too; and whether that is any."""
        found: set[str] = set()
        anything = analysis.reads_anything
        # A library that was handed a notebook function may call it from any cell.
        handed = [n for each in self._process.values() for n in each.group.get("needs", ())]
        self.looked.add(SETTINGS)
        for root, bound in (*zip((*also, *handed), repeat(0)), *analysis.reads.items()):
            pending = [root]
            while pending:
                name = pending.pop()
                if name in found:
                    continue
                found.add(name)
                needs, dynamic = self._needs(name)
                anything |= dynamic
                if needs:
                    pending += (each for each in needs if each not in analysis.sure[:bound])
        found.update(self._log_buffers(found, analysis))
        if anything:
            pending = self.variables(doubted=True)
            while pending:
                if (name := pending.pop()) not in found:
                    found.add(name)
                pending += (each for each in self._needs(name)[0] if each not in found)
        return found, anything

    def _log_buffers(self, names: Iterable[str], analysis: StaticAnalysis) -> list[str]:
        """The variables that a cell writes to by logging."""
        setup = self._process.get(f"{SETUP}logging")
        if not (setup and (buffers := setup.group.get("logs_to"))):
            return []
        groups = (value.group for name in names if (value := self._values.get(name)))
        logs = any("logging" in group.get("packages", ()) for group in groups)
        return buffers if logs or "logging" in analysis.imports else []

    def _needs(self, name: str) -> tuple[Iterable[str], bool]:
        value, doubt = self.value(name), self._doubts.get(name)
        if doubt is None:
            return (value.group.get("needs", ()), value.has("dynamic")) if value else ((), False)
        if value is None or doubt.rebound:
            return doubt.needs, doubt.dynamic
        return doubt.needs.union(value.group.get("needs", ())), doubt.dynamic or value.has(
            "dynamic"
        )


def observed_setups(setups: Mapping[str, Binding], packages: Collection[str]) -> list[Binding]:
    return [each for name, each in setups.items() if observes_setup(name[len(SETUP) :], packages)]


def setup_hash(setups: Mapping[str, Binding], packages: Collection[str]) -> str | None:
    seen = observed_setups(setups, packages)
    return digest(sorted(each.hash for each in seen)) if seen else None


def _swap(table: dict[str, Any], changes: Mapping[str, Any]) -> dict[str, Any]:
    replaced = {}
    for name, each in changes.items():
        replaced[name] = table.pop(name, None)
        if each is not None:
            table[name] = each
    return replaced
