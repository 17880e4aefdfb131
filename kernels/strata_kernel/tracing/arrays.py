"""Pickling NumPy arrays and pandas frames so that what shares memory still does after a load."""

from __future__ import annotations

import pickle
import sys
from collections.abc import Iterator
from typing import Any

from strata_kernel.tracing import restore
from strata_kernel.tracing.object_types import ancestry, attribute

_LARGE_FRAME_BYTES = 1 << 22
_SAMPLED_VALUES = 1024  # Of a large frame, shared among its blocks.
_GOLDEN_RATIO = 0.6180339887498949  # Its multiples spread evenly over any rows and columns.


def is_array(obj: object) -> bool:
    return "numpy.ndarray" in ancestry(type(obj))


def root_of(array: Any) -> Any:
    """The array whose memory this one views, which may be itself."""
    ndarray = sys.modules["numpy"].ndarray
    owner = root = array
    while (owner := attribute(owner, "base")) is not None:
        if isinstance(owner, ndarray):
            root = owner
    return root


def bounds_of(array: Any) -> tuple[int, int]:
    """The first address of an array's memory, and the one after its last."""
    start = array.__array_interface__["data"][0]
    if not array.size:
        return start, start
    reaches = [(n - 1) * stride for n, stride in zip(array.shape, array.strides, strict=True)]
    below, above = sum(min(each, 0) for each in reaches), sum(max(each, 0) for each in reaches)
    return start + below, start + above + array.itemsize


def reduce_view(array: Any, root: Any) -> tuple[Any, ...] | None:
    """Reduce a view to an offset and strides in its root, or return None if that cannot be done."""
    numpy = sys.modules["numpy"]
    if type(array) not in (numpy.ndarray, numpy.matrix, numpy.recarray) or not array.size:
        return None
    if type(root) is not numpy.ndarray or not root.flags.forc or root.dtype.hasobject:
        return None
    if array.flags.writeable and not root.flags.writeable:
        return None
    offset = array.__array_interface__["data"][0] - root.__array_interface__["data"][0]
    layout = (array.dtype, array.shape, offset, array.strides, array.flags.writeable)
    return restore.view, (root, type(array), *layout)


def reduce_array(array: Any) -> tuple[Any, ...] | None:
    """The array as one buffer of its own, or None to leave it to NumPy."""
    numpy = sys.modules["numpy"]
    if type(array) is not numpy.ndarray or array.dtype.hasobject or not array.nbytes:
        return None
    order = "F" if array.flags.f_contiguous and not array.flags.c_contiguous else "C"
    raw = numpy.ascontiguousarray(array.T if order == "F" else array).reshape(-1).view("u1")
    layout = (array.dtype, array.shape, order, array.flags.writeable)
    return restore.array, (pickle.PickleBuffer(raw), *layout)


def reduce_hard_masked(array: Any) -> tuple[Any, ...] | None:
    """NumPy's own pickle would load a hard mask as a soft one."""
    if "numpy.MaskedArray" not in ancestry(type(array)) or not array.hardmask:
        return None
    return *array.__reduce__()[:3], None, None, restore.harden


def is_copy_on_write(obj: object) -> bool:
    """Whether this is a pandas frame or series that copies shared memory before it writes."""
    if "pandas.NDFrame" not in ancestry(type(obj)):
        return False
    pandas = sys.modules["pandas"]
    if int(pandas.__version__.partition(".")[0]) >= 3:
        return True
    return getattr(pandas.options.mode, "copy_on_write", False) is True


def columns_of(frame: Any) -> Iterator[Any]:
    """The NumPy arrays behind a frame."""
    ndarray = sys.modules["numpy"].ndarray
    for block in frame._mgr.blocks:
        values = getattr(block.values, "_ndarray", block.values)
        if isinstance(values, ndarray):
            yield values


def arrow_columns_of(frame: Any) -> list[Any]:
    """The Arrow arrays behind a frame, such as its text. They are replaced, never written to."""
    found = (getattr(block.values, "_pa_array", None) for block in frame._mgr.blocks)
    return [each for each in found if each is not None]


def is_text(arrow_column: Any) -> bool:
    return str(arrow_column.type).endswith("string")


def own_attributes(frame: Any) -> dict[str, Any]:
    """What was assigned to the frame as `frame.name = ...`, which pandas does not pickle."""
    return {name: value for name, value in vars(frame).items() if not name.startswith("_")}


def roots_of(frame: Any) -> dict[int, Any]:
    return {id(root): root for root in map(root_of, columns_of(frame))}


def has_object_dtype(frame: Any) -> bool:
    parts = columns_of(frame) if hasattr(frame, "_mgr") else [frame]
    return any(each.dtype == object for each in parts)


def holds_objects(frame: Any) -> bool:
    """Whether a column holds Python objects that could change or be shared."""
    infer = sys.modules["pandas"].api.types.infer_dtype
    return any(
        values.dtype.hasobject and infer(values.ravel("K")).startswith(("mixed", "unknown"))
        for values in columns_of(frame)
    )


class FrameWatch:
    """A check that a large frame is unchanged, which reads only a sample of its data.

    It holds a shallow copy, so pandas must replace a block before it can write to it. The sample
    is for libraries that write to the block itself, as scikit-learn does with `copy=False`.
    """

    def __init__(self, frame: Any) -> None:
        self._shallow_copy = frame.copy(deep=False)
        self._parts = self._parts_of(frame)
        self._labels, self._sample = self._labels_of(frame), self._sample_of(frame)

    @classmethod
    def of(cls, value: Any) -> FrameWatch | None:
        if not is_copy_on_write(value) or type(value).__module__.partition(".")[0] != "pandas":
            return None
        is_plain = not (value.attrs or own_attributes(value))
        text = (each for each in arrow_columns_of(value) if is_text(each))
        columns = (*columns_of(value), *text)
        large = sum(values.nbytes for values in columns) >= _LARGE_FRAME_BYTES
        return cls(value) if large and is_plain and not holds_objects(value) else None

    def unchanged(self, frame: Any) -> bool:
        parts = self._parts_of(frame)
        same = len(parts) == len(self._parts) and all(
            now is before for now, before in zip(parts, self._parts, strict=True)
        )
        same = same and self._labels_of(frame) == self._labels
        return same and self._sample_of(frame) == self._sample

    @staticmethod
    def _sample_of(frame: Any) -> list[bytes]:
        blocks = [values for values in columns_of(frame) if values.size]
        count = max(_SAMPLED_VALUES // max(len(blocks), 1), 16)
        shares = sys.modules["numpy"].arange(count) * _GOLDEN_RATIO % 1
        return [each.flat[(shares * each.size).astype(int)].tobytes() for each in blocks]

    @staticmethod
    def _parts_of(frame: Any) -> list[object]:
        blocks = (block.values for block in frame._mgr.blocks)
        return [*frame._mgr.axes, *blocks, *arrow_columns_of(frame)]

    @staticmethod
    def _labels_of(frame: Any) -> object:
        axes = [(list(axis.names), getattr(axis, "freq", None)) for axis in frame._mgr.axes]
        name = frame.name if frame.ndim == 1 else None
        return (
            axes,
            name,
            bool(frame.attrs or own_attributes(frame)),
            frame.flags.allows_duplicate_labels,
        )
