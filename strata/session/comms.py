"""Messages from a page's ipywidgets to their twins in the kernel."""

from __future__ import annotations

import base64
from typing import TYPE_CHECKING

from strata.notebook.ws_payloads import CommSendPayload
from strata.session.errors import SessionError

if TYPE_CHECKING:
    from strata.session.session import Session


def send_comm(session: Session, message: CommSendPayload) -> None:
    """Without a kernel there is no widget to tell, and the message is dropped."""
    if not isinstance(message.content.get("comm_id"), str):
        raise SessionError("a comm message needs content.comm_id")
    try:
        buffers = [base64.b64decode(each, validate=True) for each in message.buffers]
    except ValueError:
        raise SessionError("buffers must be base64") from None
    for kernel in session.runner.kernels:  # Each ignores the widgets that it does not know.
        session.runs.check_allowed()  # A widget's callbacks are the notebook's code.
        kernel.send_comm(message.msg_type, message.content, message.metadata, buffers)
