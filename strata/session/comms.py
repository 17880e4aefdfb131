"""Messages between pages and the widgets in a notebook's kernels."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING

from msgspec.structs import replace

from strata.kernels.comms import WIDGET_TARGET, CommMessage, WidgetModel
from strata.kernels.outputs import CommReceived, CommsLost
from strata.kernels.requests import Origin
from strata.kernels.widget_displays import with_state
from strata.scheduler.statuses import CellResult
from strata.session.errors import Forbidden, SessionError
from strata.session.session import Session
from strata_kernel.common.widget_views import shown_model

if TYPE_CHECKING:
    from strata.kernels.client import KernelClient


class CommRouter:
    """A session's way to its kernels' comms: it finds the kernel that has one, and its state."""

    def __init__(self, session: Session) -> None:
        self._document, self._runner = session.document, session.runner
        self._runs, self._events = session.runs, session.events

    def send(self, message: CommMessage, origin: Origin, from_app: bool = False) -> None:
        """Pass on a page's message. If no kernel has its comm, pages are told so."""
        if not isinstance(message.content.get("comm_id"), str):
            raise SessionError("a comm message needs content.comm_id")
        kernel = self._kernel_with(message.comm_id)
        if from_app:
            self._check_for_app(message, kernel)
        if kernel is None and message.msg_type != "comm_open":
            return self._events.emit(CommsLost([message.comm_id]))
        for each in [kernel] if kernel else self._runner.kernels.live:  # Any may have the target.
            self._runs.check_allowed()  # A widget's callbacks are the notebook's code.
            self._runner.late_changes.before_message(each, message.comm_id, origin.cell_id)
            each.send_comm(
                message.msg_type, message.content, message.metadata, message.buffers, origin
            )
        return None

    def follow_widget(self, model_id: str) -> tuple[dict[str, WidgetModel], list[CommReceived]]:
        """The models that draw a live widget, and the messages of theirs that no page has had."""
        if (kernel := self._kernel_with(model_id)) is None:
            return {}, []
        models = kernel.comms.needed_by(model_id)
        return models, [CommReceived(each) for each in kernel.comms.release(models)]

    def follow_target(self, target: str) -> list[CommReceived]:
        """A `comm_open` for each comm with this target, and the messages that no page has had."""
        messages: list[CommMessage] = []
        for comms in (kernel.comms for kernel in self._runner.all_kernels):
            for comm_id in (each for each, name in comms.targets.items() if name == target):
                content = {"comm_id": comm_id, "target_name": target, "data": {}}
                messages += [CommMessage("comm_open", content, {}, ()), *comms.release([comm_id])]
        return [CommReceived(each) for each in messages]

    def as_shown(self, result: CellResult | None) -> CellResult | None:
        """A result with the state that its live widgets have now, in place of the stored one."""
        if result is None:
            return None
        outputs = list(result.outputs)
        for index, output in enumerate(outputs):
            model_id = shown_model(output.get("data"))
            if model_id and (kernel := self._kernel_with(model_id)):
                models = kernel.comms.needed_by(model_id)
                outputs[index] = with_state(output, models, self._runner.redactor)
        return replace(result, outputs=outputs)

    def _kernel_with(self, comm_id: str) -> KernelClient | None:
        return next((k for k in self._runner.all_kernels if comm_id in k.comms.targets), None)

    def _check_for_app(self, message: CommMessage, kernel: KernelClient | None) -> None:
        """The app view may use the widgets that it shows, but not make, close or list any."""
        if message.msg_type == "comm_open":
            is_allowed = not str(message.content.get("target_name")).startswith(WIDGET_TARGET)
            is_allowed &= kernel is None or message.comm_id not in kernel.comms.models
        elif kernel and kernel.comms.targets[message.comm_id].startswith(WIDGET_TARGET):
            shown = map(kernel.comms.needed_by, self._shown_in_app())
            is_allowed = message.msg_type == "comm_msg" and any(message.comm_id in s for s in shown)
        else:
            is_allowed = True
        if not is_allowed:
            raise Forbidden("the app view can use only the widgets that it shows")

    def _shown_in_app(self) -> Iterator[str]:
        for cell in self._document.notebook.cells:
            result = None if cell.annotations.app_hidden else self._runner.state(cell.id).result
            for display in result.displays if result else ():
                if model_id := shown_model(display["data"]):
                    yield model_id
