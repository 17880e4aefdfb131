"""The columns of a pandas value as a table shows them."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

PACKED = b"strata.packed"  # Marks an Arrow field that is a dictionary only for the sake of speed.


def flat_frame(value: Any) -> Any:
    """A frame or series as a new frame with distinct, textual column names.

    Row labels that mean something, being named or not integers, become the leading columns.
    """
    frame = value
    if value.ndim == 1:
        frame = value.to_frame("value" if value.name is None else value.name)
    frame = frame.set_axis([_name(label) for label in frame.columns], axis=1)
    index = frame.index
    if index.nlevels > 1 or index.name is not None or index.dtype.kind not in "iu":
        labels = ["index" if label is None else _name(label) for label in index.names]
        frame = frame.rename_axis(labels).reset_index(allow_duplicates=True)
    return frame.set_axis(distinct_names(frame.columns), axis=1)


def distinct_names(labels: Iterable[str]) -> list[str]:
    names: dict[str, None] = {}
    repeats: dict[str, int] = {}
    for base in labels:
        name = base
        while name in names:
            repeats[base] = repeats.get(base, 1) + 1
            name = f"{base}_{repeats[base]}"
        names[name] = None
    return list(names)


def _name(label: object) -> str:
    return " ".join(map(str, label)).strip() if isinstance(label, tuple) else str(label)
