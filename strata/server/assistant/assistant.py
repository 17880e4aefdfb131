"""A session's one conversation, and the turn in progress."""

from __future__ import annotations

import asyncio
import logging

from strata.ai.chat import ModelError
from strata.ai.endpoints import Endpoint, choose_endpoint
from strata.notebook.ws_payloads import AssistantStatePayload
from strata.server.assistant.consent import Consent
from strata.server.assistant.turn import Transcript, Turn
from strata.server.auth import Caller
from strata.server.errors import EXPECTED
from strata.server.routing import RouteRequest
from strata.session.errors import SessionError
from strata.session.events import Abandoned
from strata.session.session import Session

log = logging.getLogger(__name__)


class Assistant:
    """A session's assistant: its one conversation, and the turn in progress."""

    def __init__(self, session: Session) -> None:
        self._session = session
        self._transcript = Transcript(session)
        self._consent = Consent(session)
        self._turn: Turn | None = None
        self._task: asyncio.Task[None] | None = None
        session.events.subscribe(self._on_abandoned, Abandoned)

    def state(self) -> AssistantStatePayload:
        state = AssistantStatePayload(entries=list(self._transcript.entries), busy=bool(self._turn))
        try:
            endpoint = self._endpoint()
            state.model, state.host = endpoint.model, endpoint.host
            endpoint.check_key()
        except ModelError as error:
            state.problem = str(error)
        return state

    def ask(self, request: RouteRequest, author: str, text: str, cell_id: str | None) -> None:
        """Start a turn, with the scopes of `request`'s caller. `cell_id` is their selected cell."""
        if self._turn:
            raise SessionError("the assistant is still answering; stop it or wait for it first")
        self._transcript.add("user", text, author=author)
        self._turn = turn = Turn(request, self._transcript, self._consent)
        self._task = self._session.tasks.start(self._answer(turn, text, cell_id))
        self._task.add_done_callback(self._end_turn)
        self._transcript.broadcast(self.state())

    def decide(self, caller: Caller, entry_id: int, approved: bool) -> None:
        self._consent.decide(caller, entry_id, approved)

    async def stop(self) -> None:
        """End the turn, and whatever it started."""
        if (turn := self._turn) and (task := self._task):
            task.cancel()
            await asyncio.wait([task])
            await turn.stop_work()

    async def clear(self) -> None:
        await self.stop()
        if not self._turn:
            self._transcript.clear()
            self._transcript.broadcast(self.state())

    async def _answer(self, turn: Turn, text: str, cell_id: str | None) -> None:
        try:
            await turn.run(self._endpoint(), text, cell_id)
        except (ModelError, *EXPECTED) as error:
            self._transcript.add("error", str(error))
        except Exception:
            log.exception("the assistant failed")
            self._transcript.add("error", "The server failed on this; see its log.")

    def _end_turn(self, task: asyncio.Task[None]) -> None:
        self._turn = self._task = None
        self._session.document.touch()
        if task.cancelled():
            self._transcript.add("notice", "Stopped.")
        self._transcript.broadcast(self.state())

    def _endpoint(self) -> Endpoint:
        """The endpoint that a prompt cell without `@model` would use."""
        session = self._session
        manifest, options = session.notebook.manifest, session.options
        variables = session.secrets.env(manifest)
        confined = options.root is not None
        return choose_endpoint(
            options.models, options.inherited, variables, manifest.ai, confined=confined
        )

    def _on_abandoned(self, _: Abandoned) -> None:
        if not self._session.options.finish_abandoned_runs:
            self._session.tasks.start(self.stop())
