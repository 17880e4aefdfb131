"""What the assistant's frames do."""

from __future__ import annotations

from strata.notebook import ws_payloads as payloads
from strata.notebook.protocol import Scope
from strata.server.assistant.assistant import Assistant
from strata.server.routing import Call
from strata.server.socket import Connection


def sync(client: Connection, _: payloads.EmptyPayload) -> payloads.AssistantStatePayload:
    if not client.caller.has(Scope.EXECUTE):
        return payloads.AssistantStatePayload(problem=f"This needs the {Scope.EXECUTE} scope.")
    return client.session.feature(Assistant).state()


def ask(client: Connection, frame: payloads.AssistantAskPayload) -> None:
    call = Call(client.hub, client.caller, {}, client.session.id)
    client.session.feature(Assistant).ask(call, client.seat.identity, frame.text, frame.cell_id)


def decide(client: Connection, frame: payloads.AssistantDecidePayload) -> None:
    client.session.feature(Assistant).decide(client.caller, frame.entry_id, frame.approved)


async def stop(client: Connection, _: payloads.EmptyPayload) -> None:
    await client.session.feature(Assistant).stop()


async def clear(client: Connection, _: payloads.EmptyPayload) -> None:
    await client.session.feature(Assistant).clear()
