"""Following the files of the installed distributions that notebooks use.

Editing one in place leaves its environment's folders as they were. Looking at every file would be
too slow, so a distribution is followed from when it is first asked about.
"""

from __future__ import annotations

import itertools
import os
import threading
import time
from collections.abc import Callable

from strata_kernel.common.installed_code import InstalledCode, next_check_after

_revisions = itertools.count(1)  # One series for all folders, so that the largest is the latest.


class FollowedCode:
    """The followed distributions in one package folder. Any thread may use it."""

    def __init__(self, read: Callable[[str], bytes]) -> None:
        self._read, self._lock = read, threading.Lock()
        # By metadata folder, with its fingerprint and the revision from which it has had that.
        self._followed: dict[str, tuple[InstalledCode, str, int]] = {}
        self._revision, self._revised_ns, self._next_check = 0, time.time_ns(), 0.0

    def revision(self) -> int:
        """A number that rises with each change that is found."""
        with self._lock:
            if self._followed and (began := time.monotonic()) >= self._next_check:
                self._check()
                self._next_check = next_check_after(began)
            return self._revision

    def fingerprint(self, metadata: str, revision: int) -> str:
        """That of a distribution's code in the kernels that were started at a revision.

        It matches nothing if they may have imported the code before an edit.
        """
        with self._lock:
            if metadata not in self._followed:
                code = InstalledCode(metadata, self._read)
                self._followed[metadata] = code, code.fingerprint(), 0
                if self._revised_ns < code.edited_ns <= time.time_ns():
                    self._revise(metadata, self._followed[metadata][1])
            _, fingerprint, since = self._followed[metadata]
            return fingerprint if since <= revision else os.urandom(8).hex()

    def _check(self) -> None:
        for metadata, (code, then, _) in list(self._followed.items()):
            if not os.path.isdir(metadata):  # Its going has changed the environment.
                del self._followed[metadata]
            elif (now := code.fingerprint()) != then:
                self._revise(metadata, now)

    def _revise(self, metadata: str, fingerprint: str) -> None:
        self._revision, self._revised_ns = next(_revisions), time.time_ns()
        self._followed[metadata] = self._followed[metadata][0], fingerprint, self._revision
