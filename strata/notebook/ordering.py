"""The `order` values of a manifest's cells."""

from __future__ import annotations

from bisect import bisect_left
from collections.abc import Sequence
from itertools import pairwise

from strata.notebook import models


def assign_orders(orders: Sequence[float | None]) -> list[float]:
    """Rising `order` values for cells in their new sequence, given the old (None for a new cell).

    As many old values as possible are kept, so that a move changes few lines.
    """
    kept = [-1, *_longest_rising(orders), len(orders)]
    result: list[float] = []
    for left, right in pairwise(kept):
        low = result[-1] if result else None
        high = orders[right] if right < len(orders) else None
        result += _between(low, high, right - left - 1)
        if high is not None:
            result.append(high)
    if all(a < b for a, b in pairwise(result)):
        return [int(value) if value % 1 == 0 and abs(value) < 2**53 else value for value in result]
    return [models.ORDER_STEP * number for number in range(1, len(orders) + 1)]  # No room was left.


def _between(low: float | None, high: float | None, count: int) -> list[float]:
    steps = range(1, count + 1)
    if high is None:
        return [(low or 0) + models.ORDER_STEP * step for step in steps]
    if low is None:
        low = 0 if high > count else high - models.ORDER_STEP * (count + 1)
    gap = (high - low) / (count + 1)
    return [round(low + gap * step, 0 if gap >= 2 else 4) for step in steps]


def _longest_rising(orders: Sequence[float | None]) -> list[int]:
    """The indexes of a longest strictly rising subsequence, by patience sorting."""
    tails: list[float] = []
    ends: list[int] = []
    before: dict[int, int] = {}
    for index, order in enumerate(orders):
        if order is None:
            continue
        length = bisect_left(tails, order)
        if tails[length : length + 1] == [order]:
            continue
        if length:
            before[index] = ends[length - 1]
        tails[length : length + 1] = [order]
        ends[length : length + 1] = [index]
    chain = ends[-1:]
    while chain and chain[-1] in before:
        chain.append(before[chain[-1]])
    return chain[::-1]
