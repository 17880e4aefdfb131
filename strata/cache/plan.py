"""Which cells must run before another can."""

from __future__ import annotations

import heapq
from collections.abc import Collection, Iterator

from strata.cache.node import OUT_OF_SIGHT, Records
from strata.cache.state import NO_FILE, observed_setups
from strata.cache.validator import CacheValidator
from strata_kernel.common.records import FILE, SETUP, STATE


def unready_ancestors(survey: CacheValidator, cell: str) -> list[str]:
    """In notebook order. The first one can run at once; the rest are the present best guess."""
    found: set[str] = set()
    pending = list(survey.verdict(cell).blockers)
    while pending:
        if (each := pending.pop()) not in found:
            found.add(each)
            pending += survey.verdict(each).blockers
    return sorted(found, key=survey.positions.__getitem__)


def plan_run(
    survey: CacheValidator, records: Records, cell: str, resident: Collection[str]
) -> list[str]:
    """All that executing `cell` takes, itself last: its unready ancestors, and the replays.

    `resident` holds the ids of the groups without a stored form that the kernel has.
    """
    planned: set[str] = set()
    pending = [-survey.positions[cell]]
    while pending:  # From the bottom up, so that the state is rewound only once.
        each = survey.nodes[-heapq.heappop(pending)].id
        if each not in planned:
            planned.add(each)
            needed = (*survey.verdict(each).blockers, *replays(survey, records, each, resident))
            for other in needed:
                heapq.heappush(pending, -survey.positions[other])
    return sorted(planned, key=survey.positions.__getitem__)


def replays(
    survey: CacheValidator, records: Records, cell: str, resident: Collection[str]
) -> set[str]:
    """The ready cells that must run again, because what they made is not to be had otherwise."""
    state = survey.state_before(cell)
    if not state.has_files and not state.has_unstored:
        return set()
    guess = survey.guess(cell)
    values = [state.value(n) for n in (*guess.names, *state.process(STATE)) if not state.doubt(n)]
    values += observed_setups(state.process(SETUP), guess.packages)
    lost = (v for v in values if v and "stored" not in v.group and v.group["id"] not in resident)
    return {value.cell for value in lost}.union(overwritten(survey, records, cell))


def overwritten(survey: CacheValidator, records: Records, cell: str) -> Iterator[str]:
    """The writers of the files that a cell may read, where the disk no longer has their version."""
    state = survey.state_before(cell)
    for path in survey.guess(cell).files if state.has_files else ():
        writer = None if state.doubt(FILE + path) else state.value(FILE + path)
        if writer and (records.on_disk(path) or NO_FILE) not in (writer.hash, OUT_OF_SIGHT):
            yield writer.cell
