"""The idle timeout and the reconnect grace window. One fixture waits out both at once."""

import contextlib
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest
from websockets.exceptions import ConnectionClosed

from tests.support.gates import Gate
from tests.support.server import NEXT_SWEEP, eventually


@pytest.fixture(scope="module")
def later(start_module_server, tmp_path_factory):
    """Six sessions, once the idle one has been closed and the abandoned run has stopped."""
    names = ("back", "rest", "left", "busy")
    gates = {name: Gate(tmp_path_factory.mktemp(name)) for name in names}
    with ThreadPoolExecutor(1) as pool, contextlib.ExitStack() as stack:
        for gate in gates.values():
            stack.callback(gate.release)

        graceful = start_module_server(template={}, STRATA_NOTEBOOK_GRACE_SECONDS=4)

        def gated(name):
            return graceful.open(graceful.write({"a": gates[name].source}))

        # These two grace windows open before the one of `left`, so they also end before it.
        back = gated("back")
        back.connect().send("cell_execute", cell_id="a")
        gates["back"].await_entry()
        back.disconnect()
        back.connect()
        rest = gated("rest")
        rest.connect().expect("presence")
        rest.disconnect()
        left = gated("left")
        rest_run = pool.submit(rest.execute, "a")
        gates["rest"].await_entry()
        left.connect().send("cell_execute", cell_id="a")
        gates["left"].await_entry()
        left.disconnect()

        server = start_module_server(template={}, STRATA_NOTEBOOK_SESSION_TTL_SECONDS=4)
        busy = server.open(server.write({"a": gates["busy"].source}))
        busy.connect().send("cell_execute", cell_id="a")
        gates["busy"].await_entry()
        focused = server.open(server.write({"a": ""}))
        focused_ws = focused.connect()
        idle = server.open(server.write())
        idle_ws = idle.connect()

        def both_timers_fired():
            with contextlib.suppress(ConnectionClosed):
                focused_ws.send("cell_focus", cell_id="a")
            with contextlib.suppress(ConnectionClosed):
                for kind in ("notebook_sync", "profiling_request", "no_such_frame"):
                    idle_ws.send(kind)
                idle_ws.connection.ping()
            return not idle.is_open() and not gates["left"].is_running()

        with contextlib.suppress(AssertionError):  # the tests say which timer did not fire
            eventually(both_timers_fired, "the timers", timeout=NEXT_SWEEP, interval=0.2)
        yield SimpleNamespace(
            gates=gates, left=left, rest_run=rest_run, busy=busy, focused=focused, idle_ws=idle_ws
        )


def test_a_session_that_is_only_read_is_closed_as_idle(later):
    later.idle_ws.expect("session_closed", reason="idle")
    assert later.idle_ws.close_code() == 1000


def test_focus_or_a_running_cell_keeps_a_session(later):
    assert later.focused.is_open()
    assert later.busy.is_open()
    assert later.gates["busy"].is_running()


def test_a_run_is_cancelled_after_the_grace_window_unless_a_client_returns(later):
    assert not later.gates["left"].is_running()
    eventually(lambda: later.left.cell("a")["status"] == "idle", "the cell to go idle")
    assert later.gates["back"].is_running(), "a client that came back keeps its run"


def test_a_rest_run_started_in_the_grace_window_is_left_alone(later):
    assert later.gates["rest"].is_running()
    later.gates["rest"].release()
    assert later.rest_run.result()["status"] == "ready"
