"""The frame table: what each frame from a client does, and the scope that it needs.

A frame's payload model is in `CLIENT_PAYLOADS`.
"""

from __future__ import annotations

from collections.abc import Mapping

from strata.notebook import ws_payloads as payloads
from strata.notebook.errors import NotFound
from strata.notebook.protocol import MessageType, Scope
from strata.notebook.protocol.base import WireModel
from strata.server.assistant import frames as assistant
from strata.server.channel import input_request
from strata.server.routing import Frame
from strata.server.socket import Connection
from strata.session.cell_tests import CellTests
from strata.session.code_help import CodeHelp
from strata.session.comms import send_comm
from strata.session.environment import EnvironmentChange
from strata.session.repl import Repls
from strata.session.runs import Plan
from strata.session.views import insight


def sync(client: Connection, _: payloads.EmptyPayload) -> None:
    client.session.reload()
    client.reply(client.views.state())
    if question := client.session.runs.question:
        client.reply(input_request(question))


def focus(client: Connection, frame: payloads.CellFocusPayload) -> None:
    if frame.cell_id is not None:
        client.session.cells.find(frame.cell_id)
    client.session.touch()
    client.session.presence.focus(client.seat, frame.cell_id, _identity(client, frame.author))


def preview_impact(
    client: Connection, frame: payloads.CellPayload
) -> payloads.ImpactPreviewPayload:
    return insight.impact_preview(client.session, client.views, frame.cell_id)


def profile(client: Connection, _: payloads.EmptyPayload) -> payloads.ProfilingSummaryPayload:
    return insight.profiling_summary(client.session, client.views)


def edit(client: Connection, frame: payloads.CellSourceUpdatePayload) -> None:
    client.session.cells.edit(
        frame.cell_id,
        frame.source,
        _identity(client, frame.author),
        force=frame.force,
        base_hash=frame.base_hash,
        seat=client.seat,
    )


async def choose_variant(client: Connection, frame: payloads.VariantSetActivePayload) -> None:
    group = client.session.notebook.variants.get(frame.group)
    if group is None or frame.name not in group.members.values():
        raise NotFound(f"there is no variant {frame.name!r} in a group {frame.group!r}")
    if group.mode != "sweep":
        await client.session.cells.choose_variant(frame.group, frame.name)


async def add_variant(client: Connection, frame: payloads.VariantAddPayload) -> None:
    await client.session.cells.add_variant(frame.group, _identity(client, frame.author))


def execute(
    client: Connection, frame: payloads.CellPayload
) -> payloads.CascadePromptPayload | None:
    outcome = client.session.runs.start_or_propose(frame.cell_id)
    if not isinstance(outcome, Plan):
        client.watch(outcome.task)
        return None
    return payloads.CascadePromptPayload(
        cell_id=frame.cell_id,
        plan_id=outcome.id,
        cells_to_run=list(outcome.cell_ids),
        estimated_duration_ms=insight.estimate_ms(client.session, outcome.cell_ids),
    )


def execute_cascade(client: Connection, frame: payloads.CellExecuteCascadePayload) -> None:
    client.watch(client.session.runs.start_proposed(frame.cell_id, frame.plan_id).task)


def execute_force(client: Connection, frame: payloads.CellPayload) -> None:
    client.watch(client.session.runs.start_cell(frame.cell_id, "force", interactive=True).task)


def execute_rerun(client: Connection, frame: payloads.CellPayload) -> None:
    client.watch(client.session.runs.start_cell(frame.cell_id, "rerun", interactive=True).task)


def update_widget(client: Connection, frame: payloads.WidgetUpdatePayload) -> None:
    client.watch(client.session.controls.update(frame.cell_id, frame.values).task)


def run_all(client: Connection, frame: payloads.RunAllPayload) -> None:
    client.watch(
        client.session.runs.start_all(False, frame.continue_on_error, interactive=True).task
    )


def rerun_all(client: Connection, frame: payloads.RunAllPayload) -> None:
    client.watch(
        client.session.runs.start_all(True, frame.continue_on_error, interactive=True).task
    )


def run_stale(client: Connection, frame: payloads.RunAllPayload) -> None:
    client.watch(client.session.runs.start_stale(frame.continue_on_error, interactive=True).task)


async def cancel_cell(client: Connection, frame: payloads.CellPayload) -> None:
    await client.session.runs.cancel(frame.cell_id)


async def cancel_run(client: Connection, _: payloads.EmptyPayload) -> None:
    await client.session.runs.cancel()


def answer_input(client: Connection, frame: payloads.InputReplyPayload) -> None:
    client.session.runs.answer(frame.cell_id, frame.value)


def add_dependency(client: Connection, frame: payloads.DependencyPayload) -> None:
    client.watch(client.session.environment.start(EnvironmentChange("add", frame.package)))


def remove_dependency(client: Connection, frame: payloads.DependencyPayload) -> None:
    client.watch(client.session.environment.start(EnvironmentChange("remove", frame.package)))


async def run_tests(client: Connection, frame: payloads.CellRunTestsPayload) -> None:
    session = client.session
    if frame.test_source != session.cells.find(frame.cell_id).test_source:
        await session.cells.set_tests(frame.cell_id, frame.test_source)
    client.watch(session.feature(CellTests).start(frame.cell_id))


async def open_repl(client: Connection, frame: payloads.CellPayload) -> WireModel:
    return await client.session.feature(Repls).open(frame.cell_id)


async def evaluate(client: Connection, frame: payloads.InspectEvalPayload) -> WireModel:
    return await client.session.feature(Repls).evaluate(frame.cell_id, frame.expr)


async def close_repl(client: Connection, frame: payloads.CellPayload) -> WireModel:
    return await client.session.feature(Repls).close_one(frame.cell_id)


async def complete(client: Connection, frame: payloads.CodeQueryPayload) -> WireModel:
    return await client.session.feature(CodeHelp).complete(frame, client)


async def signature(client: Connection, frame: payloads.CodeQueryPayload) -> WireModel:
    return await client.session.feature(CodeHelp).signature(frame, client)


def tell_widget(client: Connection, frame: payloads.CommSendPayload) -> None:
    send_comm(client.session, frame)


def _identity(client: Connection, author: str | None) -> str:
    """A connection that has named itself keeps that name."""
    return client.caller.identity(author or client.seat.identity)


FRAMES: Mapping[MessageType, Frame] = {
    MessageType.NOTEBOOK_SYNC: Frame(sync, Scope.READ, for_viewers=True),
    MessageType.CELL_FOCUS: Frame(focus, Scope.READ),
    MessageType.IMPACT_PREVIEW_REQUEST: Frame(preview_impact, Scope.READ),
    MessageType.PROFILING_REQUEST: Frame(profile, Scope.READ),
    MessageType.CELL_SOURCE_UPDATE: Frame(edit, Scope.WRITE),
    MessageType.VARIANT_SET_ACTIVE: Frame(choose_variant, Scope.WRITE),
    MessageType.VARIANT_ADD: Frame(add_variant, Scope.WRITE),
    MessageType.CELL_EXECUTE: Frame(execute),
    MessageType.CELL_EXECUTE_CASCADE: Frame(execute_cascade),
    MessageType.CELL_EXECUTE_FORCE: Frame(execute_force),
    MessageType.CELL_EXECUTE_RERUN: Frame(execute_rerun),
    MessageType.WIDGET_UPDATE: Frame(update_widget, for_viewers=True),
    MessageType.NOTEBOOK_RUN_ALL: Frame(run_all),
    MessageType.NOTEBOOK_RERUN_ALL: Frame(rerun_all),
    MessageType.NOTEBOOK_RUN_STALE: Frame(run_stale),
    MessageType.CELL_CANCEL: Frame(cancel_cell),
    MessageType.NOTEBOOK_CANCEL: Frame(cancel_run),
    MessageType.INPUT_REPLY: Frame(answer_input),
    MessageType.DEPENDENCY_ADD: Frame(add_dependency),
    MessageType.DEPENDENCY_REMOVE: Frame(remove_dependency),
    MessageType.CELL_RUN_TESTS: Frame(run_tests),
    MessageType.INSPECT_OPEN: Frame(open_repl, concurrent=True),
    MessageType.INSPECT_EVAL: Frame(evaluate, concurrent=True),
    MessageType.INSPECT_CLOSE: Frame(close_repl, concurrent=True),
    MessageType.COMPLETE_REQUEST: Frame(complete, concurrent=True),
    MessageType.SIGNATURE_REQUEST: Frame(signature, concurrent=True),
    MessageType.COMM_SEND: Frame(tell_widget),
    MessageType.ASSISTANT_SYNC: Frame(assistant.sync, Scope.READ),
    MessageType.ASSISTANT_ASK: Frame(assistant.ask),
    MessageType.ASSISTANT_DECIDE: Frame(assistant.decide),
    MessageType.ASSISTANT_STOP: Frame(assistant.stop, concurrent=True),
    MessageType.ASSISTANT_CLEAR: Frame(assistant.clear),
}
