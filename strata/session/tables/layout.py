"""How the columns of an Arrow file are shown, as the kernel that wrote it recorded."""

from __future__ import annotations

from typing import Annotated

import msgspec
import pyarrow as pa
from msgspec import Meta, Struct

from strata_kernel.formats import PRECISION
from strata_kernel.layouts import LAYOUT


class ColumnLayout(Struct, frozen=True):
    """One column's heading, and what decides its text. See `layouts.Heading`."""

    name: str
    lines: list[str]
    is_label: bool = False
    is_number: bool = False
    missing: str = "null"
    has_lone_floats: bool = False
    texts: str | None = None  # The field with its text, where only pandas could write that.
    precision: Annotated[int, Meta(ge=0, le=100)] = PRECISION
    chop: float = 0


class Layout(Struct, frozen=True):
    """A table's columns, row labels first."""

    columns: list[ColumnLayout]
    index: str | None = None  # The column of a plain integer index, which raw rows leave out.
    counts_rows: bool = False  # That index is 0, 1, 2…, and so is not in the file.


def layout_of(schema: pa.Schema) -> Layout:
    """Raises ValueError if the record is damaged."""
    if recorded := (schema.metadata or {}).get(LAYOUT):
        return msgspec.json.decode(recorded, type=Layout)
    return Layout([ColumnLayout(f.name, [f.name], is_number=is_number(f.type)) for f in schema])


def is_number(kind: pa.DataType) -> bool:
    return pa.types.is_integer(kind) or pa.types.is_floating(kind) or pa.types.is_decimal(kind)
