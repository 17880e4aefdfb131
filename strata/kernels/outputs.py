"""A running cell's outputs: the events that announce them, and their collection, within limits."""

from __future__ import annotations

import json
import re
from collections import deque
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

from msgspec import Struct

from strata.kernels.comms import CommMessage
from strata_kernel.common.packed import PACKED_MIME, packed_items, without_packed

if TYPE_CHECKING:
    from strata.notebook.protocol.base import WireModel

HEAD_CHARACTERS = TAIL_CHARACTERS = 1_000_000  # Of console text. What lies between is cut.
MOST_DISPLAYS = 5_000
MOST_DISPLAY_CHARACTERS = 256 * 2**20
LONGEST_PLAIN_TEXT = 1_000_000
_PROGRESS = "strata-progress"
_ESCAPE = re.compile(r"\x1b\[[0-?]*[ -/]*[@-~]|\x1b\][^\x07\x1b]*(?:\x07|\x1b\\)")


Output = dict[str, Any]
"""One output in nbformat 4's shape. A display may also have `transient.display_id`.

A trace also has one of type `UPDATE` for each display of another cell that its run updated.
"""
UPDATE = "update_display_data"
ALLOWED_ERROR = "strata_error"  # In a display's metadata. See `allowed_error`.
WIDGET_DISPLAY = "strata-widget-"  # With its model's id, the id of a widget's display.


class ConsoleWritten(Struct, frozen=True):
    """Text that a cell wrote to "stdout" or "stderr"."""

    cell_id: str
    stream: str
    text: str


class Displayed(Struct, frozen=True):
    """A new display, or a new version of the one at `index` among the cell's displays."""

    cell_id: str
    index: int
    output: Output


class DisplayUpdated(Struct, frozen=True):
    """New content for a display that the cell did not show itself. The cell is "" if none runs."""

    cell_id: str
    output: Output


class OutputCleared(Struct, frozen=True):
    """The removal of all that a cell has shown so far."""

    cell_id: str


class CommReceived(Struct, frozen=True):
    """A widget's message from the kernel. `reply_to` is the id of the page's that caused it."""

    message: CommMessage
    reply_to: str | None = None


class CommsLost(Struct, frozen=True):
    """The end of these comms, as their kernel has gone."""

    comm_ids: Sequence[str]


class LateOutput(Struct, frozen=True):
    """An iopub message from a thread or a widget's callback, for a cell that has ended."""

    cell_id: str
    msg_type: str
    content: dict[str, Any]


class Progressed(Struct, frozen=True):
    """A progress frame from a running loop, sweep or prompt."""

    frame: WireModel


OutputEvent = (
    ConsoleWritten
    | Displayed
    | DisplayUpdated
    | OutputCleared
    | CommReceived
    | CommsLost
    | LateOutput
    | Progressed
)
OutputListener = Callable[[OutputEvent], None]


def ignore(event: object) -> None:
    """The listener for output that no client is to see."""


def display_id(output: Output) -> str:
    """The id by which a display can be updated, if it has one."""
    return str((output.get("transient") or {}).get("display_id") or "")


def update_of(content: dict[str, Any]) -> Output:
    """The output that records an `update_display_data` message."""
    transient = {"display_id": display_id(content)}
    return {"output_type": UPDATE, **_bundle(content), "transient": transient}


def allowed_error(name: str, value: str, traceback: Sequence[str]) -> Output:
    """The display of an error that a cell was allowed to raise. Exports turn it back."""
    error = {"ename": name, "evalue": value, "traceback": list(traceback)}
    data = {"text/plain": "\n".join(traceback) or f"{name}: {value}"}
    return {"output_type": "display_data", "data": data, "metadata": {ALLOWED_ERROR: error}}


def without_updates(outputs: Sequence[Output]) -> list[Output]:
    return [output for output in outputs if output["output_type"] != UPDATE]


def is_closed_widget(output: Output) -> bool:
    """Whether it is the display of a widget that was closed, and so shows nothing."""
    is_empty = output.get("data") == {} and output["output_type"] != UPDATE
    return is_empty and display_id(output).startswith(WIDGET_DISPLAY)


class OutputCollector:
    """The outputs of one execution, built from a kernel's iopub messages as they arrive."""

    def __init__(self, cell_id: str = "", listener: OutputListener = ignore) -> None:
        self._cell_id, self._listener = cell_id, listener
        self._follower: OutputCollector | None = None
        self._results_as: str | None = None
        self.variables: dict[str, Any] | None = None  # Set it to have the kernel describe them.
        self._updates: dict[str, Output] = {}  # By id. Clearing this cell does not undo them.
        self._clear()

    def _clear(self) -> None:
        self._outputs: list[Output] = []
        self._displays: list[Output] = []
        self._tail: deque[Output] = deque()  # Once the head is full, all else goes here.
        self._head_size = self._tail_size = 0
        self._display_size = sum(map(display_size, self._updates.values()))
        self._cut_characters = self._cut_displays = 0
        self._clear_on_next = False

    @property
    def outputs(self) -> list[Output]:
        """All so far, with neighbouring writes to one stream joined."""
        merged: list[Output] = []
        for output in (*self._updates.values(), *self._outputs, *self._notices(), *self._tail):
            name = output.get("name")
            if name and merged and merged[-1].get("name") == name:
                merged[-1]["text"].append(output["text"])
            else:
                merged.append(output | {"text": [output["text"]]} if name else output)
        return [
            each | {"text": "".join(each["text"])} if "name" in each else each for each in merged
        ]

    @property
    def characters(self) -> int:
        """How much console text it holds."""
        return self._head_size + self._tail_size

    def _notices(self) -> list[Output]:
        cut = {"characters": self._cut_characters, "displays": self._cut_displays}
        what = " and ".join(f"{count:,} {unit}" for unit, count in cut.items() if count)
        return [_stream("stdout", f"\n[... {what} left out ...]\n")] if what else []

    def take(
        self, kind: str, content: dict[str, Any], metadata: dict[str, Any], buffers: Sequence[bytes]
    ) -> None:
        if self._follower and (passed := self._results_as if kind == "execute_result" else kind):
            self._follower.take(passed, content, metadata, buffers)
        if kind.startswith("comm_"):
            self._listener(CommReceived(CommMessage(kind, content, metadata, buffers)))
        elif kind == "clear_output":
            self._clear_on_next = True
            if not content.get("wait"):
                self.clear()
        elif kind in ("stream", "error", "display_data", "execute_result", UPDATE):
            if self._clear_on_next and kind != UPDATE:
                self.clear()
            if kind == "stream":
                self._write(content["name"], content["text"])
            elif kind == "error":
                self._append(
                    {
                        "output_type": "error",
                        "ename": content["ename"],
                        "evalue": shortened(content["evalue"]),
                        "traceback": [shortened(part) for part in content["traceback"]],
                    }
                )
            elif kind == UPDATE:
                self._update(content)
            else:
                self._display(kind, content)

    def add(self, output: Output) -> None:
        """Take a finished output, such as one from a stored trace."""
        self.take(output["output_type"], output, {}, ())

    def shows(self, update: Output) -> bool:
        """Whether it has a display with an update's id."""
        return display_id(update) in map(display_id, self._displays)

    def show_progress(self, text: str) -> None:
        """Show a line in place of the last one that was shown in this way."""
        content = {"data": {"text/plain": text}, "transient": {"display_id": _PROGRESS}}
        self.take(UPDATE if self.shows(content) else "display_data", content, {}, ())

    def write(self, stream: str, text: str) -> None:
        self.add(_stream(stream, text))

    def emit(self, frame: WireModel) -> None:
        self._listener(Progressed(frame))
        if self._follower:
            self._follower.emit(frame)

    def forward_to(self, other: OutputCollector, results_as: str | None = "execute_result") -> None:
        """Pass all outputs so far, and all that are still to come, to another collector.

        A last expression's value reaches it as a message of type `results_as`, or not at all.
        """
        self._results_as = results_as
        for output in self.outputs:
            other.add(output)
        self._follower = other

    def clear(self) -> None:
        self._clear()
        self._listener(OutputCleared(self._cell_id))

    def _append(self, output: Output) -> None:
        (self._tail if self._head_size >= HEAD_CHARACTERS else self._outputs).append(output)

    def _write(self, name: str, text: str) -> None:
        self._listener(ConsoleWritten(self._cell_id, name, text))
        room = max(HEAD_CHARACTERS - self._head_size, 0)
        if head := text[:room]:
            self._outputs.append(_stream(name, head))
            self._head_size += len(head)
        if rest := text[room:]:
            self._tail.append(_stream(name, rest))
            self._tail_size += len(rest)
        while (excess := self._tail_size - TAIL_CHARACTERS) > 0:
            oldest = self._tail.popleft()
            if "text" not in oldest:
                self._outputs.append(oldest)
                continue
            cut = min(excess, len(oldest["text"]))
            self._tail_size -= cut
            self._cut_characters += cut
            if cut < len(oldest["text"]):
                self._tail.appendleft(_stream(oldest["name"], oldest["text"][cut:]))

    def _update(self, content: dict[str, Any]) -> None:
        name = display_id(content)
        if not name or self._replace(name, _bundle(content)):
            return
        update, old = update_of(content), self._updates.get(name)
        if old is None and len(self._updates) >= MOST_DISPLAYS:
            self._cut_displays += 1
        elif self._make_room(display_size(update) - (display_size(old) if old else 0)):
            self._updates[name] = update
            self._listener(DisplayUpdated(self._cell_id, update))

    def _replace(self, name: str, bundle: Output) -> bool:
        """Give new content to this cell's displays with an id. Returns whether it has any."""
        matches = [(at, each) for at, each in enumerate(self._displays) if display_id(each) == name]
        for index, each in matches:
            if self._make_room(display_size(bundle) - display_size(each)):
                each.update(bundle)
                self._listener(Displayed(self._cell_id, index, dict(each)))
        return bool(matches)

    def _display(self, kind: str, content: dict[str, Any]) -> None:
        bundle, name = _bundle(content), display_id(content)
        if name:  # As in Jupyter, showing an id again also updates where it was shown before.
            self._replace(name, bundle)
        if self._outputs and not self._tail and is_closed_widget(self._outputs[-1]):
            # Each inner progress bar takes the place of the last, so any number of them fit.
            self._outputs.pop()
            self._displays.pop()
        if len(self._displays) >= MOST_DISPLAYS:
            self._cut_displays += 1
            return
        if not self._make_room(display_size(bundle)):
            return
        output: Output = {"output_type": "display_data", **bundle}
        if kind == "execute_result":
            output |= {"output_type": kind, "execution_count": content.get("execution_count")}
        if name:
            output["transient"] = {"display_id": name}
        self._append(output)
        self._displays.append(output)
        self._listener(Displayed(self._cell_id, len(self._displays) - 1, dict(output)))

    def _make_room(self, characters: int) -> bool:
        if self._display_size + characters > MOST_DISPLAY_CHARACTERS:
            self._cut_displays += 1
            return False
        self._display_size += characters
        return True


def _bundle(content: dict[str, Any]) -> Output:
    return {"data": _trimmed(content["data"]), "metadata": content.get("metadata") or {}}


def display_size(display: Output) -> int:
    bundle, packed = display["data"], packed_items(display["data"])
    if packed and len(packed) == len(bundle[PACKED_MIME]):
        bundle = without_packed(bundle)  # Encoding megabytes would hold up the event loop.
    sizes = (len(mime) + size + len(text) for mime, (size, text) in packed.items())
    texts = (item if isinstance(item, str) else json.dumps(item) for item in bundle.values())
    return sum(sizes) + sum(map(len, texts))


def _stream(name: str, text: str) -> Output:
    return {"output_type": "stream", "name": name, "text": text}


def _trimmed(data: dict[str, Any]) -> dict[str, Any]:
    text = data.get("text/plain")
    return data | {"text/plain": shortened(text)} if isinstance(text, str) else data


def shortened(text: str) -> str:
    if len(text) <= LONGEST_PLAIN_TEXT:
        return text
    half = LONGEST_PLAIN_TEXT // 2
    notice = f"\n[... {len(text) - 2 * half:,} characters left out ...]\n"
    return text[:half] + notice + text[-half:]


def without_colours(text: str) -> str:
    return _ESCAPE.sub("", text)


def overwritten(text: str) -> str:
    """Each line as its last carriage return left it, so a progress bar is there once."""
    if "\r" not in text:
        return text
    return "\n".join(line.rstrip("\r").rpartition("\r")[2] for line in text.split("\n"))
