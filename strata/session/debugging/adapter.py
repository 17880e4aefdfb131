"""A client of debugpy in a scratch kernel, which speaks of cells where debugpy speaks of files."""

from __future__ import annotations

import asyncio
from collections.abc import Callable, Collection, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple, Self

from strata.notebook.document import Cell, Notebook
from strata.notebook.protocol.server_frames import StackFrame
from strata.scheduler.inputs import code_file
from strata.scheduler.scratch import ScratchKernel
from strata.session.errors import SessionError
from strata.session.framing import JsonPeer, Message
from strata_kernel.inspection import DEBUGGER_SOCKET

_START_SECONDS = 60.0
_MOST_FRAMES, _MOST_VARIABLES, _LONGEST_VALUE = 100, 200, 200
_OPTIONS = {
    "justMyCode": True,
    "showReturnValue": False,
    # The kernel's own threads have to go on, to send what the cell has printed.
    "stopAllThreadsOnSuspend": False,
    "steppingResumesAllThreads": False,
    "variablePresentation": {"all": "inline", "special": "hide"},
}


class DebugFailed(SessionError):
    """A request that debugpy refused, such as an expression that raised."""


class Frame(NamedTuple):
    """One call on a paused thread's stack."""

    id: int
    view: StackFrame


class _CellCopy(NamedTuple):
    """The file that debugpy has for a cell. `moved` pairs the cell's lines with the file's."""

    cell: Cell
    path: str
    moved: Sequence[Sequence[int]]

    def file_line(self, line: int) -> int:
        return next((then for now, then in self.moved if now == line), 0) if self.moved else line

    def cell_line(self, line: int) -> int:
        return next((now for now, then in self.moved if then == line), line)


class DebugAdapter:
    """A connection to debugpy. `on_stop` is given the id of each thread that pauses."""

    def __init__(self, notebook: Notebook, on_stop: Callable[[int], object]) -> None:
        self._notebook, self._on_stop = notebook, on_stop
        self._peer: JsonPeer | None = None
        self._copies: dict[str, _CellCopy] = {}
        self._hidden: Collection[str] = ()
        self._initialized: asyncio.Future[None] = asyncio.get_running_loop().create_future()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if self._peer:
            self._peer.close()

    async def attach(
        self, scratch: ScratchKernel, cell: Cell, breakpoints: Mapping[str, Sequence[int]]
    ) -> None:
        """Start debugpy in a kernel that has the cell's inputs. Raises `ScratchFailed`."""
        cells = {code_file(c): c for c in self._notebook.cells if c.language == "python"}
        folder = (await scratch.kernel()).connection_file.parent
        listening: asyncio.Future[Any] = asyncio.get_running_loop().create_future()
        attaching = asyncio.ensure_future(
            scratch.call(
                "inspection.breakpoints.attach",
                _START_SECONDS,
                lambda found: listening.set_result(found) if found else None,
                folder=str(folder),
                sources={file: each.source for file, each in cells.items()},
                own_file=code_file(cell),
            )
        )
        try:
            await asyncio.wait([listening, attaching], return_when=asyncio.FIRST_COMPLETED)
            if listening.done():
                found = listening.result()
                self._hidden = found["hidden"]
                for file, copy in found["cells"].items():
                    self._copies[cells[file].id] = _CellCopy(cells[file], **copy)
                await self._configure(folder / DEBUGGER_SOCKET, breakpoints)
            await attaching
        finally:
            attaching.cancel()

    async def set_breakpoints(self, cell_id: str, lines: Sequence[int]) -> None:
        if copy := self._copies.get(cell_id):
            places = [{"line": line} for line in map(copy.file_line, lines) if line]
            await self.request("setBreakpoints", source={"path": copy.path}, breakpoints=places)

    async def stack(self, thread: int) -> list[Frame]:
        """The user's own calls, outermost first."""
        reply = await self.request("stackTrace", threadId=thread, levels=_MOST_FRAMES)
        return [Frame(each["id"], await self._view(each)) for each in reply["stackFrames"][::-1]]

    async def variables(self, frame: Frame) -> dict[str, str]:
        if not (scopes := (await self.request("scopes", frameId=frame.id))["scopes"]):
            return {}
        reply = await self.request("variables", variablesReference=scopes[0]["variablesReference"])
        found = reply["variables"]
        if frame.view.function == "<module>":
            found = [
                v for v in found if not (v["name"].startswith("_") or v["name"] in self._hidden)
            ]
            found = [v for v in found if v.get("type") != "module"]
        return {each["name"]: each["value"][:_LONGEST_VALUE] for each in found[:_MOST_VARIABLES]}

    async def evaluate(self, frame: Frame, code: str) -> str:
        reply = await self.request("evaluate", expression=code, frameId=frame.id, context="repl")
        return reply["result"]

    async def pause(self) -> None:
        threads = (await self.request("threads"))["threads"]
        for thread in [each for each in threads if each["name"] == "MainThread"] or threads[:1]:
            await self.request("pause", threadId=thread["id"])

    async def request(self, command: str, **arguments: Any) -> Message:
        assert self._peer is not None
        message = {"type": "request", "command": command, "arguments": arguments}
        try:
            reply = await self._peer.ask("seq", message)
        except ConnectionError:
            raise DebugFailed("The debugger has ended.") from None
        if not reply.get("success"):
            raise DebugFailed(str(reply.get("message", "")))
        return reply.get("body") or {}

    async def _configure(self, address: Path, breakpoints: Mapping[str, Sequence[int]]) -> None:
        streams = await asyncio.open_unix_connection(address)
        self._peer = JsonPeer(*streams, lambda message: message.get("request_seq"), self._on_event)
        await self.request("initialize", adapterID="strata", supportsVariableType=True)
        # The answer to `attach` may come at once, or only after `configurationDone`.
        steps = (self.request("attach", **_OPTIONS), self._send_configuration(breakpoints))
        tasks = list(map(asyncio.ensure_future, steps))
        try:
            await asyncio.gather(*tasks)
        finally:
            for task in tasks:
                task.cancel()

    async def _send_configuration(self, breakpoints: Mapping[str, Sequence[int]]) -> None:
        assert self._peer is not None
        await self._peer.wait_for(self._initialized)
        for cell_id, lines in list(breakpoints.items()):
            await self.set_breakpoints(cell_id, lines)
        await self.request("configurationDone")

    def _on_event(self, message: Message) -> None:
        if message.get("event") == "initialized" and not self._initialized.done():
            self._initialized.set_result(None)
        elif message.get("event") == "stopped":
            self._on_stop(message["body"]["threadId"])

    async def _view(self, frame: Message) -> StackFrame:
        file, line, cell_id = (frame.get("source") or {}).get("path", ""), frame["line"], None
        if copy := next((each for each in self._copies.values() if each.path == file), None):
            file, line, cell_id = (
                self._notebook.label(copy.cell),
                copy.cell_line(line),
                copy.cell.id,
            )
            code = "".join(copy.cell.source.split("\n")[line - 1 : line])
        elif not file:
            code = ""
        else:  # The kernel reads it, since the server must not follow a tenant's paths.
            read = f"__import__('linecache').getline({file!r}, {line})"
            options = {"frameId": frame["id"], "context": "watch", "format": {"rawString": True}}
            code = (await self.request("evaluate", expression=read, **options))["result"]
        return StackFrame(
            file=file,
            line=line,
            function=frame["name"],
            code=code.strip()[:_LONGEST_VALUE],
            is_library=frame.get("presentationHint") == "subtle",
            cell_id=cell_id,
        )
