"""What the language server and debug adapter protocols allow, and ty and debugpy seldom do."""

import asyncio
import socket
import tempfile
from contextlib import asynccontextmanager
from pathlib import Path
from types import SimpleNamespace

import pytest

from strata.session.code_tools.language_server import LanguageServer, Location
from strata.session.code_tools.module import Position
from strata.session.code_tools.programs import ToolFailed
from strata.session.debugging.adapter import DebugAdapter
from strata.session.framing import JsonPeer
from tests.support.server import PATIENCE

HERE, THERE = Position(0, 1), Position(0, 4)
RANGE = {"start": HERE._asdict(), "end": THERE._asdict()}


@asynccontextmanager
async def language_server(*replies):
    """A client, and the other end, which gives these replies in turn."""
    ours, theirs = [await asyncio.open_connection(sock=end) for end in socket.socketpair()]
    left = list(replies)

    def reply(request):
        peer.send({"id": request["id"], **left.pop(0)})

    peer = JsonPeer(*theirs, lambda message: None if "method" in message else message["id"], reply)
    client = LanguageServer(SimpleNamespace(stdout=ours[0], stdin=ours[1]), Path("/project"), [])
    try:
        async with asyncio.timeout(PATIENCE):
            yield client, peer
    finally:
        peer.close()
        client._peer.close()


@pytest.mark.parametrize(
    ("result", "expected"),
    [
        ({"contents": {"kind": "plaintext", "value": "int"}, "range": RANGE}, ("int", HERE, THERE)),
        ({"contents": "int"}, ("int", HERE, HERE)),
        ({"contents": [{"language": "python", "value": "f"}, "Doc"]}, ("f\nDoc", HERE, HERE)),
        (None, None),
    ],
)
async def test_each_form_of_a_hover(result, expected):
    async with language_server({"result": result}) as (client, _):
        assert await client.hover(HERE) == expected


async def test_a_definition_may_come_without_a_list():
    async with language_server({"result": {"uri": "file:///caf%C3%A9.py", "range": RANGE}}) as ends:
        assert await ends[0].definitions(HERE) == [Location("/café.py", HERE, THERE)]


async def test_only_a_request_that_the_server_put_off_is_made_again():
    errors = [{"error": {"code": code, "message": "no"}} for code in (-32802, -32801, -32603)]
    item = {"message": "wrong", "range": RANGE}
    async with language_server(*errors[:2], {"result": {"items": [item]}}, errors[2]) as ends:
        assert await ends[0].diagnostics() == [("", "wrong", HERE, THERE)]
        with pytest.raises(ToolFailed, match="failed: no"):
            await ends[0].diagnostics()


async def test_the_servers_own_requests_are_answered():
    async with language_server() as (_, peer):
        folders = await peer.ask("id", {"method": "workspace/workspaceFolders"})
        assert folders["result"] == [{"uri": "file:///project", "name": "project"}]
        unknown = await peer.ask("id", {"method": "$/unknown"})
        assert unknown["error"]["code"] == -32601 and "result" not in unknown


async def test_an_adapter_that_answers_attach_last_and_has_frames_without_source_or_scopes():
    bodies = {
        "stackTrace": {"stackFrames": [{"id": 1, "name": "native", "line": 0, "column": 0}]},
        "scopes": {"scopes": []},
    }
    requests, peers = {}, []

    def answer(command):
        reply = {"request_seq": requests[command], "success": True, "body": bodies.get(command)}
        peers[0].send(reply)

    def on_request(request):
        requests[command := request["command"]] = request["seq"]
        if command == "attach":
            peers[0].send({"type": "event", "event": "initialized"})
        else:
            answer(command)
        if command == "configurationDone":
            answer("attach")

    def on_connection(*streams):
        peers.append(JsonPeer(*streams, lambda message: None, on_request))

    with tempfile.TemporaryDirectory() as folder, DebugAdapter(None, print) as adapter:
        address = Path(folder, "socket")
        async with await asyncio.start_unix_server(on_connection, address):
            try:
                await asyncio.wait_for(adapter._configure(address, {}), PATIENCE)
                [frame] = await adapter.stack(1)
                assert (frame.view.function, frame.view.code) == ("native", "")
                assert await adapter.variables(frame) == {}
            finally:
                peers[0].close()
