"""What compiled code may do when it is called, with the compiler's own scoping."""

from __future__ import annotations

import dis
import functools
from collections.abc import Iterator
from dataclasses import dataclass
from types import CodeType
from typing import Literal

from strata_kernel.common import effects, strings
from strata_kernel.common.records import Trait, digest
from strata_kernel.rules import calls
from strata_kernel.rules.text import TODAY_WORD

_LOAD_GLOBAL = ("LOAD_GLOBAL", "LOAD_NAME")
_ACTING = frozenset(
    code
    for name, code in dis.opmap.items()
    if name.startswith(("CALL", "STORE_ATTR", "STORE_SUBSCR", "DELETE_ATTR", "DELETE_SUBSCR"))
    and "INTRINSIC" not in name
)
_OUTWARD = frozenset({Trait.SEEDS_GENERATOR, Trait.SETS_PROCESS_STATE, Trait.MAKES_FOLDERS})


@dataclass(frozen=True)
class Action:
    """Something that code does through a global name, and not for the sake of a value."""

    # A "call" has its result discarded. A "use" is any other call that is named like a setting.
    kind: Literal["call", "use", "assignment"]
    dotted: str  # Such as "plt.style.use". The calls and subscripts along it are left out.
    names: tuple[str, ...] = ()  # The other globals in the statement.
    texts: tuple[str, ...] = ()  # Its strings.
    uses_locals: bool = False
    is_patch: bool = False  # It may assign code.
    is_deferred: bool = False  # It is in a function or class that the code defines.
    is_on_new_object: bool = False  # As `Model().fit(x)` is, and `getLogger().setLevel(1)` is not.

    @property
    def seeds(self) -> bool:
        in_a_query = any("seed(" in each.lower() for each in self.texts)
        is_named_so = calls.SEEDS_LIBRARY.search(self.dotted.rpartition(".")[2]) is not None
        return self.kind == "call" and (in_a_query or is_named_so)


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
    dotted: frozenset[str]  # The dotted names that start at a global.
    called_now: frozenset[str]  # Those outside the functions and classes that it defines.
    actions: tuple[Action, ...]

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
    actions: list[Action] = []
    called_now: set[str] = set()
    mutates = False
    for part in _nested(code):
        names.update(part.co_names)
        texts.update(_texts(part.co_consts))
        class_attributes: set[str] = set()
        steps = list(dis.get_instructions(part))
        dotted.update(_dotted_names(steps, ("LOAD_GLOBAL",)))
        is_deferred = part is not code and not part.co_name.endswith(("comp>", "expr>"))
        actions += _actions(steps, is_deferred)
        if not is_deferred and any(step.opname.startswith("CALL") for step in steps):
            called_now.update(_dotted_names(steps, _LOAD_GLOBAL))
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
        or any(map(effects.searches_notebook, names))
        or any(map(names.issuperset, calls.READ_ANY_GLOBAL_TOGETHER)),
        Trait.VOLATILE: used("LOAD_ATTR", "LOAD_METHOD") & calls.READ_CLOCK
        or any(map(strings.is_volatile, texts))
        or (bool(dotted) and any(map(TODAY_WORD.match, texts))),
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
    found = {effects.in_function(name, texts) for name in dotted}
    if "builtins" in used("IMPORT_NAME") | texts or "__builtins__" in names:
        found.add(effects.BUILTINS)
    return CodeAnalysis(
        reads=frozenset(reads - {"__name__"}),
        assigns=used("STORE_GLOBAL", "DELETE_GLOBAL"),
        attributes_set=used("STORE_ATTR"),
        imports=used("IMPORT_NAME") - {""},
        paths=frozenset(filter(strings.looks_like_a_file, paths)),
        effects=frozenset(filter(None, found)),
        traits=frozenset(trait for trait, found in traits.items() if found),
        dotted=frozenset(dotted),
        called_now=frozenset(called_now),
        actions=tuple(actions),
    )


def may_act(code: CodeType) -> bool:
    """Whether code calls anything or assigns into an object. Far quicker than analysing it."""
    return any(not _ACTING.isdisjoint(part.co_code[::2]) for part in _nested(code))


def hash_code(code: CodeType) -> str:
    """A hash of what code does, wherever it is written."""
    parts = _nested(code)
    return digest([(c.co_code, c.co_names, [*map(_constant, c.co_consts)]) for c in parts])


def _constant(value: object) -> str:
    if isinstance(value, frozenset):
        return repr(sorted(map(repr, value)))
    return "" if isinstance(value, CodeType) else repr(value)


def _actions(steps: list[dis.Instruction], is_deferred: bool) -> Iterator[Action]:
    for end, step in enumerate(steps):
        name, kind = step.opname, None
        before = steps[end - 1]
        is_displayed = name == "PRINT_EXPR" or step.argrepr == "INTRINSIC_PRINT"
        after_a_call = before.opname.startswith("CALL") and "INTRINSIC" not in before.opname
        if (name == "POP_TOP" or is_displayed) and after_a_call:
            kind, last = "call", end - 1
        elif name in ("STORE_ATTR", "DELETE_ATTR"):
            kind, last = "assignment", end - 1
        elif name in ("STORE_SUBSCR", "DELETE_SUBSCR"):
            kind, last = "assignment", _start_of(steps, end - 1) - 1
        elif name.startswith("STORE_") and after_a_call:
            kind, last = "use", end - 1
        if kind is None:
            continue
        start = _start_of(steps, last)
        expression = [each for each in steps[start : last + 1] if each.opname != "PUSH_NULL"]
        if not expression or expression[0].opname not in _LOAD_GLOBAL:
            continue
        dotted, called = _attribute_chain(steps, start, last)
        if name.endswith("_ATTR"):
            dotted.append(step.argval)
        inner = (".".join(dotted[:count]) for count in called if count < len(dotted))
        is_new = not all(map(calls.RETURNS_SHARED_OBJECT.search, inner))
        is_query = kind == "use" and not calls.RUN_QUERY.isdisjoint(dotted)
        if (
            kind == "use"
            and not is_query
            and (is_new or not effects.may_configure(".".join(dotted)))
        ):
            continue
        is_plain_value = start > 0 and steps[start - 1].opname in ("LOAD_CONST", "LOAD_SMALL_INT")
        yield Action(
            kind,  # type: ignore[arg-type]
            ".".join(dotted),
            tuple(each.argval for each in expression[1:] if each.opname in _LOAD_GLOBAL),
            tuple(_texts(tuple(e.argval for e in expression if e.opname == "LOAD_CONST"))),
            any(each.opname.startswith(("LOAD_FAST", "LOAD_DEREF")) for each in expression),
            not is_plain_value,
            is_deferred,
            is_new,
        )


def _start_of(steps: list[dis.Instruction], last: int) -> int:
    """Where the expression that ends at `last` starts: from there on, one value is pushed."""
    pushed = 0
    for index in range(last, -1, -1):
        pushed += _stack_effect(steps[index])
        if pushed >= 1:
            return index
    return 0


def _stack_effect(step: dis.Instruction) -> int:
    # Only one arm of a conditional expression runs, and this jump is what ends the first.
    return (
        -1 if step.opname == "JUMP_FORWARD" else dis.stack_effect(step.opcode, step.arg, jump=False)
    )


def _attribute_chain(
    steps: list[dis.Instruction], start: int, last: int
) -> tuple[list[str], list[int]]:
    """An expression's first global and its attributes, and how many of those precede each call."""
    parts: list[str] = []
    called: list[int] = []
    depth, on_chain = 0, False
    for step in steps[start : last + 1]:
        is_attribute = step.opname in ("LOAD_ATTR", "LOAD_METHOD")
        if not parts and step.opname in _LOAD_GLOBAL:
            parts.append(step.argval)
            on_chain = True
        elif is_attribute and on_chain:
            parts.append(step.argval)
        elif parts and step.opname != "PUSH_NULL":
            # Arguments and indices lie above its value until a call or subscript takes them.
            on_chain = (
                step.opname.startswith(("CALL", "BINARY_")) and depth + _stack_effect(step) <= 1
            )
            if on_chain and step.opname.startswith("CALL"):
                called.append(len(parts))
        depth += _stack_effect(step)
    return parts, called


def _dotted_names(steps: list[dis.Instruction], loads: tuple[str, ...]) -> Iterator[str]:
    """Dotted names that start at a global. One that is assigned to ends in "="."""
    chain = ""
    for step in steps:
        if chain and step.opname in ("LOAD_ATTR", "LOAD_METHOD"):
            chain += f".{step.argval}"
        elif step.opname != "EXTENDED_ARG":
            if chain:
                yield f"{chain}.{step.argval}=" if step.opname == "STORE_ATTR" else chain
            chain = step.argval if step.opname in loads else ""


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
