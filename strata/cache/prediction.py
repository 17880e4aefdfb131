"""What a cell without a valid trace may read and change, by its source and its last trace."""

from __future__ import annotations

import os
import re
from collections.abc import Collection, Iterator, Mapping
from typing import Any

from msgspec.structs import replace

from strata.cache.dependencies import (
    ANY_STATE,
    ANY_VARIABLE,
    RULES,
    File,
    LastExpression,
    LibraryConfig,
    Name,
    NotebookClass,
    ProcessState,
    decode,
)
from strata.cache.file_patterns import bare_name, patterns_of, patterns_read
from strata.cache.symbols import Binding, Changes, Node, PendingWrite, SymbolTable
from strata.cache.trace import Trace
from strata_kernel.common import effects, strings
from strata_kernel.common.records import CONFIG_SEED, GENERATORS, LOCAL, Trait, is_third_party
from strata_kernel.rules import calls, libraries

CONFIGS_OF_EVERY_CELL = [LibraryConfig(package) for package in sorted(libraries.AFFECT_EVERY_CELL)]
_GENERATORS = [decode(name) for name in GENERATORS]
_ANY_FOLDER = File("**/")
_HARMLESS_BUILTINS = calls.READ_ONLY_BUILTINS | calls.RETURN_NO_ALIAS | {"open"}
_NAMES_OF_BUILTINS = ("builtins", "__builtins__")
_ENTERS_A_CONTEXT = re.compile(r"\.(?:__a?(?:enter|exit)__|enter_(?:async_)?context)\(")
_NO_WRITE = PendingWrite(())


class PredictedEffects:
    """The likely reads and writes of one cell, given the symbol table above it.

    `last` is the cell's last successful trace, which may be of an earlier source.
    """

    def __init__(self, node: Node, symbols: SymbolTable, last: Trace | None) -> None:
        self._node, self._analysis, self._symbols, self._last = node, node.analysis, symbols, last
        # A run under earlier rules may have done more than its trace says.
        self._is_unedited = bool(last and last.source == node.source and RULES in last.context)
        unseen = last.unseen if last and self._is_unedited else ()
        self.names, self.reads_anything = symbols.reachable(node, unseen)
        # What its own source shows, plus the same for every value that it may use.
        self._packages = {name.partition(".")[0] for name in node.analysis.imports}
        self._paths = set(filter(strings.looks_like_a_file, node.analysis.paths))
        self._traits: set[str] = set(node.analysis.traits)
        self._assigns: set[str] = set()
        self._effects: set[str] = set()
        for name in self.names:
            value = self._surviving(name)
            for each in (value.group if value else None, symbols.pending(name)):
                if each is None:
                    continue
                self._packages.update(each.packages)
                self._paths.update(each.paths)
                self._traits.update(each.traits)
                self._assigns.update(each.assigns)
                self._effects.update(each.effects)
                if isinstance(each, PendingWrite) and each.code:
                    self._traits |= {Trait.CODE, Trait.MUTATES_OBJECTS, Trait.DRAWS_RANDOM}

    @property
    def packages(self) -> set[str]:
        return self._packages.union(self._last.packages if self._last else ())

    @property
    def files(self) -> set[File]:
        """The files that it may read. Any package may turn out to be a local module."""
        modules = (f"{name}.py" for name in filter(is_third_party, self._packages))
        files = {File(os.path.normpath(path)) for path in (*self._paths, *modules)}
        if self._last:
            read = self._symbols.files_concerned(self._last)
            files.update(each.content for each in read if isinstance(each, File))
        return files

    def reads(self) -> Iterator[Name]:
        """Everything that it may depend on."""
        has_calls = self._analysis.calls
        yield from self.names
        for file in self.files:
            yield file
            yield from patterns_read(file.path)
        if has_calls and not self._is_unedited:
            yield from map(bare_name, self._analysis.paths)
        if self._may_write_files(has_calls) or (
            has_calls and self._packages & libraries.BROWSE_FOLDERS
        ):
            yield _ANY_FOLDER
        if self._packages or self._paths or self._analysis.effects:
            yield ANY_STATE
        # Installed libraries' configuration comes under ANY_STATE.
        yield from CONFIGS_OF_EVERY_CELL
        yield from (LibraryConfig(each) for each in self._packages if each.startswith(LOCAL))
        if self._draws:
            yield from _GENERATORS
        if self._last:
            yield from (name for name in self._last.reads if isinstance(name, ProcessState))

    def changes(self, failure: Trace | None) -> Changes:
        """Its pending writes, over the values that it wrote last time.

        `failure` is a failed run with these very inputs. It shows what the cell really changed,
        so what the cell merely could change is then left out.
        """
        node, analysis, last = self._node, self._analysis, self._last
        earlier = Changes.of(last, node.id).values if last else {}
        visible, possible = self._mutated()
        visible.update(earlier, last.logs if last else (), failure.mutated if failure else ())
        visible |= self._outside_variables(visible, trust_source=failure is not None)
        pending: dict[Name, PendingWrite | None] = {}
        if not failure:
            for name in possible.union(self._patterns_written(), self._unseen_state()) - visible:
                pending[name] = self._write(name, is_visible=False)
        if analysis.calls:
            visible.update(self._assigns)
        for name in visible - analysis.binds:
            pending[name] = self._write(name, is_visible=True)
        for name in analysis.binds:
            pending[name] = self._assignment(name, is_certain=name in analysis.sure)
        if node.kernel_state:
            pending[node.kernel_state] = self._assignment(node.kernel_state, is_certain=True)
        if self._binds_anything and not failure:
            pending[ANY_VARIABLE] = self._write(ANY_VARIABLE, is_visible=True)
        return Changes(earlier, pending)

    def _surviving(self, name: Name) -> Binding | None:
        """The value from above, unless a cell that has yet to run is sure to replace it."""
        value, write = self._symbols.value(name), self._symbols.pending(name)
        return None if write and write.rebound else value

    @property
    def _draws(self) -> bool:
        """Any library may draw from a global generator, whatever its functions are called."""
        if not self._packages:
            return False
        through_code = self._analysis.calls and Trait.DRAWS_RANDOM in self._traits
        return self._analysis.draws or through_code or self._is_unknown_call

    @property
    def _is_unknown_call(self) -> bool:
        """Whether it calls into a library or a local module, and no trace says what that does."""
        uses = any(is_third_party(each) or each.startswith(LOCAL) for each in self._packages)
        return uses and self._analysis.calls and not self._is_unedited

    @property
    def _binds_anything(self) -> bool:
        if self.reads_anything and Trait.READS_ANY_GLOBAL in self._traits:
            return True
        if not self._analysis.binds_anything:
            return False
        # The same star import binds the same names, unless it is of a module that can be edited.
        return not self._is_unedited or self._analysis.reads_anything or self._uses_local_code

    @property
    def _uses_local_code(self) -> bool:
        return any(package.startswith(LOCAL) for package in self.packages)

    def _write(self, name: Name, is_visible: bool) -> PendingWrite:
        """Add this cell to a name's pending write."""
        cell, earlier = self._node.id, self._symbols.pending(name) or _NO_WRITE
        # If this cell reads the name, waiting for it means waiting for the earlier writers too.
        cells = (cell,) if name in self.names else (*earlier.cells, cell)
        return replace(earlier, cells=cells, definer=cell if is_visible else earlier.definer)

    def _assignment(self, name: Any, is_certain: bool) -> PendingWrite:
        """Predict the value that the cell binds to a name."""
        analysis, cell = self._analysis, self._node.id
        reached = _closure({name}, analysis.holds)
        held = reached & self.names  # The values from above that it may contain.
        aliases = set(held)
        # The cell may fail before it binds the name, which then keeps its old aliases.
        for each in {name, *(held & analysis.binds)}:
            aliases |= self._aliases(each)
        definitions = [analysis.definitions[n] for n in reached if n in analysis.definitions]
        held_code = frozenset(filter(self._is_code, held))
        package = _package_of(analysis.imported.get(name, ""))
        is_data = not package and name not in analysis.definitions
        packages = [package] if package else self._packages if held else ()
        new = PendingWrite(
            (cell,),
            definer=cell,
            rebound=is_certain,
            mutable=is_data,
            code=bool(definitions or held_code),
            needs=held_code,
            aliases=frozenset(aliases),
            packages=frozenset(packages),
            paths=frozenset(self._paths if is_data else ()),
        )
        if definitions:
            new = replace(
                new,
                dynamic=any(code.dynamic for code in definitions),
                effects=frozenset().union(*(code.effects for code in definitions)),
                traits=frozenset().union(*(code.traits for code in definitions)),
                needs=held_code.union(*(code.reads for code in definitions)),
                assigns=frozenset().union(*(code.assigns for code in definitions)),
            )
        old = self._symbols.pending(name)
        if is_certain or old is None:
            return new
        return replace(
            new,
            cells=self._write(name, is_visible=True).cells,
            mutable=True,
            code=new.code or old.code,
            effects=new.effects | old.effects,
            traits=new.traits | old.traits,
            needs=new.needs | old.needs,
            aliases=new.aliases | old.aliases,
            packages=new.packages | old.packages,
        )

    def _is_code(self, name: Name) -> bool:
        value, write = self._symbols.value(name), self._symbols.pending(name)
        return bool((write and write.code) or (value and value.has(Trait.CODE)))

    def _mutated(self) -> tuple[set[Name], set[Name]]:
        """The values that it visibly changes in place, and those that it could."""
        analysis = self._analysis
        values = {name: value for name in self.names if (value := self._symbols.value(name))}
        targets = [values[name] for name in analysis.mutates if name in values]
        visible = {name for name, value in values.items() if value.has(Trait.OPAQUE)}
        visible |= self._with_aliases(analysis.mutates, with_stateless=True)
        for value in targets:
            if not value.has(Trait.MUTABLE):  # Such as the variable that names a class.
                visible.update(_classes_of(value))
        code_may_differ = Trait.MUTATES_OBJECTS in self._traits or self._uses_local_code
        if self._is_unedited and not analysis.branches and not code_may_differ:
            return visible, set()  # It will do to its inputs what it did last time.
        possible = {name for name, value in values.items() if value.has(Trait.MUTATES_ON_READ)}
        for value in targets:  # The attribute that it changes may be its class's.
            possible.update(_classes_of(value))
        if self.reads_anything or (analysis.calls and Trait.CODE in self._traits):
            possible |= self.names
        for callee, arguments in analysis.passes.items():
            if not self._leaves_arguments_alone(callee):
                possible |= arguments
        return visible, self._with_aliases(possible, with_stateless=False)

    def _leaves_arguments_alone(self, callee: str) -> bool:
        """A `callee` that ends in a dot is an object on which a read-only method is called."""
        name, symbols = callee.removesuffix("."), self._symbols
        if (packages := self._library_of(name)) is not None:
            is_discarded = any(each.partition(".")[0] == name for each in self._analysis.statements)
            if is_discarded and not callee.endswith("."):
                return libraries.ONLY_SHOW_VALUES.issuperset(packages)
            return (libraries.ONLY_SHOW_VALUES | libraries.RETURN_NEW_VALUES).issuperset(packages)
        is_bound = symbols.value(name) or symbols.pending(name) or name in self._analysis.binds
        return callee.endswith(".") or (not is_bound and name in _HARMLESS_BUILTINS)

    def _library_of(self, name: str) -> Collection[str] | None:
        """The packages that a name was imported from, or None if it is an ordinary value."""
        if module := self._analysis.imported.get(name):
            return [_package_of(module)]
        value, write = self._symbols.value(name), self._symbols.pending(name)
        if write and write.rebound:
            return write.packages if not write.mutable and not write.code else None
        return value.group.packages if value and value.has(Trait.LIBRARY) else None

    def _with_aliases(self, names: Collection[Name], with_stateless: bool) -> set[Name]:
        """The mutable values from above that share an object with any of these."""
        found: set[Name] = set()
        stack = list(_closure(set(names), self._analysis.holds) & self.names) if names else []
        while stack:
            name = stack.pop()
            if name not in found and self._is_mutable(name, with_stateless):
                found.add(name)
                stack += self._aliases(name)
        return found

    def _aliases(self, name: Name) -> set[Name]:
        value, write = self._surviving(name), self._symbols.pending(name) or _NO_WRITE
        return {*(self._symbols.members(value) if value else ()), *write.aliases}

    def _is_mutable(self, name: Name, with_stateless: bool) -> bool:
        """`with_stateless` counts plain functions and classes, whose attributes can be set."""
        value, write = self._symbols.value(name), self._symbols.pending(name)
        if write and (write.rebound or value is None or write.definer):
            return write.mutable or (with_stateless and write.code)
        if value is None or not value.has(Trait.MUTABLE):
            return False
        return with_stateless or not value.has(Trait.STATELESS)

    def _outside_variables(self, written: Collection[Name], trust_source: bool) -> set[Name]:
        """What it may change besides variables, given what it is known to write.

        With `trust_source`, the notebook functions that it calls are assumed to add nothing.
        """
        analysis = self._analysis
        found: set[Name] = set()
        calls_code = analysis.calls and not trust_source
        if analysis.has_result:
            found.add(LastExpression(self._node.id))
        if self._draws and not self._is_unedited and analysis.draws:
            found.update(filter(self._is_seeded, _GENERATORS))
        if calls_code and not self._is_unedited:
            if Trait.SEEDS_GENERATOR in self._traits:
                found.update(_GENERATORS)
            if Trait.SETS_PROCESS_STATE in self._traits:
                found.add(ANY_STATE)
        configured = self._configured_packages()
        if calls_code and Trait.LOCAL_STATE in self._traits:
            configured.update(package for package in self._packages if package.startswith(LOCAL))
        configs = [LibraryConfig(package) for package in configured]
        found.update(configs)
        if any(map(_may_affect_any_library, (*configs, *written))):
            found.add(ANY_STATE)
        for file in self._files_written(written, calls_code):
            found |= {file, replace(file, path=os.path.dirname(file.path) or os.curdir)}
        return found

    def _files_written(self, written: Collection[Name], calls_code: bool) -> set[File]:
        files = {name for name in written if isinstance(name, File)}
        if self._may_write_files(calls_code):
            files.update(File(os.path.normpath(path)) for path in self._paths)
        for name in self._analysis.mutates:  # Closing a file writes what it had buffered.
            value = self._symbols.value(name)
            if value and value.has(Trait.OPAQUE) and not self._is_unedited:
                files.update(filter(self._symbols.value, map(File, value.group.paths)))
        return files

    def _may_write_files(self, calls_code: bool) -> bool:
        visibly = self._analysis.writes_files or (calls_code and Trait.CODE in self._traits)
        return visibly and not self._is_unedited

    def _patterns_written(self) -> Iterator[File]:
        """Patterns for the files that it may write under a path that no cell spells out."""
        analysis = self._analysis
        if self._may_write_files(analysis.calls):
            yield from patterns_of([*self._paths, *analysis.paths])
            if Trait.MAKES_FOLDERS in self._traits:
                yield _ANY_FOLDER
            if analysis.writes_files:
                yield from map(bare_name, analysis.paths)
        if not self._is_unedited:
            yield from (File(os.path.normpath(path)) for path in analysis.handed_paths)
        if "logging" in self._packages and analysis.calls and not self._is_unedited:
            yield from patterns_of(["*.log"])

    def _unseen_state(self) -> Iterator[Name]:
        """The state that its calls may change, although nothing in its source says so."""
        if self._is_unedited or not self._analysis.calls:
            return
        if self._draws:
            yield from filter(self._is_seeded, _GENERATORS)
        has_builtins = "builtins" in self._packages or effects.BUILTINS in self._effects
        if has_builtins or not self.names.isdisjoint(_NAMES_OF_BUILTINS):
            yield LibraryConfig("builtins")
        if self._packages and _ENTERS_A_CONTEXT.search(self._node.text):
            yield ANY_STATE
        if self._is_unknown_call:
            seeded = (
                name
                for name in self._symbols.globals_of(LibraryConfig)
                if isinstance(name, LibraryConfig) and name.subject.startswith(CONFIG_SEED)
            )
            draws = any(name.package in self._packages for name in seeded)
            if draws or any(map(self._may_configure, self._analysis.statements)):
                yield ANY_STATE

    def _may_configure(self, callee: str) -> bool:
        """Whether a call of this dotted name, made only for its effect, may be for a library's."""
        if self._library_of(name := callee.partition(".")[0]) is None:
            return self._is_code(name) or name in self._analysis.definitions
        return bool(self._configured_by(callee))

    def _configured_by(self, callee: str) -> list[str]:
        """The packages that such a call goes into, unless it is known to configure nothing."""
        name, _, rest = callee.partition(".")
        packages = self._library_of(name) or ()
        return [p for p in packages if not libraries.NOT_CONFIGURATION.match(f"{p}.{rest or name}")]

    def _is_seeded(self, generator: Name) -> bool:
        symbols = self._symbols
        is_pending = symbols.pending(generator) or symbols.pending(ANY_STATE)
        return bool(symbols.value(generator) or is_pending)

    def _configured_packages(self) -> set[str]:
        """The packages whose state or configuration it visibly changes."""
        analysis = self._analysis
        if self._is_unedited and not analysis.branches:
            return set()  # Its last trace says exactly.
        packages = {"IPython"} if effects.MAGIC in analysis.effects else set()
        for effect in (*analysis.effects, *(self._effects if analysis.calls else ())):
            owner = effect.removesuffix("=").partition(".")[0]
            found = ["os"] if effect == effects.STATE_MAGIC else self._library_of(owner) or ()
            packages.update("os" if effect.startswith("sys.path") else each for each in found)
        return packages.union(*map(self._configured_by, analysis.statements))


def _may_affect_any_library(name: Name) -> bool:
    """Random generators and local modules matter only to the cells that use them."""
    if isinstance(name, LibraryConfig):
        return not name.package.startswith(LOCAL)
    return isinstance(name, ProcessState) and name not in _GENERATORS


def _classes_of(value: Binding) -> list[Name]:
    return [name for name in value.group.needs if isinstance(name, NotebookClass)]


def _package_of(imported: str) -> str:
    return imported.replace(":", ".").partition(".")[0]


def _closure(names: set[Any], edges: Mapping[str, frozenset[str]]) -> set[Any]:
    stack = list(names)
    while stack:
        new = edges.get(stack.pop(), frozenset()) - names
        names |= new
        stack += new
    return names
