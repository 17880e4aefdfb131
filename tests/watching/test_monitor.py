"""What watching costs the system, and what happens when the system does not help."""

import asyncio
import os
import sys
import threading
from pathlib import Path

import pytest

from strata.session.session import Session, SessionOptions
from strata.session.watching import monitor, notifiers
from strata.session.watching.watcher import SessionWatcher
from tests.support.api import until
from tests.support.editors import rename_over
from tests.support.folders import write_folder

on_linux = pytest.mark.skipif(sys.platform != "linux", reason="inotify is Linux's")


@pytest.fixture
def watched(io_loop, tmp_path):
    sessions = []

    async def open_(name="nb", source="x = 1"):
        folder = write_folder(tmp_path / name, {"a": source})
        sessions.append(session := Session(folder, SessionOptions(pool_size=0)))
        await session.open()
        session.feature(SessionWatcher)
        return session

    yield open_
    for session in sessions:
        io_loop.run_sync(session.close)


@pytest.fixture(autouse=True, params=["this system's", "portable"])
def own_monitor(request, monkeypatch):
    if request.param == "portable":
        monkeypatch.setattr(monitor, "make_notifier", notifiers.WatchfilesNotifier)
    monitor.shared_monitor.cache_clear()


async def seen(session, source, save=rename_over):
    save(session.path / "cells/a.py", source)
    await until(lambda: session.notebook.cell("a").source == source)


def inotify_watches():
    """The inodes that each of this process's inotify instances watches."""
    instances = []
    for info in list(Path("/proc/self/fdinfo").iterdir()):
        try:
            lines = [line.split() for line in info.read_text().splitlines()]
        except OSError:
            continue
        if inodes := {int(line[2][4:], 16) for line in lines if line[0] == "inotify"}:
            instances.append(inodes)
    return instances


def inodes(*folders):
    return {folder.stat().st_ino for folder in folders}


@on_linux
async def test_fifty_notebooks_share_one_instance_and_leave_venv_and_strata_out(watched):
    sessions = [await watched(f"nb{n}", "import os; x = list(os.walk('.'))") for n in range(50)]
    first = sessions[0]
    for n in range(50):
        (first.path / f".venv/lib/package{n}").mkdir(parents=True)
    await first.runs.run_cell("a")
    wanted = inodes(*(path for s in sessions for path in (s.path, s.path / "cells")))
    await seen(first, "import os; x = list(os.walk('.'))  # Again.")
    await asyncio.sleep(0.5)  # For the folders that the run read to be watched, if any were.
    await until(lambda: inotify_watches() == [wanted])
    for session in sessions:
        await session.close()
    await until(lambda: not inotify_watches())
    await until(lambda: not [t for t in threading.enumerate() if t.name == "file-monitor"])


@on_linux
async def test_events_alone_follow_replaced_folders_and_odd_names(watched, monkeypatch):
    monkeypatch.setattr(monitor, "POLL_SECONDS", 3600)
    session = await watched()
    cells = session.path / "cells"
    await seen(session, "x = 2")
    (cells / os.fsdecode(b"caf\xe9.txt")).touch()
    await seen(session, "x = 3")
    cells.rename(session.path / "old")
    await until(lambda: session.document.fault)
    cells.mkdir()
    await seen(session, "x = 4")
    await until(lambda: inotify_watches() == [inodes(session.path, cells)])
    await seen(session, "x = 5")


async def test_a_change_that_sends_no_event_is_found(watched, tmp_path):
    session = await watched()
    await seen(session, "x = 2")
    (link := tmp_path / "link").hardlink_to(session.path / "cells/a.py")
    before = link.stat()

    def unheard(_, text):
        link.write_text(text)  # The event goes to the link's folder, which has no watch.
        os.utime(link, ns=(before.st_atime_ns, before.st_mtime_ns))

    await seen(session, "x = 3", unheard)
    await seen(session, "x = 4", unheard)


async def test_running_out_of_watches_is_said_once_and_polling_takes_over(
    watched, monkeypatch, caplog
):
    def refuse(*arguments):
        raise OSError("OS file watch limit reached.")

    monkeypatch.setattr("watchfiles.main.RustNotify", refuse)
    if sys.platform == "linux":
        monkeypatch.setattr("inotify_simple.INotify.add_watch", refuse)
    for name in ("one", "two"):
        session = await watched(name)
        await seen(session, "x = 2")
    await seen(session, "x = 3")
    [warning] = caplog.messages
    assert "watch limit" in warning and "polling" in warning
