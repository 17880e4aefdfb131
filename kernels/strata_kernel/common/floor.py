"""The free space that stores leave on their disk."""

from __future__ import annotations

import os
from itertools import chain
from pathlib import Path
from typing import NamedTuple

_LARGEST_DEFAULT_BYTES = 1 << 30
_LARGEST_RESERVE_BYTES = 64 << 20


class FreeSpace(NamedTuple):
    """A disk's free bytes, and the two levels that stores keep them above."""

    free: int
    floor: int  # Below it, old results are evicted and large values are not stored.
    reserve: int  # The part of the floor that is only for the user's own files.

    @classmethod
    def of(cls, path: Path, floor: int | None = None) -> FreeSpace | None:
        """None if the disk is read-only or does not tell. `path` need not exist yet."""
        for each in chain([path], path.parents):
            try:
                disk = os.statvfs(each)
            except FileNotFoundError:
                continue
            except OSError:
                break
            if not disk.f_blocks or disk.f_flag & os.ST_RDONLY:
                break
            if floor is None:
                floor = min(disk.f_blocks * disk.f_frsize // 10, _LARGEST_DEFAULT_BYTES)
            reserve = min(floor // 4, _LARGEST_RESERVE_BYTES)
            return cls(disk.f_bavail * disk.f_frsize, floor, reserve)
        return None

    def shortfall(self, size: int, may_use_floor: bool = False) -> int:
        """How many bytes must be freed before `size` more are stored."""
        return max(0, size + (self.reserve if may_use_floor else self.floor) - self.free)
