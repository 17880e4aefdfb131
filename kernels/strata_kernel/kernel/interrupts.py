"""What an interrupt does at each step of a request, and how one that was lost is made up for."""

from __future__ import annotations

import asyncio
import signal
import sys
from collections.abc import Callable
from typing import Any

from strata_kernel import system
from strata_kernel.kernel.supervisor import SupervisorHandle


class StopGuard:
    """The guarantee that a cancelled request's `KeyboardInterrupt` reaches the cell's code.

    One signal is not enough. It may come before the kernel listens for it, IPython drops what its
    callbacks raise, and Python drops what a finalizer raises. Python also sleeps through a signal
    that comes just before the sleep. So the supervisor sends reminders. A cell that has had its
    interrupt may be saving its work, so there the first one raises nothing and is the last.
    """

    def __init__(self, get_supervisor: Callable[[], SupervisorHandle]) -> None:
        self._get_supervisor = get_supervisor
        self._is_preparing = self._was_dropped = False

    @property
    def _supervisor(self) -> SupervisorHandle:
        return self._get_supervisor()

    def install(self) -> None:
        self._report_unraisable = sys.unraisablehook
        signal.signal(system.REMINDER, self._on_reminder)
        system.let_reminders_break_calls(False)
        sys.unraisablehook = self._on_unraisable

    def begin_request(self) -> None:
        self._is_preparing = True

    def check(self) -> None:
        if self._supervisor.cancelled:
            raise KeyboardInterrupt

    def before_code(self) -> None:
        """Only the first call counts. Later ones come from magics within the cell."""
        if self._is_preparing:
            self._is_preparing = False
            self.check()

    def end_code(self) -> None:
        self._is_preparing = False
        self._forget_dropped()

    def _on_reminder(self, *_: object) -> None:
        if not self._supervisor.cancelled:
            return
        self._supervisor.had_interrupt = not (self._is_preparing or self._was_dropped)
        if not self._supervisor.had_interrupt:
            self._forget_dropped()
            signal.raise_signal(signal.SIGINT)

    def _on_unraisable(self, unraisable: Any) -> None:
        if unraisable.exc_type is KeyboardInterrupt and self._supervisor.cancelled:
            system.let_reminders_break_calls(True)
            self._was_dropped, self._supervisor.had_interrupt = True, False
        else:
            self._report_unraisable(unraisable)

    def _forget_dropped(self) -> None:
        if self._was_dropped:
            self._was_dropped = False
            system.let_reminders_break_calls(False)


def on_interrupt(handler: Any) -> Any:
    """Set the handler, and return the last one."""
    # `signal.signal` takes ten times as long, converting its result, and a cell needs six calls.
    return signal._signal.signal(signal.SIGINT, handler)  # type: ignore[attr-defined]


def ignore() -> None:
    # Not SIG_IGN, which the processes that a background thread starts would inherit.
    on_interrupt(_do_nothing)


def _do_nothing(*_: object) -> None:
    pass


def _raise(*_: object) -> None:
    raise KeyboardInterrupt


def _raise_next_time(*_: object) -> None:
    on_interrupt(_raise)


def interruptibly(call: Callable[[], Any], ignore_first: bool = False) -> Any:
    """Call with interrupts on. Returns None if one escapes from the call."""
    try:
        try:
            on_interrupt(_raise_next_time if ignore_first else _raise)
            return call()
        finally:
            ignore()
    except KeyboardInterrupt:
        ignore()
        return None


def cancel_on_interrupt() -> None:
    """While the cell awaits, an interrupt must reach it rather than the event loop."""
    loop, task = asyncio.get_running_loop(), asyncio.current_task()
    assert task is not None

    def cancel() -> None:
        if signal.getsignal(signal.SIGINT) is interrupt:  # The cell has not ended meanwhile.
            task.cancel()

    def interrupt(*_: object) -> None:
        if asyncio.current_task(loop) is task:
            raise KeyboardInterrupt
        loop.call_soon_threadsafe(cancel)

    signal.signal(signal.SIGINT, interrupt)
