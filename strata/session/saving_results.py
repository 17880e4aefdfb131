"""Saving a notebook's variable as a named result."""

from __future__ import annotations

import asyncio
import os
from collections.abc import Mapping, Sequence
from typing import Any

from msgspec import Struct

from strata.cache.dependencies import (
    EnvVariable,
    File,
    NamedValue,
    NotebookValue,
    TableSnapshot,
    decode,
)
from strata.cache.explain import label
from strata.cache.trace import Trace
from strata.environments.distributions import required_versions
from strata.environments.work_tree import commit_in
from strata.named.bundle import Bundle, Manifest
from strata.named.modules import ProjectModules
from strata.named.store import timestamp
from strata.notebook.errors import InvalidEdit
from strata.notebook.protocol import named
from strata.notebook.redaction import Redactor
from strata.notebook.secrets import secrets_in_variables
from strata.scheduler.values import NotLoadable
from strata.session.errors import SessionError
from strata.session.session import Session
from strata.session.values import evaluate
from strata.session.views.values import variables_view
from strata_kernel.common.parameters import checked, literal
from strata_kernel.common.records import LOCAL, StoredValue, Trait, digest, is_local


class SaveRequest(Struct, frozen=True):
    """Which variable to save, under which name, and who saves it."""

    variable: str
    name: str
    by: str
    aliases: Sequence[str] = ()
    note: str = ""


async def save(session: Session, request: SaveRequest) -> named.ResultDetail:
    """Run what the variable needs, and keep its value. Raises `NotebookError` or `SessionError`."""
    store, runner = session.others.named.store, session.runner
    await asyncio.to_thread(store.check_save, request.name, request.aliases, request.note)
    value = await evaluate(session, request.variable)
    _check_self_contained(value)

    # Nothing is awaited from here until the lineage is made, so that no edit comes between.
    final = runner.final_values()
    needed = runner.planner.with_ancestors(final.writers(request.variable))
    is_current = all(runner.state(cell).label == "ready" for cell in final.writers(value["name"]))
    if not is_current or final.stored(request.variable)["fingerprint"] != value["fingerprint"]:
        raise SessionError(f"the notebook changed while {request.variable} was computed; try again")
    traces = {cell: trace for cell in needed if (trace := runner.stored_runs.last_success(cell))}
    texts = {name: each for name, each in runner.parameters.items() if isinstance(each, str)}
    secrets = Redactor([*runner.redactor.secrets, *secrets_in_variables(texts)])
    lineage = _lineage(session, value, needed, traces, secrets)
    summary = variables_view(session).cells.get(lineage.cell_id, {}).get(request.variable)
    packages = {each for group in value["groups"].values() for each in group.get("packages", ())}
    environment, unused = final.environment_of(lineage.cell_id), runner.parameter_warnings()

    def write() -> named.ResultDetail:
        labels = packages.union(*(trace.packages for trace in traces.values()))
        local = {each.removeprefix(LOCAL) for each in labels if is_local(each)}
        read = (file for trace in traces.values() for file in trace.files_read)
        used = [file.path for file in read if isinstance(file, File) and not file.worker]
        own = (each.removeprefix(LOCAL) for each in packages)
        modules = ProjectModules(own, local, used, final.folder, session.options.root)
        installed = modules.imports - local
        lineage.git_commit = commit_in(runner.git_state())
        manifest = Manifest(
            lineage=lineage,
            groups=value["groups"],
            python=value["python"],
            versions=(required_versions(environment, installed) if environment else {})
            | value["versions"],
            modules=modules.sources,
            folder=value["folder"],
            warnings=secrets.data([*unused, *_warnings(value, modules.unsaved, lineage)]),
        )
        bundle = Bundle(
            manifest,
            digest(value["fingerprint"], sorted(modules.sources.items())),
            runner.store.blobs,
            secrets,
            summary.type if summary else "",
            secrets.text(summary.text) if summary else "",
        )
        return store.save(request.name, bundle, request.by, request.aliases, request.note)

    return await asyncio.to_thread(write)


async def save_with_parameters(
    session: Session, request: SaveRequest, parameters: Mapping[str, Any]
) -> named.ResultDetail:
    """Save from a run of its own, which leaves alone what the open session shows."""
    try:
        values = checked(parameters)
    except ValueError as error:
        raise InvalidEdit(str(error)) from None
    session.runs.check_allowed()
    other = await asyncio.to_thread(Session, session.path, session.options.detached())
    try:
        other.secrets.typed |= session.secrets.typed
        other.secrets.of_cells |= session.secrets.of_cells
        other.secrets.update_runner(other.notebook.manifest)
        other.runner.set_parameters(values)
        await other.open()
        return await save(other, request)
    finally:
        await other.close()


def _check_self_contained(value: StoredValue) -> None:
    for name, group in value["groups"].items():
        if Trait.REOPENS in group.get("traits", ()):
            needs = "" if name == value["name"] else f" needs {label(decode(name))}, which"
            raise NotLoadable(
                f"{value['name']}{needs} is an open file or database, and so cannot be saved "
                "apart from it. Read its contents into another variable, and save that"
            )


def _warnings(value: StoredValue, unsaved: Sequence[str], lineage: named.Lineage) -> list[str]:
    paths = {path for group in value["groups"].values() for path in group.get("paths", ())}
    read = {os.path.join(value["folder"], each.path) for each in lineage.files}
    files = sorted(path for path in paths if os.path.join(value["folder"], path) in read)
    return [
        *(f"It needs the project's module {each}, which is not saved with it." for each in unsaved),
        *(f"It refers to {each}, which is not saved with it." for each in files),
    ]


def _lineage(
    session: Session,
    value: StoredValue,
    needed: set[str],
    traces: Mapping[str, Trace],
    secrets: Redactor,
) -> named.Lineage:
    final = session.runner.final_values()
    written = final.symbols.value(value["name"])
    lineage = named.Lineage(
        notebook=str(session.path),
        variable=value["name"],
        cell_id=written.cell if written else "",
        python=value["python"],
    )
    for name, each in session.runner.parameters.items():
        lineage.parameters[name] = secrets.text(literal(each))
    reads: dict[tuple[object, str], None] = {}
    for cell in (each for each in session.notebook.cells if each.id in needed):
        trace = traces.get(cell.id)
        lineage.cells.append(
            named.LineageCell(
                id=cell.id,
                language=cell.language,
                source=secrets.code(cell.source),
                ran_at=timestamp(trace.created) if trace else None,
            )
        )
        if trace:
            reads |= {(each, then): None for each, then in trace.files_read.items() if then}
            if environment := final.environment_of(cell.id):
                lineage.packages |= required_versions(
                    environment, {*trace.packages, *trace.libraries}
                )
    lineage.packages = dict(sorted(lineage.packages.items()))
    for resource, then in reads:
        _add_input(lineage, session, resource, then, secrets)
    return lineage


def _add_input(
    lineage: named.Lineage, session: Session, resource: object, then: str, secrets: Redactor
) -> None:
    match resource:
        case File(_, aspect):
            path = secrets.code(label(resource.content))
            lineage.files.append(named.LineageFile(path=path, hash=then, aspect=aspect))
        case TableSnapshot(uri):
            table = named.LineageFile(path=secrets.code(uri), hash=then, aspect="snapshot")
            lineage.files.append(table)
        case EnvVariable(name):
            lineage.environment_variables.append(name)
        case NotebookValue(path, variable, parameters):
            lineage.notebook_values.append(
                named.LineageLoad(
                    notebook=path, variable=variable, parameters=secrets.text(parameters), hash=then
                )
            )
        case NamedValue(reference):
            found = session.others.named.resolve(resource)
            if not found or found[1].fingerprint != then:
                session.runner.update()
                raise SessionError(f"{reference} moved while this was computed; try again")
            lineage.named_results.append(
                named.LineageResult(
                    reference=reference, name=found[0].name, version=found[1].version
                )
            )
