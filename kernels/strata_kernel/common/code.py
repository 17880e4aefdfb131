"""What compiled code may do when it is called, with the compiler's own scoping."""

from __future__ import annotations

import dis
import functools
import re
from collections.abc import Iterator
from dataclasses import dataclass
from types import CodeType

from strata_kernel.common import effects, strings
from strata_kernel.common.records import TraitName

DYNAMIC_LOOKUPS = frozenset({"eval", "exec", "globals"})
SEARCHES_THE_NOTEBOOK = frozenset({"testmod", "__subclasses__"})
TODAY = frozenset({"now", "today", "utcnow", "localtime", "gmtime"})
MAKES_FOLDERS = frozenset({"mkdir", "makedirs"})
_SIGNS: dict[TraitName, frozenset[str]] = {
    "seeds": frozenset({"seed", "manual_seed"}),
    "configures": effects.SETTING_NAMES,
    "folders": MAKES_FOLDERS,
}
DRAWS = re.compile(
    r"^(?:rand(?!om_state)\w*|rvs|sample|shuffle|choices?|permutation|\w*seed|uniform|gauss"
    r"|\w*normal|\w+variate|binomial|poisson|train_test_split)$"
)


@dataclass(frozen=True)
class CodeFacts:
    reads: frozenset[str]
    assigns: frozenset[str]
    attributes_set: frozenset[str]
    imports: frozenset[str]
    paths: frozenset[str]
    dynamic: bool
    volatile: bool
    random: bool
    mutator: bool
    effects: frozenset[str]  # As `effects` spells them.
    outward: frozenset[TraitName]  # What it may do to the process or the disk.


def nested(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from nested(constant)


@functools.lru_cache(maxsize=4096)
def code_facts(code: CodeType) -> CodeFacts:
    """The globals and more that `code`, or any code defined in it, uses."""
    by_operation: dict[str, set[str]] = {}
    reads: set[str] = set()
    texts: set[str] = set()
    names: set[str] = set()
    chains: set[str] = set()
    stores = False
    for part in nested(code):
        names.update(part.co_names)
        texts.update(_texts(part.co_consts))
        class_attributes: set[str] = set()
        steps = list(dis.get_instructions(part))
        chains.update(_chains(steps))
        for step in steps:
            stores = stores or _changes_in_place(step)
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
    dynamic = (
        not DYNAMIC_LOOKUPS.isdisjoint(reads)
        or not SEARCHES_THE_NOTEBOOK.isdisjoint(names)
        or {"unittest", "main"} <= names
        or {"sys", "modules", "__name__"} <= names
    )
    for text in texts:
        # A magic or shell line in a function is a string passed to `get_ipython()`.
        mentioned = strings.IDENTIFIER.findall if "get_ipython" in reads else strings.variables_in
        reads.update(mentioned(text))
    paths = (path for text in texts for path in strings.paths_in(text))
    mutator = stores or any(map(effects.may_mutate, names | texts))
    signs = names if mutator else names - {"environ"}
    return CodeFacts(
        reads=frozenset(reads - {"__name__"}),
        assigns=used("STORE_GLOBAL", "DELETE_GLOBAL"),
        attributes_set=used("STORE_ATTR"),
        imports=used("IMPORT_NAME") - {""},
        paths=frozenset(filter(strings.looks_like_a_file, paths)),
        dynamic=dynamic,
        volatile=not TODAY.isdisjoint(used("LOAD_ATTR", "LOAD_METHOD"))
        or any(map(strings.reaches_outside, texts)),
        random=any(map(DRAWS.match, names)),
        mutator=mutator,
        effects=frozenset(
            filter(None, (c if c[-1] == "=" else effects.in_function(c, texts) for c in chains))
        ),
        outward=frozenset(trait for trait, known in _SIGNS.items() if signs & known),
    )


def _chains(steps: list[dis.Instruction]) -> Iterator[str]:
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
