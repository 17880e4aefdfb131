"""A stretch of a sorted order, found without sorting the rest.

A sorted sample gives a row that comes a little before the stretch and one a little after it. Only
the rows between those two are sorted.
"""

from __future__ import annotations

import math

import pyarrow as pa
import pyarrow.compute as pc
from msgspec import Struct

from strata.session.tables.queries import ordered

_SAMPLE_STEP = 997


class Stretch(Struct, frozen=True):
    """Positions in a key, as they are sorted from the place `first` on."""

    first: int
    positions: pa.Array

    def covers(self, start: int, end: int) -> bool:
        return self.first <= start and end <= self.first + len(self.positions)

    def between(self, start: int, end: int) -> pa.Array:
        return self.positions[start - self.first : end - self.first]


def stretch_around(key: pa.Array, descending: bool, start: int, end: int) -> Stretch:
    """One that covers the places from `start` to `end`, in the order that `ordered` gives."""
    sample = pa.arange(0, len(key), _SAMPLE_STEP)
    sample = ordered(key.take(sample), sample, descending)
    # Four standard deviations of a row's place in the sample, and some for the very ends.
    margin = 10 + int(4 * math.sqrt(start * (1 - start / len(key)) / _SAMPLE_STEP))
    low, high = start // _SAMPLE_STEP - margin, end // _SAMPLE_STEP + margin
    first, chosen = 0, None
    if high < len(sample):
        chosen = _before(key, descending, sample[high].as_py())
    if low > 0:
        passed = _before(key, descending, sample[low].as_py())
        first = passed.true_count
        chosen = pc.invert(passed) if chosen is None else pc.and_not(chosen, passed)
    if chosen is not None and first <= start and end <= first + chosen.true_count:
        positions = pc.indices_nonzero(chosen)
        return Stretch(first, ordered(key.take(positions), positions, descending))
    # The key is short, or it repeats in step with the sample.
    return Stretch(0, ordered(key, pa.arange(0, len(key)), descending))


def _before(key: pa.Array, descending: bool, position: int) -> pa.Array:
    """Whether each row is sorted before the one at `position`. Those above it win ties."""
    bound, above, below = key[position], key[:position], key[position:]
    if not bound.is_valid:
        return pa.concat_arrays([pa.repeat(True, position), below.is_valid()])
    or_equal, strictly = (pc.greater_equal, pc.greater) if descending else (pc.less_equal, pc.less)
    return pa.concat_arrays([or_equal(above, bound), strictly(below, bound)]).fill_null(False)
