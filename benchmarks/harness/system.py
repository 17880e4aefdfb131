"""What the benchmarks ask of a notebook system. Each answers through its public interface."""

from __future__ import annotations

import http.client
import json
import re
import shutil
import socket
import subprocess
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

import psutil
from websockets.sync.client import ClientConnection, connect

from benchmarks.harness.installs import CACHE, variables

HOST = "127.0.0.1"
PATIENCE = 180  # Seconds, after which a system counts as having failed.
Cells = Mapping[str, str]

_ANSWER = re.compile(r"answer=(-?[\d.]+)")


class Failed(Exception):
    """A system gave a wrong answer, an error or nothing."""


def answer_in(text: str) -> str | None:
    """Every benchmark notebook ends by showing `answer=NUMBER`."""
    return next(reversed(_ANSWER.findall(text)), None)


class System:
    """One notebook at a time, in `folder`. Its server's output goes to `log`."""

    name: str
    package: str
    health = "/health"
    follows_saves = False
    keeps_results = False
    reloads_modules = False  # Whether `after_module_edit` is supported.
    editors: str  # A CSS selector for the cells' editors in its page.
    bin: Path

    def __init__(self) -> None:
        self.root = CACHE / "notebooks" / self.name.lower().replace(" ", "-")
        self.folder = self.root / "work"
        self.log = self.root / "server.log"
        self.root.mkdir(parents=True, exist_ok=True)
        self.cells: dict[str, str] = {}
        self.headers: dict[str, str] = {}
        self.process: psutil.Popen | None = None

    def install(self) -> None:
        raise NotImplementedError

    def write(self, cells: Cells) -> None:
        """Replace the notebook with one that has never run."""
        shutil.rmtree(self.folder, ignore_errors=True)
        self.folder.mkdir()
        self.cells = dict(cells)

    def server_command(self) -> list[object]:
        raise NotImplementedError

    def open(self) -> None:
        """Do what a browser does to open the notebook."""
        raise NotImplementedError

    def page_url(self) -> str:
        """Where a browser opens the notebook."""
        raise NotImplementedError

    def edit(self, cell: str, source: str) -> None:
        self.cells[cell] = source

    def run(self, cells: Sequence[str]) -> str | None:
        """Get the last cell's answer. `cells` are the fewest that Jupyter must run for it."""
        raise NotImplementedError

    def save(self, cell: str, source: str) -> None:
        """Write a cell's file as an editor would."""
        raise NotImplementedError

    def after_module_edit(self) -> None:
        """Do what it takes for the next run to use a local module as it is now."""

    def run_headless(self) -> str | None:
        raise NotImplementedError

    def version(self) -> str:
        code = f"import importlib.metadata as m; print(m.version({self.package!r}))"
        return self.call("python", "-c", code).strip()

    def environment(self) -> dict[str, str]:
        return variables() | {"PATH": f"{self.bin}:{variables()['PATH']}"}

    def call(self, program: str, *arguments: object, settings: Mapping[str, str] = {}) -> str:
        done = subprocess.run(
            [self.bin / program, *map(str, arguments)],
            cwd=self.root,
            env={**self.environment(), **settings},
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            timeout=PATIENCE,
        )
        if done.returncode:
            raise Failed(f"{program} {arguments}: {done.stdout[-1000:]}{done.stderr[-1000:]}")
        return done.stdout

    @contextmanager
    def serving(self) -> Iterator[None]:
        with socket.create_server((HOST, 0)) as probe:
            self.port = probe.getsockname()[1]
        with ExitStack() as self._cleanup:
            self.process = psutil.Popen(
                list(map(str, self.server_command())),
                cwd=self.root,
                env=self.environment(),
                stdin=subprocess.DEVNULL,
                stdout=self._cleanup.enter_context(self.log.open("w")),
                stderr=subprocess.STDOUT,
            )
            self._cleanup.callback(self._stop)
            self._http = http.client.HTTPConnection(HOST, self.port, timeout=PATIENCE)
            self._cleanup.callback(self._http.close)
            self._await_server()
            yield

    @contextmanager
    def opened(self, cells: Cells) -> Iterator[None]:
        """A new server with a new notebook open."""
        self.write(cells)
        with self.serving():
            self.open()
            yield

    def request(self, method: str, path: str, body: Any = None) -> bytes:
        """httpx would add half a millisecond to the systems that run cells over HTTP."""
        content = None if body is None else json.dumps(body).encode()
        headers = {"Content-Type": "application/json", **self.headers}
        try:
            self._http.request(method, path, content, headers)
            response = self._http.getresponse()
        except (ConnectionResetError, BrokenPipeError):  # It dropped the idle connection.
            self._http.close()
            self._http.request(method, path, content, headers)
            response = self._http.getresponse()
        reply = response.read()
        if response.status >= 300:
            raise Failed(f"{method} {path}: {response.status} {reply[:500]!r}")
        return reply

    def connect(self, path: str) -> ClientConnection:
        options = {"proxy": None, "compression": None, "max_size": None, "max_queue": None}
        url = f"ws://{HOST}:{self.port}{path}"
        self.socket = self._cleanup.enter_context(
            connect(
                url,
                additional_headers=self.headers,
                open_timeout=PATIENCE,
                close_timeout=1,
                ping_interval=None,
                **options,
            )
        )
        return self.socket

    def _read(self) -> Any:
        """Acknowledge at once, or a server that leaves Nagle's algorithm on waits 40 ms for us."""
        frame = self.socket.recv(PATIENCE)
        self.socket.socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_QUICKACK, 1)
        return frame

    def receive(self) -> dict[str, Any]:
        return json.loads(self._read())

    def await_text(self, text: str) -> None:
        while text not in self._read():
            pass

    def processes(self) -> list[psutil.Process]:
        return [self.process, *self.process.children(recursive=True)] if self.process else []

    def settle(self, most: float = 10) -> None:
        """Wait until the server and its kernels are idle."""
        deadline, before = time.monotonic() + most, None
        while time.monotonic() < deadline:
            used, running = 0.0, False
            for process in self.processes():
                with suppress(psutil.Error):
                    used += sum(process.cpu_times()[:2])
                    running |= process.status() == psutil.STATUS_RUNNING
            if not self.process or (used == before and not running):
                return
            before = used
            time.sleep(0.1)

    def memory(self) -> int:
        """Bytes in all of its processes, with shared pages counted once."""
        total = 0
        for process in self.processes():
            with suppress(psutil.Error):
                total += process.memory_full_info().pss
        return total

    def _await_server(self) -> None:
        while self.process and self.process.poll() is None:
            try:
                self.request("GET", self.health)
                return
            except ConnectionRefusedError:
                self._http.close()
                time.sleep(0.01)
        raise Failed(f"the server did not start: {self.log.read_text()[-1000:]}")

    def _stop(self) -> None:
        family, server, self.process = [], self.process, None
        with suppress(psutil.Error):
            family = [server, *server.children(recursive=True)]
            server.terminate()
            server.wait(5)
        for process in family:
            with suppress(psutil.Error):
                process.kill()
