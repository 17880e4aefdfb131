"""One cell's request to a kernel, and the trace that comes of the kernel's report."""

from __future__ import annotations

import json
import time
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence

from msgspec.structs import asdict

from strata.cache import sweeps
from strata.cache.caches import Ledger
from strata.cache.state import NO_FILE, Binding, State, setup_hash
from strata.cache.trace import AFAR, VARIABLE, Trace
from strata.cache.validator import AFTER, ALL_NAMES, HISTORY, SETUPS, CacheValidator
from strata.kernels.outputs import Failure, Output
from strata.notebook.files import CELLS
from strata.scheduler.steps import Step, Steps
from strata_kernel.common import disk
from strata_kernel.common.records import FILE, SETUP, STATE, Hints, Report, Request, digest


class Order:
    """Fixes what a cell is to see, so that edits while it runs cannot confuse its trace.

    `also` names variables that it reads although its source does not show that. With
    `after`, the state is the one that the cell leaves.

    A cell that takes several orders gives each a `state` of its own, and says what it is for:
    one `variant`, one pass of a loop, or to run nothing and `only_keep` some variables.
    """

    def __init__(
        self,
        cell: str,
        steps: Steps,
        survey: CacheValidator,
        ledger: Ledger,
        *,
        also: Iterable[str] = (),
        nonce: str = "",
        keep_result: bool = False,
        after: bool = False,
        state: State | None = None,
        variant: str | None = None,
        is_pass: bool = False,
        only_keep: Sequence[str] | None = None,
    ) -> None:
        self.step = step = steps.by_id[cell]
        self._survey, self._ledger, self._nonce = survey, ledger, nonce
        node, index = step.node, survey.positions[cell]
        last = ledger.last_success(cell)
        self._unseen = [*also, *(last.unseen if last and last.source == node.source else ())]
        recalled = survey.recall(cell, node.analysis.reads)
        derived = {AFTER + other: survey.derived(cell, AFTER + other) for other in node.after}
        made = [name for name in last.writes if name[0] != "@"] if after and last else []
        if after and node.sweep and (share := survey.verdict(cell).share):
            made = sorted(share.trace.notes.get("changed", ())) if share.trace else []
            if node.sweep.variant is not None:
                state = survey.state_before(cell).copy()
                state.apply(sweeps.as_left_by(share))
        self._own_state = state
        state = state or survey.state_before(cell, after)
        self.code = step.program.code if only_keep is None else ""
        kept = [*(node.sweep.kept if node.sweep else ()), *(only_keep or ())]
        self._settings, self._setups = state.process(STATE), state.process(SETUP)
        names, everything = state.reach(
            node.analysis,
            [*self._unseen, *made, *(only_keep or ()), *recalled.results.values()],
        )
        provides = step.program.provides
        provided = {name: each for name, each in provides.items() if everything or name in names}
        names -= provides.keys()
        self.inputs = {name: state.value(name) for name in sorted(names)}
        values = {name: value for name, value in self.inputs.items() if value}
        self._group_hashes = {n: state.group_hash(v) for n, v in values.items() if v.has("mutable")}
        shared = [value for value in values.values() if len(value.group["hashes"]) > 1]
        live = {value.group["id"]: state.members(value) for value in shared}

        if node.analysis.recalls:
            derived[HISTORY] = recalled.hash
        if everything:
            derived[ALL_NAMES] = survey.derived(cell, ALL_NAMES)
        self._derived = derived
        outline, arranged = steps.outline, values | self._settings
        self.request: Request = {
            "cell": cell,
            "file": f"{CELLS}/{step.cell.file}",
            "count": outline.counts[index],
            "folder": str(ledger.store.notebook),
            "blobs": str(ledger.store.blobs.folder),
            "lineage": digest(node.key, [(n, v.hash) for n, v in values.items()], self._derived),
            "nonce": nonce,
            "values": {name: value.group["id"] for name, value in arranged.items()},
            "absent": [name for name, value in self.inputs.items() if not value],
            "aliases": recalled.results,
            "inputs": recalled.sources,
            "groups": {value.group["id"]: value.group for value in arranged.values()},
            "live": live,
            "setups": {name: value.hash for name, value in self._setups.items()},
            "preload": outline.imports[: outline.imports_above[index]],
            "variables": dict(step.variables),
            "secrets": steps.secrets,
            "keep_result": keep_result or index < outline.last_to_recall,
            "hints": _hints(step),
        }
        request, program = self.request, step.program
        self.mounts = steps.mounts_used(step, provided, request["groups"].values())
        if program.arguments or program.services or provided:
            request["arguments"], request["provided"] = dict(program.arguments), provided
            request["services"] = list(program.services)
        if self.mounts:
            request["mounts"] = [mount.use for mount in self.mounts]
        if is_pass and step.loop:
            request["loop"] = step.loop.carry, step.loop.until_expr
        elif node.sweep and not after:
            request["variant"], request["kept"] = variant or node.sweep.variant or "", kept

    @property
    def state(self) -> State:
        """The state that it starts from. Valid until the survey is next used."""
        return self._own_state or self._survey.state_before(self.step.node.id)

    def writer_of(self, name: str) -> str:
        """The cell whose replay would provide a name that the kernel lacks."""
        value = self.inputs.get(name) or self._settings.get(name) or self._setups[name]
        return value.cell

    def trace(
        self,
        report: Report,
        outputs: Sequence[Output],
        duration_ms: float,
        failure: Failure | None = None,
    ) -> Trace:
        node = self.step.node
        groups = report.get("groups", [])
        files_read, written, unseen = self._files(report)
        logs = self._relate_to_earlier_writers(files_read, written, report.get("extended", ()))
        for name in report.get("variables_read", ()):
            files_read[VARIABLE + name] = self._ledger.on_disk(VARIABLE + name)
        reads, created = self._reads(report), time.time()
        volatile = (
            report.get("volatile") or node.analysis.volatile or self._volatile_input() or unseen
        )
        writes = [(group["id"], group["hashes"]) for group in groups]
        return Trace(
            id=digest(node.key, reads, files_read, writes, written, volatile and created),
            key=node.key,
            cell=node.id,
            source=node.source,
            context=node.context,
            reads=reads,
            unseen=self._unseen,
            groups=groups,
            deleted=report.get("deleted", ()),
            mutated=[*report.get("mutated", ()), *(FILE + path for path in written if failure)],
            packages=report.get("packages", ()),
            files_read=files_read,
            files_written=written,
            logs=logs,
            signatures=report.get("signatures", {}),
            volatile=volatile,
            nonce=self._nonce,
            created=created,
            duration_ms=duration_ms,
            failure=asdict(failure) if failure else None,
            output_blobs=report.get("blobs", ()),
            outputs_json=json.dumps(outputs, separators=(",", ":")) if outputs else "[]",
            notes=report.get("notes", {}),
        )

    def _files(self, report: Report) -> tuple[dict[str, str | None], dict[str, str | None], str]:
        """Those read and written that the server may look at, and why the others matter."""
        read, written = report.get("files_read", {}), report.get("files_written", {})
        may_see = self._ledger.disk.may_see
        paths = {view: disk.path_of(view) for view in (*read, *written)}
        hidden = {
            view for view, path in paths.items() if not (path.startswith(AFAR) or may_see(path))
        }
        matters = any(read.get(view) not in (None, disk.FOLDER) for view in hidden - written.keys())
        return (
            {view: each for view, each in read.items() if view not in hidden},
            {path: each for path, each in written.items() if path not in hidden},
            "it read a file that the server may not check" if matters else "",
        )

    def _reads(self, report: Report) -> dict[str, str | None]:
        """A value's own hash is enough, unless what it shares with others came into play."""
        written = (name for group in report.get("groups", ()) for name in group["hashes"])
        entangled = {*written, *report.get("deleted", ()), *report.get("regrouped", ())}
        uses = Counter(value.group["id"] for value in self.inputs.values() if value)
        reads: dict[str, str | None] = {}
        for name, value in self.inputs.items():
            whole = value and (name in entangled or uses[value.group["id"]] > 1)
            reads[name] = (
                None
                if value is None
                else (self._group_hashes.get(name, value.hash) if whole else value.hash)
            )
        for name in report.get("observed", ()):
            reads[name] = _hash(self._settings.get(name))
        reads[SETUPS] = setup_hash(self._setups, report.get("packages", ()))
        return reads | self._derived

    def _volatile_input(self) -> str:
        name = next((n for n, value in self.inputs.items() if value and value.has("volatile")), "")
        return name and "it uses a connection, or code that asks for today's date"

    def _relate_to_earlier_writers(
        self,
        read: dict[str, str | None],
        written: Mapping[str, str | None],
        extended: Iterable[str],
    ) -> list[str]:
        """Turn uses of a file that a cell above wrote into reads of that cell's version.

        Returns the files that were added to and that no cell above wrote.
        """
        cell = self.step.node.id
        if not (read or written) or cell not in self._survey.positions:
            return []
        state = self.state
        looked_at = [view for view in read if view.startswith(disk.STAT)]
        logs = []
        for view in (*looked_at, *(path for path in extended if path in written)):
            path = disk.path_of(view)
            if writer := state.value(FILE + path):
                read.pop(disk.STAT + path, None)
                read.setdefault(path, None if writer.hash == NO_FILE else writer.hash)
            elif view == path and not disk.is_database(path):
                logs.append(path)
        return logs


def _hash(value: Binding | None) -> str | None:
    return value.hash if value else None


def _hints(step: Step) -> Hints:
    analysis = step.node.analysis
    return {
        "binds": sorted(analysis.binds),
        "imports": list(analysis.imports),
        "borrowed": {name: place for name, place in analysis.imported.items() if ":" in place},
        "stars": list(analysis.stars),
        "effects": list(analysis.effects),
        "handed": dict(analysis.handed),
        "paths": list(analysis.paths),
        "looks_at": [] if step.loop else list(analysis.looks_at),
    }
