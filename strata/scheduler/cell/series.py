"""Several orders of one cell, such as the passes of a loop, and the one trace that they make."""

from __future__ import annotations

import time
from collections.abc import Mapping, Sequence
from typing import Any

from msgspec.structs import asdict, replace

from strata.cache.trace import Trace
from strata.cache.validator import is_derived
from strata.kernels.outputs import Failure
from strata.scheduler.cell.execution import Execution
from strata_kernel.common import disk
from strata_kernel.common.records import Group, digest


class Series:
    """`start` is the state above the cell, which later edits leave alone."""

    def __init__(self, execution: Execution) -> None:
        self._execution = execution
        self.start = execution.bench.survey.state_before(execution.step.cell.id).copy()
        self._whole = execution.order(state=self.start)
        self.clear()

    def clear(self) -> None:
        self._reads: dict[str, str | None] = {}
        self._standing: dict[str, Group | None] = {}  # None: deleted.
        self._groups: list[Group] = []
        self._files_read: dict[str, str | None] = {}
        self._files_written: dict[str, str | None] = {}
        self._logs: list[str] = []
        self._parts: list[Trace] = []

    @property
    def written(self) -> list[str]:
        return [name for name, group in self._standing.items() if group and name[0] != "@"]

    def add(self, trace: Trace) -> None:
        self._parts.append(trace)
        for name, then in trace.reads.items():
            if name not in self._standing and not is_derived(name):
                self._note_read(name, then)
        for view, then in trace.files_read.items():
            if disk.path_of(view) not in self._files_written:
                self._files_read.setdefault(view, then)
        self._logs += (path for path in trace.logs if path not in self._files_written)
        self._files_written.update(trace.files_written)
        self._standing.update({name: group for group in trace.groups for name in group["hashes"]})
        self._standing.update(dict.fromkeys(trace.deleted))
        self._groups += trace.groups

    def _note_read(self, name: str, then: str | None) -> None:
        value = self.start.value(name)
        if value and value.hash != then:  # What it shares with other values came into play.
            self._reads[name] = self.start.group_hash(value)
        else:
            self._reads.setdefault(name, value.hash if value else None)

    def trace(self, failure: Failure | None, notes: Mapping[str, Any], volatile: str = "") -> Trace:
        parts, ledger = self._parts, self._execution.bench.ledger
        packages = sorted({package for part in parts for package in part.packages})
        duration_ms = sum(part.duration_ms for part in parts)
        outputs = self._execution.collector.outputs
        whole = self._whole.trace({"packages": packages}, outputs, duration_ms)
        reads, files_read = {**whole.reads, **self._reads}, dict(self._files_read)
        for view in files_read if self._files_written else ():
            if view.startswith((disk.LIST, disk.GLOB, disk.TREE)):
                files_read[view] = ledger.look_now(view)  # Its own files are no change.
        trace = replace(
            whole,
            id=digest(whole.key, reads, [part.id for part in parts]),
            reads=reads,
            unseen=sorted({name for part in parts for name in part.unseen}),
            groups=[g for g in self._groups if any(self._standing[n] is g for n in g["hashes"])],
            deleted=[name for name, group in self._standing.items() if group is None],
            mutated=sorted({n for p in parts for n in p.mutated if p.failure or n in self._reads}),
            files_read=files_read,
            files_written=self._files_written,
            logs=self._logs,
            signatures={
                view: signature
                for part in reversed(parts)
                for view, signature in part.signatures.items()
                if view in files_read
            },
            volatile=next((part.volatile for part in parts if part.volatile), volatile),
            created=time.time(),
            output_blobs=sorted({blob for part in parts for blob in _shown_blobs(part)}),
            notes=notes,
        )
        return trace.failed(asdict(failure)) if failure else trace


def _shown_blobs(part: Trace) -> Sequence[str]:
    return part.output_blobs if '"table":"' in part.outputs_json else ()


def failure_of(trace: Trace) -> Failure | None:
    return Failure(**trace.failure) if trace.failure else None
