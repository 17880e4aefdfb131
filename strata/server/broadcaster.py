"""One session's sockets: turns its events into frames, each made once for all of them."""

from __future__ import annotations

import asyncio
import base64
import logging
import struct
import time
from collections.abc import Iterable
from functools import cache, lru_cache
from typing import Protocol
from urllib.parse import quote, urlencode

from pydantic import BaseModel

from strata.kernels import outputs
from strata.notebook import ws_payloads as frames
from strata.notebook.protocol import MessageType, Scope
from strata.notebook.protocol.cells import ConsoleSpan, Display, DisplaySpan
from strata.notebook.ws_payloads import CLIENT_PAYLOADS, SERVER_PAYLOADS
from strata.scheduler import statuses as run
from strata.server.auth import Caller
from strata.server.encoding import to_json
from strata.server.metrics import Metrics
from strata.server.settings import Settings
from strata.session import events
from strata.session.presence import Participant
from strata.session.session import Session
from strata.session.views import Views

log = logging.getLogger(__name__)

_CLOSE_MESSAGES = {
    "idle": "This notebook was closed after a period without activity.",
    "session_limit": "This notebook was closed to make room for another.",
    "memory": "This notebook was closed because the server is short of memory.",
    "closed": "This notebook was closed.",
    "deleted": "This notebook was deleted.",
    "shutdown": "The server is shutting down.",
}
_LONG_BACKLOG = 50
_PAUSE_SECONDS = 0.004  # Between writes during a run, each of which wakes every client.
# These events hold all that their frames need, so the frames can be made later, while the kernel
# is already at work on the next cell.
_DEFERRABLE = (run.CellStarted, run.CellChanged, run.CellFinished, events.RunStarted)
_TYPE_OF: dict[type, bytes] = {model: kind.encode() for kind, model in SERVER_PAYLOADS.items()}
_FINAL_TEXT = 0x81
_OF_EVERY_RUN = (
    *(MessageType.CELL_SOURCE_UPDATE, MessageType.CELL_EXECUTE, MessageType.NOTEBOOK_RUN_ALL),
    *(MessageType.DAG_UPDATE, MessageType.RUN_STARTED, MessageType.RUN_FINISHED),
    *(MessageType.CELL_STATUS, MessageType.CELL_OUTPUT, MessageType.CELL_DISPLAY),
)


class Recipient(Protocol):
    """A client's socket, as the broadcaster uses it."""

    caller: Caller
    participant: Participant
    may_listen: bool
    skipped_characters: int

    @property
    def is_behind(self) -> bool: ...
    def enqueue(self, frame: bytes) -> None: ...
    def drain(self) -> None: ...
    def end(self, code: int, reason: str) -> None: ...


class Broadcaster:
    """The sender of one session's events to its sockets, as frames made once for them all."""

    def __init__(self, session: Session, tenant: str, settings: Settings, metrics: Metrics) -> None:
        self.session = session
        self.tenant = tenant
        self.views = Views(session, self._output_url)
        self.connections: list[Recipient] = []
        self._metrics = metrics
        self._base_url = f"{settings.public_base_path}/v1/notebooks/{session.id}"
        self._seq = 0
        self._chunks = 0
        self._dag_error: str | None = None
        self._flush_is_due = False
        self._flushed_at = 0.0
        self._pause: asyncio.TimerHandle | None = None
        self._backlog: list[events.Event] = []
        self._statuses: dict[str, object] = {}  # Statuses sent since the last flush.
        self._shown: dict[str, object] = {}  # Which result of each cell the clients have.
        session.events.subscribe(self._on_event)

    def send(self, payload: BaseModel, to: Iterable[Recipient]) -> None:
        """Frames sent at about the same time reach each socket in one write."""
        self._send_backlog()
        self._seq += 1
        frame = encode_frame(payload, self._seq)
        for connection in to:
            connection.enqueue(frame)
        self._flush_soon()

    def add(self, connection: Recipient) -> None:
        self._send_backlog()
        self._dag_error = self.views.graph.dag.error
        self.connections.append(connection)
        self.session.presence.announce()
        asyncio.get_running_loop().call_later(_PAUSE_SECONDS, prebuild_models)

    def broadcast(self, payload: BaseModel) -> None:
        self.send(payload, self._listeners())

    def _listeners(self) -> list[Recipient]:
        return [connection for connection in self.connections if connection.may_listen]

    def _with_execute_scope(self) -> list[Recipient]:
        return [each for each in self.connections if each.caller.has(Scope.EXECUTE)]

    def _flush_soon(self) -> None:
        """Flush after a turn of the loop, in which a new run reaches its kernel."""
        if self._flush_is_due:
            return
        if self.session.runs.current and time.monotonic() - self._flushed_at < _PAUSE_SECONDS:
            self._flush_after_pause()
        else:
            self._flush_is_due, loop = True, asyncio.get_running_loop()
            loop.call_soon(loop.call_soon, self._flush_unless_run_is_new)

    def _flush_after_pause(self) -> None:
        loop = asyncio.get_running_loop()
        self._pause = self._pause or loop.call_later(_PAUSE_SECONDS, self._flush)

    def _flush_unless_run_is_new(self) -> None:
        """A quick cell's start goes out with its result. The frames are made while it runs."""
        current = self.session.runs.current
        if current and time.monotonic() - current.began < _PAUSE_SECONDS:
            self._send_backlog()
            self._flush_is_due, self._flushed_at = False, time.monotonic()
            self._flush_after_pause()
        else:
            self._flush()

    def _flush(self) -> None:
        if self._pause:
            self._pause.cancel()
        self._pause, self._flush_is_due, self._flushed_at = None, True, time.monotonic()
        if len(self._backlog) > _LONG_BACKLOG:
            self._drain()  # An edit's answer does not wait for all the statuses that it changed.
        self._send_backlog()
        self._flush_is_due = False
        self._statuses.clear()
        self._drain()

    def _drain(self) -> None:
        for connection in tuple(self.connections):
            connection.drain()

    def _send_backlog(self) -> None:
        if backlog := self._backlog:
            self._backlog = []
            for event in backlog:
                try:
                    self._send_event(event)
                except Exception:  # As in `EventBus.emit`: one event must not cost the others.
                    log.exception("a frame failed", extra={"event": type(event).__name__})

    def _on_event(self, event: events.Event) -> None:
        if self.connections and isinstance(event, _DEFERRABLE):
            self._backlog.append(event)
            if self._is_answer(event):
                self._flush()  # Ending the run, with its commit, need not come first.
            else:
                self._flush_soon()
        else:
            self._send_backlog()
            self._send_event(event)

    def _is_answer(self, event: events.Event) -> bool:
        """Whether it says that the cell which a client asked for is ready."""
        if not (isinstance(event, run.CellChanged) and event.status == "ready"):
            return False
        current = self.session.runs.current
        return current is not None and current.target == event.cell_id

    def _send_event(self, event: events.Event) -> None:
        if isinstance(event, run.CellFinished):
            result = event.result
            self._metrics.cells["hit" if result.cache_hit else result.outcome] += 1
            self._shown[result.cell_id] = _version(result)
        if not self.connections:
            self._shown.clear()
            return
        match event:
            case run.CellChanged():
                self._send_status(event)
            case run.CellStarted():
                self._chunks = 0
                for connection in self.connections:
                    connection.skipped_characters = 0
            case outputs.ConsoleWritten():
                self._send_console(event)
            case events.GraphChanged():
                self._send_graph(event)
            case events.NotebookChanged():
                self._dag_error = self.views.graph.dag.error
                self._statuses.clear()
                for deleted in self._shown.keys() - self.session.notebook.positions.keys():
                    del self._shown[deleted]
                self.broadcast(self.views.state())
            case outputs.CommReceived():
                # A widget's state holds what people type into it, so readers do not get it.
                self.send(comm_message(event), self._with_execute_scope())
            case outputs.CommsLost(comm_ids):
                lost = frames.CommsLostPayload(comm_ids=list(comm_ids))
                self.send(lost, self._with_execute_scope())
            case events.Broadcast(frame, needs_execute_scope=True):
                self.send(frame, self._with_execute_scope())
            case events.PresenceChanged():
                self._send_presence()
            case events.SessionClosed(reason):
                closed = frames.SessionClosedPayload(reason=reason, message=_CLOSE_MESSAGES[reason])
                self.send(closed, self.connections)
                for connection in tuple(self.connections):
                    connection.end(1000, "Session closed")
            case _:
                if payload := self._payload_for(event):
                    self.broadcast(payload)

    def _payload_for(self, event: events.Event) -> BaseModel | None:
        results = self.views.results
        match event:
            case run.CellFinished(result) if result.outcome == "ok":
                return results.output(result)
            case run.CellFinished(result) if result.outcome == "error":
                return results.error(result)
            case outputs.Displayed(cell_id, index, output):
                display = results.display(cell_id, index, output)
                return frames.CellDisplayPayload(cell_id=cell_id, index=index, display=display)
            case outputs.Progressed(frame) | events.Broadcast(frame):
                return frame
            case run.OutputAdded(cell_id):
                return frames.CellRestoredPayload(cell=self.views.cell(cell_id))
            case outputs.OutputCleared(cell_id):
                return frames.CellClearPayload(cell_id=cell_id)
            case events.RunStarted(cell_ids):
                return frames.RunStartedPayload(cell_ids=list(cell_ids))
            case events.RunFinished(finished, success, cancelled):
                return frames.RunFinishedPayload(
                    success=success, cancelled=cancelled, cell_ids=list(finished)
                )
            case events.QueueChanged():
                return frames.RunQueuePayload(**dict(self.views.run_queue()))
            case events.CascadeProgressed(plan_id, cell_id, completed, total):
                return frames.CascadeProgressPayload(
                    plan_id=plan_id, current_cell_id=cell_id, completed=completed, total=total
                )
            case events.InputRequested():
                return input_request(event)
            case events.DiagnosticsChanged():
                return frames.NotebookDiagnosticsPayload(**self.views.diagnostic_fields())
            case events.JobStarted(job):
                return frames.EnvironmentJobStartedPayload(environment_job=job)
            case events.JobProgressed(job):
                return frames.EnvironmentJobProgressPayload(environment_job=job)
            case events.JobFinished():
                self._statuses.clear()
                return self._job_finished(event)
        return None

    def _job_finished(self, event: events.JobFinished) -> BaseModel:
        return frames.EnvironmentJobFinishedPayload(
            **self.views.environment.info(),
            cells=self.views.cells(),
            lockfile_changed=event.job.lockfile_changed,
            stale_cell_count=event.job.stale_cell_count,
            stale_cell_ids=event.job.stale_cell_ids,
            warnings=None if event.warnings is None else list(event.warnings),
            imported_count=event.imported_count,
        )

    def _send_console(self, written: outputs.ConsoleWritten) -> None:
        """A client that falls behind skips some text, so that it learns of the end in time."""
        payload = frames.CellConsolePayload(
            cell_id=written.cell_id,
            stream="stderr" if written.stream == "stderr" else "stdout",
            text=written.text,
            chunk_seq=self._chunks,
        )
        self._chunks += 1
        keeping_up = []
        for connection in self._listeners():
            if connection.is_behind:
                connection.skipped_characters += len(written.text)
            elif skipped := connection.skipped_characters:
                connection.skipped_characters = 0
                text = f"\n[... {skipped:,} characters left out ...]\n{written.text}"
                self.send(payload.model_copy(update={"text": text}), [connection])
            else:
                keeping_up.append(connection)
        self.send(payload, keeping_up)

    def _send_status(self, change: run.CellChanged) -> None:
        self._send_restored(change)
        marks = change.is_partial, change.interruption, change.run_discards
        status = change.status, tuple(change.causes), marks
        if self._statuses.get(change.cell_id) != status:
            self._statuses[change.cell_id] = status
            self.broadcast(self.views.results.status(change))

    def _send_restored(self, change: run.CellChanged) -> None:
        """Send a result that came back from the cache without a run, which clients lack."""
        result, notebook = change.result, self.session.document.notebook
        if result is None or change.status == "running" or change.cell_id not in notebook.positions:
            return
        if change.status not in ("ready", "error"):
            self._shown.setdefault(change.cell_id, _version(result))
        elif self._shown.get(change.cell_id) != _version(result):
            self._shown[change.cell_id] = _version(result)
            self.broadcast(frames.CellRestoredPayload(cell=self.views.cell(change.cell_id)))

    def _send_graph(self, change: events.GraphChanged) -> None:
        audience = self._listeners()
        if editor := [each for each in audience if each.participant is change.editor]:
            self.send(self.views.dag_update(change.edited), editor)
        if others := [each for each in audience if each.participant is not change.editor]:
            self.send(self.views.dag_update(change.edited, with_source=True), others)
        self._statuses.clear()
        self.session.document.announce_statuses(change.edited)
        error, before = self.views.graph.dag.error, self._dag_error
        self._dag_error = error
        if error != before:
            self._on_event(events.DiagnosticsChanged())

    def _send_presence(self) -> None:
        principals = [
            frames.PresenceEntry(principal=p.identity, focused_cell_id=p.cell_id, since=p.since)
            for p in self.session.presence.participants()
        ]
        by_identity: dict[str, list[Recipient]] = {}
        for connection in self.connections:
            by_identity.setdefault(connection.participant.identity, []).append(connection)
        for identity, connections in by_identity.items():
            self.send(frames.PresencePayload(principals=principals, you=identity), connections)

    def _output_url(self, cell_id: str, index: int, mime: str, digest: str) -> str:
        query = urlencode({"mime": mime, "v": digest}, errors="replace")
        return f"{self._base_url}/cells/{quote(cell_id, safe='')}/outputs/{index}/blob?{query}"


def _version(result: run.CellResult) -> object:
    return result.provenance, result.revision, result.failure and result.failure.message


def comm_message(event: outputs.CommReceived) -> frames.CommMessagePayload:
    message = event.message
    return frames.CommMessagePayload(
        msg_type=message.msg_type,
        content=message.content,
        metadata=message.metadata,
        buffers=[base64.b64encode(buffer).decode() for buffer in message.buffers],
        reply_to=event.reply_to,
    )


def input_request(question: events.InputRequested) -> frames.InputRequestPayload:
    return frames.InputRequestPayload(
        cell_id=question.cell_id, prompt=question.prompt, password=question.password
    )


@cache
def prebuild_models() -> None:
    """Build the models that the first run would otherwise wait for."""
    for kind in _OF_EVERY_RUN:
        (CLIENT_PAYLOADS.get(kind) or SERVER_PAYLOADS[kind]).model_rebuild()
    for model in (Display, DisplaySpan, ConsoleSpan):
        model.model_rebuild()


@lru_cache(maxsize=1)
def _iso(second: int) -> bytes:
    return time.strftime("%Y-%m-%dT%H:%M:%S", time.gmtime(second)).encode()


def encode_frame(payload: BaseModel, seq: int) -> bytes:
    """A whole WebSocket text frame (RFC 6455, 5.2), whose `type` follows from the payload's.

    The edit and chain benchmarks need this. `write_message` builds a frame again for each socket,
    with a task and a system call for each: about 25 µs more a frame, and a cell sends several.
    """
    second, millisecond = divmod(time.time_ns() // 1_000_000, 1000)
    parts = (_TYPE_OF[type(payload)], seq, _iso(second), millisecond, to_json(payload))
    text = b'{"type":"%b","seq":%d,"ts":"%b.%03dZ","payload":%b}' % parts
    if len(text) < 126:
        return struct.pack("BB", _FINAL_TEXT, len(text)) + text
    if len(text) < 2**16:
        return struct.pack("!BBH", _FINAL_TEXT, 126, len(text)) + text
    return struct.pack("!BBQ", _FINAL_TEXT, 127, len(text)) + text
