"""Snapshots into blobs, and blobs back into values."""

from __future__ import annotations

import base64
import json
import linecache
import pickle
from collections.abc import Callable
from typing import Any

from strata_kernel.common.blobs import Blobs
from strata_kernel.common.records import Stored
from strata_kernel.tracing import restore
from strata_kernel.tracing.definitions import Classes
from strata_kernel.tracing.snapshot import Scope, Snapshot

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
    stored: Stored, blobs: Blobs, scope: Scope, find_class: Callable[[str], type]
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
    classes = Classes()
    (value,) = load(stored, blobs, Scope({}, classes), classes.by_name.__getitem__).values()
    return value
