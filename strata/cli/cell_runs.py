"""`strata cell`: the commands that run a cell, or fetch what it showed."""

from __future__ import annotations

from argparse import Namespace
from collections.abc import Iterator

from strata.cli.cell_views import run_view, tests_view
from strata.cli.outcome import FAILED, OK, SETUP, answer, counted, duration
from strata.cli.progress import display_text
from strata.cli.targets import target
from strata.cli.user_files import output_file, read_source
from strata.notebook.protocol.base import RunMode
from strata.notebook.protocol.cells import TestReport
from strata.notebook.protocol.replies import ExecuteReply


def run(args: Namespace) -> int:
    with target(args) as notebook:
        mode: RunMode = "rerun" if args.rerun else "force" if args.force else "normal"
        reply = notebook.execute(args.cell, mode)
    answer(args, run_view(reply), lambda: run_lines(reply))
    return OK if reply.status == "ready" else FAILED


def run_lines(reply: ExecuteReply) -> Iterator[str]:
    displays = "".join(display_text(each.data) for each in reply.displays)
    texts = (reply.stdout, reply.stderr, displays, reply.traceback)
    yield from (text.rstrip("\n") for text in texts if text)
    took = "cached" if reply.cache_hit else duration(reply.duration_ms)
    yield f"✗ {reply.cell_id}: {reply.error}" if reply.error else f"✓ {reply.cell_id}  {took}"


def cancel(args: Namespace) -> int:
    with target(args) as notebook:
        reply = notebook.cancel(args.cell)
    line = f"Cancelled {args.cell}." if reply.cancelled else f"{args.cell} is not running."
    answer(args, reply.model_dump(), lambda: [line])
    return OK if reply.cancelled else FAILED


def test(args: Namespace) -> int:
    source = args.file and read_source(args.file)
    with target(args) as notebook:
        if source is not None:
            notebook.set_tests(args.cell, source)
        tests = notebook.run_tests(args.cell)
    unavailable = tests.pytest_unavailable
    document = {"cell_id": args.cell, **tests_view(tests), "pytest_unavailable": unavailable}
    answer(args, document, lambda: _test_lines(tests))
    return SETUP if unavailable else FAILED if tests.failed or tests.errored else OK


def _test_lines(tests: TestReport) -> Iterator[str]:
    if tests.pytest_unavailable:
        yield "pytest could not be provided; add it with `strata dep add`."
    for case in tests.tests:
        yield f"{case.outcome:8}{case.name}"
        yield from (f"    {line}" for line in case.message.splitlines())
    errors = counted(tests.errored, "error")
    yield f"{tests.passed} passed, {tests.failed} failed, {errors}, {tests.skipped} skipped"


def output(args: Namespace) -> int:
    with target(args) as notebook:
        content, content_type, index = notebook.output(args.cell, args.index)
    with output_file(args.out) as file:
        file.write(content)
    content_type = content_type.partition(";")[0]
    document = {"cell_id": args.cell, "index": index, "path": args.out}
    document |= {"content_type": content_type, "bytes": len(content)}
    line = f"Wrote {counted(len(content), 'byte')} of {content_type} to {args.out}."
    answer(args, document, lambda: [line])
    return OK
