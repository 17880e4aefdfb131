"""What running one cell takes from the rest of the notebook, besides its inputs."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from functools import cached_property

from strata.analysis import local_code
from strata.cache.dependencies import File, Name, ProcessState, Resource
from strata.cache.symbols import Binding, Node
from strata.cache.trace import LocalCode
from strata.cache.validator import CacheValidator
from strata_kernel.common.records import (
    NAMED_BY_DATA,
    ImportEnviron,
    import_version,
    is_third_party,
)
from strata_kernel.rules import text

ENVIRON = ProcessState("environ")


class Outline:
    """The cells' numbers and imports, by position."""

    def __init__(self, nodes: Sequence[Node], previous: Outline | None = None) -> None:
        self.nodes = nodes
        self.counts: list[int] = []  # IPython's number for the cell.
        self.imports_above: list[int] = []  # How many of `imports` come before the cell.
        self.last_history_reader = -1  # The cells above this one must keep their results.
        imports: dict[str, None] = {}
        count = 0
        for index, node in enumerate(nodes):
            if not node.blank:
                count += 1
            self.counts.append(count)
            self.imports_above.append(len(imports))
            imports.update(dict.fromkeys(node.analysis.imports))
            if node.analysis.recalls:
                self.last_history_reader = index
        self.imports = list(imports)
        known, search = previous._privileged if previous else {}, text.PRIVILEGED_PROGRAM.search
        self._privileged: dict[Node, bool] = {
            node: known[node] if node in known else bool(search(node.text)) for node in nodes
        }
        self.is_privileged = any(self._privileged.values())

    def unused_imports(self, index: int) -> list[str]:
        """The imports above a cell whose names no cell reads, and so may be there for an effect."""
        return [module for position, module in self._unused_imports if position < index]

    @cached_property
    def _unused_imports(self) -> list[tuple[int, str]]:
        analyses = [node.analysis for node in self.nodes]
        return [
            (position, module)
            for position, analysis in enumerate(analyses)
            for module, name in analysis.bare_imports.items()
            if not any(name in other.reads for other in analyses)
        ]


def import_environs(validator: CacheValidator, index: int) -> dict[str, ImportEnviron]:
    """For each library imported down to a cell: how `os.environ` was changed before that."""
    found: dict[str, ImportEnviron] = {}
    seen: set[str] = set()
    environ: Binding | None = None
    for position, node in enumerate(validator.nodes[: index + 1]):
        before = environ
        if position < index:
            environ = validator.validate(node.id).changes.values.get(ENVIRON, environ)
        for package in (name.partition(".")[0] for name in node.analysis.imports):
            if package in seen or not is_third_party(package):
                continue
            seen.add(package)
            sets_it_first = package in node.analysis.imported_after_environ
            if before or sets_it_first:
                value = environ if sets_it_first else before
                source = node.source if sets_it_first else None
                version = import_version(before.hash if before else None, source)
                found[package] = version, value.group.encode() if value else None
    return found


def reachable_code(
    validator: CacheValidator,
    node: Node,
    inputs: Mapping[Name, Binding],
    modules: Collection[str],
    read: Mapping[Resource, str | None],
) -> LocalCode | None:
    """The part of its local modules that a run could reach. None if that may be all."""
    files, paths = validator.files, sorted(modules)
    if node.id not in validator.positions:
        return None
    if any(files.fingerprint(File(path)) != read.get(File(path)) for path in paths):
        return None  # They are no longer what the kernel imported.
    cells, stack = {node.id: node}, [value.cell for value in inputs.values()]
    while stack:
        if (cell := stack.pop()) not in cells:
            if not (trace := validator.standing_trace(cell)) or NAMED_BY_DATA in trace.notes:
                return None
            validity = validator.validate(cell)
            cells[cell] = validity.node
            stack += validity.inputs.values()
    if any(each.analysis.reads_anything for each in cells.values()):
        return None
    codes = [local_code.code_of_cell(each.text, each is node) for each in cells.values()]
    roots = local_code.roots_of(filter(None, codes), paths) if all(codes) else None
    if roots is None:
        return None
    reached = files.hash_reached(LocalCode(paths, roots, ""))
    return LocalCode(paths, roots, reached) if reached else None
