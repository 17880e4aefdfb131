"""Confining a tenant's kernels and dependency builds, for service mode."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol


@dataclass(frozen=True, slots=True)
class Command:
    arguments: Sequence[str]
    cwd: Path
    variables: Mapping[str, str]

    def options(self) -> dict[str, Any]:
        return {"cwd": self.cwd, "env": self.variables, "start_new_session": True}


class Sandbox(Protocol):
    @property
    def variables(self) -> Mapping[str, str]: ...

    def confine(
        self, command: Command, reads: Iterable[Path | None] = (), writes: Iterable[Path] = ()
    ) -> Command: ...
