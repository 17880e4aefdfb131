"""The two questions that a run can put to the user."""

from __future__ import annotations

from collections.abc import Sequence
from typing import ClassVar

from rich.text import Text
from textual.app import ComposeResult
from textual.binding import Binding, BindingType
from textual.containers import Vertical
from textual.screen import ModalScreen
from textual.widgets import Input, Static

from strata.notebook.ws_payloads import InputRequestPayload
from strata.viewer.drawing import plain

_MOST_LISTED = 12


class Cascade(ModalScreen[bool]):
    BINDINGS: ClassVar[list[BindingType]] = [
        Binding("y,enter", "dismiss(True)"),
        Binding("n,escape", "dismiss(False)"),
    ]

    def __init__(self, titles: Sequence[str]) -> None:
        super().__init__()
        self._titles = titles

    def compose(self) -> ComposeResult:
        listed = [f"  {title}" for title in self._titles[:_MOST_LISTED]]
        if more := len(self._titles) - len(listed):
            listed.append(f"  and {more} more")
        lines = ["These cells must run first:", *listed, "", "Run them? y / n"]
        yield Static(Text("\n".join(lines)), classes="dialog")


class Question(ModalScreen[str | None]):
    """A cell's `input()`."""

    BINDINGS: ClassVar[list[BindingType]] = [Binding("escape", "dismiss(None)")]

    def __init__(self, request: InputRequestPayload) -> None:
        super().__init__()
        self.request = request

    def compose(self) -> ComposeResult:
        with Vertical(classes="dialog"):
            yield Static(Text(plain(self.request.prompt) or "The cell waits for input."))
            yield Input(password=self.request.password)

    def on_input_submitted(self, event: Input.Submitted) -> None:
        self.dismiss(event.value)
