"""What one pass over some values found: their hash, their stored form, and all they reach."""

from __future__ import annotations

import base64
import gc
import io
import json
import linecache
import math
import pickle
import time
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field
from functools import cache
from itertools import compress, filterfalse
from typing import Any

from strata_kernel.common.blobs import Blobs, Bytes, hash_bytes
from strata_kernel.common.records import Stored, TraitName, digest
from strata_kernel.tracing import arrays, definitions, kinds, restore, trees

_OWN_BLOB_BYTES = 1 << 16
_LARGE_BYTES = 1 << 18


@dataclass(frozen=True)
class NotebookScope:
    """The notebook that values belong to."""

    namespace: dict[str, Any]
    classes: definitions.ClassRegistry


@dataclass(frozen=True)
class ImportedName:
    """Stands for a module's attribute, which is imported again rather than stored."""

    module: str
    name: str


class GaveUpError(Exception):
    pass


@dataclass
class Snapshot:
    chunks: list[Bytes] = field(default_factory=list)
    buffers: list[memoryview] = field(default_factory=list)
    places: list[tuple[str, int]] = field(default_factory=list)
    storable: bool = True
    complete: bool = True  # False when the walk gave up, so the values may reach anything.
    plain: bool = False  # The pickler met only built-in containers, numbers and text.
    traits: set[TraitName] = field(default_factory=set)
    needs: set[str] = field(default_factory=set)
    assigns: set[str] = field(default_factory=set)
    effects: set[str] = field(default_factory=set)
    packages: set[str] = field(default_factory=set)
    paths: set[str] = field(default_factory=set)
    by_reference: set[int] = field(default_factory=set)
    indexes: set[int] = field(default_factory=set)  # Shared freely, and hardly ever changed.
    frame_roots: dict[int, object] = field(default_factory=dict)  # Shared only until written.
    foreign_memory: set[int] = field(default_factory=set)  # Sharing that no pickle can keep.
    pickle_hash: str = ""
    buffer_hashes: list[str] = field(default_factory=list)
    digest: str = ""
    pickler: pickle.Pickler | None = None
    deadline: float = math.inf
    tree: Mapping[str, object] | None = None  # The values, if `trees` has yet to pickle them.
    apparatus: list[object] = field(default_factory=list)  # What the pickler holds for itself.
    _mutables: dict[int, object] | None = None
    _memo: dict[int, tuple[int, object]] | None = None

    @property
    def mutables(self) -> Mapping[int, object]:
        """The objects in the values that could change, by id. Holding this keeps the ids valid."""
        if self._mutables is None:
            objects = self._objects()
            open_kinds = set(filterfalse(kinds.is_immutable_kind, set(map(type, objects))))
            objects = list(compress(objects, map(open_kinds.__contains__, map(type, objects))))
            self._mutables = dict(zip(map(id, objects), objects, strict=True))
            for each in (*self.by_reference, *map(id, self.apparatus)):
                self._mutables.pop(each, None)
        return self._mutables

    def _objects(self) -> list[object]:
        if self.pickler is None:
            return []
        # A copy of the memo takes a second for each million objects.
        if self.size() > _LARGE_BYTES and _collector_sees_memo():
            return gc.get_referents(self.pickler)
        return [each for _, each in self.pickler.memo.copy().values()]

    def place_of(self, part: object) -> int | None:
        """Its number among the objects in the pickle, if it is a mutable one of them."""
        if self.pickler is None or id(part) not in self.mutables:
            return None
        self._memo = self._memo or self.pickler.memo.copy()
        return self._memo[id(part)][0]

    @classmethod
    def of_frame(cls, frame: Any, digest: str) -> Snapshot:
        """Stands for a frame known to be unchanged, to find what shares with it."""
        roots = arrays.roots_of(frame)
        return cls(digest=digest, frame_roots=roots, _mutables={id(frame): frame})

    @classmethod
    def of_tree(cls, values: Mapping[str, object]) -> Snapshot:
        """Of one value, with only the parts that others may hold. Raises `bulk.NotATreeError`."""
        content, held = trees.hash_tree(*values.values())
        return cls(plain=True, digest=digest(*values, content), tree=values, _mutables=held)

    def pickled(self) -> list[Bytes]:
        if self.tree:
            self.chunks, self.tree = [trees.pickled(self.tree)], None
            self.pickle_hash = hash_bytes(*self.chunks)
        return self.chunks

    def size(self) -> int:
        """Of the pickle, without its buffers."""
        return sum(map(len, self.pickled()))

    def release(self) -> None:
        """Let go of the values now, rather than at some later collection."""
        self.pickler = self._mutables = self._memo = self.tree = None
        self.chunks, self.buffers, self.apparatus, self.frame_roots = [], [], [], {}

    def shares_with(self, other: Snapshot) -> bool:
        mine, theirs = self.mutables.keys(), other.mutables.keys()
        return (
            not self.indexes.issuperset(mine & theirs)
            or self.shares_foreign_memory_with(other)
            or not mine.isdisjoint(other.frame_roots)
            or not theirs.isdisjoint(self.frame_roots)
        )

    def shares_foreign_memory_with(self, other: Snapshot) -> bool:
        return bool(
            self.foreign_memory & other.foreign_memory
            or any(each in other.mutables for each in self.foreign_memory)
            or any(each in self.mutables for each in other.foreign_memory)
        )

    def contains(self, needles: Collection[bytes]) -> bool:
        if not needles:
            return False
        parts = (b"".join(self.pickled()), *(each.tobytes() for each in self.buffers))
        return any(needle in part for part in parts for needle in needles)

    def write(self, chunk: Bytes | pickle.PickleBuffer) -> None:
        self.chunks.append(bytes(chunk.raw()) if isinstance(chunk, pickle.PickleBuffer) else chunk)
        if time.thread_time() > self.deadline:
            raise GaveUpError

    def keep_in_band(self, buffer: pickle.PickleBuffer) -> bool:
        raw = buffer.raw()
        if raw.nbytes < _OWN_BLOB_BYTES:
            return True
        self.buffers.append(raw)
        return False


@cache
def _collector_sees_memo() -> bool:
    """It does from about Python 3.11."""
    pickler, probe = pickle.Pickler(io.BytesIO()), [0]
    pickler.dump(probe)
    return any(each is probe for each in gc.get_referents(pickler))


_INLINE_BYTES = 1024  # Most values are this small, and a file costs more than the cell did.


def save(snapshot: Snapshot, blobs: Blobs) -> Stored:
    """Raises OSError when the disk will not take it."""
    stored: Stored = {}
    if snapshot.size() <= _INLINE_BYTES:
        stored["inline"] = base64.b64encode(b"".join(snapshot.chunks)).decode()
    else:
        stored["pickle"] = blobs.put_hashed(snapshot.pickle_hash, snapshot.chunks)
    if snapshot.buffers:
        pairs = zip(snapshot.buffer_hashes, snapshot.buffers, strict=True)
        stored["buffers"] = [blobs.put_hashed(name, [buffer]) for name, buffer in pairs]
    if snapshot.places:
        sources = {file: linecache.getlines(file) for file, _ in snapshot.places}
        stored["code"] = blobs.put(json.dumps([snapshot.places, sources]).encode())
    return stored


def load(
    stored: Stored, blobs: Blobs, scope: NotebookScope, find_class: Callable[[str], type]
) -> dict[str, Any]:
    """Raises whatever a damaged blob or a value's own `__setstate__` does."""
    inline = stored.get("inline")
    pickled = base64.b64decode(inline) if inline else blobs.read(stored["pickle"])
    buffers = [blobs.map(name) for name in stored.get("buffers", ())]
    places, sources = json.loads(blobs.read(stored["code"])) if "code" in stored else ([], {})
    context = restore.Loading(scope.namespace, places, find_class, scope.classes.adopt)
    with restore.loading(context, sources):
        return pickle.loads(pickled, buffers=buffers)


def save_handle(stored: Stored, blobs: Blobs) -> str:
    """One name for a stored value that belongs to no variable."""
    return blobs.put(json.dumps(stored).encode())


def load_handle(handle: str, blobs: Blobs) -> Any:
    """The value behind a handle. It holds no notebook code."""
    stored = json.loads(blobs.read(handle))
    classes = definitions.ClassRegistry()
    (value,) = load(stored, blobs, NotebookScope({}, classes), classes.by_name.__getitem__).values()
    return value
