"""Finding memory that different objects share, by its addresses.

An Arrow array or a tensor can view a NumPy array with no reference that Python can see. A pickle
gives each a copy, so after a load a write to one would no longer show in the other.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from typing import Any, NamedTuple

from strata_kernel import system
from strata_kernel.common.blobs import is_mapped_blob
from strata_kernel.rules import objects
from strata_kernel.tracing import arrays, arrow_buffers, hidden_state, object_types

_FEWEST_COMPARED_BYTES = 16
_FEWEST_COMPARED_BYTES_WITHIN = 256  # A model's own small arrays are often in its bytes too.
_MOST_COMPARED = 100


class _Span(NamedTuple):
    """Some addresses, and the object that has them."""

    start: int
    stop: int
    holder: int  # Its id. Views of one array have the id of their root.
    is_writable: bool


class MemoryUse:
    """The objects in a snapshot that hold raw memory."""

    def __init__(self) -> None:
        self.arrays: dict[int, Any] = {}  # The roots of arrays, but for those inside frames.
        self.has_views = False  # Something may use memory that it does not own.
        self._roots: dict[int, Any] = {}  # Frames' too.
        self._writable: set[int] = set()
        self._private: set[int] = set()  # Arrays that their library never writes to or hands out.
        self._apart: set[int] = set()  # Roots that only an index or a masked column holds.
        self._exporters: dict[int, Any] = {}  # Other objects with the buffer protocol.
        self._serialised: list[tuple[Any, list[Any]]] = []  # Each with its pickle's bytes.
        self._has_bytearrays = False  # They have been looked for.
        self._known: list[_Span] = []
        self._spans: list[_Span] | None = None
        self._unlocated: list[bytes] = []  # The bytes of objects that tell no addresses.

    def add_array(self, array: Any, root: Any) -> None:
        # The root of a read-only view is pickled next, but that gives nobody a way to write to it.
        is_writable = array.flags.writeable and id(array) not in self._private
        if is_writable and (array is not root or id(root) not in self.arrays):
            self._writable.add(id(root))
        self.arrays[id(root)] = root
        self._add_root(root)

    def add_grouping(self, grouping: Any) -> None:
        """A pandas `groupby` caches its keys, in arrays that the index of each result views."""
        for keys in vars(grouping).get("_cache", {}).get("_codes_and_uniques", ()):
            parts = (object_types.attribute(keys, name) for name in ("_ndarray", "_data", "_mask"))
            self._private.update(map(id, (keys, *parts)))

    def add_apart(self, root: Any) -> None:
        """Add an array that is pickled inside a frame or an index."""
        if id(root) not in self._roots:
            self._apart.add(id(root))

    def add_frame(self, frame: Any) -> None:
        for key, root in arrays.roots_of(frame).items():
            self._add_root(root)
            if root.flags.writeable:
                self._writable.add(key)
        for column in arrays.arrow_columns_of(frame):
            if not arrays.is_text(column):
                self._serialised.append((column, []))
                self.has_views = True

    def add_span(self, holder: object, span: range) -> None:
        self._known.append(_Span(span.start, span.stop, id(holder), True))
        self.has_views = True

    def add_if_exporter(self, obj: Any) -> bool:
        """Returns whether it has the buffer protocol."""
        cls = type(obj)
        if not object_types.may_export_memory(cls):
            return False
        try:
            memoryview(obj).release()
        except Exception as error:  # Such as for a closed mapping, whose type does have it.
            return not isinstance(error, TypeError)
        self._exporters[id(obj)], self.has_views = obj, True
        return True

    def add_serialised(self, obj: object, reduced: tuple[Any, ...]) -> None:
        """Add a library's object, if it pickles as bytes that could be a copy of what it views."""
        flags = (objects.VIEWS_ONLY_IF.get(name) for name in object_types.ancestry(type(obj)))
        if not all(object_types.attribute(obj, flag) for flag in flags if flag):
            return
        found = (part for part in _leaves(reduced[1:3]) if type(part) is bytes)
        if contents := [part for part in found if len(part) >= _FEWEST_COMPARED_BYTES]:
            self._serialised.append((obj, contents))
            self.has_views = True

    def add_copied_arrays(self, obj: object, reduced: tuple[Any, ...]) -> None:
        """Add the arrays that a native object holds, if its pickle has only copies of them."""
        if held := list(filter(arrays.is_array, hidden_state.native_parts(obj))):
            pickled = filter(arrays.is_array, _leaves(reduced[1:3]))
            roots = {id(arrays.root_of(each)) for each in pickled}
            for array in held:
                if id(arrays.root_of(array)) not in roots:
                    self.add_span(obj, range(*arrays.bounds_of(array)))

    def add_bytearrays(self, pickled: Callable[[], list[Any]]) -> None:
        """A pickler does not announce these, so look once through all that it met."""
        if not self._has_bytearrays and bytearray in map(type, met := pickled()):
            self._exporters |= {id(each): each for each in met if type(each) is bytearray}
        self._has_bytearrays = True

    def overlaps(self, other: MemoryUse) -> bool:
        """Whether an object here and another one there may share memory that can be written."""
        if other is not self and (self._is_apart_from(other) or other._is_apart_from(self)):
            return True
        if not (self.has_views or other.has_views) or not (self._may_write or other._may_write):
            return False
        return (
            _any_overlap(self._located(), other._located())
            or self._has_content_of(other)
            or (other is not self and other._has_content_of(self))
        )

    @property
    def _may_write(self) -> bool:
        return bool(self._writable or self._exporters or self._known)

    def _add_root(self, root: Any) -> None:
        self._roots[id(root)] = root
        self.has_views |= not (root.flags.owndata or is_mapped_blob(root.base))

    def _is_apart_from(self, other: MemoryUse) -> bool:
        return any(key in other.arrays for key in self._apart & other._writable)

    def _located(self) -> list[_Span]:
        """Worked out only when it is needed, which is after the last addition."""
        if self._spans is None:
            self._spans = spans = list(self._known)
            for key, root in self._roots.items():
                spans.append(_Span(*arrays.bounds_of(root), key, key in self._writable))
            for key, obj in self._exporters.items():
                with suppress(Exception), memoryview(obj) as view:
                    # An extension's buffer is a part of some array or table, made for its pickle.
                    is_writable = not (view.readonly or object_types.is_extension(type(obj)))
                    start = system.address_of(view)
                    spans.append(_Span(start, start + view.nbytes, key, is_writable))
            for obj, contents in self._serialised:
                try:
                    starts = arrow_buffers.addresses_of(obj) if _has_stream(obj) else None
                except Exception:  # A library's export may raise anything.
                    starts = None
                spans += (_Span(start, start + 1, id(obj), False) for start in starts or ())
                self._unlocated += contents if starts is None else ()
        return self._spans

    def _has_content_of(self, other: MemoryUse) -> bool:
        """With no addresses to go by, a copy of a whole array cannot be told from a view of it."""
        if not self._unlocated:
            return False
        fewest = _FEWEST_COMPARED_BYTES_WITHIN if other is self else _FEWEST_COMPARED_BYTES
        roots = (root for key, root in other._roots.items() if key in other._writable)
        fitting = (
            r for r in roots if r.nbytes >= fewest and r.flags.forc and not r.dtype.hasobject
        )
        return any(
            root.ravel("K").view("u1").data in content
            for root in itertools.islice(fitting, _MOST_COMPARED)
            for content in self._unlocated[:_MOST_COMPARED]
        )


def _has_stream(obj: object) -> bool:
    return hasattr(type(obj), "__arrow_c_stream__")


def _leaves(parts: Iterable[Any], depth: int = 3) -> Iterator[Any]:
    for part in itertools.islice(parts, _MOST_COMPARED):
        if type(part) not in (tuple, list, dict):
            yield part
        elif depth:
            yield from _leaves(part.values() if type(part) is dict else part, depth - 1)


def _any_overlap(mine: list[_Span], theirs: list[_Span]) -> bool:
    """Whether spans of two holders overlap, one from each list, and one of them is writable."""
    # Many read-only views may overlap each other, so only a writable span looks at those.
    for writers, others in ((mine, theirs), (theirs, mine)):
        events = [(each, True) for each in writers if each.is_writable]
        events += [(each, False) for each in others]
        begun: dict[bool, list[_Span]] = {True: [], False: []}
        for span, is_writer in sorted(events):
            if span.start < span.stop:
                facing = [each for each in begun[not is_writer] if each.stop > span.start]
                if any(each.holder != span.holder for each in facing):
                    return True
                begun[not is_writer] = facing
                begun[is_writer].append(span)
    return False
