"""Snapshots of values, and how they are saved to blobs and loaded again."""

from __future__ import annotations

import base64
import gc
import io
import json
import linecache
import math
import pickle
import sys
import time
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache
from itertools import chain, compress, filterfalse, islice, repeat
from typing import Any

from strata_kernel.common.blobs import Blobs, Bytes, hash_bytes
from strata_kernel.common.records import Stored, Trait, digest
from strata_kernel.tracing import arrays, definitions, object_types, restore, trees
from strata_kernel.tracing.memory import MemoryBudget
from strata_kernel.tracing.records import RecordType
from strata_kernel.tracing.shared_memory import MemoryUse

_OWN_BLOB_BYTES = 1 << 16
_LARGE_BYTES = 1 << 18
_INLINE_BYTES = 1024  # Most values are this small, and a file costs more than the cell did.
OPTIONS = "display options"  # No variable can have this name.
_OWN_COLUMN_BYTES = 1 << 20
UNCHECKED_BYTES = 1 << 20  # How much is pickled between two looks at the memory that is left.
PICKLED_NAN = b"G\x7f\xf8\0\0\0\0\0\0"

# A function of `restore`, the object that it changes once the values are loaded, and its argument.
Amendment = tuple[Callable[[Any, Any], None], object, Any]


@dataclass(frozen=True)
class NotebookScope:
    """The globals and classes that the notebook's functions and instances refer to."""

    namespace: dict[str, Any]
    classes: definitions.ClassRegistry


@dataclass(frozen=True)
class ImportedName:
    """A stand-in for a module's attribute, which is imported again rather than stored."""

    module: str
    name: str
    is_called: bool = False  # It stands for what the attribute returns.


class SnapshotAbandoned(Exception):
    """The values are too slow or too large to walk."""


@dataclass
class Snapshot:
    """The result of pickling some values once: their hash, their bytes, and what they reach."""

    chunks: list[Bytes] = field(default_factory=list)  # The pickle.
    buffers: list[memoryview] = field(default_factory=list)  # Its out-of-band buffers.
    locations: list[tuple[str, int]] = field(default_factory=list)  # Each function's file and line.
    storable: bool = True  # Loading the pickle gives a faithful copy.
    loses_sharing: bool = False  # Except that objects which share memory would each get their own.
    doubtful: bool = False  # The copy may differ in some way, so a replay is the safer choice.
    complete: bool = True  # False when the walk was abandoned, so the values may reach anything.
    ran_out_of_memory: bool = False  # Why it was abandoned, if not for its deadline or size.
    plain: bool = False  # The pickler met only built-in containers, numbers and text.
    record_type: RecordType | None = None  # Set if the only value is a list of such records.
    # As in `Group`:
    traits: set[Trait] = field(default_factory=set)
    needs: set[str] = field(default_factory=set)
    assigns: set[str] = field(default_factory=set)
    effects: set[str] = field(default_factory=set)
    packages: set[str] = field(default_factory=set)
    paths: set[str] = field(default_factory=set)
    # Objects, by id, that are special when looking for aliases:
    by_reference: set[int] = field(default_factory=set)  # Pickled as a name to import.
    indexes: set[int] = field(default_factory=set)  # pandas shares these, and hardly changes them.
    frame_roots: dict[int, object] = field(default_factory=dict)  # Frames' copy-on-write arrays.
    foreign_memory: set[int] = field(default_factory=set)  # Memory whose sharing pickle loses.
    memory: MemoryUse = field(default_factory=MemoryUse)  # The same, but found by address.
    hidden: dict[int, object] = field(default_factory=dict)  # Held, but left out of the pickle.
    in_columns: dict[int, object] = field(default_factory=dict)  # Pickled by `records`, unlisted.
    pointers: set[int] = field(default_factory=set)  # What unpicklable native objects may hold.
    weak_references: set[int] = field(default_factory=set)
    widgets: list[object] = field(default_factory=list)
    viewed: Collection[int] = ()  # As given to `take_snapshot`.
    # What needs a closer look:
    suspects: list[object] = field(default_factory=list)  # Their own pickling may drop something.
    dtype_nans: int = 0  # How many NaNs in the pickle only describe a frame's columns.
    has_own_hashes: bool = False  # An object's hash depends on its attributes.
    has_native_state: bool = False  # An opaque object could hold a function where none can see it.
    filled: set[tuple[int, str]] = field(default_factory=set)  # Cached properties, by owner's id.
    pickler_parts: list[object] = field(default_factory=list)  # The pickler's own, not the values'.
    blocks: set[int] = field(default_factory=set)  # Frames' arrays, which have a row per column.
    # By id, their buffers, each with the size of a column:
    column_bytes: dict[int, tuple[object, int]] = field(default_factory=dict)
    parts: list[list[memoryview]] = field(default_factory=list)  # Each buffer's blobs.
    pickle_hash: str = ""
    part_hashes: list[str] = field(default_factory=list)
    digest: str = ""  # The hash of the pickle and its buffers together.
    fingerprint: str = ""  # Covers what the pickle leaves out too. Good only in this process.
    pickler: pickle.Pickler | None = None  # Kept for its memo of the objects that it met.
    deadline: float = math.inf  # In thread time.
    tree: Mapping[str, object] | None = None  # The values, if `trees` has yet to pickle them.
    _unchecked_bytes: int = 0
    _budget: MemoryBudget | None = None
    _objects: list[object] | None = None
    _mutables: dict[int, object] | None = None

    @property
    def mutables(self) -> Mapping[int, object]:
        """The objects in the values that could change, by id. Holding this keeps the ids valid."""
        if self._mutables is None:
            objects = self.objects()
            mutable_types = set(filterfalse(object_types.is_immutable, set(map(type, objects))))
            objects = list(compress(objects, map(mutable_types.__contains__, map(type, objects))))
            self._mutables = dict(zip(map(id, objects), objects, strict=True)) | self.in_columns
            for each in (*self.by_reference, *map(id, self.pickler_parts)):
                self._mutables.pop(each, None)
        return self._mutables

    def objects(self) -> list[object]:
        """All that the pickler met, but for numbers."""
        if self.pickler is None:
            return []
        # A copy of the memo takes a second for each million objects.
        if self.size() > _LARGE_BYTES and _collector_sees_memo():
            return gc.get_referents(self.pickler)
        self._objects = self._objects or [each for _, each in self.pickler.memo.copy().values()]
        return self._objects

    @classmethod
    def of_frame(cls, frame: Any, digest: str) -> Snapshot:
        """The snapshot of a frame known to be unchanged, good only for finding its aliases."""
        roots = arrays.roots_of(frame)
        held = {id(frame): frame}
        snapshot = cls(digest=digest, fingerprint=digest, frame_roots=roots, _mutables=held)
        snapshot.memory.add_frame(frame)
        return snapshot

    @classmethod
    def of_tree(cls, values: Mapping[str, object]) -> Snapshot:
        """The snapshot of one large value, by `trees`. Raises `trees.NotATreeError`."""
        content, held = trees.hash_tree(*values.values())
        both = digest(*values, content)
        return cls(plain=True, digest=both, fingerprint=both, tree=values, _mutables=held)

    def pickled(self) -> list[Bytes]:
        if self.tree:
            self.chunks, self.tree = trees.pickled(self.tree), None
            self.pickle_hash = hash_bytes(*self.chunks)
        return self.chunks

    def size(self) -> int:
        """The pickle's size in bytes, without its buffers."""
        return sum(map(len, self.pickled()))

    def release(self) -> None:
        """Let go of the values now, rather than at some later collection."""
        self.pickler = self._objects = self._mutables = self.tree = None
        self.chunks, self.buffers, self.pickler_parts, self.frame_roots = [], [], [], {}
        self.parts = []
        self.suspects, self.hidden, self.column_bytes, self.widgets = [], {}, {}, []
        self.in_columns, self.memory = {}, MemoryUse()

    def hashed(self) -> Snapshot:
        """Fill in the hashes, once the pickler has written everything."""
        self.pickle_hash = hash_bytes(*self.chunks)
        self.part_hashes = [hash_bytes(part) for parts in self.parts for part in parts]
        self.digest = self.fingerprint = digest(self.pickle_hash, self.part_hashes)
        return self

    def abandoned(self) -> Snapshot:
        """Make it stand for values that were not walked, and so may reach anything."""
        self.storable = self.complete = self.plain = False
        self.digest, self.fingerprint, self.record_type = "", "", None
        self.traits |= {Trait.MUTABLE, Trait.OPAQUE}
        self.release()
        return self

    def count(self, needle: bytes) -> int:
        """How often the pickle has this opcode, which is never split between two chunks.

        A long chunk that starts neither a frame nor an inner pickle is the content of a string.
        """
        return sum(
            chunk.count(needle)
            for chunk in self.chunks
            if not isinstance(chunk, memoryview)
            and (len(chunk) < _LARGE_BYTES or chunk.startswith((pickle.FRAME, pickle.PROTO)))
        )

    def trial_load(self, scope: NotebookScope) -> dict[int, object]:
        """Load the pickle, and return each copy by the id of its original."""
        assert self.pickler is not None
        find_class = scope.classes.by_name.__getitem__
        context = restore.LoadContext(scope.namespace, self.locations, find_class, lambda *_: None)
        unpickler = restore.Unpickler(io.BytesIO(b"".join(self.chunks)), buffers=self.buffers)
        with restore.loading(context, {}):
            unpickler.load()
        copies = unpickler.memo.copy()
        return {key: copies[index] for key, (index, _) in self.pickler.memo.copy().items()}

    def inherit(
        self, needs: Iterable[str], assigns: Iterable[str], packages: Iterable[str]
    ) -> None:
        """Take over what is already known of values that could not be walked."""
        self.needs.update(needs)
        self.assigns.update(assigns)
        self.packages.update(packages)

    def shares_with(self, other: Snapshot) -> bool:
        if not (self.complete and other.complete):
            return True
        mine, theirs = self.mutables.keys(), other.mutables.keys()
        return (
            not self.indexes.issuperset(mine & theirs)
            or self.shares_foreign_memory_with(other)
            or self.shares_addresses_with(other)
            or not mine.isdisjoint(other.frame_roots)
            or not theirs.isdisjoint(self.frame_roots)
        )

    def shares_foreign_memory_with(self, other: Snapshot) -> bool:
        """Whether the two share something that one pickle of both would not keep shared."""
        shared = self.foreign_memory & other.foreign_memory
        return bool(shared) or self._reaches(other) or other._reaches(self)

    def _reaches(self, other: Snapshot) -> bool:
        # What both hide is taken to be their library's, such as a cache.
        unseen = chain(self.hidden, self.pointers)
        return (
            any(each in other.mutables and each not in self.mutables for each in unseen)
            or any(each in other.mutables for each in self.foreign_memory)
            or not self.pointers.isdisjoint(other.hidden)
        )

    def shares_addresses_with(self, other: Snapshot) -> bool:
        """See `shared_memory`. The other snapshot may be this one."""
        if self.memory.has_views or other.memory.has_views:
            self.memory.add_bytearrays(self.objects)
            other.memory.add_bytearrays(other.objects)
        return self.memory.overlaps(other.memory)

    @property
    def viewed_frame_roots(self) -> set[int]:
        """The ids of its frames' memory that its arrays view too."""
        return self.frame_roots.keys() & self.memory.arrays.keys()

    def contains(self, needles: Collection[bytes]) -> bool:
        if not needles:
            return False
        # A piece at a time, as there may be no memory for a copy. No text spans two chunks.
        overlap = max(map(len, needles))
        pieces = (
            bytes(part[start : start + UNCHECKED_BYTES + overlap])
            for part in (*self.pickled(), *self.buffers)
            for start in range(0, len(part), UNCHECKED_BYTES)
        )
        return any(needle in piece for piece in pieces for needle in needles)

    def write(self, chunk: Bytes | pickle.PickleBuffer) -> None:
        """The pickler writes to its snapshot as to a file."""
        self.chunks.append(bytes(chunk.raw()) if isinstance(chunk, pickle.PickleBuffer) else chunk)
        if time.thread_time() > self.deadline:
            raise SnapshotAbandoned
        self._unchecked_bytes += len(self.chunks[-1])
        if self._unchecked_bytes > UNCHECKED_BYTES:
            self._unchecked_bytes, self._budget = 0, self._budget or MemoryBudget()
            if not self._budget.allows():
                raise MemoryError

    def keep_in_band(self, buffer: pickle.PickleBuffer) -> bool:
        """The pickler's buffer callback. A large buffer gets a blob of its own."""
        raw = buffer.raw()
        if raw.nbytes < _OWN_BLOB_BYTES:
            return True
        self.buffers.append(raw)
        # Else replacing one column of a frame would store its neighbours again.
        _, column = self.column_bytes.get(id(buffer), (None, 0))
        size = column if column >= _OWN_COLUMN_BYTES else raw.nbytes
        self.parts.append([raw[start : start + size] for start in range(0, raw.nbytes, size)])
        return False

    def stays_in_place(self, values: Iterable[object]) -> bool:
        """Whether its large parts are the values' own memory, not copies made to pickle them."""
        large = [chunk for chunk in self.pickled() if len(chunk) >= _OWN_BLOB_BYTES]
        large += (object_types.attribute(buffer.obj, "base") for buffer in self.buffers)
        return bool(large) and {*map(id, values), *self.frame_roots}.issuperset(map(id, large))

    def save(self, blobs: Blobs, seconds_to_remake: float = math.inf) -> Stored:
        """Raises OSError if the blobs cannot be written. See `Blobs.put_all`."""
        stored: Stored = {}
        contents: dict[str, Sequence[Bytes]] = {}
        if self.size() <= _INLINE_BYTES:
            stored["inline"] = base64.b64encode(b"".join(self.chunks)).decode()
        else:
            stored["pickle"], contents[self.pickle_hash] = self.pickle_hash, self.chunks
        if self.buffers:
            stored["buffers"] = names = self.part_hashes
            contents |= {name: [part] for name, part in zip(names, chain(*self.parts), strict=True)}
            if len(names) > len(self.parts):
                stored["parts"] = list(map(len, self.parts))
        if self.locations:
            sources = {file: linecache.getlines(file) for file, _ in self.locations}
            code = json.dumps([self.locations, sources]).encode()
            stored["code"] = name = hash_bytes(code)
            contents[name] = [code]
        blobs.put_all(contents, seconds_to_remake)
        return stored


@cache
def _collector_sees_memo() -> bool:
    """Whether `gc.get_referents` lists a pickler's memo, as it does from about Python 3.11."""
    pickler, probe = pickle.Pickler(io.BytesIO()), [0]
    pickler.dump(probe)
    return any(each is probe for each in gc.get_referents(pickler))


def load_values(
    stored: Stored, blobs: Blobs, scope: NotebookScope, find_class: Callable[[str], type]
) -> dict[str, Any]:
    """Raises whatever a damaged blob or a value's own `__setstate__` does."""
    names = iter(stored.get("buffers", ()))
    counts = stored.get("parts") or repeat(1, len(stored.get("buffers", ())))
    buffers = [blobs.join(list(islice(names, count))) for count in counts]
    locations, sources = json.loads(blobs.read(stored["code"])) if "code" in stored else ([], {})
    context = restore.LoadContext(scope.namespace, locations, find_class, scope.classes.register)
    inline = stored.get("inline")
    file = io.BytesIO(base64.b64decode(inline)) if inline else blobs.stream(stored["pickle"])
    with file, restore.loading(context, sources):
        return restore.Unpickler(file, buffers=buffers).load()


def save_handle(blobs: Blobs, stored: Stored, options: Stored | None = None) -> str:
    """Return one blob name that stands for a stored value with no variable, and its options."""
    extra = {"options": options, "python": sys.implementation.cache_tag} if options else {}
    return blobs.put(json.dumps({**stored, **extra}).encode())


def load_handle(handle: str, blobs: Blobs) -> tuple[Any, dict[str, Any]]:
    """The value behind a handle, and its display options."""
    stored = json.loads(blobs.read(handle))
    (value,) = _load_apart(stored, blobs).values()
    options = stored.get("options")
    # Another Python would misread the bytecode of a function among them.
    if not options or ("code" in options and stored["python"] != sys.implementation.cache_tag):
        return value, {}
    return value, _load_apart(options, blobs)[OPTIONS]


def _load_apart(stored: Stored, blobs: Blobs) -> dict[str, Any]:
    """The values are also the globals of any functions among them."""
    classes = definitions.ClassRegistry()
    scope = NotebookScope({}, classes)
    values = load_values(stored, blobs, scope, classes.by_name.__getitem__)
    scope.namespace.update(values)
    return values
