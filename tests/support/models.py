"""A loopback server with OpenAI's and Anthropic's streaming APIs, which answers from a script."""

import json
import threading
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from tests.support.server import PATIENCE

_STOP_REASONS = {
    "stop": "end_turn",
    "length": "max_tokens",
    "content_filter": "refusal",
    "tool_calls": "tool_use",
}


@dataclass
class Says:
    """`finish` is OpenAI's word, if it has one. With None the stream ends; "error" is an event."""

    text: str
    finish: str | None = "stop"
    call: tuple[str, str] | None = None  # A tool's name and arguments.
    hold: threading.Event | None = None  # Awaited after the first piece.
    whole_calls: list = field(default_factory=list)  # As Gemini sends them: whole, with no index.
    thought: str = ""  # Anthropic's, before the text.
    why: str | None = None  # Anthropic's explanation of a refusal.

    @property
    def pieces(self):
        return [self.text[start : start + 4] for start in range(0, len(self.text), 4)]


@dataclass
class Fails:
    status: int
    message: str
    headers: dict = field(default_factory=dict)


@dataclass
class Asked:
    path: str
    headers: dict
    body: dict

    @property
    def prompt(self):
        return self.body["messages"][-1]["content"]


class Models(ThreadingHTTPServer):
    """Once `script` is used up, it says how many requests it has had."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.script, self.asked = [], []
        threading.Thread(target=self.serve_forever, args=[0.01], daemon=True).start()

    @property
    def variables(self):
        """An environment in which this server stands in for every provider."""
        return {
            "OPENAI_BASE_URL": f"{self.url}/v1",
            "GEMINI_BASE_URL": f"{self.url}/gemini",
            "ANTHROPIC_BASE_URL": self.url,
            "OPENAI_API_KEY": "dummy-openai-key",
            "GEMINI_API_KEY": "dummy-gemini-key",
            "ANTHROPIC_API_KEY": "dummy-anthropic-key",
            "NO_PROXY": "127.0.0.1",
            "no_proxy": "127.0.0.1",
        }

    def stop(self):
        self.shutdown()
        self.server_close()

    def handle_error(self, *_):
        """A client that is cancelled hangs up."""


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        server, is_anthropic = self.server, self.path.endswith("/v1/messages")
        server.asked.append(Asked(self.path, {k.lower(): v for k, v in self.headers.items()}, body))
        reply = server.script.pop(0) if server.script else Says(f"reply {len(server.asked)}")
        if isinstance(reply, Fails):
            self._begin(reply.status, "application/json", reply.headers or {"retry-after-ms": "1"})
            self.wfile.write(json.dumps(_error(reply.message, is_anthropic)).encode())
            return
        self._begin(200, "text/event-stream", {})
        for event in (_anthropic if is_anthropic else _openai)(reply, body["model"]):
            name = f"event: {event['type']}\n" if is_anthropic else ""
            data = event if isinstance(event, str) else json.dumps(event)
            self.wfile.write(f"{name}data: {data}\n\n".encode())

    def _begin(self, status, content_type, headers):
        self.send_response(status)
        for name, value in {"Content-Type": content_type, **headers}.items():
            self.send_header(name, value)
        self.end_headers()

    def log_message(self, *_):
        pass


def _error(message, is_anthropic):
    if is_anthropic:
        return {"type": "error", "error": {"type": "api_error", "message": message}}
    return {"error": {"message": message, "type": "server_error", "param": None, "code": None}}


def _paced(reply):
    for piece in reply.pieces:
        yield piece
        if reply.hold:
            reply.hold.wait(PATIENCE)


def _openai(reply, model):
    def chunk(delta, finish=None):
        choices = [{"index": 0, "delta": delta, "finish_reason": finish}]
        kind = "chat.completion.chunk"
        return {"id": "c1", "object": kind, "created": 1, "model": model, "choices": choices}

    yield chunk({"role": "assistant", "content": ""})
    yield from (chunk({"content": piece}) for piece in _paced(reply))
    if reply.call:
        name, arguments = reply.call
        first = {"id": "call_1", "type": "function", "function": {"name": name, "arguments": ""}}
        yield chunk({"tool_calls": [{"index": 0, **first}]})
        for part in (arguments[:3], arguments[3:]):
            yield chunk({"tool_calls": [{"index": 0, "function": {"arguments": part}}]})
    yield from (chunk({"tool_calls": [call]}) for call in reply.whole_calls)
    if reply.finish == "error":
        yield _error("Overloaded", is_anthropic=False)
    elif reply.finish:
        yield chunk({}, reply.finish)
        yield chunk({}) | {"choices": []}
        yield "[DONE]"


def _anthropic(reply, model):
    usage = {"input_tokens": 1, "output_tokens": 1}
    message = {"id": "m1", "type": "message", "role": "assistant", "content": [], "model": model}
    yield {"type": "message_start", "message": message | {"stop_reason": None, "usage": usage}}
    at = int(bool(reply.thought))
    if reply.thought:
        block = {"type": "thinking", "thinking": "", "signature": ""}
        yield {"type": "content_block_start", "index": 0, "content_block": block}
        for key, value in [("thinking", reply.thought), ("signature", "signed")]:
            delta = {"type": f"{key}_delta", key: value}
            yield {"type": "content_block_delta", "index": 0, "delta": delta}
        yield {"type": "content_block_stop", "index": 0}
    block = {"type": "text", "text": ""}
    yield {"type": "content_block_start", "index": at, "content_block": block}
    yield {"type": "ping"}
    for piece in _paced(reply):
        delta = {"type": "text_delta", "text": piece}
        yield {"type": "content_block_delta", "index": at, "delta": delta}
    yield {"type": "content_block_stop", "index": at}
    if reply.call:
        name, arguments = reply.call
        block = {"type": "tool_use", "id": "call_1", "name": name, "input": {}}
        yield {"type": "content_block_start", "index": at + 1, "content_block": block}
        for part in (arguments[:3], arguments[3:]):
            delta = {"type": "input_json_delta", "partial_json": part}
            yield {"type": "content_block_delta", "index": at + 1, "delta": delta}
        yield {"type": "content_block_stop", "index": at + 1}
    if reply.finish == "error":
        yield _error("Overloaded", is_anthropic=True)
    elif reply.finish:
        delta = {"stop_reason": _STOP_REASONS.get(reply.finish, reply.finish)}
        delta["stop_details"] = reply.why and {"type": "refusal", "explanation": reply.why}
        yield {"type": "message_delta", "delta": delta, "usage": usage}
        yield {"type": "message_stop"}
