"""Noticing that a cell changed a widget.

A widget's traits are no part of its hash, since the browser changes them at any time. So they are
compared around each cell instead.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from strata_kernel.tracing.object_types import connected_widgets


class WidgetWatch:
    """The traits of some widgets, and of all that they hold or are linked to, at one moment."""

    def __init__(self, widgets: Sequence[object]) -> None:
        self._before = [
            (each, dict(_traits(each)), _observer_count(each))
            for each in connected_widgets(widgets)
        ]

    def has_changed(self) -> bool:
        # Only the traits that it had: reading one for the first time fills in its default.
        return any(
            _observer_count(widget) != observers
            or any(_traits(widget).get(name) is not value for name, value in traits.items())
            for widget, traits, observers in self._before
        )


def _traits(widget: object) -> dict[str, Any]:
    traits: dict[str, Any] = vars(widget).get("_trait_values", {})
    return traits


def _observer_count(widget: object) -> int:
    by_trait = vars(widget).get("_trait_notifiers", {}).values()
    return sum(len(observers) for by_kind in by_trait for observers in by_kind.values())
