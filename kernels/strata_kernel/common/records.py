"""The request that arranges a cell, and the report of what it did.

Everything a cell can read or write has a name. Variables go by their own. The rest starts with
"@": a notebook class, a cell's result, a piece of process state, a library's setup, a file.
"""

from __future__ import annotations

import sys
from collections.abc import Collection
from enum import Enum
from typing import Any, Literal, TypedDict

import xxhash

CLASS = "@class:"
RESULT = "@result:"
STATE = "@state:"
SETUP = "@setup:"
FILE = "@file:"
VARIANT = "@variant:"
KERNEL = "@kernel:"  # The whole state of a kernel that is not ours.
GENERATORS = (f"{STATE}random", f"{STATE}numpy.random", f"{STATE}torch.random")

QUESTION = "\0strata:"  # Starts an input request that is for the server, not for a person.

RAN_A_COMMAND = "it ran a command"

LOCAL = "./"  # Marks a package that is the user's own code rather than an installed one.
AFFECT_EVERY_CELL = frozenset({"builtins", "IPython", "sys"})

TraitName = Literal[
    "mutable",
    "inert",  # Mutable, but only by assigning to its attributes: a plain function or class.
    "touchy",  # Merely using it can change it: an iterator, a defaultdict, a random generator.
    "hidden",  # Pickle cannot see its state, so every reader counts as a writer.
    "code",  # Holds functions or classes from the notebook.
    "dynamic",  # That code can reach any global.
    "volatile",  # Using it consults the network or today's date.
    "mutator",  # That code visibly changes objects in place.
    "random",  # That code draws random numbers.
    "seeds",  # That code may seed a global generator.
    "configures",  # That code may set other process state.
    "folders",  # That code may make folders.
    "stateful",  # It leads to a local module whose functions can change that module.
    "plain",  # Large, and made of nothing but built-in containers, numbers and text.
    "library",  # A module, or something that lives in one.
]


class Trait(str, Enum):
    """A property of an alias group's values. The strings are what traces store."""

    MUTABLE = "mutable"
    STATELESS = "inert"  # A plain function or class: only assigning an attribute changes it.
    MUTATES_ON_READ = "touchy"  # An iterator, a defaultdict, a random generator.
    OPAQUE = "hidden"  # Pickle cannot see its state, so every reader counts as a writer.
    PLAIN = "plain"  # Large, and made only of built-in containers, numbers and text.
    LIBRARY = "library"  # A module, or something that lives in one.
    VOLATILE = "volatile"  # Using it consults the network or today's date.
    LOCAL_STATE = "stateful"  # It leads to a local module whose functions can change that module.
    CODE = "code"  # It holds notebook functions or classes. The rest are about that code.
    READS_ANY_GLOBAL = "dynamic"
    MUTATES_OBJECTS = "mutator"
    DRAWS_RANDOM = "random"
    SEEDS_GENERATOR = "seeds"
    SETS_PROCESS_STATE = "configures"
    MAKES_FOLDERS = "folders"


class Stored(TypedDict, total=False):
    """Where a group's pickle is. A short one is kept inline, as base64."""

    inline: str
    pickle: str
    buffers: list[str]
    code: str  # Where its functions were written, which is no part of their hash.
    # Instead of a pickle, other names: one variant's value, or each variant's, to make a dict of.
    alias: str
    gathered: dict[str, str]
    swept: list[str]  # The other such dicts, if those values are functions that read them.


class Group(TypedDict, total=False):
    """Values that share something mutable, and so are stored and loaded together."""

    id: str
    hashes: dict[str, str]  # Of each value by itself.
    stored: Stored  # Absent when only a replay can bring the values back.
    traits: list[TraitName]
    needs: list[str]  # The globals and classes that using the values may read.
    effects: list[str]  # By which their code may configure a library.
    logs_to: list[str]  # Of logging's setup: the variables that hold its buffers.
    assigns: list[str]  # The globals that their code may bind.
    packages: list[str]
    paths: list[str]


class Hints(TypedDict, total=False):
    """What the server saw in the cell's source."""

    binds: list[str]
    imports: list[str]
    borrowed: dict[str, str]  # For `from module import name`: the variable and "module:name".
    stars: list[str]
    effects: list[str]  # Dotted names that are assigned to ("a.b=") or that may configure.
    handed: dict[str, bool]  # The variables that those are given; true for a lambda's globals.
    paths: list[str]
    looks_at: list[str]  # All the names that it loads, if its syntax changes nothing in place.


class MountUse(TypedDict):
    """A mount that a cell names, or holds a path into."""

    name: str
    path: str
    index: str | None  # For a bucket: the file that lists its objects' versions.
    writable: bool
    pinned: bool


class Request(TypedDict, total=False):
    """The state to arrange before a cell runs."""

    cell: str
    file: str
    count: int  # The cell's number in a top-to-bottom run.
    folder: str  # The notebook's; `blobs` is where values go.
    blobs: str
    lineage: str  # Names the values that have no content hash.
    nonce: str  # Sets them apart from those of an earlier run, when a rerun is forced.
    values: dict[str, str]  # Each name to arrange, and its group's id.
    absent: list[str]  # Names that it reads and no cell above binds.
    aliases: dict[str, str]  # `_` and its kin, and the result each stands for.
    groups: dict[str, Group]
    live: dict[str, list[str]]  # For a group of several: those that still name its values.
    setups: dict[str, str]
    preload: list[str]  # What the cells above import.
    inputs: list[str]  # Their sources, for a cell that reads `In`.
    variables: dict[str, str]  # Environment variables for this cell alone.
    secrets: list[str]
    keep_result: bool
    observe: bool  # False leaves the namespace as it is and reports nothing.
    hints: Hints
    mounts: list[MountUse]
    arguments: dict[str, Any]  # For the kernel-side code of the cell's kind.
    services: list[str]  # What that code may ask of the server.
    provided: dict[str, str]  # Variables that it starts with, and the "module:function" for each.
    variant: str  # In a sweep: its writes go under this variant's names, and change nothing else.
    kept: list[str]  # Variables that count as the variant's even if it leaves them as they are.
    loop: tuple[str, str | None]  # For one pass of a loop: the carry, and when to stop.


class Report(TypedDict, total=False):
    """What a cell did, or why it could not start."""

    missing: list[str]  # Names that only a replay of their writers can provide.
    needs_restart: str  # Why this kernel can no longer be brought to the state asked for.
    fault: str  # The tracer itself failed.
    error: str  # The cell failed outside its own code.
    notes: dict[str, Any]
    groups: list[Group]
    deleted: list[str]
    mutated: list[str]  # For a cell that failed: all that it had changed by then.
    regrouped: list[str]  # Names read whose whole group the result depends on.
    observed: list[str]  # Process state that the cell read.
    packages: list[str]
    files_read: dict[str, str | None]
    files_written: dict[str, str | None]
    extended: list[str]  # Those that it added to.
    variables_read: list[str]
    signatures: dict[str, list[int | str]]  # Saves the server from hashing those files again.
    volatile: str  # Why, if it is.
    blobs: list[str]  # Further blobs that its outputs refer to.
    resident: list[str]  # The groups without a stored form that this kernel now holds.


def digest(*parts: object) -> str:
    """A hash of plain values."""
    return xxhash.xxh3_128_hexdigest(repr(parts).encode())


def variant_name(cell: str, variant: str, variable: str) -> str:
    return f"{VARIANT}{cell}:{variant}:{variable}"


def is_third_party(package: str) -> bool:
    return not package.startswith(LOCAL) and package not in sys.stdlib_module_names


def observes_setup(configured: str, packages: Collection[str]) -> bool:
    """Whether code that uses `packages` can notice that one package was configured."""
    if configured in AFFECT_EVERY_CELL or configured in packages:
        return True
    if any(package.startswith(LOCAL) for package in packages):
        return True
    return not configured.startswith(LOCAL) and any(map(is_third_party, packages))


def blobs_of(group: Group) -> list[str]:
    stored = group.get("stored", {})
    return [*filter(None, (stored.get("pickle"), stored.get("code"))), *stored.get("buffers", ())]
