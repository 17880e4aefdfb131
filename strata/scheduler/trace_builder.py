"""Makes the trace of a run, from its inputs and the kernel's report."""

from __future__ import annotations

import asyncio
import time
from collections import Counter
from collections.abc import Collection, Iterable, Sequence

from msgspec import Struct
from msgspec.structs import replace

from strata.cache.dependencies import (
    LOCATION,
    VISIBLE_CONFIGS,
    EnvVariable,
    File,
    Import,
    Name,
    Resource,
    encode_names,
    encode_resources,
)
from strata.cache.file_index import MANY_FILES
from strata.cache.symbols import IMPORTED, NO_FILE, configs_hash
from strata.cache.trace import PARAMETERISED, Trace, to_json
from strata.cache.validator import CacheValidator
from strata.environments.distributions import EVERYTHING, pins_of
from strata.kernels.outputs import Output, is_closed_widget
from strata.kernels.requests import CellReport, Completed
from strata.languages.compiler import CompiledNotebook
from strata.scheduler.inputs import CellInputs
from strata.scheduler.outline import reachable_code
from strata_kernel.common import disk
from strata_kernel.common.disk import LOOKUPS
from strata_kernel.common.records import digest, is_local
from strata_kernel.rules import libraries

# A key in the notes of a run with parameters: the files that it made and deleted.
TEMPORARY = "temporary"


class _VisibleFiles(Struct, frozen=True):
    """The files of a run that the server may look at."""

    read: dict[Resource, str | None]
    written: dict[File, str | None]
    has_read_others: bool


class TraceBuilder:
    """The maker of traces. It stores none of them."""

    def __init__(self, cells: CompiledNotebook, validator: CacheValidator) -> None:
        self._cells, self._validator = cells, validator
        self._traces, self._files = validator.traces, validator.files

    def build(self, inputs: CellInputs, result: Completed, outputs: Sequence[Output] = ()) -> Trace:
        return _with_id(self._draft(inputs, result, outputs, self._visible_files(result.report)))

    async def build_in_thread(
        self, inputs: CellInputs, result: Completed, outputs: Sequence[Output]
    ) -> Trace:
        """Like `build`. The work for each file is done in a thread, if there are many."""
        if len(result.report.files_read) + len(result.report.files_written) <= MANY_FILES:
            return self.build(inputs, result, outputs)
        files = await asyncio.to_thread(self._visible_files, result.report)
        return await asyncio.to_thread(_with_id, self._draft(inputs, result, outputs, files))

    def _visible_files(self, report: CellReport) -> _VisibleFiles:
        read = {each: then for each, then in report.files_read.items() if self._may_see(each)}
        written = {file: now for file, now in report.files_written.items() if self._may_see(file)}
        hidden = report.files_read.keys() - read.keys() - report.files_written.keys()
        has_hidden = any(report.files_read[file] not in (None, disk.FOLDER) for file in hidden)
        return _VisibleFiles(read, written, has_hidden)

    def _draft(
        self, inputs: CellInputs, result: Completed, outputs: Sequence[Output], files: _VisibleFiles
    ) -> Trace:
        node, report, failure = inputs.cell.node, result.report, result.failure
        if report.environ:
            self._cells.known_secrets.add_set_by_cells(report.environ)
            self._traces.keep_off_disk(self._cells.known_secrets.unstorable)
        outputs = [output for output in outputs if not is_closed_widget(output)]
        read, written = files.read, files.written
        logs = self._link_to_writers(inputs, read, written, report.appended)
        for variable in map(EnvVariable, report.variables_read):
            read[variable] = self._files.fingerprint(variable)
        read.update(report.loaded.items())
        # These hid nothing: the kernel itself had imported those packages.
        shadows = self._validator.shadows.of(report.packages, self._files.disk)
        read.update(dict.fromkeys(shadows, disk.A_FILE))
        notes = dict(report.notes)
        if self._cells.parameter_values:
            notes[PARAMETERISED] = True
            notes |= {TEMPORARY: report.temporary} if report.temporary else {}
        reads = _reads(inputs, report)
        if report.location or _shows_path_in(outputs, inputs.request.options["root"]):
            reads[LOCATION] = digest(self._files.disk.root)
        environment, pins, code = node.environment, {}, None
        if environment:
            pins = dict(pins_of(environment, _modules_used(report)))
        if report.modules and not failure:
            values = {**inputs.request.values, **inputs.request.configs}
            code = reachable_code(self._validator, node, values, report.modules, read)
        looked_up = [n for n in inputs.mentioned if isinstance(n, str)] if report.looked_up else []
        volatile = report.volatile or node.analysis.volatile or inputs.volatile_reason
        if not volatile and files.has_read_others:
            volatile = "it read a file that the server may not check"
        return Trace(
            id="",
            key=node.key,
            cell=node.id,
            source=node.source,
            context=node.context,
            reads=reads,
            unseen=[*inputs.unseen, *looked_up],
            groups=report.groups,
            deleted=report.deleted,
            mutated=[*report.mutated, *written] if failure else report.mutated,
            packages=report.packages,
            libraries=report.libraries,
            environment=environment.fingerprint if environment else "",
            distributions=pins,
            local_code=code,
            files_read=read,
            files_written=written,
            logs=logs,
            signatures=report.signatures,
            volatile=volatile,
            chance=report.chance and inputs.cell.cell.language == "python",
            timers=report.timers,
            nonce=inputs.request.options["nonce"],
            created=time.time(),
            duration_ms=result.duration_ms,
            failure=failure,
            left_values=failure is not None and report.has_values,
            output_blobs=report.output_blobs,
            outputs_json=to_json(outputs) if outputs else "[]",
            notes=notes,
        )

    def _may_see(self, resource: Resource) -> bool:
        if isinstance(resource, File) and not resource.worker:
            return self._files.disk.may_see(resource.path)
        return True

    def _link_to_writers(
        self,
        inputs: CellInputs,
        read: dict[Resource, str | None],
        written: Collection[File],
        appended: Iterable[File],
    ) -> list[File]:
        """Turn a `stat` of, or an append to, a file from a cell above into a read of its version.

        Such a file also counts as read if native code that was not observed could reach it.
        Returns the logs: the files that were appended to and that no cell above wrote.
        """
        if not (read or written) or inputs.cell.node.id not in self._validator.positions:
            return []
        symbols, logs = inputs.table(self._validator), []
        for reach, then in list(read.items()):
            if isinstance(reach, File) and reach.aspect == "reach":
                for file in map(reach.child, disk.entries_in(then) or ()):
                    if file not in written and file not in read and symbols.value(file):
                        read[file] = self._files.read(file)
        candidates: Iterable[Resource] = read
        if len(read) > MANY_FILES:
            lookups = (replace(f, aspect=a) for f in symbols.written_files() for a in LOOKUPS)
            candidates = filter(read.__contains__, lookups)
        statted = [file for file in candidates if isinstance(file, File) and file.aspect in LOOKUPS]
        for file in (*statted, *(file for file in appended if file in written)):
            if above := symbols.value(file.content):
                for aspect in LOOKUPS:
                    read.pop(File(file.path, aspect, file.worker), None)
                read.setdefault(file.content, None if above.hash == NO_FILE else above.hash)
            elif file.aspect == "content" and not disk.is_database(file.path):
                logs.append(file)
        return logs


def _with_id(draft: Trace) -> Trace:
    writes = [(group.id, encode_names(group.hashes)) for group in draft.groups]
    read, written = encode_resources(draft.files_read), encode_resources(draft.files_written)
    identity = draft.key, encode_names(draft.reads), read, writes, written
    moment = draft.volatile and draft.created
    return replace(draft, id=digest(*identity, moment, draft.distributions))


def _modules_used(report: CellReport) -> frozenset[str]:
    """All of them, if the run was not traced to its end or asked what is installed."""
    asks = not libraries.INSPECT_PACKAGES.isdisjoint(report.packages)
    if asks or not report.has_values:
        return frozenset([EVERYTHING, *report.libraries])
    return frozenset([*report.libraries, *filter(is_local, report.packages)])


def _shows_path_in(outputs: Sequence[Output], folder: str) -> bool:
    """Whether a cell printed or returned a path in the folder. A warning's does not count."""
    texts = (
        each.get("text", "")
        if each.get("name") == "stdout"
        else each.get("data", {}).get("text/plain", "")
        for each in outputs
    )
    return any(folder in text for text in texts)


def _reads(inputs: CellInputs, report: CellReport) -> dict[Name, str | None]:
    """A value is read by its own hash, unless what it shares with its aliases came into play."""
    values, reads = inputs.request.values, dict(inputs.hashes)
    written = (name for group in report.groups for name in group.hashes)
    touched = {*written, *report.deleted, *report.regrouped}
    uses = Counter(values[name].group.id for name in inputs.group_hashes)
    for name, group_hash in inputs.group_hashes.items():
        if name in touched or uses[values[name].group.id] > 1:
            reads[name] = group_hash
    for name in report.state_read:
        reads[name] = values[name].hash if name in values else None
    reads[VISIBLE_CONFIGS] = configs_hash(inputs.request.configs, report.packages, report.libraries)
    reads.update(dict.fromkeys(map(Import, report.extended_by), IMPORTED.id))
    if report.looked_up:
        reads.update(inputs.mentioned)
    return {**reads, **inputs.aggregates}
