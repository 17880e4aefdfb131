"""What a cell without a valid trace may read and change, by its source and its last trace."""

from __future__ import annotations

import builtins
import os
import sys
from collections.abc import Collection, Iterable, Iterator, Mapping
from itertools import repeat

from msgspec.structs import replace

from strata.analysis.results import StaticAnalysis
from strata.cache import spellings
from strata.cache.state import ANY_NAME, SETTINGS, Changes, Doubt, State
from strata.cache.trace import Trace
from strata_kernel.common import disk, effects, strings
from strata_kernel.common.records import (
    AFFECT_EVERY_CELL,
    CLASS,
    FILE,
    GENERATORS,
    LOCAL,
    RESULT,
    SETUP,
    STATE,
)

# Their functions leave their arguments alone, but for the few that `effects` lists.
_WELL_BEHAVED = frozenset(sys.stdlib_module_names) | {
    *("numpy", "pandas", "polars", "pyarrow", "scipy", "sklearn", "statsmodels", "duckdb"),
    *("matplotlib", "seaborn", "plotly", "altair", "IPython", "tqdm"),
}
_SETUPS_OF_EVERY_CELL = [SETUP + package for package in sorted(AFFECT_EVERY_CELL)]
_BROWSE = frozenset({"os", "pathlib", "glob", "shutil"})


class Guess:
    """One cell at one state.

    `last` is its last successful trace, and `same` says whether that had this very source.
    """

    def __init__(
        self, cell: str, analysis: StaticAnalysis, state: State, last: Trace | None, same: bool
    ):
        self._cell, self._facts, self._state, self._last = cell, analysis, state, last
        self._same = same and last is not None
        self.names, self.anything = state.reach(analysis, last.unseen if last and same else ())
        self._packages = {name.partition(".")[0] for name in analysis.imports}
        self._paths = set(filter(strings.looks_like_a_file, analysis.paths))
        self._traits = set[str](analysis.traits)
        self._assigns: set[str] = set()
        self._effects: set[str] = set()  # Of the code that it may call.
        for name in self.names:
            self._absorb(name)

    def _absorb(self, name: str) -> None:
        value, doubt = self._state.value(name), self._state.doubt(name)
        if value and not (doubt and doubt.rebound):
            self._packages.update(value.group.get("packages", ()))
            self._paths.update(value.group.get("paths", ()))
            self._traits.update(value.group.get("traits", ()))
            self._assigns.update(value.group.get("assigns", ()))
            self._effects.update(value.group.get("effects", ()))
        if doubt:
            self._packages |= doubt.packages
            self._paths |= doubt.paths
            self._assigns |= doubt.assigns
            self._effects |= doubt.effects
            self._traits |= doubt.traits
            self._traits.update(("code", "mutator", "random") if doubt.code else ())

    @property
    def packages(self) -> set[str]:
        return self._packages.union(self._last.packages if self._last else ())

    @property
    def files(self) -> set[str]:
        """The paths that it may read."""
        paths = set(map(os.path.normpath, self._paths))
        if unknown := self._packages.difference(_WELL_BEHAVED):
            paths.update(f"{name}.py" for name in unknown if name.isidentifier())
        return paths.union(map(disk.path_of, self._last.files_read) if self._last else ())

    def reads(self) -> Iterator[str]:
        """Every name whose value it may depend on."""
        yield from self.names
        for path in self.files:
            yield FILE + path
            yield from spellings.read(path)
        if self._may_write(self._facts.calls) or (self._facts.calls and self._packages & _BROWSE):
            yield spellings.ANY_FOLDER
        if self._packages or self._paths or self._facts.effects:
            yield SETTINGS
        yield from setups_seen_by(self._packages)
        if self._draws:
            yield from GENERATORS
        if self._last:
            yield from (name for name in self._last.reads if name.startswith(STATE))

    @property
    def _draws(self) -> bool:
        analysis = self._facts
        return bool(self._packages) and (
            analysis.draws or (analysis.calls and "random" in self._traits)
        )

    def changes(self, failure: Trace | None) -> Changes:
        """With a `failure` at these very inputs, what it merely could have done is known."""
        changes = Changes.of(self._last, self._cell) if self._last else Changes()
        visible, possible = self._mutated()
        visible.update(failure.mutated if failure else ())
        if self._last:
            visible.update(changes.values, (FILE + path for path in self._last.logs))
        visible.update(self._outside(visible, known=failure is not None))
        doubts: dict[str, Doubt | None] = {}
        for name in () if failure else possible.union(self._loosely_written()) - visible:
            doubts[name] = self._doubt(name, visible=False)
        for name in visible.union(self._assigns if self._facts.calls else ()) - self._facts.binds:
            doubts[name] = self._doubt(name, visible=True)
        for name in self._facts.binds:
            doubts[name] = self._binding(name)
        if self._binds_anything and not failure:
            doubts[ANY_NAME] = self._doubt(ANY_NAME, visible=True)
        return Changes(changes.values, doubts)

    @property
    def _binds_anything(self) -> bool:
        analysis = self._facts
        # The same star import binds the same names, unless it is of a module that can be edited.
        settled = self._same and not analysis.reads_anything and not self._uses_local_code
        return (analysis.binds_anything and not settled) or (
            self.anything and "dynamic" in self._traits
        )

    @property
    def _uses_local_code(self) -> bool:
        return any(map(str.startswith, self.packages, repeat(LOCAL)))

    def _doubt(self, name: str, visible: bool) -> Doubt:
        earlier = self._state.doubt(name) or Doubt(())
        # Having read the name, this cell stands for the earlier ones too.
        cells = (self._cell,) if name in self.names else (*earlier.cells, self._cell)
        return replace(earlier, cells=cells, definer=self._cell if visible else earlier.definer)

    def _binding(self, name: str) -> Doubt:
        analysis, state = self._facts, self._state
        reached = _closure({name}, analysis.holds)
        held = reached & self.names
        aliases = set(held)
        # An old value's aliases can be found no other way, and the cell may fail before it binds.
        for each in {name, *(held & analysis.binds)}:
            aliases |= self._aliases(each)
        definitions = [analysis.definitions[n] for n in reached if n in analysis.definitions]
        holds_code = {each for each in held if self._is_code(each)}
        imported = analysis.imported.get(name, "").replace(":", ".").partition(".")[0]
        new = Doubt(
            (self._cell,),
            self._cell,
            rebound=name in analysis.sure,
            mutable=not imported and name not in analysis.definitions,
            code=bool(definitions or holds_code),
            needs=frozenset(holds_code),
            aliases=frozenset(aliases),
            packages=frozenset([imported] if imported else self._packages if held else ()),
            paths=frozenset(
                self._paths if name not in analysis.definitions and not imported else ()
            ),
        )
        for code in definitions:
            new = replace(
                new,
                dynamic=new.dynamic or code.dynamic,
                effects=new.effects | code.effects,
                traits=new.traits | code.traits,
                needs=new.needs | code.reads,
                assigns=new.assigns | code.assigns,
            )
        old = state.doubt(name)
        if new.rebound or old is None:
            return new
        return replace(
            new,
            cells=self._doubt(name, visible=True).cells,
            mutable=True,
            code=new.code or old.code,
            effects=new.effects | old.effects,
            traits=new.traits | old.traits,
            needs=new.needs | old.needs,
            aliases=new.aliases | old.aliases,
            packages=new.packages | old.packages,
        )

    def _is_code(self, name: str) -> bool:
        value, doubt = self._state.value(name), self._state.doubt(name)
        return bool((doubt and doubt.code) or (value and value.has("code")))

    def _mutated(self) -> tuple[set[str], set[str]]:
        """The names that it visibly changes in place, and those that it could."""
        analysis, state = self._facts, self._state
        values = {name: value for name in self.names if (value := state.value(name))}
        visible = {name for name, value in values.items() if value.has("hidden")}
        visible |= self._spread(analysis.mutates, inert_too=True)
        for name in analysis.mutates & values.keys():  # A class is reached through its variable.
            if not values[name].has("mutable"):
                visible.update(
                    n for n in values[name].group.get("needs", ()) if n.startswith(CLASS)
                )
        code_may_differ = "mutator" in self._traits or self._uses_local_code
        if self._same and not analysis.branches and not code_may_differ:
            return visible, set()  # It will do to its inputs what it did last time.
        possible = {name for name, value in values.items() if value.has("touchy")}
        for name in analysis.mutates & values.keys():  # The attribute may be its class's.
            possible.update(n for n in values[name].group.get("needs", ()) if n.startswith(CLASS))
        if self.anything or (analysis.calls and "code" in self._traits):
            possible |= self.names
        for callee, given in analysis.passes.items():
            if not self._leaves_arguments_alone(callee):
                possible |= given
        return visible, self._spread(possible, inert_too=False)

    def _leaves_arguments_alone(self, callee: str) -> bool:
        """A callee that ends in a dot has a method called on it that is known only to look."""
        name = callee.removesuffix(".")
        packages = self._library_of(name)
        if packages is not None:
            return _WELL_BEHAVED.issuperset(packages)
        is_bound = self._state.value(name) or self._state.doubt(name) or name in self._facts.binds
        return callee.endswith(".") or (not is_bound and name != "exec" and hasattr(builtins, name))

    def _library_of(self, name: str) -> Collection[str] | None:
        """The package that a name was imported from, or None if it is an ordinary value."""
        if module := self._facts.imported.get(name):
            return [module.replace(":", ".").partition(".")[0]]
        value, doubt = self._state.value(name), self._state.doubt(name)
        if doubt and doubt.rebound:
            return doubt.packages if not doubt.mutable and not doubt.code else None
        return value.group.get("packages", ()) if value and value.has("library") else None

    def _spread(self, names: Collection[str], inert_too: bool) -> set[str]:
        """The mutable values above that share an object with any of these variables."""
        found: set[str] = set()
        pending = list(_closure(set(names), self._facts.holds) & self.names) if names else []
        while pending:
            name = pending.pop()
            if name not in found and self._is_mutable(name, inert_too):
                found.add(name)
                pending += self._aliases(name)
        return found

    def _aliases(self, name: str) -> set[str]:
        value, doubt = self._state.value(name), self._state.doubt(name)
        known = self._state.members(value) if value and not (doubt and doubt.rebound) else ()
        return {*known, *(doubt.aliases if doubt else ())}

    def _is_mutable(self, name: str, inert_too: bool) -> bool:
        value, doubt = self._state.value(name), self._state.doubt(name)
        if doubt and (doubt.rebound or value is None or doubt.definer):
            return doubt.mutable or (inert_too and doubt.code)
        return bool(value and value.has("mutable") and (inert_too or not value.has("inert")))

    def _outside(self, written: Collection[str], known: bool) -> Iterator[str]:
        """What it may change besides variables. With `known`, only what its own source shows."""
        analysis = self._facts
        calls_code = analysis.calls and not known
        if analysis.has_result:
            yield RESULT + self._cell
        if self._draws and not self._same and (analysis.draws or calls_code):
            yield from filter(self._is_seeded, GENERATORS)
        if calls_code and not self._same:
            yield from GENERATORS if "seeds" in self._traits else ()
            yield from [SETTINGS] if "configures" in self._traits else ()
        configured = self._configured()
        if calls_code and "stateful" in self._traits:
            configured.update(package for package in self._packages if package.startswith(LOCAL))
        settings = [SETUP + package for package in configured]
        yield from settings
        settings += [name for name in written if name.startswith((STATE, SETUP))]
        if settings and any(
            name not in GENERATORS and not name.startswith(SETUP + LOCAL) for name in settings
        ):
            yield SETTINGS
        paths = {name.removeprefix(FILE) for name in written if name.startswith(FILE)}
        if self._may_write(calls_code):
            paths.update(map(os.path.normpath, self._paths))
        for name in analysis.mutates:  # Closing a file writes what it had held back.
            if (value := self._state.value(name)) and value.has("hidden") and not self._same:
                paths.update(p for p in value.group.get("paths", ()) if self._state.value(FILE + p))
        for path in paths:
            yield FILE + path
            yield FILE + (os.path.dirname(path) or os.curdir)

    def _may_write(self, calls_code: bool) -> bool:
        visibly = self._facts.writes_files or (calls_code and "code" in self._traits)
        return visibly and not self._same

    def _loosely_written(self) -> Iterator[str]:
        """What it may write under a name that neither it nor a reader spells out in full."""
        analysis = self._facts
        if self._may_write(analysis.calls):
            yield from spellings.written([*self._paths, *analysis.paths])
            yield from [spellings.ANY_FOLDER] * ("folders" in self._traits)
        if "logging" in self._packages and analysis.calls and not self._same:
            yield from spellings.written(["*.log"])

    def _is_seeded(self, generator: str) -> bool:
        state = self._state
        return bool(state.value(generator) or state.doubt(generator) or state.doubt(SETTINGS))

    def _configured(self) -> set[str]:
        """The packages whose state or setup it visibly changes."""
        analysis = self._facts
        if self._same and not analysis.branches:
            return set()  # Its last trace says exactly.
        packages = {"IPython"} if effects.MAGIC in analysis.effects else set()
        for effect in (*analysis.effects, *(self._effects if analysis.calls else ())):
            owner = effect.removesuffix("=").partition(".")[0]
            found = ["os"] if effect == effects.STATE_MAGIC else self._library_of(owner) or ()
            packages.update("os" if effect.startswith("sys.path") else each for each in found)
        for name in analysis.statements:
            packages.update(set(self._library_of(name) or ()) - _WELL_BEHAVED)
        return packages


def setups_seen_by(packages: Iterable[str]) -> list[str]:
    """The setups to wait for by name. Those of other libraries come under SETTINGS."""
    return _SETUPS_OF_EVERY_CELL + [SETUP + each for each in packages if each.startswith(LOCAL)]


def _closure(names: set[str], edges: Mapping[str, frozenset[str]]) -> set[str]:
    pending = list(names)
    while pending:
        fresh = edges.get(pending.pop(), frozenset()) - names
        names |= fresh
        pending += fresh
    return names
