"""A client of ty's language server, which is given the notebook as one unsaved file."""

from __future__ import annotations

import asyncio
import os
from asyncio.subprocess import Process
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple, Self
from urllib.parse import unquote, urlsplit

from strata.environments.environment import Environment, SyncError
from strata.environments.overlay import ensure_overlay
from strata.session.code_tools.module import NotebookModule, Position
from strata.session.code_tools.programs import Programs, ToolFailed, end
from strata.session.framing import JsonPeer, Message

_FILE = "__notebook__.py"
_MAX_SCANNED = 5000
_CREATED, _CHANGED, _DELETED = 1, 2, 3
_METHOD_NOT_FOUND = -32601
_TO_ASK_AGAIN = (-32801, -32802)  # ContentModified and ServerCancelled.
_ATTEMPTS = 3
_ENCODING = "utf-32"  # Code points, as Python counts.
_CAPABILITIES = {
    "general": {"positionEncodings": [_ENCODING]},
    "workspace": {"workspaceFolders": True},
    "textDocument": {"diagnostic": {}, "hover": {"contentFormat": ["plaintext"]}},
}


class Location(NamedTuple):
    """A stretch of a file, or of the notebook's module if `path` is None."""

    path: str | None
    start: Position
    end: Position


class Finding(NamedTuple):
    """One diagnostic of either tool, in the module's positions."""

    code: str
    message: str
    start: Position
    end: Position


class LanguageServer:
    """A running `ty server`. Ask one thing at a time, and call `show` first."""

    def __init__(self, process: Process, folder: Path, reads: Sequence[Path]) -> None:
        assert process.stdout and process.stdin
        self._process, self._folder, self.reads = process, folder, reads
        self._peer = JsonPeer(process.stdout, process.stdin, _answered, self._on_other)
        self._document = {"uri": (folder / _FILE).as_uri()}
        self._workspace = [{"uri": folder.as_uri(), "name": folder.name}]
        self._text, self._version = "", 0
        self._modules: Mapping[str, object] = {}

    @classmethod
    async def start(cls, programs: Programs, environment: Environment) -> Self:
        from ty import find_ty_bin

        folder, reads = programs.folder, []
        with suppress(SyncError):  # Cells can import the kernel's packages, such as IPython.
            overlay = await asyncio.to_thread(ensure_overlay, environment)
            reads = [overlay] if overlay else []
        modules = await asyncio.to_thread(_local_modules, folder)
        server = cls(await programs.start([find_ty_bin(), "server"], reads), folder, reads)
        server._modules = modules
        search = {
            "python": str(environment.python),
            "python-version": environment.python_version.rpartition(".")[0],
            "root": [str(folder)],
            "extra-paths": list(map(str, reads)),
        }
        try:
            reply = await server._request(
                "initialize",
                processId=None,
                rootUri=folder.as_uri(),
                workspaceFolders=server._workspace,
                capabilities=_CAPABILITIES,
                initializationOptions={"configuration": {"environment": search}},
            )
            # A server may ignore the offer, and a rename would then cut text in the wrong place.
            if reply["capabilities"].get("positionEncoding") != _ENCODING:
                raise ToolFailed(f"the language server does not count positions in {_ENCODING}")
        except BaseException:
            await server.close()
            raise
        server._notify("initialized")
        opened = {**server._document, "languageId": "python", "version": 0, "text": ""}
        server._notify("textDocument/didOpen", textDocument=opened)
        return server

    @property
    def is_alive(self) -> bool:
        return self._peer.is_open

    async def show(self, module: NotebookModule) -> None:
        """Tell it of the notebook's text, and of local modules that changed. It watches nothing."""
        old, new = self._modules, await asyncio.to_thread(_local_modules, self._folder)
        changes = dict.fromkeys(old.keys() - new.keys(), _DELETED)
        for path in (path for path in new if new[path] != old.get(path)):
            changes[path] = _CHANGED if path in old else _CREATED
        if changes:
            self._modules = new
            events = [{"uri": Path(path).as_uri(), "type": kind} for path, kind in changes.items()]
            self._notify("workspace/didChangeWatchedFiles", changes=events)
        if module.text != self._text:
            self._text, self._version = module.text, self._version + 1
            self._notify(
                "textDocument/didChange",
                textDocument={**self._document, "version": self._version},
                contentChanges=[{"text": module.text}],
            )

    async def diagnostics(self) -> list[Finding]:
        report = await self._request("textDocument/diagnostic", textDocument=self._document)
        return [
            Finding(str(item.get("code", "")), item["message"], *_range(item))
            for item in report.get("items", ())
        ]

    async def hover(self, position: Position) -> tuple[str, Position, Position] | None:
        if not (found := await self._at("hover", position)):
            return None
        start, end = _range(found) if found.get("range") else (position, position)
        return _text_of(found["contents"]), start, end

    async def definitions(self, position: Position) -> list[Location]:
        found = await self._at("definition", position) or []
        found = found if isinstance(found, list) else [found]
        return [Location(self._path(each["uri"]), *_range(each)) for each in found]

    async def occurrences(self, position: Position) -> list[Position]:
        """Where the notebook would change if the name at `position` did."""
        found = await self._at("rename", position, newName="renamed") or {}
        files = found.get("changes", {}).items()
        return sorted({_range(e)[0] for uri, edits in files if not self._path(uri) for e in edits})

    async def close(self) -> None:
        self._peer.close()
        await end(self._process)

    def _path(self, uri: str) -> str | None:
        path = unquote(urlsplit(uri).path)
        return None if path == str(self._folder / _FILE) else path

    async def _at(self, what: str, position: Position, **more: str) -> Any:
        place = {"textDocument": self._document, "position": position._asdict()}
        return await self._request(f"textDocument/{what}", **place, **more)

    async def _request(self, method: str, **params: Any) -> Any:
        for _ in range(_ATTEMPTS):
            try:
                reply = await self._peer.ask("id", _message(method, params))
            except ConnectionError:
                raise ToolFailed("the language server has ended; try again") from None
            if "error" not in reply:
                return reply.get("result")
            if reply["error"].get("code") not in _TO_ASK_AGAIN:
                break
        raise ToolFailed(f"the language server failed: {reply['error'].get('message')}")

    def _notify(self, method: str, **params: Any) -> None:
        self._peer.send(_message(method, params))

    def _on_other(self, message: Message) -> None:
        """Answer a request of the server's. A null result would claim that it was carried out."""
        if "id" not in message:
            return
        answer: Message = {"error": {"code": _METHOD_NOT_FOUND, "message": "not supported"}}
        if message.get("method") == "workspace/workspaceFolders":
            answer = {"result": self._workspace}
        self._peer.send({"jsonrpc": "2.0", "id": message["id"], **answer})


def _message(method: str, params: Message) -> Message:
    return {"jsonrpc": "2.0", "method": method, "params": params}


def _answered(message: Message) -> int | None:
    return None if "method" in message else message.get("id")


def _text_of(contents: Any) -> str:
    """A hover's contents: a string, an object with a `value`, or a list of those."""
    if isinstance(contents, list):
        return "\n".join(map(_text_of, contents))
    return contents if isinstance(contents, str) else contents["value"]


def _range(item: Message) -> tuple[Position, Position]:
    return Position(**item["range"]["start"]), Position(**item["range"]["end"])


def _local_modules(folder: Path) -> dict[str, object]:
    """The version of each Python file that an import could find, the nearest folders first."""
    found: dict[str, object] = {}
    folders, scanned = [str(folder)], 0
    for each in folders:
        with suppress(OSError), os.scandir(each) as scan:
            entries = {entry.name: entry for entry in scan}
            for name, entry in () if "pyvenv.cfg" in entries else entries.items():
                if name.endswith((".py", ".pyi")):
                    status = entry.stat(follow_symlinks=False)
                    found[entry.path] = status.st_mtime_ns, status.st_size
                elif name.isidentifier() and entry.is_dir(follow_symlinks=False):
                    folders.append(entry.path)
            scanned += len(entries)
        if scanned > _MAX_SCANNED:
            break
    return found
