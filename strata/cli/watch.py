"""`strata run --watch`: the whole notebook once, then what each save leaves out of date."""

from __future__ import annotations

import asyncio
import shlex
import sys
import time

from strata.cli.outcome import describe, shortest, tinted
from strata.notebook import files
from strata.session.events import (
    AutorunPassed,
    DiagnosticsChanged,
    Event,
    JobFinished,
    JobStarted,
    RunStarted,
)
from strata.session.session import Session
from strata.session.watching.watcher import Watcher


async def run_on_every_save(session: Session, stop: asyncio.Event, rerun: bool) -> None:
    autorun = session.feature(Watcher).autorun
    with autorun.forced():
        autorun.supervise(first := session.runs.start_all(rerun))
        session.subscribe(_Commentary(session))
        await asyncio.shield(first.task)
        if not stop.is_set():
            _say(tinted("Watching for saves. Ctrl-C stops.", "dim"))
        await stop.wait()


class _Commentary:
    """What happens between runs. It goes to stderr, so that stdout holds only the runs."""

    def __init__(self, session: Session) -> None:
        self._session = session
        self._fault: str | None = None
        self._unlisted = set(session.disk.unlisted_files)

    def __call__(self, event: Event) -> None:
        match event:
            case RunStarted():
                _say(_stamped(""))
            case AutorunPassed():
                _say(_stamped("nothing to run"))
            case DiagnosticsChanged():
                self._report_files()
            case JobStarted():
                _say(_stamped("syncing the environment"))
            case JobFinished(job) if job.error:
                folder = self._session.path
                problem = job.error.replace(str(folder), shortest(folder), 1)
                _say(tinted(f"error: {problem}", "red"))

    def _report_files(self) -> None:
        disk, folder = self._session.disk, self._session.path
        fault = describe(disk.fault) if disk.fault else None
        if fault != self._fault:
            _say(
                tinted(f"error: {fault}", "red")
                if fault
                else _stamped("the notebook is valid again")
            )
        for name in sorted(set(disk.unlisted_files) - self._unlisted):
            path = shortest(folder / files.CELLS / name)
            command = shlex.join(["strata", "cell", "add", shortest(folder), "--file", path])
            _say(f"{path} is not a cell yet. To add it: {command}")
        self._fault, self._unlisted = fault, set(disk.unlisted_files)


def _stamped(text: str) -> str:
    return tinted(f"\n[{time.strftime('%X')}] {text}".rstrip(), "dim")


def _say(text: str) -> None:
    print(text, file=sys.stderr, flush=True)
