"""Quiesce holds, which keep a folder still while something else copies it."""

from __future__ import annotations

import math
import time
from pathlib import Path

from msgspec import Struct

from strata.session.errors import Quiesced


class Hold(Struct, eq=False):
    """It refuses new runs at once, and writes too once the runs in progress have ended."""

    path: Path
    is_still: bool = False
    expires_at: float = math.inf


class Holds:
    def __init__(self) -> None:
        self._holds: list[Hold] = []

    def take(self, path: Path) -> Hold:
        if self.overlapping(path):
            raise Quiesced(f"{path} overlaps a quiesce hold")
        self._holds.append(hold := Hold(path))
        return hold

    def release(self, path: Path) -> bool:
        held = self._live()
        self._holds = [hold for hold in held if hold.path != path]
        return len(self._holds) < len(held)

    def covering(self, path: Path) -> Hold | None:
        return next((hold for hold in self._live() if path.is_relative_to(hold.path)), None)

    def overlapping(self, path: Path) -> bool:
        inner = any(hold.path.is_relative_to(path) for hold in self._live())
        return inner or self.covering(path) is not None

    def forbids_writes(self, path: Path) -> bool:
        return (hold := self.covering(path)) is not None and hold.is_still

    def check_writable(self, path: Path) -> None:
        if self.forbids_writes(path):
            raise Quiesced("the notebook is quiesced, so it takes no writes until it is released")

    def _live(self) -> list[Hold]:
        self._holds = [hold for hold in self._holds if hold.expires_at > time.monotonic()]
        return self._holds
