"""Files that native code, children and handles use, with system calls seen and unseen."""

import asyncio
import os
import shutil
import socket
import sqlite3
import tempfile
import threading
import time
from contextlib import closing
from pathlib import Path

import pytest

from strata.cache import file_states
from strata.cache.dependencies import File
from strata.environments.sandbox import SandboxUnavailable, choose_sandbox
from strata_kernel.syscalls import seccomp
from tests.support.runners import drivers

LIBC = "import ctypes\nlibc = ctypes.CDLL(None)"
NATIVE_READ = """buffer = ctypes.create_string_buffer(9)
file = libc.open(b'part' + bytes([49]), 0)
libc.read(file, buffer, 8), libc.close(file)
print(buffer.value.decode() or 'absent')"""
NATIVE_WRITE = """file = libc.creat(b'part' + bytes([49]), 0o600)
libc.write(file, b'one', 3), libc.close(file);"""
WAIT = """
import os, time
open('entered', 'w').close()
while not os.path.exists('../gate'):
    time.sleep(0.01)"""
QUERY = "print(db.execute('select n from t').fetchall())"

seen_only = pytest.mark.parametrize("syscalls", ["seen"], indirect=True)


@pytest.fixture(autouse=True, params=["seen", "unseen"])
def syscalls(request, monkeypatch):
    if request.param == "seen" and not seccomp.IS_SUPPORTED:
        pytest.skip("needs Linux")
    monkeypatch.setenv("STRATA_OBSERVE_SYSCALLS", "1" if request.param == "seen" else "0")


def trace_of(notebook, cell_id):
    return notebook.runner._validator.ready_trace(cell_id)


def execute(database, script):
    with closing(sqlite3.connect(database)) as db:
        db.executescript(script)


def run_and_meanwhile(notebook, change):
    def interfere():
        deadline = time.monotonic() + 60
        while not (notebook.path / "entered").exists() and time.monotonic() < deadline:
            time.sleep(0.01)
        change()
        (notebook.path.parent / "gate").touch()

    thread = threading.Thread(target=interfere)
    thread.start()
    notebook.run()
    thread.join()


def test_native_code_misses_a_file_and_then_reads_it(drive):
    notebook = drive({"libc": LIBC, "read": NATIVE_READ})
    notebook.run()
    for text in ("one", "three"):
        (notebook.path / "part1").write_text(text)
        notebook.run("read")
        assert notebook.shown("read") == text


def test_a_native_writer_feeds_a_native_reader_and_later_files_disturb_neither(drive):
    report = "open('report.txt', 'w').write('done');"
    notebook = drive({"libc": LIBC, "write": NATIVE_WRITE, "read": NATIVE_READ, "report": report})
    notebook.run()
    assert notebook.executed() == []
    notebook.edit("write", NATIVE_WRITE.replace("one", "two"))
    notebook.run("read")
    assert notebook.shown("read") == "two"
    assert notebook.executed() == []


def test_a_command_stays_ready_until_a_file_that_it_read_changes(drive):
    notebook = drive({"copy": "!sh copy.sh", "show": "print(open('out').read())"})
    (notebook.path / "copy.sh").write_text("cat in > out")
    (notebook.path / "in").write_text("1")
    notebook.run()
    assert notebook.statuses() == "ready ready"
    (notebook.path / "in").write_text("22")
    notebook.run("show")
    assert notebook.shown("show") == "22"


@seen_only
def test_a_command_that_lists_a_folder_allows_for_what_later_cells_write(drive):
    notebook = drive({"list": "!ls -l", "save": "open('report.txt', 'w').write('1');"})
    notebook.run()
    assert notebook.statuses() == "ready ready"
    (notebook.path / "new.txt").touch()
    assert notebook.statuses() == "stale ready"


def test_asking_for_a_file_from_above_is_not_volatile(drive):
    notebook = drive(
        {"save": "open('a.txt', 'w').write('1');", "ask": "import os\nos.path.isfile('a.txt')"}
    )
    notebook.run()
    assert notebook.executed() == []


def test_workers_that_outlive_their_cell_read_for_the_next(drive):
    start = "import multiprocessing, pathlib\npool = multiprocessing.get_context('fork').Pool(1)"
    read = "print(pool.apply(pathlib.Path('part' + str(1)).read_text))"
    notebook = drive({"start": start, "read": read})
    for text in ("1", "22"):
        (notebook.path / "part1").write_text(text)
        notebook.run()
        assert notebook.shown("read") == text


@seen_only
def test_only_what_was_used_counts(drive):
    child = "import subprocess, sys\nsubprocess.run([sys.executable, '-c', 'import json']);"
    warn = "import warnings\nwarnings.warn('careful')"
    notebook = drive({"libc": LIBC, "read": NATIVE_READ, "child": child, "warn": warn})
    notebook.run()
    (notebook.path / "notes.txt").write_text("new")
    assert notebook.statuses() == "ready ready ready ready"
    assert trace_of(notebook, "warn").files_read == {}


def test_a_file_saved_while_its_reader_runs(drive):
    notebook = drive({"read": "print(open('data.txt').read())" + WAIT})
    (notebook.path / "data.txt").write_text("old")
    run_and_meanwhile(notebook, lambda: (notebook.path / "data.txt").write_text("newer"))
    notebook.run()
    assert notebook.shown("read") == "newer"


def test_a_file_saved_while_its_native_reader_runs(drive):
    notebook = drive({"libc": LIBC, "read": NATIVE_READ + WAIT})
    (notebook.path / "part1").write_text("old")
    run_and_meanwhile(notebook, lambda: (notebook.path / "part1").write_text("newer"))
    notebook.run()
    assert notebook.shown("read") == "newer"


@pytest.mark.skipif(not os.path.exists("/proc/self/io"), reason="needs Linux's I/O counters")
def test_a_database_updated_while_its_reader_runs(drive):
    notebook = drive({"read": f"import sqlite3\ndb = sqlite3.connect('d.db')\n{QUERY}{WAIT}"})
    execute(notebook.path / "d.db", "create table t (n)")
    run_and_meanwhile(notebook, lambda: execute(notebook.path / "d.db", "insert into t values (1)"))
    notebook.run()
    assert notebook.shown("read") == "[(1,)]"


@pytest.mark.parametrize("journal", ["delete", "wal"])
def test_a_write_through_a_connection_belongs_to_its_cell(drive, journal):
    fill = "db.execute('update t set n = 1')\ndb.commit()"
    connect = "import sqlite3\ndb = sqlite3.connect('shop.db')"
    notebook = drive({"connect": connect, "fill": fill, "show": QUERY})
    script = f"pragma journal_mode = {journal}; create table t (n); insert into t values (0)"
    execute(notebook.path / "shop.db", script)
    notebook.run()
    wrote = [bool(trace_of(notebook, c).files_written) for c in ("connect", "fill", "show")]
    assert wrote == [False, True, False]
    assert notebook.executed() == []
    notebook.edit("fill", fill.replace("1", "2"))
    notebook.run("show")
    assert notebook.shown("show") == "[(2,)]"


def test_hashing_a_database_leaves_its_locks_alone(drive):
    notebook = drive(
        {"lock": "import sqlite3\ndb = sqlite3.connect('d.db')\ndb.execute('begin exclusive');"}
    )
    execute(notebook.path / "d.db", "create table t (n)")
    notebook.run()
    other = sqlite3.connect(notebook.path / "d.db", timeout=0)
    with closing(other), pytest.raises(sqlite3.OperationalError, match="locked"):
        other.execute("select * from t")


@pytest.mark.parametrize("owner", ["reader", "fcntl.reader"], ids=["variable", "library"])
def test_a_later_cells_handle_is_closed_before_the_writer_runs_again(drive, owner):
    write = """import fcntl
with open('t.bin', 'w') as out:
    fcntl.flock(out, fcntl.LOCK_EX | fcntl.LOCK_NB)
    out.write('one')"""
    read = f"{owner} = open('t.bin')\nfcntl.flock({owner}, fcntl.LOCK_SH)\nprint({owner}.read())"
    notebook = drive({"write": write, "read": read})
    notebook.run()
    notebook.edit("write", write.replace("one", "two"))
    notebook.run()
    assert notebook.shown("read") == "two"


def test_a_path_that_goes_up_from_a_link(drive):
    notebook = drive({"show": "print(open('latest/../score.txt').read())"})
    (notebook.path / "runs/new").mkdir(parents=True)
    (notebook.path / "latest").symlink_to("runs/new")
    for text in ("1", "22"):
        (notebook.path / "runs/score.txt").write_text(text)
        notebook.run()
        assert notebook.shown("show") == text


def test_a_link_that_is_read_and_a_module_that_is_missed(drive):
    find = "import importlib.util\nprint(bool(importlib.util.find_spec('extra')))"
    notebook = drive({"link": "import os\nprint(os.readlink('latest'))", "find": find})
    (notebook.path / "latest").symlink_to("one")
    notebook.run()
    (notebook.path / "latest").unlink()
    (notebook.path / "latest").symlink_to("two")
    (notebook.path / "extra.py").touch()
    notebook.run()
    assert (notebook.shown("link"), notebook.shown("find")) == ("two", "True")


@seen_only
def test_odd_calls_and_signals_do_no_harm(drive):
    odd = """import os, signal
libc.open(None, 0), libc.open(ctypes.c_long(-8), 0), libc.openat(999, b'x', 0)
libc.open(b'x' * 9000, 0), libc.open(b'\\xff', 0)
open('there', 'w').close()
signal.signal(signal.SIGALRM, lambda *_: None)
signal.setitimer(signal.ITIMER_REAL, 1e-4, 1e-4)
found = all([os.path.exists('there') and os.path.lexists('there') for _ in range(3000)])
signal.setitimer(signal.ITIMER_REAL, 0)
print(found)"""
    notebook = drive({"libc": LIBC, "odd": odd})
    notebook.run()
    assert notebook.shown("odd") == "True"
    assert notebook.executed() == []


@seen_only
@pytest.mark.skipif(not shutil.which("bwrap"), reason="needs bubblewrap")
def test_calls_are_seen_inside_a_sandbox(drive, tmp_path):
    notebook = drive({"libc": LIBC, "read": NATIVE_READ}, sandbox=choose_sandbox(tmp_path))
    notebook.run()
    assert [file.path for file in trace_of(notebook, "read").files_read] == ["part1"]


@seen_only
@pytest.mark.skipif(os.geteuid() != 0, reason="only root can switch users")
@pytest.mark.parametrize(("name", "runs"), [("sudo", 1), ("unheard-of", 2)])
def test_a_set_user_id_program_keeps_working(name, runs):
    with tempfile.TemporaryDirectory() as top, drivers(Path(top)) as drive:
        os.chmod(top, 0o777)
        try:
            sandbox = choose_sandbox(Path(top), "nobody")
        except SandboxUnavailable as error:
            pytest.skip(str(error))
        notebook = drive({"first": "x = 1", "who": "pass"}, sandbox=sandbox)
        notebook.run()
        program = shutil.copy(shutil.which("id"), Path(top, name))
        os.chown(program, 54321, 54321)
        os.chmod(program, 0o4755)
        for folder, _, names in os.walk(notebook.path):
            for each in ("", *names):
                os.chown(os.path.join(folder, each), sandbox.uid, sandbox.gid)
        notebook.edit("who", f"!{program} -u")
        for _ in range(runs):
            notebook.run("who")
        assert notebook.shown("who") == "54321"


def test_text_that_is_too_long_for_a_path_is_no_dependency(drive):
    notebook = drive({"a": "from IPython.display import HTML\nHTML('<td>1</td>' * 4000)"})
    notebook.run()
    assert not [each for each in notebook.runner.used_files.uses() if "<td>" in each.path]


@pytest.mark.parametrize("refresher", ["another task", "after an await"])
def test_a_check_in_a_thread_hides_no_later_change(tmp_path, monkeypatch, refresher):
    monkeypatch.setattr(file_states, "is_settled", lambda _: True)
    (tmp_path / "data").write_text("1")
    files = file_states.FileStateCache(str)
    files.set_folder(str(tmp_path))

    async def scenario():
        await files.check_in_thread([File("data")])
        (tmp_path / "data").write_text("22")
        if refresher == "another task":  # One that is due in the same turn of the loop.
            monkeypatch.setattr(asyncio, "current_task", object)
        else:
            await asyncio.sleep(0)
        assert files.refresh()

    asyncio.run(scenario())


def test_only_changed_files_are_resolved_and_read_again(tmp_path, monkeypatch):
    monkeypatch.setattr(file_states, "is_settled", lambda _: True)
    (inside := tmp_path / "inside").mkdir()
    for path in (inside / "same", inside / "edited", inside / "linked", tmp_path / "private"):
        path.write_text("1")
    files = file_states.FileStateCache(str, inside)
    files.set_folder(str(inside))
    before = [files.fingerprint(File(name)) for name in ("same", "edited", "linked")]
    (inside / "edited").write_text("22")
    (inside / "linked").unlink()
    (inside / "linked").symlink_to(tmp_path / "private")
    read, seen = files.read, []
    monkeypatch.setattr(files, "read", lambda file: seen.append(file.path) or read(file))
    assert files.refresh() and seen == ["edited", "linked"]
    assert files.fingerprint(File("edited")) not in before
    assert files.fingerprint(File("linked")) == file_states.NOT_VISIBLE


NATIVE_CONNECT = """import struct
address = struct.pack('H', 2) + struct.pack('!H4B8x', {port}, 127, 0, 0, 1)
link = libc.socket(2, 1, 0)
print(libc.connect(link, address, 16), libc.close(link))"""
CHILD_CONNECT = """import multiprocessing, socket
connect = lambda: socket.create_connection(('127.0.0.1', {port})).close()
def fetch():
    child = multiprocessing.get_context('fork').Process(target=connect)
    child.start(), child.join()
    return child.exitcode
print(fetch(), 0)"""


@seen_only
@pytest.mark.parametrize("source", [NATIVE_CONNECT, CHILD_CONNECT], ids=["native", "child"])
def test_a_connection_that_python_does_not_announce_makes_a_cell_volatile(drive, source):
    local = "import socket\nprint(socket.socket(socket.AF_UNIX).connect_ex('absent') > 0)"
    with socket.create_server(("127.0.0.1", 0)) as server:
        fetch = source.format(port=server.getsockname()[1])
        notebook = drive({"libc": LIBC, "fetch": fetch, "local": local})
        notebook.run()
        assert notebook.shown("fetch") == "0 0"
        assert trace_of(notebook, "fetch").volatile == "it used the network"
        assert not trace_of(notebook, "local").volatile
        assert "fetch" in notebook.executed()


@seen_only
def test_sending_on_a_connection_that_a_cell_above_opened_makes_a_cell_volatile(drive):
    with socket.create_server(("127.0.0.1", 0)) as server:
        connect = NATIVE_CONNECT.format(port=server.getsockname()[1]).replace("libc.close", "bool")
        send = "print(libc.write(link, b'query', 5))"
        notebook = drive({"libc": LIBC, "open": connect, "send": send, "apart": "libc.abs(link)"})
        notebook.run()
    assert notebook.shown("send") == "5"
    assert trace_of(notebook, "send").volatile == "it used the network"
    assert not trace_of(notebook, "apart").volatile


def test_a_service_behind_a_unix_socket_makes_a_cell_volatile(drive):
    ask = "import socket\nwith socket.socket(socket.AF_UNIX) as s:\n    s.connect({!r})\ndel s"
    own = "import multiprocessing as m\nwith m.Manager() as s:\n    print(s.list([1]))\ndel s"
    with (
        tempfile.TemporaryDirectory() as folder,
        socket.create_server(f"{folder}/db", family=socket.AF_UNIX),
    ):
        notebook = drive({"ask": ask.format(f"{folder}/db"), "own": own})
        notebook.run()
    assert trace_of(notebook, "ask").volatile == "it used the network"
    assert notebook.shown("own") == "[1]"
    assert not trace_of(notebook, "own").volatile


@pytest.mark.skipif(not os.access("/dev/shm", os.W_OK), reason="needs /dev/shm")
def test_a_file_in_shared_memory_is_an_input_but_a_lock_is_not(drive):
    lock = "import multiprocessing\nwith multiprocessing.Lock():\n    print(1)"
    with tempfile.TemporaryDirectory(dir="/dev/shm") as folder:
        (data := Path(folder, "data.txt")).write_text("one")
        notebook = drive({"read": f"print(open({str(data)!r}).read())", "lock": lock})
        notebook.run()
        assert not trace_of(notebook, "lock").has_side_effects
        data.write_text("two")
        notebook.run()
        assert notebook.shown("read") == "two"
