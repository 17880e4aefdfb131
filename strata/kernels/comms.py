"""A copy of the state of a kernel's widgets, kept from the comm messages that pass both ways.

With it a page can draw a widget while the kernel is busy, and a result can store what it showed.
"""

from __future__ import annotations

import base64
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from msgspec import Struct, field

from strata_kernel.common.widget_views import shown_model

WIDGET_TARGET = "jupyter.widget"
STATE_MIME = "application/vnd.jupyter.widget-state+json"

_REFERENCE_PREFIXES = ("IPY_MODEL_", "anywidget:")
_MOST_HELD_MESSAGES = 10_000
_MOST_HELD_BYTES = 16 * 2**20

BufferPath = tuple[str | int, ...]


class CommMessage(Struct, frozen=True):
    """A comm message, or the "status" that says that the kernel has handled one."""

    msg_type: str
    content: dict[str, Any]
    metadata: dict[str, Any]
    buffers: Sequence[bytes]

    @property
    def comm_id(self) -> str:
        return str(self.content.get("comm_id"))

    @property
    def data(self) -> dict[str, Any]:
        data = self.content.get("data")
        return data if isinstance(data, dict) else {}


class WidgetModel(Struct):
    """One widget's traits. Binary values are in `buffers`, as the widget protocol sends them."""

    state: dict[str, Any] = {}
    buffers: dict[BufferPath, bytes] = {}
    # plotly sends each edit of a displayed figure as a trait that it resets at once.
    edits: list[WidgetModel] = []
    _references: dict[str, set[str]] = {}  # By trait, worked out when first needed.

    @classmethod
    def of(cls, message: CommMessage) -> WidgetModel:
        """The traits that a message sets. A cell can send anything, so the rest is ignored."""
        state, paths = message.data.get("state"), message.data.get("buffer_paths")
        pairs = zip(paths if isinstance(paths, list) else (), message.buffers, strict=False)
        buffers = {tuple(path): bytes(buffer) for path, buffer in pairs if _is_path(path)}
        return cls(dict(state) if isinstance(state, dict) else {}, buffers)

    @property
    def name(self) -> str:
        return str(self.state.get("_model_name"))

    @property
    def references(self) -> set[str]:
        """The ids of the models that its traits name."""
        for trait in self.state.keys() - self._references.keys():
            self._references[trait] = set(_references_in(self.state[trait]))
        return set().union(*self._references.values())

    def apply(self, change: WidgetModel) -> None:
        traits = {*change.state, *(path[0] for path in change.buffers)}
        kept = {path: each for path, each in self.buffers.items() if path[0] not in traits}
        self.state, self.buffers = self.state | change.state, kept | change.buffers
        for trait in change.state:
            self._references.pop(trait, None)
        if "_widget_data" in traits:
            self.edits = []
        elif any(name.startswith("_py2js_") and value for name, value in change.state.items()):
            self.edits.append(change)
            del self.edits[:-_MOST_HELD_MESSAGES]

    def encode(self) -> dict[str, Any]:
        """As an entry of Jupyter's widget state, version 2."""
        names = ("model_name", "model_module", "model_module_version")
        entry = {name: self.state.get(f"_{name}") for name in names} | self._encode_traits()
        edits = [each._encode_traits() for each in self.edits]
        return entry | {"strata_edits": edits} if edits else entry

    def _encode_traits(self) -> dict[str, Any]:
        buffers = [
            {"path": list(path), "encoding": "base64", "data": base64.b64encode(each).decode()}
            for path, each in self.buffers.items()
        ]
        return {"state": self.state, **({"buffers": buffers} if buffers else {})}


class Comms(Struct):
    """The open comms of one kernel."""

    models: dict[str, WidgetModel] = {}
    targets: dict[str, str] = {}  # Of every comm, by its id.
    displays: dict[str, dict[str, Any]] = {}  # The last display message of each shown model.
    _viewless: set[str] = field(default_factory=set)
    # What a comm said before any page listened to it, which the first page to do so is given.
    _held: dict[str, list[CommMessage]] = {}
    _held_bytes: dict[str, int] = {}

    def take(self, message: CommMessage, from_kernel: bool) -> None:
        comm_id = message.comm_id
        if message.msg_type == "comm_open":
            self.targets[comm_id] = target = str(message.content.get("target_name"))
            if target == WIDGET_TARGET:
                self.models[comm_id] = model = WidgetModel.of(message)
                if not model.state.get("_view_name"):
                    self._viewless.add(comm_id)
            if from_kernel:
                self._held[comm_id], self._held_bytes[comm_id] = [], 0
        elif message.msg_type == "comm_close":
            for table in (self.models, self.targets, self._held, self._held_bytes):
                table.pop(comm_id, None)
            self._viewless.discard(comm_id)
        elif comm_id in self.models and message.data.get("method") in ("update", "echo_update"):
            self.models[comm_id].apply(WidgetModel.of(message))
        elif from_kernel and comm_id in self._held:
            self._hold(message)

    def needed_by(self, *model_ids: str) -> dict[str, WidgetModel]:
        """These models, those that they name, and viewless ones that name them, such as links."""
        found: dict[str, WidgetModel] = {}
        wanted = set(model_ids)
        while wanted := {each for each in wanted if each in self.models and each not in found}:
            found |= {each: self.models[each] for each in sorted(wanted)}
            wanted = set().union(*(self.models[each].references for each in wanted))
            wanted |= {
                each for each in self._viewless if self.models[each].references & found.keys()
            }
        return found

    def not_needed_by(self, model_ids: Iterable[str]) -> dict[str, list[str]]:
        """All other models, each with those among them that it needs directly."""
        needed = self.needed_by(*model_ids)
        others: dict[str, list[str]] = {each: [] for each in self.models if each not in needed}
        for each, needs in others.items():
            for named in filter(others.__contains__, self.models[each].references):
                needs.append(named)
                if each in self._viewless:
                    others[named].append(each)
        return others

    def release(self, comm_ids: Iterable[str]) -> list[CommMessage]:
        """The messages that were held for these comms. No more are held for them."""
        return [message for each in comm_ids for message in self._held.pop(each, ())]

    def _hold(self, message: CommMessage) -> None:
        comm_id = message.comm_id
        self._held[comm_id].append(message)
        self._held_bytes[comm_id] += len(repr(message.content)) + sum(map(len, message.buffers))
        too_many = len(self._held[comm_id]) > _MOST_HELD_MESSAGES
        if too_many or self._held_bytes[comm_id] > _MOST_HELD_BYTES:
            del self._held[comm_id]


def widget_state(models: dict[str, WidgetModel]) -> dict[str, Any]:
    """The content of a `STATE_MIME` item."""
    state = {model_id: model.encode() for model_id, model in models.items()}
    return {"version_major": 2, "version_minor": 0, "state": state}


def _references_in(value: Any) -> Iterator[str]:
    stack = [value]
    while stack:
        item = stack.pop()
        if isinstance(item, str) and item.startswith(_REFERENCE_PREFIXES):
            yield item.removeprefix(_REFERENCE_PREFIXES[0]).removeprefix(_REFERENCE_PREFIXES[1])
        elif model_id := shown_model(item):  # Among the outputs of an `Output` widget.
            yield model_id
        elif isinstance(item, (dict, list)):
            stack += item.values() if isinstance(item, dict) else item


def _is_path(path: Any) -> bool:
    return isinstance(path, list) and bool(path) and all(isinstance(k, (str, int)) for k in path)
