"""Commands on a folder or a server's session: `cell`, `status`, `dag`, `dep` and `history`."""

from __future__ import annotations

import shlex
from argparse import Namespace
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any

from strata.cli import outcome
from strata.cli.cell_names import first_line, renamed
from strata.cli.displays import display_text
from strata.cli.outcome import FAILED, OK, SETUP, CommandFailed, SetupError, columns, finish
from strata.cli.targets import find_cell, kept_versions, open_target, write_missing_file
from strata.cli.user_files import notebook_path, output_file, read_source
from strata.notebook.annotations import annotate as annotated
from strata.notebook.errors import InvalidEdit
from strata.notebook.folder import language_of, tests_file
from strata.notebook.protocol.base import RunMode
from strata.notebook.protocol.cells import CellView, TestReport
from strata.notebook.protocol.state import DagView
from strata.wording import plural

if TYPE_CHECKING:
    from strata.notebook.protocol.replies import ExecuteReply, SourceVersion

_COLOURS = {"error": "red", "stale": "yellow", "idle": "dim"}
_QUOTED_CHARACTERS = 24
_BRIEF = ("language", "status", "staleness_reasons", "defines")
_INPUTS = ("source", "references", "upstream_ids", "downstream_ids")
_LAST_RUN = ("console_stdout", "console_stderr", "error")
_AUTHORS = ("created_by", "updated_by")
_OUTPUT = {"content_type", "preview", "rows", "columns", "artifact_uri", "bytes"}
_RUN = {"cell_id", "cache_hit", "execution_method", "duration_ms", "error", "stdout", "stderr"}


def status(args: Namespace) -> int:
    with open_target(args) as notebook:
        cells = notebook.cells()
        notebook_id, name = notebook.identity()
        python = notebook.python()
    summaries = list(map(_summary_json, cells))
    document: dict[str, Any] = {"notebook_id": notebook_id, "name": name, "cells": summaries}
    document["python"] = {
        "path": python.venv_python,
        "version": python.python_version or None,
        "source": python.python_source,
        "reason": python.python_reason,
        "error": python.sync_error,
    }
    version = python.python_version and f"Python {python.python_version}. "
    header = [name, python.sync_error or version + python.python_reason]
    lines = [*header, *_status_lines(cells)]
    if not args.server and any(cell.status != "ready" and cell.variant_active for cell in cells):
        lines.append(f"To bring it up to date: strata run {shlex.quote(args.directory)}")
    return finish(args, document, lines)


def dag(args: Namespace) -> int:
    with open_target(args) as notebook:
        graph = notebook.dag()
    return finish(args, graph.model_dump() | {"error": graph.error}, _dag_lines(graph))


def list_cells(args: Namespace) -> int:
    with open_target(args) as notebook:
        cells = notebook.cells()
    return finish(args, list(map(_cell_json, cells)), _status_lines(cells))


def show(args: Namespace) -> int:
    if (args.cell is None) == (args.var is None):
        raise SetupError("after the notebook, give a cell's id or --var NAME")
    with open_target(args) as notebook:
        cells = notebook.cells()
        producers = notebook.dag().variable_producer if args.var else {}
    if args.var is None:
        return _show(args, find_cell(cells, args.cell))
    document: dict[str, Any] = {"variable": args.var, "defined": args.var in producers}
    if args.var not in producers:
        line = f"No cell defines {args.var}. Defined: {', '.join(sorted(producers)) or 'nothing'}"
        return finish(args, document | {"available": sorted(producers)}, [line])
    document["defined_in"] = producers[args.var]
    lines = [f"{args.var} comes from {producers[args.var]}"]
    for cell in cells:
        if cell.id == producers[args.var]:
            document["cell"] = _cell_json(cell)
            lines += _cell_lines(cell)
    return finish(args, document, lines)


def add(args: Namespace) -> int:
    source = args.code if args.file is None else read_source(args.file)
    language = args.language or language_of(args.file or "")
    with open_target(args) as notebook:
        in_place = None if args.file in (None, "-") else notebook.name_in_cells(args.file)
        cell = notebook.add_cell(
            "" if in_place else source, language, after=args.after, file=in_place
        )
        if not args.run:
            return _show(args, cell)
        reply = notebook.run_cell(cell.id)
        cell = find_cell(notebook.cells(), cell.id)
    document = _cell_json(cell) | {"run": _run_json(reply)}
    lines = [f"Added {cell.id} as {cell.location}.", *_run_lines(reply)]
    return finish(args, document, lines, OK if reply.status == "ready" else FAILED)


def edit(args: Namespace) -> int:
    source = read_source(args.file)
    with open_target(args) as notebook:
        return _show(args, notebook.edit_cell(args.cell, source))


def annotate(args: Namespace) -> int:
    if not args.set and not args.unset:
        raise SetupError("give --set KEY=VALUE or --unset KEY")
    pairs = [(key, value) for key, _, value in (text.partition("=") for text in args.set)]
    with open_target(args) as notebook:
        cell = find_cell(notebook.cells(), args.cell)
        try:
            source = annotated(cell.source, cell.language, pairs, args.unset)
        except InvalidEdit as error:
            raise CommandFailed(error.message) from None
        return _show(args, notebook.edit_cell(cell.id, source, base_hash=cell.source_hash))


def remove(args: Namespace) -> int:
    with open_target(args) as notebook:
        notebook.delete_cell(args.cell)
    lines = [f"Removed {args.cell}. `strata history restore` with that id brings it back."]
    return finish(args, {"removed": args.cell}, lines)


def move(args: Namespace) -> int:
    with open_target(args) as notebook:
        cells = notebook.cells()
        moved = find_cell(cells, args.cell)
        ids = [cell.id for cell in cells if cell is not moved]
        ids.insert(min(args.to, len(ids)), moved.id)
        cells = notebook.reorder(ids)
    return finish(args, list(map(_cell_json, cells)), _status_lines(cells))


def _show(args: Namespace, cell: CellView) -> int:
    return finish(args, _cell_json(cell), _cell_lines(cell))


def run(args: Namespace) -> int:
    mode: RunMode = "rerun" if args.rerun else "normal"
    with open_target(args) as notebook:
        reply = notebook.run_cell(args.cell, "force" if args.force else mode, args.replay)
    code = OK if reply.status == "ready" else FAILED
    return finish(args, _run_json(reply), _run_lines(reply), code)


def cancel(args: Namespace) -> int:
    with open_target(args) as notebook:
        reply = notebook.cancel(args.cell)
    line = (
        f"Cancelled {args.cell}." if reply.cancelled else f"{args.cell} is not running or queued."
    )
    return finish(args, reply.model_dump(), [line], OK if reply.cancelled else FAILED)


def keep(args: Namespace) -> int:
    with open_target(args) as notebook:
        cell = notebook.keep(args.cell)
    return finish(args, _cell_json(cell), [f"Kept what {cell.id} had done, as a partial result."])


def test(args: Namespace) -> int:
    source = args.file and read_source(args.file)
    with open_target(args) as notebook:
        if source is not None:
            notebook.set_tests(args.cell, source)
        tests = notebook.test_cell(args.cell)
    unavailable = tests.pytest_unavailable
    document = {"cell_id": args.cell, **_tests_json(tests), "pytest_unavailable": unavailable}
    code = FAILED if tests.failed or tests.errored else OK
    return finish(args, document, _test_lines(tests), SETUP if unavailable else code)


def output(args: Namespace) -> int:
    with open_target(args) as notebook:
        content, content_type, index = notebook.output(args.cell, args.index)
    with output_file(args.out) as file:
        file.write(content)
    content_type = content_type.partition(";")[0]
    document = {"cell_id": args.cell, "index": index, "path": args.out}
    document |= {"content_type": content_type, "bytes": len(content)}
    line = f"Wrote {plural(len(content), 'byte')} of {content_type} to {args.out}."
    return finish(args, document, [line])


def change_dependency(args: Namespace) -> int:
    action = args.action
    done = "Added" if args.action == "add" else "Removed"
    changed, error = False, None
    try:
        with open_target(args) as notebook:
            changed = notebook.change_dependency(action, args.package, args.cell)
    except CommandFailed as failure:
        if args.format == "human":
            raise
        error = str(failure)
    document = {"package": args.package, "action": action, "success": error is None}
    document |= {"lockfile_changed": changed, "error": error}
    return finish(args, document, [f"{done} {args.package}."], OK if error is None else FAILED)


def list_versions(args: Namespace) -> int:
    if args.server:
        with open_target(args) as notebook:
            found = notebook.history(args.cell)
    else:  # Without a session, since a notebook whose cell file is missing does not load.
        found = kept_versions(notebook_path(args.directory), args.cell)
    document = [version.model_dump(mode="json") for version in found]
    lines = columns(map(_version_row, found)) or ["No versions have been kept."]
    return finish(args, document, lines)


def _version_row(version: SourceVersion) -> tuple[str, ...]:
    when = f"{version.saved_at.astimezone():%F %T}"
    return version.id, when, version.reason, version.file, " ".join(version.source.split())[:50]


def restore_version(args: Namespace) -> int:
    """Takes a version's id, or a deleted cell's. The replaced source goes into the history too."""
    was_missing = not args.server and write_missing_file(
        notebook_path(args.directory), args.version
    )
    with open_target(args) as notebook:
        version = next((each for each in notebook.history() if each.id == args.version), None)
        cell_id = version.cell_id if version else args.version
        if not any(cell.id == cell_id for cell in notebook.cells()):
            notebook.restore_cell(cell_id)
        elif version is None and not was_missing:
            hint = "`strata history list` shows them"
            raise CommandFailed(f"no kept version has the id {args.version!r}; {hint}")
        if version is None:
            cell = find_cell(notebook.cells(), cell_id)
        elif version.file == tests_file(cell_id):
            cell = notebook.set_tests(cell_id, version.source)
        else:
            cell = notebook.edit_cell(cell_id, version.source)
    return finish(args, _cell_json(cell), [f"Restored {args.version} into cell {cell.id}."])


def _summary_json(cell: CellView) -> dict[str, Any]:
    return {
        "id": cell.id,
        "name": cell.annotations.name or "",
        "file": cell.file,
        **{name: getattr(cell, name) for name in _BRIEF},
        "causality": cell.causality and cell.causality.model_dump(),
        **cell.model_dump(include={"partial", "interruption"}),
    }


def _cell_json(cell: CellView) -> dict[str, Any]:
    controls = []
    if widget := cell.widget:
        for control in widget.descriptors:
            value = widget.values.get(control.name, control.default)
            controls.append(control.model_dump() | {"value": value})
    return {
        **_summary_json(cell),
        **{name: getattr(cell, name) for name in (*_INPUTS, *_LAST_RUN, *_AUTHORS)},
        "outputs": [each.model_dump(mode="json", include=_OUTPUT) for each in cell.display_outputs],
        "test": cell.test_result and _tests_json(cell.test_result),
        "controls": controls,
    }


def _run_json(reply: ExecuteReply) -> dict[str, Any]:
    status = "ok" if reply.status == "ready" else "error"
    return reply.model_dump(include={*_RUN, "repeats"}) | {
        "status": status,
        "error_code": reply.error_code,
    }


def _tests_json(tests: TestReport) -> dict[str, Any]:
    cases = [case.model_dump(include={"name", "outcome", "message"}) for case in tests.tests]
    return tests.model_dump(include={"passed", "failed", "errored", "skipped"}) | {"cases": cases}


def _status_lines(cells: Sequence[CellView], all_causes: bool = False) -> Iterator[str]:
    """A line for each cell, and below it why it is not ready."""
    by_id = {cell.id: cell for cell in cells}

    def quoted(cell_id: str) -> str:
        cell = by_id.get(cell_id)
        return f"`{first_line(cell.source, _QUOTED_CHARACTERS)}`" if cell else cell_id

    for cell, line in zip(cells, columns(map(_status_row, cells)), strict=True):
        yield outcome.coloured(line, colour) if (colour := _COLOURS.get(cell.status)) else line
        causes = cell.causality.details if cell.causality else []
        for cause in causes if all_causes else causes[:1]:
            origin = by_id.get(cause.cell_id or "") if cause.cell_id != cell.id else None
            see = f" See {origin.location}" if origin else ""
            more = "" if all_causes or len(causes) == 1 else f" (+{len(causes) - 1} more)"
            yield f"    {renamed(cause.message, quoted)}{see}{more}"
        if cell.error:
            yield f"    {cell.error.splitlines()[0]}"
        elif cell.interruption:
            yield f"    {cell.interruption.reason}"
        if cell.interruption and cell.interruption.can_keep:
            yield "    `strata cell keep` makes what it had done its result."
            if names := ", ".join(cell.interruption.unstored):
                yield f"    Not stored, so lost with its kernel: {names}"


def _status_row(cell: CellView) -> tuple[str, ...]:
    label = cell.annotations.name or ", ".join(cell.defines) or first_line(cell.source, 60)
    status = "partial" if cell.partial else cell.status
    return cell.id, status if cell.variant_active else "inactive", cell.language, label[:60]


def _dag_lines(graph: DagView) -> list[str]:
    needs: defaultdict[str, defaultdict[str, list[str]]] = defaultdict(lambda: defaultdict(list))
    for edge in graph.edges:
        needs[edge.to_cell_id][edge.from_cell_id].append(edge.variable or "@after")
    rows = []
    for cell_id in graph.topological_order:
        inputs = ", ".join(
            f"{other} ({', '.join(names)})" for other, names in needs[cell_id].items()
        )
        rows.append((cell_id, inputs and f"<- {inputs}"))
    return [f"error: {graph.error}"] if graph.error else columns(rows)


def _cell_lines(cell: CellView) -> Iterator[str]:
    yield from _status_lines([cell], all_causes=True)
    yield f"--- {cell.location}"
    yield cell.source.rstrip("\n")
    displays = (display_text(each.data) for each in cell.display_outputs)
    if output := cell.console_stdout + cell.console_stderr + "".join(displays):
        yield "--- output"
        yield output.rstrip("\n")


def _run_lines(reply: ExecuteReply) -> Iterator[str]:
    yield from (f"{cell_id}: {reason}" for cell_id, reason in (reply.repeats or {}).items())
    displays = "".join(display_text(each.data) for each in reply.displays)
    texts = (reply.stdout, reply.stderr, displays, reply.traceback)
    yield from (text.rstrip("\n") for text in texts if text)
    took = "cached" if reply.cache_hit else outcome.duration(reply.duration_ms)
    yield f"✗ {reply.cell_id}: {reply.error}" if reply.error else f"✓ {reply.cell_id}  {took}"


def _test_lines(tests: TestReport) -> Iterator[str]:
    if tests.pytest_unavailable:
        yield "pytest could not be provided; add it with `strata dep add`."
    for case in tests.tests:
        yield f"{case.outcome:8}{case.name}"
        yield from (f"    {line}" for line in case.message.splitlines())
    errors = plural(tests.errored, "error")
    yield f"{tests.passed} passed, {tests.failed} failed, {errors}, {tests.skipped} skipped"
