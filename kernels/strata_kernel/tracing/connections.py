"""TCP connections that stay open after their cell. Sending on one raises no event."""

from __future__ import annotations

from collections.abc import Callable

from strata_kernel import system
from strata_kernel.tracing.threads import has_threads


class OpenConnections:
    """The connections that cells left open, and how much each had sent as this cell began."""

    def __init__(self) -> None:
        self._sent: dict[int, int] = {}  # By descriptor.

    def scan(self) -> None:
        """Call this after a cell that may have connected."""
        self._sent = system.segments_sent(system.open_descriptors())

    def remember(self) -> None:
        if self._sent:
            self._sent = system.segments_sent(self._sent)

    def were_used(self, has_handle: Callable[[], bool]) -> bool:
        """`has_handle` says whether the cell was given a value that could hold one.

        Without one, it is not blamed for a library's heartbeats, or for closing an idle connection.
        """
        if not self._sent or (now := system.segments_sent(self._sent)) == self._sent:
            return False
        return has_handle() or not (has_threads() or now.items() <= self._sent.items())
