"""Which request a piece of output belongs to.

A thread or task belongs to the request that started it, so its output never lands in a later cell.
Work handed to a thread pool belongs to the request that submitted it.
"""

from __future__ import annotations

import functools
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextvars import ContextVar
from typing import Any

from strata_kernel.messages import Message


class ActiveRequest:
    """A request from the server, and how many iopub messages it has caused."""

    __slots__ = ("message", "packed_header", "published")

    def __init__(self, message: Message, packed_header: bytes) -> None:
        self.message = message
        self.packed_header = packed_header
        self.published = 0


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
    """The request on whose behalf the calling code runs."""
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
        return submit(pool, _run_for, owning_request(), functools.partial(work, *args, **kwargs))

    threading.Thread.start = start_owned  # type: ignore[method-assign, assignment]
    ThreadPoolExecutor.submit = submit_owned  # type: ignore[method-assign, assignment]


def _run_for(request: ActiveRequest, work: Callable[[], Any]) -> Any:
    __tracebackhide__ = True
    _inherited.set(request)
    return work()
