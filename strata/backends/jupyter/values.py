"""Values on their way between Python cells and another kernel. The server only moves bytes."""

from __future__ import annotations

import pickle
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from msgspec import Struct

from strata.kernels.executor import Attempt
from strata.kernels.outputs import OutputCollector
from strata.languages.program import kernel_call
from strata_kernel.common.blobs import hash_bytes
from strata_kernel.common.records import CLASS, STATE, Group, Request, digest
from strata_kernel.exchange import OFFER

if TYPE_CHECKING:
    from strata.scheduler.workbench import Workbench

_NOT_DATA = frozenset({"code", "hidden"})


class Offers(Struct):
    """What Python cells have for a kernel."""

    encoded: dict[str, bytes] = {}
    refused: dict[str, str] = {}  # And why.
    obstacle: Attempt | None = None  # A value needs a replay first, or its kernel failed.


def from_elsewhere(bench: Workbench, request: Request) -> dict[str, str]:
    """A cell's inputs that were last written outside its own kernel, and by which cell."""
    if (cell := request["cell"]) not in bench.survey.positions:
        return {}
    state, steps = bench.survey.state_before(cell), bench.steps.by_id
    values = {name: state.value(name) for name in request["values"] if name[0] != "@"}
    return {
        name: value.cell
        for name, value in values.items()
        if value and steps[value.cell].place != steps[cell].place
    }


def group_of(request: Request, name: str) -> Group:
    return request["groups"][request["values"][name]]


async def collect(
    bench: Workbench, request: Request, writers: Mapping[str, str], form: str, timeout: float
) -> Offers:
    """Have each value encoded by the Python kernel that made it, where it is likely resident."""
    offers, names_by_host = Offers(), dict[Any, list[str]]()
    for name, cell in writers.items():
        if _NOT_DATA.isdisjoint(group_of(request, name).get("traits", ())):
            writer = bench.steps.by_id.get(cell)
            host = bench.host_of(cell) if writer and writer.is_traced else bench.host
            names_by_host.setdefault(host, []).append(name)
        else:
            offers.refused[name] = "it holds code or state that only its own kernel can use"
    for host, names in names_by_host.items():
        code = kernel_call("exchange.offering", "offer", form, names)
        receiver = _Receiver(offers)
        attempt = await host.carry_out(code, _only(request, names), receiver, timeout)
        if attempt.failure or "missing" in attempt.report:
            offers.obstacle = attempt
            break
    return offers


def _only(request: Request, names: Collection[str]) -> Request:
    values = request["values"].items()
    wanted = {n: each for n, each in values if n in names or n.startswith((CLASS, STATE))}
    return {
        **request,
        "values": wanted,
        "groups": {each: request["groups"][each] for each in wanted.values()},
        "file": "",
        "observe": False,
        "hints": {},
        "variables": {},
        "aliases": {},
    }


class _Receiver(OutputCollector):
    def __init__(self, offers: Offers) -> None:
        super().__init__("", lambda event: None)
        self._offers = offers

    def take(
        self, kind: str, content: dict[str, Any], metadata: dict[str, Any], buffers: Sequence[bytes]
    ) -> None:
        if kind == OFFER and buffers:
            self._offers.encoded[content["name"]] = bytes(buffers[0])
        elif kind == OFFER:
            self._offers.refused[content["name"]] = content["why"]


class _Decoded(Struct, frozen=True):
    """Pickles as a call, which the kernel that loads it makes."""

    decode: Callable[[bytes], Any]
    content: bytes

    def __reduce__(self) -> tuple[Any, ...]:
        return self.decode, (self.content,)


def store(
    bench: Workbench, secrets: Sequence[str], name: str, content: bytes, decode: Any
) -> Group | None:
    """A group that Python cells load like any other, or None if it must not reach the disk."""
    if any(secret.encode() in content for secret in secrets):
        return None
    try:
        blob = bench.store.blobs.put(pickle.dumps({name: _Decoded(decode, content)}, protocol=4))
    except OSError:
        return None
    value = digest(decode.__module__, hash_bytes(content))
    return {"id": digest(name, value), "hashes": {name: value}, "stored": {"pickle": blob}}
