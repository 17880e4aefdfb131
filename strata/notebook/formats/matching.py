"""Ids for cells whose file gives them none, by matching them with the cells that it had before."""

from __future__ import annotations

import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from difflib import SequenceMatcher
from itertools import count

import xxhash
from msgspec import Struct

_MAX_COMPARISONS = 250_000
_SIMILAR_IN_PLACE, _SIMILAR_ELSEWHERE = 0.25, 0.6  # The share of words that two sources must share.


class KnownCell(Struct, frozen=True, array_like=True):
    """A cell as far as matching goes. In a file that is being read, `id` may be empty."""

    id: str
    kind: str
    source: str

    @property
    def content(self) -> tuple[str, str]:
        return self.kind, self.source.rstrip("\n")


def assign_ids(
    old: Sequence[KnownCell], new: Sequence[KnownCell], gone: Sequence[KnownCell] = ()
) -> list[str]:
    """A distinct id for each of `new`. `gone` are earlier cells, which may have come back.

    The result depends only on the arguments, so every process and every checkout agrees on it.
    """
    counts = Counter(cell.id for cell in new)
    ids = {index: cell.id for index, cell in enumerate(new) if cell.id and counts[cell.id] == 1}
    taken = set(ids.values())
    unnamed = [index for index in range(len(new)) if index not in ids]
    if unnamed:
        free = [cell for cell in old if cell.id not in taken]
        pairs = _Matcher(free, [new[index] for index in unnamed]).match()
        ids |= {unnamed[new_index]: free[old_index].id for new_index, old_index in pairs.items()}
        taken = set(ids.values())
    returned = {cell.content: cell.id for cell in gone}
    used = {cell.id for cell in (*old, *gone)}
    copies: defaultdict[tuple[str, str], Iterator[int]] = defaultdict(count)
    for index, cell in enumerate(new):
        if index not in ids:
            earlier = [each for each in (cell.id, returned.get(cell.content)) if each]
            cell_id = next((each for each in earlier if each not in taken), None)
            while cell_id is None:
                seed = repr((cell.content, next(copies[cell.content])))
                made = xxhash.xxh32_hexdigest(seed.encode(errors="replace"))
                cell_id = None if made in taken or made in used else made
            ids[index] = cell_id
            taken.add(cell_id)
    return [ids[index] for index in range(len(new))]


class _Matcher:
    """The pairing of two lists of cells: the unchanged first, then the moved, then the edited."""

    def __init__(self, old: Sequence[KnownCell], new: Sequence[KnownCell]) -> None:
        self._old, self._new = [c.content for c in old], [c.content for c in new]
        self._pairs: dict[int, int] = {}  # From an index in `new` to one in `old`.
        self._used: set[int] = set()

    def match(self) -> dict[int, int]:
        gaps = self._pair_unchanged()
        everything = range(len(self._old)), range(len(self._new))
        self._pair_equal(*everything)
        for gap in gaps:
            self._pair_similar(*gap, _SIMILAR_IN_PLACE)
        self._pair_similar(*everything, _SIMILAR_ELSEWHERE)
        for gap in gaps:
            for old, new in zip(*self._unpaired(*gap), strict=False):
                self._pair(old, new)
        return self._pairs

    def _pair(self, old: int, new: int) -> None:
        if old not in self._used and new not in self._pairs:
            self._pairs[new] = old
            self._used.add(old)

    def _unpaired(self, olds: range, news: range) -> tuple[list[int], list[int]]:
        return [i for i in olds if i not in self._used], [i for i in news if i not in self._pairs]

    def _pair_unchanged(self) -> list[tuple[range, range]]:
        """Returns the stretches in between, in which other cells took the place of some."""
        old, new = self._old, self._new
        start = end = 0
        while start < min(len(old), len(new)) and old[start] == new[start]:
            self._pair(start, start)
            start += 1
        while start + end < min(len(old), len(new)) and old[-1 - end] == new[-1 - end]:
            end += 1
            self._pair(len(old) - end, len(new) - end)
        gaps = []
        middle = SequenceMatcher(None, old[start : len(old) - end], new[start : len(new) - end])
        for action, *bounds in middle.get_opcodes():
            a, b, c, d = (start + bound for bound in bounds)
            if action == "equal":
                self._pair_equal(range(a, b), range(c, d))
            elif action == "replace":
                gaps.append((range(a, b), range(c, d)))
        return gaps

    def _pair_equal(self, olds: range, news: range) -> None:
        waiting: defaultdict[tuple[str, str], list[int]] = defaultdict(list)
        old_indexes, new_indexes = self._unpaired(olds, news)
        for index in reversed(old_indexes):
            waiting[self._old[index]].append(index)
        for index in new_indexes:
            if same := waiting[self._new[index]]:
                self._pair(same.pop(), index)

    def _pair_similar(self, olds: range, news: range, least: float) -> None:
        old_indexes, new_indexes = self._unpaired(olds, news)
        if len(old_indexes) * len(new_indexes) > _MAX_COMPARISONS:
            return
        new_words = [(index, _words(self._new[index])) for index in new_indexes]
        scored = []
        for old in old_indexes:
            words = _words(self._old[old])
            for new, others in new_words:
                if (share := len(words & others) / (len(words | others) or 1)) >= least:
                    scored.append((-share, abs(old - olds.start - new + news.start), old, new))
        for _, _, old, new in sorted(scored):
            self._pair(old, new)


def _words(content: tuple[str, str]) -> set[str]:
    return set(re.findall(r"\w+", content[1]))
