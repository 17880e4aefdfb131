"""What a cell's source says that it may do."""

from __future__ import annotations

import re
from collections.abc import Mapping

from msgspec import Struct

Names = frozenset[str]

_RESULT_HISTORY = re.compile(r"^(?:_{1,3}|_\d+|Out|_oh)$")
SOURCE_HISTORY = re.compile(r"^(?:In|_ih|_i{1,3}|_i\d+)$")


def is_history(name: str) -> bool:
    return name[0] in "_IO" and bool(_RESULT_HISTORY.match(name) or SOURCE_HISTORY.match(name))


class Definition(Struct, frozen=True):
    """A function or class that a cell defines, and what calling it may touch."""

    kind: str
    reads: Names = frozenset()
    assigns: Names = frozenset()
    dynamic: bool = False
    effects: Names = frozenset()
    traits: Names = frozenset()  # See `CodeFacts.outward`.


class StaticAnalysis(Struct, frozen=True):
    # Each name that it may read from above, with how many of `sure` it has bound by then.
    reads: Mapping[str, int] = {}
    mentions: Names = frozenset()  # Those of `reads` that only a string or a magic line holds.
    binds: Names = frozenset()  # All that it may bind or delete.
    sure: tuple[str, ...] = ()  # Those that it binds on every path, in order.
    definitions: Mapping[str, Definition] = {}
    reads_anything: bool = False
    binds_anything: bool = False

    imports: tuple[str, ...] = ()  # Modules, and what may be submodules, in order.
    imported: Mapping[str, str] = {}  # Variable to "module:name".
    stars: tuple[str, ...] = ()

    mutates: Names = frozenset()  # Visibly changed in place.
    # What each called name is given, and so could change. A method is given its own object.
    passes: Mapping[str, Names] = {}
    holds: Mapping[str, Names] = {}  # What each variable may alias.
    looks_at: tuple[str, ...] = ()  # See `looking`.
    calls: bool = False
    branches: bool = False

    effects: tuple[str, ...] = ()  # As `strata_kernel.common.effects` spells them.
    # The variables that those give to a library, and whether only a lambda's body names them.
    handed: Mapping[str, bool] = {}
    statements: Names = frozenset()  # Names whose functions it calls only for their effect.
    paths: tuple[str, ...] = ()
    writes_files: bool = False
    draws: bool = False
    traits: Names = frozenset()  # Likewise, of itself and the functions that it defines and calls.
    volatile: str = ""
    has_result: bool = False
    recalls: bool = False  # It reads `_`, `Out` or another of IPython's history names.
