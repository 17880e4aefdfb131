"""The frame table: what each frame from a client does, and the scope that it needs.

A frame's payload model is in `CLIENT_PAYLOADS`.
"""

from __future__ import annotations

import base64
from collections.abc import Awaitable, Mapping
from functools import partial
from typing import TYPE_CHECKING

from strata.kernels.comms import WIDGET_TARGET, CommMessage
from strata.kernels.requests import Origin
from strata.notebook import ws_payloads as payloads
from strata.notebook.decoding import normalize
from strata.notebook.errors import NotFound, WouldWait
from strata.notebook.protocol import MessageType, Scope
from strata.notebook.protocol.base import RunKind, RunMode, WireModel
from strata.notebook.protocol.environment import JobAction
from strata.notebook.protocol.server_frames import RepeatedSideEffect
from strata.server.broadcaster import comm_message, input_request
from strata.server.routing import RouteRequest
from strata.server.socket import APP, VIEWER, ClientSocket, FrameRoute
from strata.session.app import start_app_update
from strata.session.cell_tests import CellTests
from strata.session.code_help import CodeHelp, code_tools
from strata.session.comms import CommRouter
from strata.session.debugging.debugger import Debugger
from strata.session.environment import EnvironmentChange
from strata.session.errors import SessionError
from strata.session.queue import RunRequest, Submission, new_request_id
from strata.session.repl import Repls
from strata.session.runs import CascadePlan

if TYPE_CHECKING:
    from strata.server.assistant import Assistant


def sync(client: ClientSocket, _: payloads.EmptyPayload) -> None:
    client.session.document.reload()
    client.reply(client.views.state())
    if question := client.session.runs.pending_input:
        client.reply(input_request(question))
    if client.caller.has(Scope.EXECUTE):
        client.reply(client.session.feature(Debugger).state)


def focus(client: ClientSocket, frame: payloads.CellFocusPayload) -> None:
    if frame.cell_id is not None:
        client.session.document.find_cell(frame.cell_id)
    client.session.document.touch()
    identity = _identity(client, frame.author)
    client.session.presence.focus(client.participant, frame.cell_id, identity)


def preview_impact(client: ClientSocket, frame: payloads.CellPayload) -> WireModel:
    return client.views.impact_preview(frame.cell_id)


def profile(client: ClientSocket, _: payloads.EmptyPayload) -> WireModel:
    return client.views.profiling_summary()


def edit(client: ClientSocket, frame: payloads.CellSourceUpdatePayload) -> Awaitable[None] | None:
    """Most edits take no turn of the event loop, so a run sent with one starts sooner."""
    cells, change = client.session.cells, (frame.cell_id, frame.source)
    author, editor = _identity(client, frame.author), client.participant
    force, base_hash = frame.force, frame.base_hash

    async def edit_in_turn() -> None:
        await cells.edit(*change, author, force=force, base_hash=base_hash, participant=editor)

    try:
        cells.edit_at_once(*change, author, force=force, base_hash=base_hash, participant=editor)
    except WouldWait:
        return edit_in_turn()
    return None


async def choose_variant(client: ClientSocket, frame: payloads.VariantSetActivePayload) -> None:
    group = client.session.notebook.variants.get(frame.group)
    if group is None or frame.name not in group.members.values():
        raise NotFound(f"there is no variant {frame.name!r} in a group {frame.group!r}")
    if group.mode != "sweep":
        await client.session.cells.choose_variant(frame.group, frame.name)


async def add_variant(client: ClientSocket, frame: payloads.VariantAddPayload) -> None:
    await client.session.cells.add_variant(frame.group, _identity(client, frame.author))


def execute(
    client: ClientSocket, frame: payloads.CellExecutePayload, mode: RunMode = "normal"
) -> Submission | WireModel:
    outcome = client.session.queue.submit_or_propose(_request(client, frame, "cell"), mode)
    if not isinstance(outcome, CascadePlan):
        return outcome
    effects = [RepeatedSideEffect(cell_id=c, reason=why) for c, why in outcome.side_effects.items()]
    return payloads.CascadePromptPayload(
        cell_id=frame.cell_id,
        plan_id=outcome.id,
        cells_to_run=list(outcome.cell_ids),
        estimated_duration_ms=client.views.estimate_ms(outcome.cell_ids),
        side_effects=effects or None,
        force_would_fail=outcome.force_would_fail or None,
    )


def execute_cascade(client: ClientSocket, frame: payloads.CellExecuteCascadePayload) -> Submission:
    return client.session.queue.submit_proposed(_request(client, frame, "cell"), frame.plan_id)


def execute_force(client: ClientSocket, frame: payloads.CellExecutePayload) -> Submission:
    start = partial(client.session.runs.start_cell, frame.cell_id, "force", interactive=True)
    return client.session.queue.submit(_request(client, frame, "cell"), start, options="force")


def update_widget(client: ClientSocket, frame: payloads.WidgetUpdatePayload) -> Submission:
    update, from_app = client.session.controls.update, client.role == APP
    start = partial(update, frame.cell_id, frame.values, frame.background, from_app)
    request = _request(client, frame, "widget")
    return client.session.queue.submit(request, start, options=frozenset(frame.values))


def update_app(client: ClientSocket, frame: payloads.AppUpdatePayload) -> Submission:
    start = partial(start_app_update, client.session, frame.cell_id)
    return client.session.queue.submit(_request(client, frame, "stale"), start, options=APP)


def run_all(client: ClientSocket, frame: payloads.RunAllPayload, rerun: bool = False) -> Submission:
    start = partial(client.session.runs.start_all, rerun, frame.continue_on_error, interactive=True)
    return client.session.queue.submit(_request(client, frame, "all"), start, options=rerun)


def run_stale(client: ClientSocket, frame: payloads.RunAllPayload) -> Submission:
    start = partial(client.session.runs.start_stale, frame.continue_on_error, interactive=True)
    return client.session.queue.submit(_request(client, frame, "stale"), start)


async def cancel_cell(client: ClientSocket, frame: payloads.CellPayload) -> None:
    await client.session.queue.cancel_cell(frame.cell_id)


async def cancel_run(client: ClientSocket, _: payloads.EmptyPayload) -> None:
    await client.session.queue.cancel_all()


def interrupt(client: ClientSocket, _: payloads.EmptyPayload) -> None:
    client.session.queue.interrupt()


def dequeue(client: ClientSocket, frame: payloads.RunDequeuePayload) -> None:
    client.session.queue.remove(frame.request_id)


def keep(client: ClientSocket, frame: payloads.CellPayload) -> None:
    client.session.runs.keep(frame.cell_id)


def answer_input(client: ClientSocket, frame: payloads.InputReplyPayload) -> None:
    client.session.runs.reply_to_input(frame.cell_id, frame.value, client.role == APP)


def dependency(client: ClientSocket, frame: payloads.DependencyPayload, action: JobAction) -> None:
    change = EnvironmentChange(action, frame.package, cell_id=frame.cell_id)
    client.report_failure_of(client.session.environment.start(change))


async def run_tests(client: ClientSocket, frame: payloads.CellRunTestsPayload) -> None:
    session = client.session
    if frame.test_source != session.document.find_cell(frame.cell_id).test_source:
        await session.cells.set_tests(frame.cell_id, frame.test_source)
    tests = session.feature(CellTests)
    submission = tests.submit(_request(client, frame, "tests"))
    client.report_failure_of(session.tasks.start(tests.result(submission)))


async def open_repl(client: ClientSocket, frame: payloads.InspectPayload) -> WireModel:
    return await client.session.feature(Repls).open(frame.cell_id, frame.at, frame.frame)


async def evaluate(client: ClientSocket, frame: payloads.InspectEvalPayload) -> WireModel:
    repls = client.session.feature(Repls)
    return await repls.evaluate(frame.cell_id, frame.expr, frame.at, frame.frame)


async def close_repl(client: ClientSocket, frame: payloads.InspectPayload) -> WireModel:
    return await client.session.feature(Repls).close_one(frame.cell_id, frame.at)


async def complete(client: ClientSocket, frame: payloads.CodeQueryPayload) -> WireModel:
    return await client.session.feature(CodeHelp).complete(frame, client)


async def signature(client: ClientSocket, frame: payloads.CodeQueryPayload) -> WireModel:
    return await client.session.feature(CodeHelp).signature(frame, client)


async def lint(client: ClientSocket, frame: payloads.LintRequestPayload) -> WireModel:
    """A page sends this and `hover` unasked, so a reader gets an empty answer and no error."""
    if not client.caller.has(Scope.EXECUTE):
        return payloads.LintReplyPayload(request_id=frame.request_id)
    return await code_tools(client.session).lint(frame.request_id)


async def hover(client: ClientSocket, frame: payloads.CodeQueryPayload) -> WireModel:
    if not client.caller.has(Scope.EXECUTE):
        return payloads.HoverReplyPayload(request_id=frame.request_id)
    return await code_tools(client.session).hover(frame)


async def definition(client: ClientSocket, frame: payloads.CodeQueryPayload) -> WireModel:
    return await code_tools(client.session).definition(frame)


def debug(client: ClientSocket, frame: payloads.DebugStartPayload) -> Submission:
    request = _request(client, frame, "cell")
    return client.session.feature(Debugger).submit(request, frame.breakpoints, frame.replay)


async def set_breakpoints(client: ClientSocket, frame: payloads.DebugBreakpointsPayload) -> None:
    client.session.document.find_cell(frame.cell_id)
    if run := client.session.feature(Debugger).current:
        await run.set_breakpoints(frame.cell_id, frame.lines)


async def command_debugger(client: ClientSocket, frame: payloads.DebugCommandPayload) -> None:
    if run := client.session.feature(Debugger).current:
        await run.handle(frame)


def send_comm(client: ClientSocket, frame: payloads.CommSendPayload) -> None:
    try:
        buffers = [base64.b64decode(each, validate=True) for each in frame.buffers]
    except ValueError:
        raise SessionError("buffers must be base64") from None
    message = CommMessage(frame.msg_type, frame.content, frame.metadata, buffers)
    origin = Origin(frame.cell_id, frame.message_id)
    client.session.feature(CommRouter).send(message, origin, client.role == APP)


def sync_comms(client: ClientSocket, frame: payloads.CommSyncPayload) -> WireModel:
    """To a caller who may not use widgets, none is live."""
    reply = payloads.CommStatePayload(request_id=frame.request_id)
    if client.caller.has(Scope.EXECUTE):
        router = client.session.feature(CommRouter)
        models, messages = router.follow_widget(frame.model_id or "")
        if frame.target_name and not frame.target_name.startswith(WIDGET_TARGET):
            messages += router.follow_target(frame.target_name)
        reply.models = {model_id: model.encode() for model_id, model in models.items()}
        reply.messages = [comm_message(each) for each in messages]
    return reply


def _request(client: ClientSocket, frame: payloads.RunPayload, kind: RunKind) -> RunRequest:
    cell_id = frame.cell_id if isinstance(frame, payloads.CellPayload) else None
    if isinstance(frame, payloads.CellExecutePayload) and frame.if_source is not None:
        saved = client.session.document.find_cell(frame.cell_id).source
        if saved != normalize(frame.if_source):
            raise SessionError("Not run, because the cell's text could not be saved.", cell_id)
    request_id = frame.request_id or new_request_id()
    return RunRequest(kind, cell_id, client.participant.identity, frame.background, request_id)


def _identity(client: ClientSocket, author: str | None) -> str:
    """A connection that has named itself keeps that name."""
    return client.caller.identity(author or client.participant.identity)


def assistant_sync(client: ClientSocket, _: payloads.EmptyPayload) -> WireModel:
    if not client.caller.has(Scope.EXECUTE):
        return payloads.AssistantStatePayload(problem=f"This needs the {Scope.EXECUTE} scope.")
    return _assistant(client).state()


def assistant_ask(client: ClientSocket, frame: payloads.AssistantAskPayload) -> None:
    request = RouteRequest(client.server, client.caller, {}, client.session.id)
    _assistant(client).ask(request, client.participant.identity, frame.text, frame.cell_id)


def assistant_decide(client: ClientSocket, frame: payloads.AssistantDecidePayload) -> None:
    _assistant(client).consent.decide(client.caller, frame.entry_id, frame.approved)


async def assistant_stop(client: ClientSocket, _: payloads.EmptyPayload) -> None:
    await _assistant(client).stop()


async def assistant_clear(client: ClientSocket, _: payloads.EmptyPayload) -> None:
    await _assistant(client).clear()


def _assistant(client: ClientSocket) -> Assistant:
    """Imported late: the tools take a while to import, and most servers never use them."""
    from strata.server.assistant import Assistant

    return client.session.feature(Assistant)


FRAMES: Mapping[MessageType, FrameRoute] = {
    MessageType.NOTEBOOK_SYNC: FrameRoute(sync, Scope.READ, roles=(VIEWER, APP)),
    MessageType.CELL_FOCUS: FrameRoute(focus, Scope.READ),
    MessageType.IMPACT_PREVIEW_REQUEST: FrameRoute(preview_impact, Scope.READ),
    MessageType.PROFILING_REQUEST: FrameRoute(profile, Scope.READ),
    MessageType.CELL_SOURCE_UPDATE: FrameRoute(edit, Scope.WRITE),
    MessageType.VARIANT_SET_ACTIVE: FrameRoute(choose_variant, Scope.WRITE),
    MessageType.VARIANT_ADD: FrameRoute(add_variant, Scope.WRITE),
    MessageType.CELL_EXECUTE: FrameRoute(execute, starts_run=True),
    MessageType.CELL_EXECUTE_CASCADE: FrameRoute(execute_cascade, starts_run=True),
    MessageType.CELL_EXECUTE_FORCE: FrameRoute(execute_force, starts_run=True),
    MessageType.CELL_EXECUTE_RERUN: FrameRoute(partial(execute, mode="rerun"), starts_run=True),
    MessageType.WIDGET_UPDATE: FrameRoute(update_widget, roles=(VIEWER, APP), starts_run=True),
    MessageType.APP_UPDATE: FrameRoute(update_app, roles=(APP,), starts_run=True),
    MessageType.NOTEBOOK_RUN_ALL: FrameRoute(run_all, starts_run=True),
    MessageType.NOTEBOOK_RERUN_ALL: FrameRoute(partial(run_all, rerun=True), starts_run=True),
    MessageType.NOTEBOOK_RUN_STALE: FrameRoute(run_stale, starts_run=True),
    MessageType.CELL_CANCEL: FrameRoute(cancel_cell),
    MessageType.NOTEBOOK_CANCEL: FrameRoute(cancel_run),
    MessageType.NOTEBOOK_INTERRUPT: FrameRoute(interrupt),
    MessageType.RUN_DEQUEUE: FrameRoute(dequeue),
    MessageType.CELL_KEEP: FrameRoute(keep),
    MessageType.INPUT_REPLY: FrameRoute(answer_input, roles=(APP,)),
    MessageType.DEPENDENCY_ADD: FrameRoute(partial(dependency, action="add")),
    MessageType.DEPENDENCY_REMOVE: FrameRoute(partial(dependency, action="remove")),
    MessageType.CELL_RUN_TESTS: FrameRoute(run_tests, starts_run=True),
    MessageType.INSPECT_OPEN: FrameRoute(open_repl, concurrent=True),
    MessageType.INSPECT_EVAL: FrameRoute(evaluate, concurrent=True),
    MessageType.INSPECT_CLOSE: FrameRoute(close_repl, concurrent=True),
    MessageType.COMPLETE_REQUEST: FrameRoute(complete, concurrent=True),
    MessageType.SIGNATURE_REQUEST: FrameRoute(signature, concurrent=True),
    MessageType.LINT_REQUEST: FrameRoute(lint, Scope.READ, concurrent=True),
    MessageType.HOVER_REQUEST: FrameRoute(hover, Scope.READ, concurrent=True),
    MessageType.DEFINITION_REQUEST: FrameRoute(definition, concurrent=True),
    MessageType.DEBUG_START: FrameRoute(debug, starts_run=True),
    MessageType.DEBUG_BREAKPOINTS: FrameRoute(set_breakpoints, concurrent=True),
    MessageType.DEBUG_COMMAND: FrameRoute(command_debugger, concurrent=True),
    MessageType.COMM_SEND: FrameRoute(send_comm, roles=(APP,)),
    MessageType.COMM_SYNC: FrameRoute(sync_comms, Scope.READ, roles=(APP,)),
    MessageType.ASSISTANT_SYNC: FrameRoute(assistant_sync, Scope.READ),
    MessageType.ASSISTANT_ASK: FrameRoute(assistant_ask),
    MessageType.ASSISTANT_DECIDE: FrameRoute(assistant_decide),
    MessageType.ASSISTANT_STOP: FrameRoute(assistant_stop, concurrent=True),
    MessageType.ASSISTANT_CLEAR: FrameRoute(assistant_clear),
}
