"""Values on their way between Python cells and another kernel. The server only moves bytes."""

from __future__ import annotations

import pickle
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

from msgspec import Struct
from msgspec.structs import replace

from strata.cache.dependencies import NotebookClass, ProcessState
from strata.cache.symbols import Binding
from strata.cache.trace import AliasGroup
from strata.kernels.executor import ExecuteRequest, ExecuteResult, KernelExecutor, NeedsReplay
from strata.kernels.outputs import OutputCollector
from strata.languages.compiler import CompiledNotebook
from strata.languages.program import kernel_call
from strata_kernel.common.blobs import Blobs, hash_bytes
from strata_kernel.common.records import Trait, digest
from strata_kernel.exchange import OFFER


class Exported(Struct):
    """Python values, encoded for another kernel."""

    encoded: dict[str, bytes] = {}
    refused: dict[str, str] = {}  # The variables that cannot pass, and why.
    setback: ExecuteResult | None = None  # A value needs a replay first, or its kernel failed.


class ValueExchange:
    """Encodes Python cells' values for another kernel, and stores that kernel's for them.

    `executor_holding` gives the Python kernel in which to encode a value, by its writer.
    """

    def __init__(
        self,
        cells: CompiledNotebook,
        blobs: Blobs,
        executor_holding: Callable[[str], KernelExecutor],
    ) -> None:
        self._cells, self._blobs, self._executor_holding = cells, blobs, executor_holding

    def foreign_inputs(self, request: ExecuteRequest) -> dict[str, Binding]:
        """The variables of a request that were last written outside the cell's own kernel."""
        cells = self._cells.by_id
        if (reader := cells.get(request.cell_id)) is None:
            return {}
        return {
            name: value
            for name, value in request.values.items()
            if isinstance(name, str)
            and (value.cell not in cells or cells[value.cell].backend != reader.backend)
        }

    async def export(
        self, request: ExecuteRequest, values: Mapping[str, Binding], form: str
    ) -> Exported:
        exported, by_executor = Exported(), dict[KernelExecutor, list[str]]()
        for name, value in values.items():
            if value.has(Trait.CODE) or value.has(Trait.OPAQUE):
                exported.refused[name] = "it holds code or state that only its own kernel can use"
            else:
                by_executor.setdefault(self._executor_holding(value.cell), []).append(name)
        for executor, names in by_executor.items():
            code = kernel_call("exchange.offering", "offer", form, names)
            result = await executor.execute(_only(request, names, code), _Receiver(exported))
            if isinstance(result, NeedsReplay) or result.failure:
                exported.setback = result
                break
        return exported

    def store(
        self, request: ExecuteRequest, name: str, content: bytes, decode: Callable[[bytes], Any]
    ) -> AliasGroup | None:
        """A group that Python cells load like any other, or None if it cannot be stored."""
        if any(secret.encode() in content for secret in request.options["secrets"]):
            return None
        try:
            blob = self._blobs.put(pickle.dumps({name: _Undecoded(decode, content)}, protocol=4))
        except OSError:
            return None
        value = digest(decode.__module__, hash_bytes(content))
        return AliasGroup(digest(name, value), {name: value}, {"pickle": blob})


def _only(request: ExecuteRequest, names: Collection[str], code: str) -> ExecuteRequest:
    """An untraced request with these variables, and what loading them may need."""
    values = {
        name: value
        for name, value in request.values.items()
        if name in names or isinstance(name, (NotebookClass, ProcessState))
    }
    options = request.options | {"file": "", "observe": False, "hints": {}, "variables": {}}
    return replace(
        request, code=code, values=values, aliases={}, options=options, on_input=None, serve=None
    )


class _Receiver(OutputCollector):
    """A collector that keeps only the encoded values that a kernel publishes."""

    def __init__(self, exported: Exported) -> None:
        super().__init__()
        self._exported = exported

    def take(
        self, kind: str, content: dict[str, Any], metadata: dict[str, Any], buffers: Sequence[bytes]
    ) -> None:
        if kind == OFFER and buffers:
            self._exported.encoded[content["name"]] = bytes(buffers[0])
        elif kind == OFFER:
            self._exported.refused[content["name"]] = content["why"]


class _Undecoded(Struct, frozen=True):
    """Bytes that pickle as a call to `decode`, so that the kernel which loads them decodes them."""

    decode: Callable[[bytes], Any]
    content: bytes

    def __reduce__(self) -> tuple[Any, ...]:
        return self.decode, (self.content,)
