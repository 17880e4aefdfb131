"""How a display names the widget that it shows."""

from __future__ import annotations

from typing import Any

VIEW_MIME = "application/vnd.jupyter.widget-view+json"


def shown_model(bundle: Any) -> str | None:
    """The id of the widget that a MIME bundle shows, if it shows one."""
    view = bundle.get(VIEW_MIME) if isinstance(bundle, dict) else None
    model_id = view.get("model_id") if isinstance(view, dict) else None
    return model_id if isinstance(model_id, str) else None
