"""Widgets that nobody can see or reach are closed, and all others stay live."""

import gc
from types import SimpleNamespace
from unittest import mock

import ipywidgets
import pytest

from strata_kernel.kernel.unused_widgets import close_unused
from tests.inspection.test_widgets import VIEW, update
from tests.support.server import eventually

KEPT = """\
import json, tqdm, ipywidgets as w
list(tqdm.trange(1))  # It starts a thread, which keeps the variables of its cell.
def named(name, kind=w.IntSlider):
    widget = kind()
    print(name, widget.model_id)
    return widget
variable = named("variable")
link = w.jslink((variable, "value"), (named("linked_to_variable"), "value"))
del link
out = w.Output()
out.append_display_data(named("in_hidden_output"))
json.kept = named("in_library")
def controls():
    shown, hidden, button = named("shown"), named("in_callback"), named("button", w.Button)
    w.jslink((shown, "value"), (named("linked_to_shown"), "value"))
    button.on_click(lambda _: display(w.IntSlider(hidden.value + 7)))
    display(w.VBox([shown, button]))
controls()
from IPython.utils.capture import capture_output
with capture_output(stdout=False) as captured:
    display(w.VBox([named("captured")]))
display(named("own_id"), display_id="mine");"""
RERUN = """\
import ipywidgets as w
from tqdm.notebook import tqdm
class Dialog(w.VBox):
    def close(self):
        open("closed", "w").close()
text = w.Textarea("x" * 10_000)
text.observe(lambda change: text, "value")
w.jslink((text, "value"), (w.Text(), "value"))
display(text, w.Image(value=b"x"), Dialog())
for _ in tqdm(range(2)):
    list(tqdm(range(2), leave=False))"""


def live_models(ws, model_id):
    ws.send("comm_sync", request_id="r", model_id=model_id)
    return ws.expect("comm_state")["models"]


def shown_by(displays):
    return [each["data"][VIEW]["model_id"] for each in displays if VIEW in each["data"]]


def test_reruns_leave_no_widgets_behind_and_break_none(notebook):
    nb = notebook({"kept": KEPT, "again": RERUN})
    ws = nb.connect()
    kept = dict(line.split() for line in nb.run("kept")["stdout"].splitlines())
    ws.catch_up()
    first = len(ws.seen("comm_message", msg_type="comm_open"))
    runs = []
    for number in range(3):
        nb.put("/cells/again", source=f"{RERUN}\nnumber = {number}")
        runs.append(shown_by(nb.run("again")["displays"]))
    ws.catch_up()
    opened = [each["content"]["comm_id"] for each in ws.seen("comm_message", msg_type="comm_open")]
    click = {"method": "custom", "content": {"event": "click"}}
    content = {"comm_id": kept["button"], "data": click}
    ws.send("comm_send", msg_type="comm_msg", content=content, cell_id="kept")
    late = ws.expect(
        "comm_message", lambda each: each["content"]["data"]["state"].get("value") == 7,
        msg_type="comm_open",
    )  # fmt: skip
    kept["late"] = late["content"]["comm_id"]

    last = {model for each in runs[-1] for model in live_models(ws, each)}
    assert len(runs[-1]) == 4 and last.issuperset(runs[-1])
    eventually(
        lambda: {each for each in opened[first:] if live_models(ws, each)} == last,
        "the widgets of earlier runs to close",
        timeout=20,
        interval=1,
    )
    assert [name for name, each in kept.items() if not live_models(ws, each)] == []
    assert not (nb.path / "closed").exists()

    ws.send("comm_send", **update(kept["variable"], value=4), message_id="m")
    ws.expect("comm_message", msg_type="status", reply_to="m")
    nb.put("/cells/again", source=f"{RERUN}\nnumber = 0")
    earlier = nb.run("again")
    assert earlier["cache_hit"] and shown_by(earlier["displays"]) == runs[0]
    nb.put("/cells/again", source="print(variable.value)")
    assert nb.run("again")["stdout"] == "4\n"


@pytest.mark.libraries
def test_anywidgets_reloading_keeps_no_widget_open_and_goes_on_working():
    from plotly.graph_objects import FigureWidget

    kept, dropped = FigureWidget(), FigureWidget().comm
    close_unused({kept.model_id: [], dropped.comm_id: []}, is_current=lambda: True)
    assert dropped._closed and not kept.comm._closed
    FigureWidget._esm.changed.emit("edited")
    assert kept._esm == "edited"


def test_no_widget_is_closed_if_the_server_may_have_missed_a_display():
    comm = ipywidgets.Layout().comm
    close_unused({comm.comm_id: []}, is_current=lambda: False)
    gc.collect()
    assert not comm._closed
    close_unused({comm.comm_id: []}, is_current=lambda: True)
    assert comm._closed


class Signal:
    """What anywidget connects a widget's reloading to."""

    def __init__(self, widget):
        def reload():
            return widget

        reload.__module__ = "anywidget.widget"
        self._slots = [SimpleNamespace(dereference=lambda: reload)]
        self.connect = self.disconnect = lambda _: None


@pytest.mark.parametrize("step", ["dereference", "disconnect", "connect", "on_msg", "close"])
def test_an_error_in_a_library_leaves_every_widget_attached(step):
    class Reloading(ipywidgets.IntSlider):
        _esm = SimpleNamespace()

    dropped = ipywidgets.Layout().comm
    kept = [ipywidgets.IntSlider(), Reloading(), ipywidgets.IntSlider()]
    Reloading._esm.changed = signal = Signal(kept[1])
    owner = {"dereference": signal._slots[0], "on_msg": kept[1].comm, "close": dropped}
    ids = [dropped.comm_id, *(each.model_id for each in kept)]
    with (
        mock.patch.object(owner.get(step, signal), step, side_effect=TypeError),
        pytest.raises(TypeError),
    ):
        close_unused({each: [] for each in ids}, is_current=lambda: True)
    for widget in kept:
        assert ipywidgets.widgets.widget._instances.get(widget.model_id) is widget
        widget.comm.handle_msg({"content": update(widget.model_id, value=4)["content"]})
        widget.close()
        assert (widget.value, widget.comm) == (4, None)
