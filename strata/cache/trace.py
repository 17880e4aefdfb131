"""The record of one run of one cell, and its stored form."""

from __future__ import annotations

import base64
import json
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from itertools import islice
from typing import Any

import msgspec
from msgspec import Struct
from msgspec.structs import asdict, replace

from strata.cache.dependencies import (
    File,
    Fingerprints,
    LastExpression,
    Name,
    NamedValue,
    NotebookValue,
    decode,
    decode_resource,
    encode,
    encode_names,
    encode_resource,
    encode_resources,
)
from strata.cache.file_index import MANY_FILES, FileIndex, summary_of
from strata.notebook.redaction import Redactor
from strata_kernel.common.disk import FOLDER, is_database, without_journal
from strata_kernel.common.packed import PACKED_MIME
from strata_kernel.common.records import SUMMARIES, Group, Stored, Trait, digest

_INTERRUPTIONS = ("cancelled", "timeout", "kernel_died", "refused", "internal")
_REQUIRED = frozenset({"id", "key", "cell", "source", "context", "outputs_json"})
_ENCODERS: Mapping[str, Callable[[Any], Any]] = {
    "groups": lambda groups: [group.encode() for group in groups],
    "deleted": lambda names: [encode(name) for name in names],
    "mutated": lambda names: [encode(name) for name in names],
    "files_read": encode_resources,
    "files_written": encode_resources,
    "logs": lambda files: [encode_resource(file) for file in files],
    "failure": asdict,
    "local_code": asdict,
}
_LARGE_CHARACTERS = 1 << 18  # Of outputs.
PARAMETERISED = "parameterised"  # In the notes of a run that was given parameters.
_CHANGED_LATE = "changed_late"  # In the notes: see `Trace.changed_late`.
to_json = json.JSONEncoder(separators=(",", ":")).encode


class Failure(Struct, frozen=True, forbid_unknown_fields=True):
    """Why a cell did not finish."""

    message: str
    traceback: str | None = None  # With IPython's colours.
    code: str | None = None  # Such as "cancelled" or "timeout". None if the cell's code raised.
    missing_module: str | None = None

    def masked(self, redactor: Redactor) -> Failure:
        message, traceback = redactor.data((self.message, self.traceback))
        return replace(self, message=message, traceback=traceback)


class AliasGroup(Struct, frozen=True):
    """Values that share a mutable object, and so are stored and loaded together."""

    id: str
    hashes: Mapping[Name, str]  # Of each value by itself.
    stored: Stored | None = None  # Where the pickle is. None: only a replay brings the values back.
    traits: frozenset[Trait] = frozenset()
    needs: Sequence[Name] = ()  # The globals and classes that using the values may read.
    assigns: Sequence[str] = ()  # The globals that their code may bind.
    effects: Sequence[str] = ()  # The calls by which their code may configure a library.
    logs_to: Sequence[str] = ()  # For `logging`'s configuration: the variables that it writes to.
    packages: Sequence[str] = ()
    paths: Sequence[str] = ()
    copied: Stored | None = None  # Instead of `stored`, if they share memory. See `for_reading`.

    @classmethod
    def decode(cls, group: Group) -> AliasGroup:
        fields: dict[str, Any] = {**group}
        fields["hashes"] = {decode(name): each for name, each in group["hashes"].items()}
        fields["traits"] = frozenset(map(Trait, group.get("traits", ())))
        fields["needs"] = [decode(name) for name in group.get("needs", ())]
        return cls(**fields)

    def encode(self) -> Group:
        fields: Any = {key: each for key, each in asdict(self).items() if each or each == {}}
        fields["hashes"] = encode_names(self.hashes)
        if self.traits:
            fields["traits"] = sorted(trait.value for trait in self.traits)
        if self.needs:
            fields["needs"] = [encode(name) for name in self.needs]
        return fields

    def without_pickle(self) -> AliasGroup:
        return replace(self, stored=None, copied=None)

    @property
    def is_readable(self) -> bool:
        return self.stored is not None or self.copied is not None

    def for_reading(self) -> AliasGroup:
        """The group for a reader outside the notebook's cells, to whom a copy is as good."""
        return replace(self, stored=self.copied, copied=None) if self.copied else self

    @property
    def blobs(self) -> list[str]:
        stored = self.stored or self.copied or Stored()
        pickles = filter(None, (stored.get("pickle"), stored.get("code")))
        return [*pickles, *stored.get("buffers", ())]

    @property
    def inline(self) -> bytes:
        """The pickle, if it is small enough to be in the trace itself."""
        return base64.b64decode((self.stored or self.copied or Stored()).get("inline", ""))

    @property
    def needs_replay(self) -> bool:
        """Whether it lives only in its kernel. Last expressions, seldom read, do not count."""
        return self.stored is None and not all(isinstance(n, LastExpression) for n in self.hashes)


class LocalCode(Struct, frozen=True):
    """The part of the user's own modules that a run could reach. See `analysis.local_code`."""

    modules: Sequence[str]  # Paths, which are among the files that it read.
    roots: Sequence[str]
    hash: str


class Trace(Struct, frozen=True, dict=True, weakref=True):
    """What one run of a cell read and wrote, by hash, and what it showed.

    It holds, and so stands in for running the cell, while the cell has the same `key` and all that
    it read still hashes the same.
    """

    id: str  # The same for runs that read and wrote the same.
    key: str  # A hash of `cell`, `source` and `context`.
    cell: str
    source: str  # A hash of the source. Empty for a part of a run, such as one pass of a loop.
    context: Mapping[str, str]  # Hashes of the parts of its environment.
    reads: Mapping[Name, str | None]  # None: no cell above had bound the name.
    unseen: Sequence[str] = ()  # Variables that it read although its source does not name them.
    groups: Sequence[AliasGroup] = ()  # What it wrote.
    deleted: Sequence[Name] = ()
    mutated: Sequence[Name] = ()  # Changed in place or, if it failed, changed in any way.
    packages: Sequence[str] = ()  # The top-level modules that it used.
    libraries: Sequence[str] = ()  # The installed ones, with all that they import or tried to.
    environment: str = ""  # The fingerprint of all that was installed.
    distributions: Mapping[str, str] = {}  # The part of that which it depends on. See `pins_of`.
    local_code: LocalCode | None = None
    files_read: Fingerprints = {}
    files_written: Mapping[File, str | None] = {}
    logs: Sequence[File] = ()  # Those of `files_written` that it only appended to.
    signatures: Mapping[str, Sequence[Any]] = {}  # By path: a file's signature, then its hash.
    volatile: str = ""  # Why another run could give another result, if it could.
    chance: bool = False  # It drew random numbers that no seed decides.
    timers: Sequence[str] = ()  # The variables that it set to a timer's reading.
    nonce: str = ""  # Tells the unstored values of a forced rerun from those of the run before.
    created: float = 0.0
    duration_ms: float = 0.0
    failure: Failure | None = None  # A failed run is shown, but never reused.
    left_values: bool = False  # It failed, and `groups` holds what it had done by then.
    is_partial: bool = False  # It was stopped and kept, or `amended`: no fresh run gives it.
    output_blobs: Sequence[str] = ()
    outputs_json: str = "[]"
    notes: Mapping[str, Any] = {}  # Whatever the cell's kind needs to know later.

    @classmethod
    def decode(cls, body: Mapping[str, Any], outputs_json: str) -> Trace:
        """The inverse of `encode`. Raises ValueError for anything that is not a trace."""
        try:
            stored = msgspec.convert(body, _StoredTrace)
            written = {_decode_file(path): each for path, each in stored.files_written.items()}
            typed: dict[str, Any] = {
                "reads": {decode(name): each for name, each in stored.reads.items()},
                "groups": [AliasGroup.decode(group) for group in stored.groups],
                "deleted": [decode(name) for name in stored.deleted],
                "mutated": [decode(name) for name in stored.mutated],
                "files_read": {decode_resource(r): each for r, each in stored.files_read.items()},
                "files_written": written,
                "logs": [_decode_file(path) for path in stored.logs],
            }
        except (KeyError, TypeError):
            raise ValueError("a field is missing") from None
        return cls(**asdict(stored) | typed, outputs_json=outputs_json)

    def encode(self) -> str:
        """All of it but the outputs and what is empty, as JSON."""
        body = {key: each for key, each in asdict(self).items() if each or key in _REQUIRED}
        del body["outputs_json"]
        body["reads"] = encode_names(self.reads)
        for key in body.keys() & _ENCODERS:
            body[key] = _ENCODERS[key](body[key])
        return _in_pieces(body) if self.has_many_files else to_json(body)

    def failed(self, failure: Failure) -> Trace:
        """This run, had it failed at its very end."""
        mutated = sorted({*self.mutated, *self.writes, *self.deleted}, key=encode)
        return replace(
            self, groups=(), deleted=(), mutated=mutated, failure=failure, left_values=False
        )

    def kept(self) -> Trace:
        """This stopped run, as a partial result."""
        return replace(
            self,
            id=digest(self.id, "partial"),
            failure=None,
            left_values=False,
            is_partial=True,
            mutated=[name for name in self.mutated if not isinstance(name, File)],
            outputs_json=to_json([each for each in self.outputs if each["output_type"] != "error"]),
        )

    def amended(self, groups: Sequence[AliasGroup], summaries: Mapping[str, Any]) -> Trace:
        """This run with values that its threads or widgets changed later, as a partial result."""
        names = {name for group in groups for name in group.hashes}
        changed = {*self.changed_late, *(name for name in names if isinstance(name, str))}
        described = {**self.notes.get(SUMMARIES, {}), **summaries}
        return replace(
            self,
            id=digest(self.id, [group.id for group in groups]),
            groups=[*(old for old in self.groups if not names.issuperset(old.hashes)), *groups],
            deleted=[name for name in self.deleted if name not in names],
            is_partial=True,
            notes={**self.notes, _CHANGED_LATE: sorted(changed), SUMMARIES: described},
        )

    @property
    def changed_late(self) -> Sequence[str]:
        """The variables that threads or widgets' callbacks changed after it had ended."""
        return self.notes.get(_CHANGED_LATE, ())

    @property
    def partial_work(self) -> str:
        """What a new run would discard, in words. Empty unless it is a partial result."""
        if names := ", ".join(self.changed_late):
            return f"what widgets or threads did to {names}"
        return "what was kept when it was stopped" if self.is_partial else ""

    def shows_a_secret(self, redactor: Redactor) -> bool:
        """Whether one is in its outputs, its failure, its notes or the names of its files."""
        if not redactor:
            return False
        names = [repr(each) for each in (self.notes, *self.files_read, *self.files_written)]
        rest = " ".join(names)
        return (
            redactor.is_in_outputs(self.outputs)
            or (self.failure is not None and self.failure.masked(redactor) != self.failure)
            or redactor.text(rest) != rest
        )

    def keeps_open(self, file: File) -> bool:
        """Whether the file is one that this run left open, for the cells below to write to."""
        paths = {file.path, without_journal(file.path)}
        may_reopen = is_database(file.path)  # A library's own pickle may do so unseen.
        objects = (group for group in self.groups if Trait.MUTABLE in group.traits)
        live = (
            g
            for g in objects
            if g.stored is None or Trait.REOPENS in g.traits or (may_reopen and g.packages)
        )
        return not file.worker and any(not paths.isdisjoint(g.paths) for g in live)

    @property
    def has_many_files(self) -> bool:
        return len(self.files_read) > MANY_FILES

    @property
    def is_large(self) -> bool:
        """Whether going through it would hold up an event loop."""
        is_packed = len(self.outputs_json) > _LARGE_CHARACTERS or PACKED_MIME in self.outputs_json
        return is_packed or len(self.files_read) + len(self.files_written) > MANY_FILES

    @cached_property
    def file_summary(self) -> dict[str, str | None]:
        return summary_of(self.files_read)

    @cached_property
    def file_index(self) -> FileIndex:
        return FileIndex(self.files_read)

    @cached_property
    def outputs(self) -> list[dict[str, Any]]:
        return json.loads(self.outputs_json)

    @cached_property
    def writes(self) -> dict[Name, str]:
        return {name: each for group in self.groups for name, each in group.hashes.items()}

    @cached_property
    def loads(self) -> dict[NotebookValue, str | None]:
        """What it took from other notebooks, in order."""
        return {r: then for r, then in self.files_read.items() if isinstance(r, NotebookValue)}

    @cached_property
    def named_loads(self) -> list[NamedValue]:
        return [each for each in self.files_read if isinstance(each, NamedValue)]

    @property
    def is_parameterised(self) -> bool:
        return PARAMETERISED in self.notes

    @cached_property
    def input_key(self) -> str:
        """The same for runs of one source that read the same. The store keeps only the latest."""
        if self.failure:
            return digest(self.key, None)
        files = encode_resources(self.files_read) if self.files_read else {}
        reads = sorted((encode(name), each) for name, each in self.reads.items())
        pins = [sorted(self.distributions.items())] if self.distributions else []
        partial = ["partial"] if self.is_partial else []  # It must not replace a whole result.
        return digest(self.key, (reads, sorted(files.items())), *pins, *partial)

    @property
    def stored_variables(self) -> dict[str, str]:
        """The variables that it wrote and that can be loaded, with their hashes."""
        stored = (group.hashes.items() for group in self.groups if group.is_readable)
        return {name: each for items in stored for name, each in items if isinstance(name, str)}

    @property
    def blobs(self) -> set[str]:
        return {*self.output_blobs, *(blob for group in self.groups for blob in group.blobs)}

    @property
    def interrupted(self) -> bool:
        """Whether it was stopped from outside, and so says nothing of what the cell would do."""
        code = (self.failure and self.failure.code) or ""
        return code in _INTERRUPTIONS or code.startswith("worker_")

    @property
    def cancelled(self) -> bool:
        return self.failure is not None and self.failure.code == "cancelled"

    @property
    def was_stopped(self) -> bool:
        """Whether a cancel or its time limit ended it."""
        return self.failure is not None and self.failure.code in ("cancelled", "timeout")

    @property
    def has_side_effects(self) -> bool:
        """Whether running the cell again would repeat something outside the kernel."""
        return bool(self.volatile or self.files_written)

    @property
    def is_safe_to_repeat(self) -> bool:
        """Making a folder that is already there does nothing."""
        return not self.volatile and all(now == FOLDER for now in self.files_written.values())


class _StoredTrace(Struct):
    """A trace as format 1 stores it, with every dependency spelled as a string."""

    id: str
    key: str
    cell: str
    source: str
    context: dict[str, str]
    reads: dict[str, str | None]
    unseen: Sequence[str] = ()
    groups: Sequence[Group] = ()
    deleted: Sequence[str] = ()
    mutated: Sequence[str] = ()
    packages: Sequence[str] = ()
    libraries: Sequence[str] = ()
    environment: str = ""
    distributions: dict[str, str] = {}
    local_code: LocalCode | None = None
    chance: bool = False
    timers: Sequence[str] = ()
    left_values: bool = False
    is_partial: bool = False
    files_read: dict[str, str | None] = {}
    files_written: dict[str, str | None] = {}
    logs: Sequence[str] = ()
    signatures: dict[str, list[Any]] = {}
    volatile: str = ""
    nonce: str = ""
    created: float = 0.0
    duration_ms: float = 0.0
    failure: Failure | None = None
    output_blobs: Sequence[str] = ()
    notes: dict[str, Any] = {}


def _in_pieces(value: Any) -> str:
    """`to_json`, which lets other threads run between a dict's thousands of entries."""
    if not isinstance(value, dict) or not all(isinstance(key, str) for key in value):
        return to_json(value)
    if len(value) <= MANY_FILES:
        pieces = [f"{to_json(key)}:{_in_pieces(each)}" for key, each in value.items()]
    else:
        pieces, entries = [], iter(value.items())
        while piece := dict(islice(entries, MANY_FILES)):
            pieces.append(to_json(piece)[1:-1])
    return f"{{{','.join(pieces)}}}"


def _decode_file(text: str) -> File:
    resource = decode_resource(text)
    return resource if isinstance(resource, File) else File(text)
