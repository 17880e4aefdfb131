"""Differences between two texts, and between two numbers that are given as text."""

from __future__ import annotations

import difflib
import math
import re
from collections import Counter
from collections.abc import Iterator
from decimal import Decimal

from msgspec import Struct

from strata.wording import plural

_CONTEXT = 2
_MOST_MATCHED_LINES = 4000  # Matching more may take minutes.
_MOST_LINES = 400
_LONGEST_LINE = 1000
_NUMBER = re.compile(r"(?:\[1\] )?([-+]?(?:\d+\.?\d*|\.\d+)(?:[eE][-+]?\d{1,3})?|nan|-?inf)", re.A)

_Opcode = tuple[str, int, int, int, int]


class LineDiff(Struct, frozen=True):
    """The start of a unified diff, and the counts of all of it."""

    lines: list[str]
    added: int
    removed: int

    @property
    def summary(self) -> str:
        counts = (("added", self.added), ("removed", self.removed))
        parts = [f"{plural(number, 'line')} {verb}" for verb, number in counts if number]
        return ", ".join(parts) or "only its line endings differ"


def line_diff(before: str, after: str) -> LineDiff:
    old, new = before.splitlines(), after.splitlines()
    lines: list[str] = []
    added = removed = unlisted = 0
    for at, old_piece, new_piece in _unequal_pieces(old, new):
        if len(lines) > _MOST_LINES:  # These are only counted, which needs no matching.
            shared = (Counter(old_piece) & Counter(new_piece)).total()
            came, went = len(new_piece) - shared, len(old_piece) - shared
            added, removed, unlisted = added + came, removed + went, unlisted + came + went
            continue
        for group in _groups(at, old_piece, new_piece):
            lines += _hunk(group, old, new)
            added += sum(j2 - j1 for tag, _, _, j1, j2 in group if tag != "equal")
            removed += sum(i2 - i1 for tag, i1, i2, _, _ in group if tag != "equal")
    if (extra := len(lines) + unlisted - _MOST_LINES) > 0:
        lines[_MOST_LINES:] = [f"@@ {plural(extra, 'more line')} @@"]
    short = [each if len(each) <= _LONGEST_LINE else f"{each[:_LONGEST_LINE]}…" for each in lines]
    return LineDiff(short, added, removed)


def _hunk(group: list[_Opcode], old: list[str], new: list[str]) -> Iterator[str]:
    (_, i, _, j, _), (_, _, last_i, _, last_j) = group[0], group[-1]
    yield f"@@ -{i + 1},{last_i - i} +{j + 1},{last_j - j} @@"
    for tag, i1, i2, j1, j2 in group:
        if tag == "equal":
            yield from (f" {line}" for line in old[i1:i2])
        else:
            yield from (f"-{line}" for line in old[i1:i2])
            yield from (f"+{line}" for line in new[j1:j2])


def _unequal_pieces(old: list[str], new: list[str]) -> Iterator[tuple[int, list[str], list[str]]]:
    """What lies between the common start and end, in pieces, each with where it starts."""
    start = max(_common(old, new) - _CONTEXT, 0)
    end = max(_common(old[start:][::-1], new[start:][::-1]) - _CONTEXT, 0)
    old, new = old[: len(old) - end], new[: len(new) - end]
    for at in range(start, max(len(old), len(new)), _MOST_MATCHED_LINES):
        piece = slice(at, at + _MOST_MATCHED_LINES)
        if old[piece] != new[piece]:
            yield at, old[piece], new[piece]


def _groups(at: int, old: list[str], new: list[str]) -> Iterator[list[_Opcode]]:
    for group in difflib.SequenceMatcher(None, old, new).get_grouped_opcodes(_CONTEXT):
        yield [(tag, i1 + at, i2 + at, j1 + at, j2 + at) for tag, i1, i2, j1, j2 in group]


def _common(old: list[str], new: list[str]) -> int:
    unequal = (place for place, (a, b) in enumerate(zip(old, new, strict=False)) if a != b)
    return next(unequal, min(len(old), len(new)))


def number_in(text: str) -> Decimal | None:
    """The number that is all of a text, as Python or R prints it."""
    match = _NUMBER.fullmatch(text.strip())
    return Decimal(match[1]) if match else None


def as_float(number: Decimal | None) -> float | None:
    """None unless JSON can hold it."""
    return float(number) if number is not None and math.isfinite(float(number)) else None


def number_change(before: Decimal, after: Decimal) -> tuple[str, float | None]:
    """The difference in words, and by itself. It is decimal, so 0.3 less 0.1 is 0.2."""
    if not (before.is_finite() and after.is_finite()):
        return "", None
    change = after - before
    text = f"{change:+f}" if -7 < change.adjusted() < 30 else f"{change:+.6g}"
    if (percent := as_float(100 * change / abs(before)) if before else None) is not None:
        text += f", {percent:+,.0f}%" if abs(percent) >= 100 else f", {percent:+.3g}%"
    return f" ({text})", as_float(change)
