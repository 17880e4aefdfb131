"""Who is on a session, which cell each is on, and who last changed which cell."""

from __future__ import annotations

import asyncio
import time
from collections.abc import Callable
from typing import TYPE_CHECKING

from msgspec import Struct, field

from strata.session.errors import CellLocked
from strata.session.events import Abandoned, PresenceChanged

if TYPE_CHECKING:
    from strata.session.session import Session

VISIT_SECONDS = 60.0


class Seat(Struct, eq=False):
    """One connection, or one editor who has none."""

    identity: str
    cell_id: str | None = None
    since: float = field(default_factory=time.time)


class Presence:
    def __init__(self, session: Session) -> None:
        self._session = session
        self._seats: list[Seat] = []
        self._visits: dict[str, tuple[Seat, asyncio.TimerHandle]] = {}
        self._grace: asyncio.TimerHandle | None = None

    def everyone(self) -> list[Seat]:
        """Each identity's latest focus, by name."""
        seats = [*self._seats, *(seat for seat, _ in self._visits.values())]
        seats.sort(key=lambda seat: (seat.identity, seat.since))
        return list({seat.identity: seat for seat in seats}.values())

    def join(self, identity: str) -> Seat:
        """The caller announces it, once it can hear the announcement itself."""
        if self._grace:
            self._grace.cancel()
        self._seats.append(seat := Seat(identity))
        return seat

    def leave(self, seat: Seat) -> None:
        self._seats.remove(seat)
        self.announce()
        if not self._seats and not self._session.closed:
            run = self._session.runs.current
            self._grace = _later(self._session.options.grace_seconds, lambda: self._abandon(run))

    def focus(self, seat: Seat, cell_id: str | None, identity: str) -> None:
        shown = self._shown()
        renamed = seat.identity != identity
        if not renamed and shown.get(identity) == seat.cell_id == cell_id:
            return
        seat.identity, seat.cell_id, seat.since = identity, cell_id, time.time()
        if renamed or shown != self._shown():
            self.announce()

    def visit(self, identity: str, cell_id: str) -> None:
        """Show an editor who has no connection on its cell for a while."""
        if identity in self._visits:
            self._visits[identity][1].cancel()
        timer = _later(VISIT_SECONDS, lambda: self._end_visit(identity))
        self._visits[identity] = (Seat(identity, cell_id), timer)
        self.announce()

    def announce(self) -> None:
        self._session.emit(PresenceChanged())

    def close(self) -> None:
        for timer in (self._grace, *(timer for _, timer in self._visits.values())):
            if timer:
                timer.cancel()

    def _shown(self) -> dict[str, str | None]:
        return {seat.identity: seat.cell_id for seat in self.everyone()}

    def _end_visit(self, identity: str) -> None:
        del self._visits[identity]
        self.announce()

    def _abandon(self, run: object) -> None:
        """Only the run that was going when the last connection left is stopped."""
        runs = self._session.runs
        if run is runs.current and not self._session.options.finish_abandoned_runs:
            self._session.spawn(runs.cancel())
        self._session.emit(Abandoned())


class SoftLocks:
    """Whoever last changed a cell holds it for a moment, so that two typists notice each other."""

    def __init__(self, seconds: float) -> None:
        self._seconds = seconds
        self._held: dict[str, tuple[str, float]] = {}

    def check(self, cell_id: str, identity: str) -> None:
        holder, until = self._held.get(cell_id, (identity, 0.0))
        if holder != identity and time.monotonic() < until:
            raise CellLocked(cell_id, holder)

    def take(self, cell_id: str, identity: str) -> None:
        self._held[cell_id] = (identity, time.monotonic() + self._seconds)

    def any_held(self) -> bool:
        now = time.monotonic()
        return any(now < until for _, until in self._held.values())


def _later(seconds: float, callback: Callable[[], None]) -> asyncio.TimerHandle:
    return asyncio.get_running_loop().call_later(seconds, callback)
