"""The one thing that every kind of cell comes down to: IPython source for a kernel."""

from __future__ import annotations

import keyword
from collections.abc import Awaitable, Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Protocol

from msgspec import field

from strata.ai.settings import ModelSettings
from strata.analysis.results import StaticAnalysis
from strata.notebook.annotations import CachePolicy, Diagnostic
from strata.notebook.document import Cell, Notebook
from strata.notebook.secrets import Confidential

if TYPE_CHECKING:
    from strata.languages.mounts import Mount
    from strata.notebook.protocol.base import WireModel

Memo = Callable[[str, Callable[[], str]], str]
"""Takes a key and a slow way to work out its text, and keeps the text in the store."""


class CellError(Exception):
    """Fails the running cell with this message and no traceback."""


class Given(Confidential, frozen=True):
    """What a kind may use besides the notebook. A cell is prepared again when any of it changes."""

    memo: Memo
    variables: Mapping[str, str]  # The cell's own `env`, secrets filled in.
    inherited: Mapping[str, str]  # What it may see of the server's.
    salted: Callable[[str], str]  # A digest of a secret that is fit for a key.
    models: ModelSettings
    confined: bool  # Kernels are sandboxed, so the server must not act on a notebook's word.
    chosen: Mapping[str, Any]  # The values that a user has given the cell's controls.

    def variable(self, name: str) -> str | None:
        """An environment variable as the cell would see it."""
        return self.variables.get(name) or self.inherited.get(name) or None


class Call(Protocol):
    """One run of a cell, as the server-side code of its kind sees it."""

    cell_id: str

    def emit(self, frame: WireModel) -> None:
        """Tell clients of progress."""

    def recall(self, key: str) -> Any:
        """What `keep` stored, or None. A rerun and the cell's cache policy both make it None."""

    def keep(self, key: str, value: Any) -> None:
        """Store JSON, unless it holds a secret. It may be evicted."""


Service = Callable[[Call, Any], Awaitable[Any]]
"""Answers `strata_kernel.cell_api.ask`, JSON for JSON. The cell's own code may be the one asking.

It may raise `CellError`, and it is cancelled when the cell is stopped or times out.
"""


class Program(Confidential, frozen=True):
    code: str
    identity: str  # Changes whenever the cell's own results may.
    analysis: StaticAnalysis = field(default_factory=StaticAnalysis)
    context: Mapping[str, str] = {}  # More parts of its environment.
    diagnostics: Sequence[Diagnostic] = ()
    refusal: str | None = None  # Why it cannot run at all.

    arguments: Mapping[str, Any] = {}
    """JSON for `strata_kernel.cell_api.arguments`. It is in neither the key nor the store."""

    secrets: Sequence[str] = ()
    """A value, output or error that contains one of these is not stored."""

    services: Mapping[str, Service] = {}

    provides: Mapping[str, str] = {}
    """Variables that it starts with but does not write, each made by "module:function"(name)."""

    borrows: Sequence[str] = ()
    """Packages that the server lends if the environment lacks them, as `arguments["borrowed"]`."""

    mounts: Sequence[Mount] = ()

    always_runs: bool = False  # As with `@nocache`.
    cache: CachePolicy | None = None  # Applies unless the cell has a `@cache` line.

    afterwards: Callable[[Call], Awaitable[None]] | None = None
    """Runs once the code has succeeded, before its trace is kept. It may raise `CellError`."""


class Language(Protocol):
    """A module of this package."""

    def prepare(self, cell: Cell, notebook: Notebook, given: Given) -> Program:
        """Never raises, and runs none of the cell."""


def kernel_call(module: str, function: str, *literals: object) -> str:
    """An expression that calls a function of `strata_kernel` and binds no name to do so."""
    found = f"__import__('strata_kernel.{module}', fromlist=['*']).{function}"
    return f"{found}({', '.join(map(ascii, literals))})"


def is_variable(name: str) -> bool:
    return name.isidentifier() and not keyword.iskeyword(name)
