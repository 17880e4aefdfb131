"""Completion and signature help, from a scratch kernel.

Completing evaluates properties and keys, so the kernel that cells use is never asked. The
scratch kernel loads the stored values that the code names, or else reads their cells as source.
"""

from __future__ import annotations

import asyncio
import re
from collections.abc import AsyncIterator, Hashable
from contextlib import asynccontextmanager, suppress
from typing import TYPE_CHECKING, Any

from msgspec import Struct

from strata.notebook import ws_payloads as payloads
from strata.scheduler.scratch import ScratchFailed
from strata.session.errors import SessionError
from strata.session.events import Abandoned
from strata.session.session import Session
from strata_kernel.process import KernelDied

if TYPE_CHECKING:
    from strata.session.code_tools.tools import CodeTools

_SECONDS = 30.0
_IDLE_SECONDS = 600.0
_MAX_MATCHES = 1000
_MAX_HELP_CHARACTERS = 50_000
_MAX_CONTEXT_CHARACTERS = 50_000
_NAME = re.compile(r"(?<![\w.])[^\W\d]\w*")
_NAME_AT_END = re.compile(_NAME.pattern + r"\Z")
_OVERSTRUCK = re.compile(".\x08")  # How manual pages underline.
_UNANSWERABLE = (SessionError, ScratchFailed, KernelDied, TimeoutError)


class _KernelQuery(Struct, frozen=True):
    """The code to ask the kernel about: `start` characters from cells above, then the cell's."""

    code: str
    start: int
    cursor: int


class CodeHelp:
    """A session's source of completions and signatures.

    A query that cannot be answered, or that a later one has replaced, gets an empty answer.
    """

    def __init__(self, session: Session) -> None:
        self._session = session
        self._scratch = session.runner.kernels.scratch()
        self._lock = asyncio.Lock()
        self._latest: dict[Hashable, payloads.CodeQueryPayload] = {}
        self._idle: asyncio.TimerHandle | None = None
        session.events.subscribe(lambda _: self._close_if_unused(), Abandoned)

    async def complete(
        self, query: payloads.CodeQueryPayload, client: Hashable
    ) -> payloads.CompleteReplyPayload:
        self._session.document.find_cell(query.cell_id)
        start = end = _cursor(query)
        matches: dict[str, str | None] = {}
        if self._session.runner.kernels.other_kernel(query.cell_id):
            reply = await self._ask_other_kernel("complete_request", query)
            if found := reply.get("matches"):
                start, end = reply.get("cursor_start", start), reply.get("cursor_end", end)
                matches = dict.fromkeys(sorted(map(str, found)))
        with suppress(*_UNANSWERABLE):
            async with self._querying(query, (client, "complete")) as asked:
                reply = await self._request("complete_request", asked)
                if reply.get("matches") and reply["cursor_start"] >= asked.start:
                    start = reply["cursor_start"] - asked.start
                    end = reply["cursor_end"] - asked.start
                    typed = reply["metadata"].get("_jupyter_types_experimental", ())
                    kinds = {each["text"]: each["type"] for each in typed}
                    matches = {text: kinds.get(text) for text in reply["matches"]}
        return payloads.CompleteReplyPayload(
            request_id=query.request_id,
            matches=[
                payloads.Completion(text=text, type=None if kind == "<unknown>" else kind)
                for text, kind in list(matches.items())[:_MAX_MATCHES]
            ],
            cursor_start=start,
            cursor_end=end,
        )

    async def signature(
        self, query: payloads.CodeQueryPayload, client: Hashable
    ) -> payloads.SignatureReplyPayload:
        self._session.document.find_cell(query.cell_id)
        text = ""
        if self._session.runner.kernels.other_kernel(query.cell_id):
            reply = await self._ask_other_kernel("inspect_request", query)
            text = _OVERSTRUCK.sub("", str((reply.get("data") or {}).get("text/plain", "")))
        with suppress(*_UNANSWERABLE):
            async with self._querying(query, (client, "signature")) as asked:
                # Inference first: IPython would take `frame.head().sum(` for the builtin.
                text = await self._scratch.call(
                    "inspection.signature", _SECONDS, code=asked.code, cursor=asked.cursor
                )
                if not text:
                    reply = await self._request("inspect_request", asked)
                    text = reply.get("data", {}).get("text/plain", "")
        text = text[:_MAX_HELP_CHARACTERS]
        return payloads.SignatureReplyPayload(
            request_id=query.request_id, found=bool(text), text=text
        )

    async def close(self) -> None:
        if self._idle:
            self._idle.cancel()
        await self._scratch.cancel()
        await self._scratch.close()

    def _close_if_unused(self) -> None:
        if not self._lock.locked():
            self._session.tasks.start(self._scratch.close())

    @asynccontextmanager
    async def _querying(
        self, query: payloads.CodeQueryPayload, key: Hashable
    ) -> AsyncIterator[_KernelQuery]:
        session = self._session
        self._latest[key] = query
        async with self._lock:
            if self._latest.get(key) is not query:
                raise SessionError("a later question has replaced this one")
            del self._latest[key]
            session.runs.check_allowed(query.cell_id)
            is_python = session.notebook.cell(query.cell_id).language == "python"
            if not is_python or session.runner.kernels.other_kernel(query.cell_id):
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
                    self._idle = asyncio.get_running_loop().call_later(
                        _IDLE_SECONDS, self._close_if_unused
                    )

    async def _prepare(self, query: payloads.CodeQueryPayload) -> _KernelQuery:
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
            if c.id in unready
            and c.language == "python"
            and not session.runner.kernels.other_kernel(c.id)
        )
        context = context if len(context) <= _MAX_CONTEXT_CHARACTERS else ""
        cursor = _cursor(query)
        if word := _NAME_AT_END.search(query.code, max(cursor - 200, 0), cursor):
            # A placeholder is enough to complete a name, so its value is not loaded.
            prefixed = (name for name in definers.keys() - names if name.startswith(word[0]))
            context = "".join(f"{name} = ...\n" for name in prefixed) + context
        # A cell magic is one only on the first line, where it is being typed.
        if query.code.startswith("%%") and "\n" not in query.code[:cursor]:
            context = ""
        return _KernelQuery(context + query.code, len(context), len(context) + cursor)

    async def _ask_other_kernel(
        self, kind: str, query: payloads.CodeQueryPayload
    ) -> dict[str, Any]:
        """Only the kernel that a cell runs in knows another language, and it cannot be copied."""
        content = {"code": query.code, "cursor_pos": _cursor(query), "detail_level": 0}
        with suppress(*_UNANSWERABLE):
            self._session.runs.check_allowed(query.cell_id)
            async with asyncio.timeout(_SECONDS):
                return await self._session.runner.kernels.ask_other_kernel(
                    query.cell_id, kind, content
                )
        return {}

    async def _request(self, kind: str, asked: _KernelQuery) -> dict[str, Any]:
        kernel = await self._scratch.kernel()
        content = {"code": asked.code, "cursor_pos": asked.cursor, "detail_level": 0}
        return await kernel.request(kind, content)

    def _definers(self, cell_id: str) -> dict[str, str]:
        """Each variable of the cells above, and the last of them that defines it."""
        session = self._session
        session.document.find_cell(cell_id)
        above = session.notebook.cells[: session.notebook.positions[cell_id]]
        return {name: c.id for c in above for name in session.runner.state(c.id).defines}


def code_tools(session: Session) -> CodeTools:
    """The help that needs no kernel. It is imported late, so that it costs nothing until used."""
    from strata.session.code_tools.tools import CodeTools

    return session.feature(CodeTools)


def _cursor(query: payloads.CodeQueryPayload) -> int:
    return min(max(query.cursor_pos, 0), len(query.code))
