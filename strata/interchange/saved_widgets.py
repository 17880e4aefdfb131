"""The last state of widgets, which their display holds, and what it shows without their code."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any

from strata.kernels.comms import STATE_MIME
from strata.kernels.outputs import Output
from strata_kernel.common.widget_views import VIEW_MIME

NO_STATE = "A widget is left out, as its state was not stored. Run its cell again to store it."

Models = dict[str, dict[str, Any]]
"""Entries of Jupyter's widget state, by model id."""

_OWN_MODULES = "@jupyter-widgets/"
# By type: the fields that an output must have, with their types.
_OUTPUT_FIELDS: dict[str, dict[str, type]] = {
    "stream": {"name": str, "text": str},
    "error": {"ename": str, "evalue": str, "traceback": list},
    "display_data": {"data": dict, "metadata": dict},
    "execute_result": {"data": dict, "metadata": dict},
}


def saved_models(bundle: Mapping[str, Any]) -> Models:
    """Empty unless the bundle holds the widget that it shows. A cell can publish any bundle."""
    with suppress(AttributeError, KeyError, TypeError):
        entries = bundle[STATE_MIME]["state"].items()
        models = {key: each for key, each in entries if isinstance(each["state"], dict)}
        if bundle[VIEW_MIME]["model_id"] in models:
            return models
    return {}


def captured_outputs(model: Mapping[str, Any]) -> list[Output]:
    """The well-formed outputs of an `Output` widget."""
    outputs = model["state"].get("outputs") if model.get("model_name") == "OutputModel" else None
    return [
        each
        for each in (outputs if isinstance(outputs, list) else ())
        if isinstance(each, dict) and (fields := _OUTPUT_FIELDS.get(str(each.get("output_type"))))
        if all(isinstance(each.get(name), kind) for name, kind in fields.items())
    ]


def widget_outputs(bundle: Mapping[str, Any], notes: list[str]) -> list[Output] | None:
    """A widget as ordinary outputs. None if the bundle's other items are to stand for it."""
    if not (models := saved_models(bundle)):
        notes.append(NO_STATE)
        return None
    model_id = bundle[VIEW_MIME]["model_id"]
    is_progress_bar = "█" in (text := str(bundle.get("text/plain"))) or "it/s]" in text
    has_own_picture = _is_foreign(models[model_id]) and "image/png" in bundle
    if is_progress_bar or has_own_picture:
        return None
    return list(_flattened(dict(models), model_id, notes))


def _is_foreign(model: Mapping[str, Any]) -> bool:
    return not str(model.get("model_module")).startswith(_OWN_MODULES)


def _flattened(unseen: Models, reference: object, notes: list[str]) -> Iterator[Output]:
    """Each model is taken out of `unseen`, so a box that holds itself ends."""
    if (model := unseen.pop(str(reference).removeprefix("IPY_MODEL_"), None)) is None:
        return
    state, name = model["state"], str(model.get("model_name")).removesuffix("Model")
    if _is_foreign(model):
        notes.append(f"A widget from {model.get('model_module')} is left out, as it needs scripts.")
    elif isinstance(children := state.get("children"), list):
        titles = iter(state.get("titles") or ())
        for child in children:
            if title := next(titles, None):
                yield _display("text/plain", f"{title}:")
            yield from _flattened(unseen, child, notes)
    elif name == "Output":
        for output in captured_outputs(model):
            if isinstance(view := output.get("data", {}).get(VIEW_MIME), dict):
                yield from _flattened(unseen, view.get("model_id"), notes)
            else:
                yield output
    elif name in ("HTML", "HTMLMath"):
        yield _display("text/html", f"{state.get('description') or ''} {state.get('value') or ''}")
    elif name == "Image" and state.get("format") in ("png", "jpeg", "jpg", "gif", "webp"):
        for buffer in model.get("buffers", ()):
            yield _display(f"image/{state['format'].replace('jpg', 'jpeg')}", buffer["data"])
    elif model.get("buffers"):
        notes.append(f"The {name} widget is left out, as it needs scripts.")
    elif text := ": ".join(filter(None, (str(state.get("description") or ""), _value(state)))):
        yield _display("text/plain", f"[{text}]" if name == "Button" else text)


def _value(state: Mapping[str, Any]) -> str:
    value, labels = state.get("value"), state.get("_options_labels")
    if isinstance(labels, list):
        chosen = state.get("index")
        positions = chosen if isinstance(chosen, list) else [chosen]
        return ", ".join(str(label) for at, label in enumerate(labels) if at in positions)
    if isinstance(value, dict) and "month" in value:  # A date, whose months count from 0.
        return f"{value.get('year')}-{value['month'] + 1:02}-{value.get('date', 1):02}"
    return "" if value is None else str(value)


def _display(mime: str, content: str) -> Output:
    return {"output_type": "display_data", "data": {mime: content}, "metadata": {}}
