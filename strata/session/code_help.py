"""Completion and signature help, from a scratch kernel.

Completing evaluates properties and keys, so the kernel that cells use is never asked. This one
loads the stored values that the code names. Cells that have none are read as source instead.
"""

from __future__ import annotations

import asyncio
import re
from collections.abc import AsyncIterator, Hashable
from contextlib import asynccontextmanager, suppress
from typing import Any

from msgspec import Struct

from strata.kernels.pool import KernelDied
from strata.notebook.ws_payloads import (
    CodeQueryPayload,
    CompleteReplyPayload,
    Completion,
    SignatureReplyPayload,
)
from strata.scheduler.scratch import ScratchFailed
from strata.session.errors import SessionError
from strata.session.events import Abandoned
from strata.session.session import Session

_SECONDS = 30.0
_IDLE_SECONDS = 600.0
_MAX_MATCHES = 1000
_MAX_HELP_CHARACTERS = 50_000
_MAX_CONTEXT_CHARACTERS = 50_000
_NAME = re.compile(r"(?<![\w.])[^\W\d]\w*")
_NAME_AT_END = re.compile(_NAME.pattern + r"\Z")
_OVERSTRUCK = re.compile(".\x08")  # How manual pages underline.
_NO_HELP = (SessionError, ScratchFailed, KernelDied, TimeoutError)


class _Question(Struct, frozen=True):
    """The cell's code, after `start` characters from the cells above."""

    code: str
    start: int
    cursor: int


class CodeHelp:
    """What cannot be answered gets an empty answer, as does a question that its asker replaced."""

    def __init__(self, session: Session) -> None:
        self._session = session
        self._scratch = session.runner.scratch()
        self._turn = asyncio.Lock()
        self._latest: dict[Hashable, CodeQueryPayload] = {}
        self._idle: asyncio.TimerHandle | None = None
        session.events.subscribe(self._on_abandoned, Abandoned)

    async def complete(self, query: CodeQueryPayload, asker: Hashable) -> CompleteReplyPayload:
        self._session.document.find_cell(query.cell_id)
        start = end = _cursor(query)
        matches: dict[str, str | None] = {}
        if self._session.runner.other_kernel(query.cell_id):
            reply = await self._ask_its_kernel("complete_request", query)
            if found := reply.get("matches"):
                start, end = reply.get("cursor_start", start), reply.get("cursor_end", end)
                matches = dict.fromkeys(sorted(map(str, found)))
        with suppress(*_NO_HELP):
            async with self._asking(query, (asker, "complete")) as question:
                reply = await self._request("complete_request", question)
                if reply.get("matches") and reply["cursor_start"] >= question.start:
                    start = reply["cursor_start"] - question.start
                    end = reply["cursor_end"] - question.start
                    typed = reply["metadata"].get("_jupyter_types_experimental", ())
                    kinds = {each["text"]: each["type"] for each in typed}
                    matches = {text: kinds.get(text) for text in reply["matches"]}
        return CompleteReplyPayload(
            request_id=query.request_id,
            matches=[
                Completion(text=text, type=None if kind == "<unknown>" else kind)
                for text, kind in list(matches.items())[:_MAX_MATCHES]
            ],
            cursor_start=start,
            cursor_end=end,
        )

    async def signature(self, query: CodeQueryPayload, asker: Hashable) -> SignatureReplyPayload:
        self._session.document.find_cell(query.cell_id)
        text = ""
        if self._session.runner.other_kernel(query.cell_id):
            reply = await self._ask_its_kernel("inspect_request", query)
            text = _OVERSTRUCK.sub("", str((reply.get("data") or {}).get("text/plain", "")))
        with suppress(*_NO_HELP):
            async with self._asking(query, (asker, "signature")) as question:
                # Inference first: IPython would take `frame.head().sum(` for the builtin.
                text = await self._scratch.call(
                    "inspection.signature", _SECONDS, code=question.code, cursor=question.cursor
                )
                if not text:
                    reply = await self._request("inspect_request", question)
                    text = reply.get("data", {}).get("text/plain", "")
        text = text[:_MAX_HELP_CHARACTERS]
        return SignatureReplyPayload(request_id=query.request_id, found=bool(text), text=text)

    async def close(self) -> None:
        if self._idle:
            self._idle.cancel()
        await self._scratch.cancel()
        await self._scratch.close()

    def _on_abandoned(self, _: Abandoned) -> None:
        self._rest()

    def _rest(self) -> None:
        if not self._turn.locked():
            self._session.tasks.start(self._scratch.close())

    @asynccontextmanager
    async def _asking(self, query: CodeQueryPayload, key: Hashable) -> AsyncIterator[_Question]:
        session = self._session
        self._latest[key] = query
        async with self._turn:
            if self._latest.get(key) is not query:
                raise SessionError("a later question has replaced this one")
            del self._latest[key]
            session.runs.check_allowed(query.cell_id)
            is_python = session.notebook.cell(query.cell_id).language == "python"
            if not is_python or session.runner.other_kernel(query.cell_id):
                raise SessionError("the scratch kernel knows only Python")
            try:
                async with asyncio.timeout(_SECONDS):
                    yield await self._prepare(query)
            except TimeoutError:
                await self._scratch.close()
                raise
            finally:
                if self._idle:
                    self._idle.cancel()
                if not session.document.closed:
                    self._idle = asyncio.get_running_loop().call_later(_IDLE_SECONDS, self._rest)

    async def _prepare(self, query: CodeQueryPayload) -> _Question:
        session, definers = self._session, self._definers(query.cell_id)
        names = definers.keys() & _NAME.findall(query.code)
        unready: set[str] = set()
        pending = list(names)
        while pending:
            definer = definers[pending.pop()]
            state = session.runner.state(definer)
            if state.status != "ready" and definer not in unready:
                unready.add(definer)
                pending += (needed := (definers.keys() & state.references) - names)
                names |= needed
        left_out = await self._scratch.arrange(query.cell_id, also=names, replay=False)
        await self._scratch.call("inspection.prepare_for_help", _SECONDS)
        unready.update(definers[name] for name in left_out if name in definers)
        context = "".join(
            f"{c.source}\n"
            for c in session.notebook.cells
            if c.id in unready and c.language == "python" and not session.runner.other_kernel(c.id)
        )
        context = context if len(context) <= _MAX_CONTEXT_CHARACTERS else ""
        cursor = _cursor(query)
        if word := _NAME_AT_END.search(query.code, max(cursor - 200, 0), cursor):
            # Offering a name takes no loading.
            begun = (name for name in definers.keys() - names if name.startswith(word[0]))
            context = "".join(f"{name} = ...\n" for name in begun) + context
        # A cell magic is one only on the first line, where it is being typed.
        if query.code.startswith("%%") and "\n" not in query.code[:cursor]:
            context = ""
        return _Question(context + query.code, len(context), len(context) + cursor)

    async def _ask_its_kernel(self, kind: str, query: CodeQueryPayload) -> dict[str, Any]:
        """Only the kernel that a cell runs in knows another language, and it cannot be copied."""
        content = {"code": query.code, "cursor_pos": _cursor(query), "detail_level": 0}
        with suppress(*_NO_HELP):
            self._session.runs.check_allowed(query.cell_id)
            async with asyncio.timeout(_SECONDS):
                return await self._session.runner.ask_other_kernel(query.cell_id, kind, content)
        return {}

    async def _request(self, kind: str, question: _Question) -> dict[str, Any]:
        kernel = await self._scratch.kernel()
        content = {"code": question.code, "cursor_pos": question.cursor, "detail_level": 0}
        return await kernel.request(kind, content)

    def _definers(self, cell_id: str) -> dict[str, str]:
        """Each variable of the cells above, and the last of them that defines it."""
        session = self._session
        session.document.find_cell(cell_id)
        above = session.notebook.cells[: session.notebook.positions[cell_id]]
        return {name: c.id for c in above for name in session.runner.state(c.id).defines}


def _cursor(query: CodeQueryPayload) -> int:
    return min(max(query.cursor_pos, 0), len(query.code))
