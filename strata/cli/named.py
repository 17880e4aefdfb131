"""The `strata results` commands for named results, here or on a server."""

from __future__ import annotations

import asyncio
import sys
from argparse import Namespace
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import datetime
from typing import TYPE_CHECKING, Any

from strata.cli.outcome import (
    CommandFailed,
    SetupError,
    columns,
    describe,
    finish,
    megabytes,
)
from strata.cli.parameters import combinations
from strata.named.location import StoreLocation
from strata.named.references import Reference
from strata.named.store import store_at
from strata.notebook.errors import NotebookError
from strata.notebook.protocol import named
from strata.session.errors import SessionError
from strata.system import own_user
from strata.wording import plural

if TYPE_CHECKING:
    from strata.client import RemoteNamedResults


class LocalResults:
    """This process's own store, with the methods of the client's `RemoteNamedResults`."""

    def __init__(self, by: str) -> None:
        self._store, self._by = store_at(StoreLocation.from_environment()), by
        self.list, self.show, self.log = self._store.list, self._store.show, self._store.log

    def set_alias(self, reference: str, alias: str) -> named.ResultLog:
        return self._store.set_alias(reference, alias, self._by)

    def remove_alias(self, name: str, alias: str) -> named.ResultLog:
        return self._store.remove_alias(name, alias, self._by)

    def delete(self, reference: str) -> named.ResultLog:
        return self._store.delete(reference, self._by)


def save(args: Namespace) -> int:
    [parameters] = combinations(args)
    if args.server:
        from strata.cli.remote import client_of

        with client_of(args.server) as client:
            saved = client.session(args.session, args.author).save_result(
                args.variable, args.name, parameters=parameters, aliases=args.alias, note=args.note
            )
    else:
        saved = asyncio.run(_save_here(args, parameters))
    for warning in saved.warnings:
        print(f"warning: {warning}", file=sys.stderr)
    aliases = f", now {', '.join(saved.aliases)}" if saved.aliases else ""
    line = f"Saved {args.variable} as {saved.reference} ({megabytes(saved.bytes)}){aliases}."
    return finish(args, saved.model_dump(), [line])


async def _save_here(args: Namespace, parameters: dict[str, Any]) -> named.ResultDetail:
    from strata.cli.sessions import open_session, prepare_to_run
    from strata.session import saving_results

    by = args.author or own_user()
    request = saving_results.SaveRequest(args.variable, args.name, by, args.alias, args.note)
    async with open_session(args.directory, is_detached=bool(parameters)) as session:
        session.runner.set_parameters(parameters)
        await prepare_to_run(session, sync=not args.no_sync)
        with _as_failure():
            return await saving_results.save(session, request)


def list_names(args: Namespace) -> int:
    with _results(args) as results:
        found = results.list()
    rows = [("NAME", "NEWEST", "SAVED", "BY", "TYPE", "ALIASES")]
    for each in found.results:
        for newest in each.versions[:1]:
            aliases = ", ".join(f"{alias}={number}" for alias, number in each.aliases.items())
            saved = _when(newest.saved_at), newest.saved_by
            rows.append((each.name, str(newest.version), *saved, newest.type, aliases))
    lines = columns(rows) if rows[1:] else []
    lines += [f"{each.name}: {each.problem}" for each in found.results if each.problem]
    if not lines:
        place = args.server or StoreLocation.from_environment().url
        lines = [f"No named results in {place}. `strata results save` makes one."]
    return finish(args, found.model_dump(), _printable(lines))


def show(args: Namespace) -> int:
    with _results(args) as results:
        detail = results.show(args.reference)
    lineage = detail.lineage
    facts = {
        "Aliases": [", ".join(detail.aliases)],
        "Saved": [f"{_when(detail.saved_at)} by {detail.saved_by}"],
        "Note": detail.note.splitlines(),
        "Value": [", ".join(filter(None, (detail.type, megabytes(detail.bytes)))), detail.preview],
        "From": [f"{lineage.variable} of {lineage.notebook}, cell {lineage.cell_id}"],
        "Commit": [lineage.git_commit or ""],
        "Parameters": [f"{name} = {value}" for name, value in lineage.parameters.items()],
        "Files": [f"{each.path}  {each.hash}" for each in lineage.files],
        "Variables": [", ".join(lineage.environment_variables)],
        "Loaded": [
            *(f"{each.reference} (version {each.version})" for each in lineage.named_results),
            *(f"{each.variable} of {each.notebook}" for each in lineage.notebook_values),
        ],
        "Python": [lineage.python],
        "Packages": [", ".join(f"{name} {version}" for name, version in lineage.packages.items())],
        "Warnings": detail.warnings,
    }
    rows = [
        ("" if index else heading, text)
        for heading, texts in facts.items()
        for index, text in enumerate(filter(None, texts))
    ]
    lines = [detail.reference, *columns(rows)]
    for cell in lineage.cells:
        lines += ["", f"Cell {cell.id}", *(f"    {line}" for line in cell.source.splitlines())]
    return finish(args, detail.model_dump(), _printable(lines))


def log(args: Namespace) -> int:
    with _results(args) as results:
        found = results.log(args.name)
    rows = [(_when(each.at), each.by, _event_text(found.name, each)) for each in found.events]
    return finish(args, found.model_dump(), _printable(columns(rows)))


def set_alias(args: Namespace) -> int:
    with _results(args) as results:
        return _report(args, results.set_alias(args.reference, args.alias))


def remove_alias(args: Namespace) -> int:
    with _results(args) as results:
        return _report(args, results.remove_alias(args.name, args.alias))


def delete(args: Namespace) -> int:
    with _results(args) as results:
        if not args.yes:
            what = (detail := results.show(args.reference)).reference
            if Reference.parse(args.reference).is_bare:
                [whole] = (each for each in results.list().results if each.name == detail.name)
                what = f"{whole.name}, with its {plural(len(whole.versions), 'version')},"
            raise SetupError(f"this deletes {what} for everyone and for good; add --yes to do so")
        return _report(args, results.delete(args.reference))


@contextmanager
def _results(args: Namespace) -> Iterator[LocalResults | RemoteNamedResults]:
    author = getattr(args, "author", None)
    if args.server:
        from strata.cli.remote import client_of

        with client_of(args.server) as client:
            yield client.named_results(author)
    else:
        with _as_failure():
            yield LocalResults(author or own_user())


@contextmanager
def _as_failure() -> Iterator[None]:
    try:
        yield
    except (NotebookError, SessionError) as error:
        raise CommandFailed(describe(error)) from None


def _report(args: Namespace, change: named.ResultLog) -> int:
    lines = [f"{_event_text(change.name, each)}." for each in change.events]
    return finish(args, change.model_dump(), lines or ["The alias is there already."])


def _event_text(name: str, event: named.ResultEvent) -> str:
    version = f"{name}@{event.version}"
    match event.action:
        case "set_alias" if event.previous:
            return f"Moved {event.alias} from {name}@{event.previous} to {version}"
        case "set_alias":
            return f"Set {event.alias} to {version}"
        case "remove_alias":
            return f"Removed {event.alias} from {version}"
    return f"{'Saved' if event.action == 'save' else 'Deleted'} {version}"


def _when(moment: str) -> str:
    return datetime.fromisoformat(moment).astimezone().strftime("%Y-%m-%d %H:%M")


def _printable(lines: list[str]) -> list[str]:
    """Others wrote these, and must not be able to send the terminal commands."""
    return ["".join(c if c.isprintable() or c == "\t" else " " for c in line) for line in lines]
