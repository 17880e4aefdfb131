"""`strata run`: the whole notebook, once, for each combination of parameters, or on every save."""

from __future__ import annotations

import asyncio
import shlex
import sys
import time
from argparse import Namespace
from collections.abc import Callable, Coroutine, Mapping, Sequence
from typing import Any

from msgspec.structs import replace

from strata import system
from strata.cli import outcome, parameters, reports, run_json
from strata.cli.outcome import SetupError, coloured, duration, short_path
from strata.cli.run_text import TextReporter
from strata.cli.sessions import open_session, prepare_to_run
from strata.interchange.run_report import RunRecord, RunRecorder
from strata.notebook import locations
from strata.notebook.errors import NotebookError
from strata.session import events
from strata.session.combinations import CombinationRuns
from strata.session.errors import SessionError
from strata.session.output_saver import OutputSaver
from strata.session.session import Session
from strata.wording import plural
from strata_kernel.common.parameters import literal

_KERNEL_START_SECONDS = 0.3  # Until then, a thread would slow the start of the first kernel.
_STOPPED = "It was stopped from the command line."


def run(args: Namespace) -> int:
    if args.each and args.watch:
        raise SetupError("--each and --watch do not go together")
    try:
        return asyncio.run(_run(args, parameters.combinations(args)))
    except SessionError as error:
        raise SetupError(str(error)) from None


async def _run(args: Namespace, combinations: Sequence[Mapping[str, Any]]) -> int:
    async with open_session(
        args.directory,
        timeout=args.timeout,
        long_lived=args.watch,
        runs_all=True,
        is_detached=bool(combinations[0]),
    ) as session:
        session.runner.set_parameters(combinations[0])
        targets = reports.plan(args.out, session.notebook, combinations)
        reports.check_options(reports.options(args), targets[0])
        saver = _output_saver(session, args, combinations) if args.inplace else None
        await prepare_to_run(session, sync=not args.no_sync)
        if error := session.runner.dag().error:
            raise SetupError(error)
        for warning in session.runner.parameter_warnings():
            _log(coloured(f"warning: {warning}", "yellow"))
        if args.out:
            loop = asyncio.get_running_loop()
            loop.call_later(
                _KERNEL_START_SECONDS,
                loop.run_in_executor,
                None,
                reports.import_writers,
                targets[0],
            )
        if args.each:
            return await _run_each(session, args, combinations, targets)
        if args.format == "human":
            session.events.subscribe(TextReporter(session, args.quiet))
        session.events.subscribe(reporter := _RunReporter(session, args, targets[0]))
        stop = _stop_on_signals(session, lambda: session.runs.cancel(reason=_STOPPED))
        if args.watch:
            await _run_on_every_save(session, stop, args.force)
            return outcome.OK
        await session.runs.run_all(rerun=args.force)
        if saver:
            await saver.save()
        return _status(stop, reporter.success)


def _output_saver(
    session: Session, args: Namespace, combinations: Sequence[Mapping[str, Any]]
) -> OutputSaver:
    if session.path == session.folder or session.path.suffix.lower() != ".ipynb":
        raise SetupError("--inplace needs an .ipynb, as no other notebook holds outputs")
    if any(combinations):
        raise SetupError("parameters never touch the source file; use --out in place of --inplace")
    saver = session.feature(OutputSaver)
    saver.even_if_stripped = True
    return saver


async def _run_each(
    session: Session,
    args: Namespace,
    combinations: Sequence[Mapping[str, Any]],
    targets: Sequence[Sequence[str]],
) -> int:
    """Each combination is printed, and its files are written, as soon as it ends."""
    began, text = time.monotonic(), TextReporter(session, args.quiet)
    documents: dict[int, dict[str, Any]] = {}
    succeeded: dict[int, bool] = {}

    def title(index: int) -> str:
        values, names = combinations[index], dict.fromkeys(name for name, _ in args.each)
        return ", ".join(f"{name}={literal(v)}" for name, v in values.items() if name in names)

    async def on_done(index: int, record: RunRecord) -> None:
        if args.format == "human":
            text.print_whole(record, f"[{index + 1}/{len(combinations)}] {title(index)}")
        else:
            documents[index] = run_json.describe(record)
        is_written = await asyncio.to_thread(_write_reports, record, targets[index], args)
        succeeded[index] = record.success and is_written

    def on_repeat(index: int, file: str) -> None:
        del succeeded[index]
        _log(f"note: two combinations used {file} at once, so {title(index)} runs again by itself")

    runs = CombinationRuns(session, combinations, args.force, on_done, on_repeat)
    stop = _stop_on_signals(session, lambda: runs.cancel(_STOPPED))
    await runs.run()
    took = (time.monotonic() - began) * 1000
    success = sum(succeeded.values()) == len(combinations)
    document = {
        "notebook": str(session.path),
        "success": success,
        "duration_ms": round(took),
        "runs": [documents[index] for index in sorted(documents)],
    }
    summary = f"{sum(succeeded.values())} of {plural(len(combinations), 'combination')} succeeded"
    lines = [coloured(f"{summary} in {duration(took)}", "green" if success else "red")]
    lines += (f"failed: {title(index)}" for index in sorted(succeeded) if not succeeded[index])
    return outcome.finish(args, document, lines, _status(stop, success))


def _status(stop: asyncio.Event, success: bool) -> int:
    if stop.is_set():
        return outcome.INTERRUPTED
    return outcome.OK if success else outcome.FAILED


def _stop_on_signals(
    session: Session, cancel: Callable[[], Coroutine[Any, Any, Any]]
) -> asyncio.Event:
    """Ctrl-C cancels the run, so that what finished is still stored and reported."""
    stop = asyncio.Event()

    def on_signal() -> None:
        stop.set()
        session.tasks.start(cancel())

    system.on_interrupt(on_signal, or_terminate=True)
    return stop


class _RunReporter:
    """A subscriber that writes `--out` when a run ends, and prints any JSON."""

    def __init__(self, session: Session, args: Namespace, targets: Sequence[str]) -> None:
        self._runner, self._args, self._targets = session.runner, args, targets
        self._recorder = RunRecorder()
        self.success = False  # Of the last run, and of writing its files.

    def __call__(self, event: events.Event) -> None:
        self._recorder(event)
        if isinstance(event, events.RunStarted):
            self._recorder.begin()
        elif isinstance(event, events.RunFinished):
            record = self._recorder.record(self._runner, event.results, event.cancelled)
            is_written = _write_reports(
                self._with_standing_results(record), self._targets, self._args
            )
            if self._args.format == "json":
                outcome.print_json(run_json.describe(record) | {"success": event.success})
            self.success = event.success and is_written

    def _with_standing_results(self, record: RunRecord) -> RunRecord:
        """A run on a save has only the cells that the save concerned."""
        if not self._args.watch:
            return record
        states = {cell_id: self._runner.state(cell_id) for cell_id in record.order}
        standing = {
            c: s.result for c, s in states.items() if s.result and s.label in ("ready", "error")
        }
        return replace(record, results={**standing, **record.results})


def _write_reports(record: RunRecord, targets: Sequence[str], args: Namespace) -> bool:
    """Whether all could be written. One that cannot does not keep the others from it."""
    is_written = True
    for target in targets:
        try:
            for warning in reports.write(record, target, reports.options(args)):
                _log(f"warning: {warning}")
        except NotebookError as error:
            _log(f"error: {outcome.describe(error)}")
            is_written = False
    return is_written


async def _run_on_every_save(session: Session, stop: asyncio.Event, rerun: bool) -> None:
    from strata.session.watching.watcher import SessionWatcher  # Too slow for a cached run.

    autorun = session.feature(SessionWatcher).autorun
    with autorun.forced():
        autorun.supervise(first := session.runs.start_all(rerun))
        session.events.subscribe(_WatchReporter(session))
        await asyncio.shield(first.task)
        if not stop.is_set():
            _log(coloured("Watching for saves. Ctrl-C stops.", "dim"))
        await stop.wait()


class _WatchReporter:
    """A subscriber that reports events between runs on stderr, so that stdout holds only runs."""

    def __init__(self, session: Session) -> None:
        self._session = session
        self._last_error: str | None = None
        self._unlisted = set(session.document.unlisted_files)

    def __call__(self, event: events.Event) -> None:
        match event:
            case events.RunStarted():
                _log(_timestamped(""))
            case events.NothingToRun():
                _log(_timestamped("nothing to run"))
            case events.DiagnosticsChanged():
                self._report_files()
            case events.JobStarted():
                _log(_timestamped("syncing the environment"))
            case events.JobFinished(job) if job.error:
                folder = self._session.folder
                problem = job.error.replace(str(folder), short_path(folder), 1)
                _log(coloured(f"error: {problem}", "red"))

    def _report_files(self) -> None:
        document, folder = self._session.document, self._session.path
        fault = outcome.describe(document.fault) if document.fault else None
        if fault and fault != self._last_error:
            _log(coloured(f"error: {fault}", "red"))
        elif self._last_error and not fault:
            _log(_timestamped("the notebook is valid again"))
        for name in sorted(set(document.unlisted_files) - self._unlisted):
            path = short_path(folder / locations.CELLS / name)
            command = shlex.join(["strata", "cell", "add", short_path(folder), "--file", path])
            _log(f"{path} is not a cell yet. To add it: {command}")
        self._last_error, self._unlisted = fault, set(document.unlisted_files)


def _timestamped(text: str) -> str:
    return coloured(f"\n[{time.strftime('%X')}] {text}".rstrip(), "dim")


def _log(text: str) -> None:
    print(text, file=sys.stderr, flush=True)
