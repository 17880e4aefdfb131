"""Closing the widgets that no page shows and that nothing in the kernel refers to.

ipywidgets and the comm manager hold every widget until it is closed, and anywidget holds some for
ever. So their references are taken away for one garbage collection, and given back to the widgets
that survive it.
"""

from __future__ import annotations

import gc
import sys
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from typing import Any

from IPython.utils.capture import CapturedIO

from strata_kernel import system
from strata_kernel.common.widget_views import shown_model

_STASH = "_strata_stash"


class _Candidate:
    """A widget that may be unused, held weakly."""

    def __init__(self, widget: Any) -> None:
        self._widget, self._comm = weakref.ref(widget), widget.comm
        self._was_closed = False

    def detach(self, registry: dict[str, Any], needs: list[Any]) -> None:
        if (widget := registry.get(self._comm.comm_id)) is None:
            return
        # The cycle makes it last until the collection. Its finalizer calls `close`, which a
        # subclass may have made to close other widgets too.
        reloaders = list(_reloaders(widget))
        stash = self._comm._msg_callback, reloaders, needs, widget
        vars(widget).update({_STASH: stash, "close": self._note_close})
        registry.pop(self._comm.comm_id, None)
        self._comm.on_msg(None)
        for signal, reloader in reloaders:
            signal.disconnect(reloader)

    def restore_or_close(self, registry: dict[str, Any]) -> None:
        if (widget := self._widget()) is None:
            self._comm.close()
        elif stash := vars(widget).pop(_STASH, None):
            del vars(widget)["close"]
            on_message, reloaders, *_ = stash
            registry[self._comm.comm_id] = widget
            self._comm.on_msg(on_message)
            if self._was_closed:  # By a thread, meanwhile.
                widget.close()
            for signal, reloader in reloaders:
                signal.connect(reloader)

    def _note_close(self) -> None:
        self._was_closed = True


def close_unused(unshown: Mapping[str, Sequence[str]], is_current: Callable[[], bool]) -> None:
    """`unshown` has the ids of widgets, each with those that a page would need to draw it.

    `is_current` says whether the server had seen all displays when it made that list.
    """
    registry = getattr(sys.modules.get("ipywidgets.widgets.widget"), "_instances", {})
    widgets = {each: widget for each in unshown if (widget := registry.get(each)) is not None}
    # A link, or a widget that an `Output` shows, is needed without a reference in Python.
    needs = {each: [widgets[n] for n in unshown[each] if n in widgets] for each in unshown}
    closable = widgets.keys() - _captured()
    candidates = {each: _Candidate(widgets[each]) for each in closable if _may_close(widgets[each])}
    # The stack restores every widget, even if a library raises an error over one of them.
    with system.collector_paused(), ExitStack() as stack:
        for each, candidate in candidates.items():
            stack.callback(candidate.restore_or_close, registry)
            candidate.detach(registry, needs.pop(each))
        widgets.clear()
        widget = None
        if candidates and is_current():
            gc.collect()


def _captured() -> set[str | None]:
    """The widgets that `%%capture` holds only by their ids, and can still show."""
    captures = (each for each in gc.get_referrers(CapturedIO) if type(each) is CapturedIO)
    return {shown_model(output.data) for each in captures for output in each.outputs}


def _reloaders(widget: Any) -> Iterator[tuple[Any, Any]]:
    """The callbacks by which anywidget updates a widget when its class's files change."""
    files = (vars(cls).get(name) for cls in type(widget).__mro__ for name in ("_esm", "_css"))
    for signal in (getattr(each, "changed", None) for each in files):
        for slot in getattr(signal, "_slots", ()):
            callback = slot.dereference()
            if getattr(callback, "__module__", None) == "anywidget.widget":
                cells = getattr(callback, "__closure__", None) or ()
                if any(cell.cell_contents is widget for cell in cells):
                    yield signal, callback


def _may_close(widget: Any) -> bool:
    """A widget that a page made may be in use there."""
    return getattr(widget.comm, "primary", False) and "close" not in vars(widget)
