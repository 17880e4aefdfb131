"""The record of one run of one cell."""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any

from msgspec import Struct
from msgspec.structs import replace

from strata_kernel.common.disk import is_database
from strata_kernel.common.records import Group, blobs_of, digest

VARIABLE = "env:"  # Among the files read: a variable that the kernel inherited.
AFAR = "worker://"  # Then a worker's name, and the path of a file there.
INTERRUPTIONS = ("cancelled", "timeout", "kernel_died", "refused", "internal")


class Trace(Struct, frozen=True, dict=True):
    """What a cell read and wrote, by hash, and what it showed.

    It holds for any cell with its `key` whose reads all still hash the same.
    """

    id: str  # The same for runs that read and wrote the same.
    key: str
    cell: str
    source: str  # With `context`, what `key` is made of.
    context: Mapping[str, str]
    reads: Mapping[str, str | None]  # None: no cell above had bound the name.
    unseen: Sequence[str] = ()  # Those that only running it showed it to read.
    groups: Sequence[Group] = ()
    deleted: Sequence[str] = ()
    mutated: Sequence[str] = ()
    packages: Sequence[str] = ()
    files_read: Mapping[str, str | None] = {}
    files_written: Mapping[str, str | None] = {}
    logs: Sequence[str] = ()  # Files written that it only appended to, and no cell above began.
    signatures: Mapping[str, Sequence[Any]] = {}
    volatile: str = ""
    nonce: str = ""
    created: float = 0.0
    duration_ms: float = 0.0
    failure: Mapping[str, Any] | None = None  # A failed run is shown, but never reused.
    output_blobs: Sequence[str] = ()
    outputs_json: str = "[]"
    notes: Mapping[str, Any] = {}  # What its kind needs to know later.

    def failed(self, failure: Mapping[str, Any]) -> Trace:
        """This run, had it failed at its very end."""
        mutated = sorted({*self.mutated, *self.writes, *self.deleted})
        return replace(self, groups=(), deleted=(), mutated=mutated, failure=failure)

    def keeps_open(self, path: str) -> bool:
        """Whether it leaves a live connection to this database."""
        live = (group for group in self.groups if "stored" not in group)
        return is_database(path) and any(path in group.get("paths", ()) for group in live)

    @cached_property
    def outputs(self) -> list[dict[str, Any]]:
        return json.loads(self.outputs_json)

    @cached_property
    def writes(self) -> dict[str, str]:
        return {name: each for group in self.groups for name, each in group["hashes"].items()}

    @cached_property
    def slot(self) -> str:
        """The same for runs that read the same, of which only the latest is kept."""
        reads = sorted(self.reads.items()), sorted(self.files_read.items())
        return digest(self.key, None if self.failure else reads)

    @property
    def blobs(self) -> set[str]:
        return {*self.output_blobs, *(blob for group in self.groups for blob in blobs_of(group))}

    @property
    def interrupted(self) -> bool:
        """It was stopped from outside, so it says nothing of what the cell would do."""
        code = (self.failure or {}).get("code") or ""
        return code in INTERRUPTIONS or code.startswith("worker_")

    @property
    def cancelled(self) -> bool:
        return self.failure is not None and self.failure.get("code") == "cancelled"

    @property
    def is_part(self) -> bool:
        """It is of a step within a run, which no cell shows."""
        return not self.source

    @property
    def reaches_outside(self) -> bool:
        return bool(self.volatile or self.files_written)
