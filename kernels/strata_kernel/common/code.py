"""What compiled code may do when it is called, with the compiler's own scoping."""

from __future__ import annotations

import dis
import functools
from collections.abc import Iterator
from dataclasses import dataclass
from types import CodeType

from strata_kernel.common import effects, strings
from strata_kernel.common.records import Trait
from strata_kernel.rules import calls

_OUTWARD = frozenset({Trait.SEEDS_GENERATOR, Trait.SETS_PROCESS_STATE, Trait.MAKES_FOLDERS})


@dataclass(frozen=True)
class CodeAnalysis:
    """What a code object, or any code defined in it, may do."""

    reads: frozenset[str]  # Globals.
    assigns: frozenset[str]  # Globals.
    attributes_set: frozenset[str]
    imports: frozenset[str]
    paths: frozenset[str]
    effects: frozenset[str]  # See `effects`.
    traits: frozenset[Trait]

    @property
    def outward_traits(self) -> frozenset[Trait]:
        """The traits that say what it may do to the process or the disk."""
        return self.traits & _OUTWARD


def _nested(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _nested(constant)


@functools.lru_cache(maxsize=4096)
def analyse_code(code: CodeType) -> CodeAnalysis:
    by_operation: dict[str, set[str]] = {}
    reads: set[str] = set()
    texts: set[str] = set()
    names: set[str] = set()
    dotted: set[str] = set()
    mutates = False
    for part in _nested(code):
        names.update(part.co_names)
        texts.update(_texts(part.co_consts))
        class_attributes: set[str] = set()
        steps = list(dis.get_instructions(part))
        dotted.update(_dotted_names(steps))
        for step in steps:
            mutates = mutates or _changes_in_place(step)
            if step.opcode not in dis.hasname:
                continue
            by_operation.setdefault(step.opname, set()).add(step.argval)
            if step.opname == "STORE_NAME":
                class_attributes.add(step.argval)
            elif step.opname == "LOAD_NAME" and step.argval not in class_attributes:
                reads.add(step.argval)

    def used(*operations: str) -> frozenset[str]:
        return frozenset().union(*(by_operation.get(name, ()) for name in operations))

    reads |= used("LOAD_GLOBAL", "DELETE_GLOBAL", "LOAD_FROM_DICT_OR_GLOBALS")
    mutates = mutates or any(map(effects.may_mutate, names | texts))
    settings = names if mutates else names - {"environ"}  # Reading a variable sets nothing.
    traits = {
        Trait.READS_ANY_GLOBAL: reads & calls.READ_ANY_GLOBAL
        or names & calls.SEARCH_NOTEBOOK
        or any(map(names.issuperset, calls.READ_ANY_GLOBAL_TOGETHER)),
        Trait.VOLATILE: used("LOAD_ATTR", "LOAD_METHOD") & calls.READ_CLOCK
        or any(map(strings.is_volatile, texts)),
        Trait.DRAWS_RANDOM: any(map(calls.DRAWS_RANDOM.match, names)),
        Trait.MUTATES_OBJECTS: mutates,
        Trait.SEEDS_GENERATOR: names & calls.SEED_GENERATOR,
        Trait.SETS_PROCESS_STATE: settings & calls.SET_PROCESS_STATE,
        Trait.MAKES_FOLDERS: names & calls.MAKE_FOLDERS,
    }
    for text in texts:
        # A magic or shell line in a function is a string passed to `get_ipython()`.
        mentioned = strings.IDENTIFIER.findall if "get_ipython" in reads else strings.variables_in
        reads.update(mentioned(text))
    paths = (path for text in texts for path in strings.paths_in(text))
    return CodeAnalysis(
        reads=frozenset(reads - {"__name__"}),
        assigns=used("STORE_GLOBAL", "DELETE_GLOBAL"),
        attributes_set=used("STORE_ATTR"),
        imports=used("IMPORT_NAME") - {""},
        paths=frozenset(filter(strings.looks_like_a_file, paths)),
        effects=frozenset(filter(None, (effects.in_function(name, texts) for name in dotted))),
        traits=frozenset(trait for trait, found in traits.items() if found),
    )


def _dotted_names(steps: list[dis.Instruction]) -> Iterator[str]:
    """Dotted names that start at a global. One that is assigned to ends in "="."""
    chain = ""
    for step in steps:
        if chain and step.opname in ("LOAD_ATTR", "LOAD_METHOD"):
            chain += f".{step.argval}"
        elif step.opname != "EXTENDED_ARG":
            if chain:
                yield f"{chain}.{step.argval}=" if step.opname == "STORE_ATTR" else chain
            chain = step.argval if step.opname == "LOAD_GLOBAL" else ""


def _changes_in_place(step: dis.Instruction) -> bool:
    if step.opname == "BINARY_OP":
        return step.argrepr.endswith("=")
    return step.opname.startswith("INPLACE_") or (
        step.opname.startswith(("STORE_", "DELETE_"))
        and step.opname.endswith(("_SUBSCR", "_SLICE", "_ATTR"))
    )


def _texts(constants: tuple[object, ...] | frozenset[object]) -> Iterator[str]:
    for constant in constants:
        if isinstance(constant, str):
            yield constant
        elif isinstance(constant, tuple | frozenset):
            yield from _texts(constant)
