"""A variable at the end of a notebook: the cells that it needs, and where it is stored."""

from __future__ import annotations

from collections.abc import Iterable
from pathlib import Path

from msgspec import Struct

from strata.cache.dependencies import Name, encode
from strata.cache.explain import label
from strata.cache.symbols import SymbolTable
from strata.cache.validator import CacheValidator
from strata.environments.distributions import versions_of
from strata.environments.environment import Environment
from strata.languages.compiler import CompiledNotebook
from strata.languages.parameters import nearest
from strata.notebook.errors import NotebookError, NotFound
from strata_kernel.common.records import StoredValue, Trait, digest


class NotLoadable(NotebookError):
    """A variable whose value cannot be given to another process."""


class FinalValues(Struct, frozen=True):
    """The variables that a notebook's last cell leaves, as of one moment."""

    symbols: SymbolTable
    positions: dict[str, int]
    environments: dict[str, Environment | None]  # By cell, where that is not the notebook's own.
    environment: Environment | None
    notebook: Path
    folder: Path
    blobs: Path

    @classmethod
    def of(cls, cells: CompiledNotebook, validator: CacheValidator) -> FinalValues:
        return cls(
            validator.symbols_at_end().copy(),
            validator.positions,
            {c: each.kernel.environment for c, each in cells.by_id.items() if each.kernel},
            cells.environment,
            cells.notebook.path,
            cells.notebook.working_dir,
            validator.traces.store.blobs.folder,
        )

    def writers(self, name: str) -> set[str]:
        """The cells that have written, or may yet write, a variable or what using it needs."""
        found: set[str] = set()
        wildcard = self.symbols.wildcard()
        for each in self._closure(name):
            value, write = self.symbols.value(each), self.symbols.pending(each)
            found.update(write.cells if write else [value.cell] if value else ())
            if wildcard and isinstance(each, str):
                since = self.positions.get(value.cell, -1) if value and not write else -1
                found.update(cell for cell in wildcard.cells if self.positions[cell] > since)
        return found - {""}

    def stored(self, name: str) -> StoredValue:
        """Raises `NotFound` or `NotLoadable`. The caller has seen that its writers are ready."""
        if not (main := self.symbols.value(name)):
            hint = nearest(name, self.symbols.variables(with_pending=True))
            raise NotFound(f"no cell leaves a variable named {name}{hint}", self.notebook)
        values = {
            each: value for each in self._closure(name) if (value := self.symbols.value(each))
        }
        versions: dict[str, str] = {}
        for each, value in values.items():
            subject = name if each == name else f"{name} needs {label(each)}, which"
            if value.is_partial:
                reason = "comes from a run that was stopped, or that a widget or thread added to"
                raise NotLoadable(f"{subject} {reason}", self.notebook)
            if not value.group.is_readable:
                raise NotLoadable(
                    f"{subject} cannot be stored, and so exists only in the notebook's kernel. "
                    "That is so of a generator, a connection, a secret, and a value whose pickle "
                    f"loses something. In cell {value.cell}, keep plain data in another variable",
                    self.notebook,
                )
            if environment := self.environment_of(value.cell):
                versions |= versions_of(environment, value.group.packages)
        with_code = (value.cell for value in values.values() if value.has(Trait.CODE))
        environment = self.environment_of(next(with_code, main.cell))
        is_shared = len({value.group.id for value in values.values()}) < len(values)
        hashes = ((encode(n), v.group.id if is_shared else v.hash) for n, v in values.items())
        return {
            "name": name,
            "fingerprint": digest(sorted(hashes)),
            "groups": {encode(n): each.group.for_reading().encode() for n, each in values.items()},
            "notebook": str(self.notebook),
            "folder": str(self.folder),
            "blobs": str(self.blobs),
            "python": environment.python_version if environment else "",
            "versions": versions,
        }

    def environment_of(self, cell: str) -> Environment | None:
        return self.environments.get(cell) or self.environment

    def _closure(self, name: str) -> Iterable[Name]:
        """The name, the classes and variants that it is made of, and the globals of its code."""
        found: dict[Name, None] = {}
        stack: list[Name] = [name]
        while stack:
            if (each := stack.pop()) in found:
                continue
            found[each] = None
            if (value := self.symbols.value(each)) and not self.symbols.pending(each):
                has_code = value.has(Trait.CODE)
                stack += (n for n in value.group.needs if has_code or not isinstance(n, str))
                if value.has(Trait.READS_ANY_GLOBAL):
                    stack += self.symbols.variables(with_pending=True)
        return found
