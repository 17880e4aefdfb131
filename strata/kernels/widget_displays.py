"""Displays of widgets, which hold the state that each cell leaves their widgets in.

Such a display has a display id, and a cell that changes the widget updates it. So the state is
stored with the result of the cell that caused it, like any update of another cell's display.
"""

from __future__ import annotations

import html
from collections.abc import Collection, Mapping, Sequence
from typing import Any

from msgspec import Struct, field

from strata.kernels.comms import (
    STATE_MIME,
    CommMessage,
    Comms,
    WidgetModel,
    widget_state,
)
from strata.kernels.outputs import UPDATE, WIDGET_DISPLAY, Output, OutputCollector, display_id
from strata.notebook.redaction import Redactor
from strata_kernel.common.widget_views import VIEW_MIME, shown_model

# By model: the traits that hold what a person typed or uploaded in confidence, as they start out.
_PRIVATE: Mapping[str, dict[str, Any]] = {
    "PasswordModel": {"value": ""},
    "FileUploadModel": {"value": []},
}
_PROGRESS = ("FloatProgressModel", "IntProgressModel")
_BOXES = ("HBoxModel", "VBoxModel")
_PLAIN = {*_PROGRESS, *_BOXES, "HTMLModel"}


def follow_displays(
    comms: Comms, kind: str, content: dict[str, Any]
) -> tuple[dict[str, Any], Output | None]:
    """Note a kernel's message. Returns its content, and an update that must follow it, if any."""
    if kind == "comm_close" and (shown := comms.displays.pop(str(content.get("comm_id")), None)):
        return content, shown | {"data": {}, "metadata": {}}
    model_id = shown_model(content.get("data")) if kind != "comm_msg" else None
    if model_id is None or model_id not in comms.models:
        return content, None
    content = content | {
        "transient": {"display_id": display_id(content) or WIDGET_DISPLAY + model_id}
    }
    if _is_plain(comms, model_id):
        content["metadata"] = {**(content.get("metadata") or {}), VIEW_MIME: {"plain": True}}
    if display_id(content).startswith(WIDGET_DISPLAY):
        comms.displays[model_id] = content
    return content, None


class WidgetRecorder(Struct):
    """The taker of one request's messages, which notes the widgets that it shows or changes."""

    _comms: Comms
    _outputs: OutputCollector
    _touched: set[str] = field(default_factory=set)
    _named: dict[str, dict[str, Any]] = {}  # Its displays of widgets that have the user's own ids.

    def take(
        self, kind: str, content: dict[str, Any], metadata: dict[str, Any], buffers: Sequence[bytes]
    ) -> None:
        if kind.startswith("comm_"):
            self._touched.add(CommMessage(kind, content, metadata, buffers).comm_id)
        elif name := display_id(content):
            self._named.pop(name, None)
            if model_id := shown_model(content.get("data")):
                self._touched.add(model_id)
                if not name.startswith(WIDGET_DISPLAY):
                    self._named[name] = content
        self._outputs.take(kind, content, metadata, buffers)

    def store(self, secrets: Collection[str]) -> None:
        """Update the displays of those widgets with their state."""
        if not self._touched:
            return
        redactor = Redactor(secrets)
        for shown in (*self._comms.displays.values(), *self._named.values()):
            models = self._comms.needed_by(shown_model(shown["data"]) or "")
            if not self._touched.isdisjoint(models):
                self._outputs.take(UPDATE, with_state(shown, models, redactor), {}, ())


def with_state(display: Output, models: dict[str, WidgetModel], redactor: Redactor) -> Output:
    """A widget's display with the state of its models, less all that is secret."""
    models = {model_id: _public(model, redactor) for model_id, model in models.items()}
    (masked,) = redactor.outputs([display])  # Its text repeats its traits.
    data = masked["data"] | {STATE_MIME: widget_state(models)}
    if text := _progress_text(models, shown_model(data) or ""):
        data["text/plain"] = text
    return display | {"data": data}


def _public(model: WidgetModel, redactor: Redactor) -> WidgetModel:
    blanks = _PRIVATE.get(model.name, {})
    buffers = {
        path: b"" if redactor.is_in_bytes(each) else each
        for path, each in model.buffers.items()
        if path[0] not in blanks
    }
    edits = [_public(each, redactor) for each in model.edits]
    return WidgetModel(redactor.data(model.state | blanks), buffers, edits)


def _children(models: Mapping[str, WidgetModel], model_id: str) -> list[str]:
    children = models[model_id].state.get("children")
    names = children if isinstance(children, list) else ()
    return [str(each).removeprefix("IPY_MODEL_") for each in names]


def _is_plain(comms: Comms, model_id: str) -> bool:
    """Whether it is only text and progress bars, which a page can draw without widget code."""
    models = comms.needed_by(model_id).values()
    names = {model.name for model in models if not model.name.endswith("StyleModel")}
    return names - {"LayoutModel"} <= _PLAIN and not names <= {"LayoutModel", *_BOXES}


def _progress_text(models: Mapping[str, WidgetModel], model_id: str) -> str | None:
    """tqdm's bar as text. The text that it was displayed with says 0% for ever."""
    parts = [models[each] for each in _children(models, model_id) if each in models]
    if [part.name for part in parts] not in (["HTMLModel", bar, "HTMLModel"] for bar in _PROGRESS):
        return None
    left, bar, right = (part.state for part in parts)
    try:
        filled = round(10 * (bar["value"] - bar["min"]) / (bar["max"] - bar["min"]))
        text = f"{left['value']}|{'█' * min(filled, 10):10}|{right['value']}"
    except (ArithmeticError, KeyError, TypeError, ValueError):
        return None
    return html.unescape(text).replace("\u2007", " ")
