"""All of a kernel's output, in order: printed text, raw writes to descriptors 1 and 2, messages.

ipykernel hands output to a thread and waits for it at each flush. Here whoever produces a message
sends it, and text is buffered for a moment, so that a flood of lines makes few messages.
"""

from __future__ import annotations

import _thread
import codecs
import functools
import io
import os
import sys
import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

import zmq

from strata_kernel import system
from strata_kernel.common import packed as packed_displays
from strata_kernel.common.records import NO_WIDGETS
from strata_kernel.kernel.interrupts import on_interrupt
from strata_kernel.kernel.output_widgets import OutputWidgets
from strata_kernel.messages import LeanSession, Message, pack_content, send_frames
from strata_kernel.previews import is_a

_BUFFER_SECONDS = 0.03
_BURST_OF_FLUSHES = 20
_MESSAGE_CHARACTERS = 1 << 17
_DISPLAYS = ("display_data", "update_display_data", "execute_result")
_DESCRIPTORS = {"stdout": 1, "stderr": 2}


@dataclass(slots=True, eq=False)
class ActiveRequest:
    """A request from the server, and how many iopub messages it has caused."""

    message: Message
    packed_header: bytes
    published: int = 0


NO_REQUEST = ActiveRequest({}, b"{}")
_inherited: ContextVar[ActiveRequest | None] = ContextVar("strata_request", default=None)
_current = NO_REQUEST


def current_request() -> ActiveRequest:
    """The request being handled now."""
    return _current


def set_current_request(request: ActiveRequest) -> None:
    global _current
    _current = request
    _inherited.set(request)


def owning_request() -> ActiveRequest:
    """The request that started the calling thread or task, or submitted its work to a pool.

    Output goes to this request, so it never lands in a later cell.
    """
    return _inherited.get() or getattr(threading.current_thread(), "_strata_request", _current)


def propagate_to_threads() -> None:
    """Patch threads and thread pools so that their work inherits the caller's request."""
    start = threading.Thread.start
    submit: Callable[..., Any] = ThreadPoolExecutor.submit

    @functools.wraps(start)
    def start_owned(thread: Any) -> None:
        if (request := owning_request()) is not NO_REQUEST:
            thread._strata_request = request
        start(thread)

    @functools.wraps(submit)
    def submit_owned(pool: ThreadPoolExecutor, work: Any, /, *args: Any, **kwargs: Any) -> Any:
        # Its work is pickled for another interpreter, which has no requests.
        if is_a(pool, "concurrent.futures.interpreter", "InterpreterPoolExecutor"):
            return submit(pool, work, *args, **kwargs)
        return submit(pool, _run_for, owning_request(), functools.partial(work, *args, **kwargs))

    threading.Thread.start = start_owned  # type: ignore[method-assign, assignment]
    ThreadPoolExecutor.submit = submit_owned  # type: ignore[method-assign, assignment]


def _run_for(request: ActiveRequest, work: Callable[[], Any]) -> Any:
    __tracebackhide__ = True
    _inherited.set(request)
    return work()


class IOPubPublisher:
    """The sender of everything on the iopub channel, from any thread.

    Before `connect`, and in a process that a cell forks, text goes to the real descriptors instead.
    """

    def __init__(self) -> None:
        self.connected = False
        self.descriptors = _DESCRIPTORS
        self.last_output_id = ""  # Of the last message that could concern a widget.
        self._lock = threading.RLock()
        self._widgets = OutputWidgets()
        self._text: list[str] = []
        self._source: tuple[ActiveRequest, str] = (NO_REQUEST, "stdout")  # Of the buffered text.
        self._size = 0
        self._flushed_until = 0.0  # Rate limit: each flush moves this on by `_BUFFER_SECONDS`.
        self._timer_set = False
        self._sending = False
        self._interrupted = False

    def connect(
        self, session: LeanSession, socket: zmq.Socket[bytes], pipes: dict[str, int]
    ) -> None:
        self._session, self._socket = session, socket
        decoder = codecs.getincrementaldecoder("utf-8")
        self._pipes = {pipe: (name, decoder("replace")) for name, pipe in pipes.items()}
        self._pipe_poller = system.poller(self._pipes)
        self._timer_source, self._timer_sink = os.pipe()
        # As in ipykernel, `sys.stdout` is not descriptor 1, so that one can be sent to the other.
        self.descriptors = {name: os.dup(each) for name, each in _DESCRIPTORS.items()}
        self.connected = True
        system.after_fork_in_child(lambda: setattr(self, "connected", False))
        system.start_hidden_thread(self._flush_in_background)

    def write(self, name: str, text: str) -> None:
        request = owning_request()
        with self._lock:
            if ready := self._pipe_poller.poll(0):
                self._read_pipes(ready)
            self._buffer(request, name, text)

    def mark(self) -> object:
        """Something that changes whenever the running cell prints or displays."""
        return current_request().published, self._size

    def flush(self) -> None:
        """Send the buffered text now, unless the cell is flushing faster than the rate limit.

        The timer is not enough: it cannot run while native code holds the GIL, or after it crashes.
        """
        now = time.monotonic()
        if self._text and self._flushed_until < now:
            earliest = now - _BURST_OF_FLUSHES * _BUFFER_SECONDS
            self._flushed_until = max(self._flushed_until, earliest) + _BUFFER_SECONDS
            with self._lock:
                self._send_text()

    def drain(self) -> None:
        """Send all that has been written so far, by any means."""
        for stream in (sys.__stdout__, sys.__stderr__):
            with suppress(ValueError, OSError, AttributeError):  # A cell may have closed it.
                stream.flush()  # type: ignore[union-attr]
        system.flush_c_streams()
        with self._lock:
            self._send_pending()

    def publish(
        self,
        msg_type: str,
        content: Message,
        metadata: Message | None = None,
        buffers: Sequence[Any] = (),
    ) -> None:
        """Send a message, after any text that came before it."""
        if self.connected:
            views = [memoryview(buffer).tobytes() for buffer in buffers]
            with self._lock:
                self._send_pending()
                self._send(owning_request(), msg_type, content, metadata, views)

    def _send_pending(self) -> None:
        if ready := self._pipe_poller.poll(0):
            self._read_pipes(ready)
        self._send_text()

    def _read_pipes(self, ready: list[tuple[int, int]]) -> None:
        for pipe, _ in ready:
            name, decoder = self._pipes[pipe]
            with suppress(BlockingIOError):
                # One read takes all that a pipe holds, so a chatty process cannot keep us here.
                if text := decoder.decode(os.read(pipe, system.PIPE_BYTES)):
                    self._buffer(current_request(), name, text)

    def _buffer(self, request: ActiveRequest, name: str, text: str) -> None:
        if self._source != (request, name):
            self._send_text()
            self._source = (request, name)
        self._text.append(text)
        self._size += len(text)
        if self._size >= _MESSAGE_CHARACTERS:
            self._send_text()
        elif not self._timer_set:
            os.write(self._timer_sink, b".")
            self._timer_set = True

    def _send_text(self) -> None:
        if not self._text or self._sending:  # A finalizer or signal handler may print mid-send.
            return
        pieces, self._text, self._size = self._text, [], 0
        text = "".join(pieces)
        request, name = self._source
        for start in range(0, len(text), _MESSAGE_CHARACTERS):
            content = {"name": name, "text": text[start : start + _MESSAGE_CHARACTERS]}
            self._send(request, "stream", content)

    def _send(
        self,
        request: ActiveRequest,
        msg_type: str,
        content: Message,
        metadata: Message | None = None,
        buffers: Sequence[bytes] = (),
    ) -> None:
        if self._widgets.capture(request.message, msg_type, content):
            return
        header, packed = self._session.msg_header(msg_type), pack_content(content)
        if len(packed) > packed_displays.LARGEST_BYTES and msg_type in _DISPLAYS:
            notice = f"[... a display of {len(packed) >> 20:,} MiB left out ...]"
            packed = pack_content(content | {"data": {"text/plain": notice}, "metadata": {}})
        elif (
            len(packed) >= packed_displays.SMALLEST_BYTES
            and msg_type in _DISPLAYS
            and os.environ.get(packed_displays.VARIABLE)
        ):
            data = packed_displays.pack(content["data"], pack_content)
            packed = pack_content(content | {"data": data})
        if msg_type not in NO_WIDGETS:
            self.last_output_id = header["msg_id"]
        frames = self._session.frames(header, request.packed_header, metadata, packed)
        # An interrupt between two frames would leave half a message in the socket.
        on_main_thread = threading.get_ident() == threading.main_thread().ident
        handler = on_interrupt(self._defer_interrupt) if on_main_thread else None
        self._sending = True
        try:
            send_frames(self._socket, [msg_type.encode(), *frames, *buffers])
            request.published += 1
        finally:
            self._sending = False
            if handler is not None:
                on_interrupt(handler)
                if self._interrupted:
                    self._interrupted = False
                    _thread.interrupt_main()

    def _defer_interrupt(self, *_: object) -> None:
        self._interrupted = True

    def _flush_in_background(self) -> None:
        """Keep the pipes empty, and send text that has been buffered for long enough."""
        events = system.poller([*self._pipes, self._timer_source])
        due = None
        while True:
            timeout_ms = None if due is None else max(due - time.monotonic(), 0) * 1000
            ready = dict(events.poll(timeout_ms))
            if self._timer_source in ready:
                os.read(self._timer_source, 64)
                due = time.monotonic() + _BUFFER_SECONDS
            for pipe, event in ready.items():
                if not event & system.READABLE:  # A cell closed it.
                    events.unregister(pipe)
            with self._lock, suppress(Exception):  # Filling a widget runs the user's observers.
                self._read_pipes(self._pipe_poller.poll(0))
                if due and time.monotonic() >= due:
                    due, self._timer_set = None, False
                    self._send_text()


class OutputStream(io.TextIOBase):
    """The kernel's `sys.stdout` or `sys.stderr`, which writes to the publisher."""

    encoding = "UTF-8"

    def __init__(self, iopub: IOPubPublisher, name: str) -> None:
        self.name = name
        self._iopub = iopub
        self._direct = open(  # noqa: SIM115
            _DESCRIPTORS[name], "w", buffering=1, encoding="utf-8", errors="replace", closefd=False
        )

    def write(self, text: str) -> int:
        if not isinstance(text, str):
            raise TypeError(f"write() argument must be str, not {type(text).__name__}")
        if not self._iopub.connected:
            return self._direct.write(text)
        if text:
            self._iopub.write(self.name, text)
        return len(text)

    def flush(self) -> None:
        if self._iopub.connected:
            self._iopub.flush()
        else:
            self._direct.flush()

    def close(self) -> None:
        """Stay open: later cells need this stream."""

    def fileno(self) -> int:
        return self._iopub.descriptors[self.name]

    def writable(self) -> bool:
        return True
