"""Adds to each result's record what its trace lacks: the source, parameters, origins and commit."""

from __future__ import annotations

import asyncio
import math
import time
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import msgspec
from msgspec.structs import replace

from strata.analysis import local_code
from strata.cache.dependencies import After, File, Name, encode
from strata.cache.history import Definition, Entry, Input, ResultRecord, encode_record
from strata.cache.trace import Trace
from strata.cache.validator import CacheValidator
from strata.environments.work_tree import WorkTree
from strata.languages.compiler import CompiledCell, CompiledNotebook
from strata.notebook.git import find_repository
from strata.notebook.redaction import Redactor
from strata.notebook.secrets import without_written_secrets
from strata_kernel.common.records import SUMMARIES, digest

_MOST_DEFINITION_CHARACTERS = 20_000
_MOST_KNOWN_MODULES = 100

Definitions = dict[str, dict[str, Definition]]


class HistoryRecorder:
    """The maker of the history's entries for one runner."""

    def __init__(
        self, cells: CompiledNotebook, validator: CacheValidator, work_tree: WorkTree
    ) -> None:
        self._cells, self._validator, self.work_tree = cells, validator, work_tree
        self._started: dict[str, CompiledCell] = {}  # As they were then, in this build.
        self._began = math.inf  # When its first cell did.
        self._git: asyncio.Future[str] | None = None
        self._pending: set[asyncio.Future[str]] = set()
        self._parameters: tuple[object, dict[str, str]] = None, {}
        self._definitions: dict[object, Definitions] = {}

    def begin_run(self) -> None:
        self._started, self._began, self._git = {}, math.inf, None

    def note_start(self, cell: CompiledCell) -> None:
        """A build's first cell starts a look at git, once it is sent. A cache hit needs none."""
        self._started[cell.node.id] = cell
        if self._git is None:
            self._began, self._git = time.time(), asyncio.create_task(self._look_at_git())

    def entry_maker(self, trace: Trace) -> Callable[[], Entry]:
        """For a successful run of a whole cell, here or on the machine that shared it.

        What an edit or a later cell could change is read now. The function does the rest.
        """
        cells = (self._started.get(trace.cell), self._cells.by_id.get(trace.cell))
        cell = next((each for each in cells if each and each.node.key == trace.key), None)
        parameters, origins = self._parameter_texts(), dict(self._origins(trace))
        definitions = self._reached_definitions(trace)
        secrets = self._cells.known_secrets.unstorable

        def make() -> Entry:
            record = ResultRecord.of(trace)
            record = replace(
                record,
                text=cell.cell.source if cell else None,
                parameters=parameters,
                inputs=record.inputs | origins,
                definitions=definitions,
            )
            return Entry(masked(record, secrets), trace.input_key, self._git_state(record))

        return make

    async def wait(self) -> None:
        """Wait until every entry has its git commit."""
        self._validator.traces.make_entries()
        if self._pending:
            await asyncio.wait(self._pending)

    async def _look_at_git(self) -> str:
        """A thread competes with the event loop for the interpreter, so none starts in vain."""
        file = self._cells.notebook.storage.settings_file
        if not find_repository(file.parent):
            return ""
        return await asyncio.to_thread(self.work_tree.state, file)

    def _git_state(self, record: ResultRecord) -> str:
        """If git has yet to answer, the entry is completed once it has."""
        if self._git is None or record.created < self._began:
            return ""
        if self._git.done():
            return "" if self._git.cancelled() or self._git.exception() else self._git.result()

        def complete(git: asyncio.Future[str]) -> None:
            self._pending.discard(git)
            if not (git.cancelled() or git.exception()) and git.result():
                self._validator.traces.set_git_state(record, git.result())

        self._pending.add(self._git)
        self._git.add_done_callback(complete)
        return ""

    def _parameter_texts(self) -> dict[str, str]:
        values = self._cells.parameter_values
        if values is not self._parameters[0]:
            self._parameters = values, _texts(values, self._cells.secrets) if values else {}
        return self._parameters[1]

    def _origins(self, trace: Trace) -> Iterator[tuple[str, Input]]:
        """What the run read that a parameter or a cell above gave it."""
        validator, given = self._validator, self._cells.parameters.values
        if trace.cell not in validator.positions:
            return
        symbols = validator.symbols_before(trace.cell)
        read: dict[Name, str | None] = {**trace.reads}
        read |= symbols.files_concerned(trace).items() if symbols.has_files else ()
        found = [
            (name, value)
            for name, then in read.items()
            if (value := symbols.value(name))
            and (value.hash == then or symbols.group_hash(value) == then)
        ]
        for name, value in found:
            if isinstance(name, str) and value == given.get(name):
                text = self._parameter_texts().get(name, "")
                yield name, Input(value.hash, text=text, is_parameter=True)
            elif writer := validator.standing_trace(value.cell):
                yield encode(name), Input(value.hash, value.cell, writer.id, _text(writer, name))
        for name, then in trace.reads.items():
            if isinstance(name, After) and then:
                yield encode(name), Input(then, name.cell, then)

    def _reached_definitions(self, trace: Trace) -> Definitions:
        files, code = self._validator.files, trace.local_code
        modules = {
            each.path: then
            for each, then in trace.files_read.items()
            if then and isinstance(each, File) and each.path.endswith(".py")
            if each == File(each.path) and files.fingerprint(each) == then
        }
        if not modules:
            return {}
        key = *modules.items(), code and code.hash
        if key not in self._definitions:
            if len(self._definitions) > _MOST_KNOWN_MODULES:
                self._definitions.clear()
            sources = files.sources(list(modules)) or {}
            texts = local_code.definitions(sources, code.roots if code else None)
            self._definitions[key] = _as_definitions(texts)
        return self._definitions[key]


def masked(record: ResultRecord, redactor: Redactor) -> ResultRecord:
    """A copy with no secret in it. In source, one that is a plain word stays."""
    if not redactor or redactor.text(body := encode_record(record)) == body:
        return record
    fields = redactor.data(msgspec.to_builtins(record))
    fields |= {"cell": record.cell, "text": record.text and redactor.code(record.text)}
    return msgspec.convert(fields, ResultRecord)


def _texts(values: Mapping[str, Any], secrets: list[str]) -> dict[str, str]:
    """As a kernel would summarise them, which masks passwords and what has a secret's name."""
    from strata_kernel.summaries import summarise

    return {name: each.get("text", "") for name, each in summarise(values, values, secrets).items()}


def _text(writer: Trace, name: Name) -> str:
    match writer.notes.get(SUMMARIES):
        case dict(summaries) if isinstance(summary := summaries.get(name), dict):
            return str(summary.get("text", ""))
    return ""


def _as_definitions(texts: Mapping[str, Mapping[str, str]]) -> Definitions:
    found: Definitions = {path: {} for path in texts}
    room = _MOST_DEFINITION_CHARACTERS
    for path, named in texts.items():
        for name, text in named.items():
            room -= len(kept := text if len(text) <= room else "")
            found[path][name] = Definition(digest(text)[:12], without_written_secrets(kept))
    return found
