"""IPython's names for earlier cells' results and sources: `_`, `_3`, `Out`, `In` and so on."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from msgspec import Struct

from strata.analysis.results import SOURCE_HISTORY, is_history
from strata.cache.node import Node
from strata.cache.state import State
from strata_kernel.common.records import RESULT, digest


class History(Struct, frozen=True):
    results: dict[str, str] = {}  # Alias to the result's own name.
    sources: list[str] = []
    doubted: list[str] = []

    @property
    def hash(self) -> str:
        return digest(self.results, self.sources)


NOTHING = History()


def recall(names: Iterable[str], nodes: Sequence[Node], state: State) -> History:
    """What those of `names` that no cell has bound mean to the last of `nodes`."""
    names = [name for name in names if is_history(name) and not state.value(name)]
    history = History()
    if not names:
        return history
    state.variables()  # Any cell above may come to have a result.
    numbered = [node for node in nodes if not node.blank]
    if any(map(SOURCE_HISTORY.match, names)):
        history.sources.extend(node.text.strip() for node in numbered)
    every = "Out" in names or "_oh" in names
    recent = [
        name for name in ("_", "__", "___") if any(set(n) == {"_"} and n >= name for n in names)
    ]
    for number in range(len(numbered) - 1, 0, -1):
        result = RESULT + numbered[number - 1].id
        wanted = every or f"_{number}" in names
        if state.doubt(result):
            history.doubted.extend([result] if wanted or recent else [])
        elif state.value(result):
            history.results.update({f"_{number}": result} if wanted else {})
            history.results.update({recent.pop(0): result} if recent else {})
    return history
