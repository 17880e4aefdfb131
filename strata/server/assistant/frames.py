"""What the assistant's frames do."""

from __future__ import annotations

from typing import TYPE_CHECKING

from strata.notebook import ws_payloads as payloads
from strata.notebook.protocol import Scope
from strata.server.routing import Call
from strata.server.socket import Connection

if TYPE_CHECKING:
    from strata.server.assistant.assistant import Assistant


def sync(client: Connection, _: payloads.EmptyPayload) -> payloads.AssistantStatePayload:
    if not client.caller.has(Scope.EXECUTE):
        return payloads.AssistantStatePayload(problem=f"This needs the {Scope.EXECUTE} scope.")
    return _assistant(client).state()


def ask(client: Connection, frame: payloads.AssistantAskPayload) -> None:
    call = Call(client.hub, client.caller, {}, client.session.id)
    _assistant(client).ask(call, client.seat.identity, frame.text, frame.cell_id)


def decide(client: Connection, frame: payloads.AssistantDecidePayload) -> None:
    _assistant(client).decide(client.caller, frame.entry_id, frame.approved)


async def stop(client: Connection, _: payloads.EmptyPayload) -> None:
    await _assistant(client).stop()


async def clear(client: Connection, _: payloads.EmptyPayload) -> None:
    await _assistant(client).clear()


def _assistant(client: Connection) -> Assistant:
    """Its tools take a while to import, and most servers never use them."""
    from strata.server.assistant.assistant import Assistant

    return client.session.feature(Assistant)
