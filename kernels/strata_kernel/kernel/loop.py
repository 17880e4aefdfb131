"""IPython's shell and kernel, which run cells with the tracer around those that ask for it."""

from __future__ import annotations

import asyncio
import builtins
import codeop
import inspect
import io
import os
import re
import signal
import sys
import tokenize
from contextlib import suppress
from functools import partial
from typing import Any

from ipykernel import displayhook, zmqshell
from ipykernel.ipkernel import IPythonKernel
from IPython.core.async_helpers import _asyncio_runner
from IPython.core.inputtransformer2 import TransformerManager
from IPython.core.magic import Magics, line_magic, magics_class
from IPython.display import Markdown
from traitlets import Type

from strata_kernel import messages
from strata_kernel.common.blobs import BackgroundWriter
from strata_kernel.common.records import CAUGHT_INTERRUPT, CLOSE_WIDGETS, LATE_CHANGES, RESUME
from strata_kernel.displays import DescribingFormatter, describe_variables
from strata_kernel.kernel import interrupts, iopub
from strata_kernel.kernel.iopub import NO_REQUEST, ActiveRequest, IOPubPublisher
from strata_kernel.kernel.questions import ask_for_room
from strata_kernel.kernel.supervisor import SupervisorHandle
from strata_kernel.kernel.unused_widgets import close_unused
from strata_kernel.messages import NUMBER, PUBLISHED, STORING, LeanSession, Message
from strata_kernel.tracing.shell import show_figures_inline

_ESCAPE = re.compile(r"[%!?]|^\s*[,;/]")
_USES_NAMESPACE = {"comm_open", "comm_msg", "comm_close", "complete_request", "inspect_request"}


class DisplayHook(displayhook.ZMQShellDisplayHook):
    """The hook that shows a cell's last value, made to work without IPython's history."""

    cell = ""  # The running cell, which IPython would look up in its history.
    exec_result = None  # Not a trait: see `ZMQInteractiveShell`.

    def quiet(self) -> bool:
        if ";" not in self.cell:
            return False
        tokens = tokenize.generate_tokens(io.StringIO(self.cell).readline)
        code = [each.string for each in tokens if each.type != tokenize.COMMENT]
        return next((text for text in reversed(code) if text.strip()), "") == ";"

    def log_output(self, format_dict: Any) -> None:
        """Keep no history of results."""


class Transformers(TransformerManager):
    """IPython's input transformers, which here tokenize only cells that may use its syntax."""

    def __init__(self) -> None:
        super().__init__()
        self._standard = list(self.token_transformers)

    def do_token_transforms(self, lines: list[str]) -> list[str]:
        if self.token_transformers == self._standard and not any(map(_ESCAPE.search, lines)):
            return lines
        return super().do_token_transforms(lines)


@magics_class
class SharedStoreMagics(Magics):
    """`%store`, on the user's own profile as in Jupyter, where other notebooks find the values."""

    @line_magic
    def store(self, line: str = "") -> None:
        """Save variables for other sessions with `%store x`, and load them with `%store -r`."""
        from IPython.extensions.storemagic import StoreMagics
        from IPython.paths import get_ipython_dir

        shell: Any = self.shell
        private = shell.db
        # A new object each time, as one that remembered a file would hide the read from the tracer.
        shell.db = type(private)(os.path.join(get_ipython_dir(), "profile_default", "db"))
        try:
            StoreMagics(shell).store(line)
        finally:
            shell.db = private


class ZMQInteractiveShell(zmqshell.ZMQInteractiveShell):
    """ipykernel's shell without its history. Libraries detect a notebook by this class's name."""

    displayhook_class = Type(DisplayHook)
    # Every cell sets these. As plain attributes, they take a small part of a trait's time.
    last_execution_result = _last_traceback = None
    last_execution_succeeded, _last_traceback_during_displayhook = True, False

    def init_ipython_dir(self, ipython_dir: str | None) -> None:
        """Use the kernel's private profile, and leave the user's alone."""
        self.ipython_dir = self.parent.profile_dir.location  # type: ignore[union-attr]

    def init_instance_attrs(self) -> None:
        super().init_instance_attrs()
        self.input_transformer_manager = Transformers()
        # A cell is whole, so say "'(' was never closed" rather than `_IncompleteInputError`.
        self.compile.flags &= ~getattr(codeop, "PyCF_ALLOW_INCOMPLETE_INPUT", 0)

    def init_builtins(self) -> None:
        super().init_builtins()
        vars(builtins)["Markdown"] = Markdown

    def init_magics(self) -> None:
        super().init_magics()
        self.register_magics(SharedStoreMagics)

    def init_display_formatter(self) -> None:
        self.display_formatter = DescribingFormatter(parent=self)
        self.configurables.append(self.display_formatter)

    def run_ast_nodes(self, *args: Any, **kwargs: Any) -> Any:
        self.kernel.stop_guard.before_code()
        return super().run_ast_nodes(*args, **kwargs)

    def get_parent(self) -> Message:
        return iopub.owning_request().message

    def warm_up(self) -> None:
        """Load now what the first traceback and the first figure would."""
        try:
            raise ValueError
        except ValueError as error:
            self.InteractiveTB.structured_traceback(ValueError, error, error.__traceback__, 0)
            self.InteractiveTB.tb = None
        with suppress(Exception):  # The cell that needs it then reports why.
            show_figures_inline(self)

    def ask_exit(self) -> None:
        """Make `exit()` fail its cell, as `sys.exit()` does, rather than some later one."""
        raise SystemExit


class KernelSession(LeanSession):
    """A session that hands what ipykernel and widgets publish to the `IOPubPublisher`."""

    def send(
        self, stream: Any, msg_or_type: Any, content: Any = None, *args: Any, **kwargs: Any
    ) -> Message | None:
        if not isinstance(stream, IOPubPublisher):
            return super().send(stream, msg_or_type, content, *args, **kwargs)
        message = msg_or_type
        if isinstance(message, str):
            message = self.msg(message, content, metadata=kwargs.get("metadata"))
        buffers = kwargs.get("buffers") or message.get("buffers") or ()
        stream.publish(message["msg_type"], message["content"], message["metadata"], buffers)
        return message


class StrataKernel(IPythonKernel):
    """The kernel. It handles one request at a time, on the main thread, in one lasting task."""

    shell_class = Type(ZMQInteractiveShell)
    shell: Any
    session: Any
    app: Any
    supervisor: SupervisorHandle
    stop_guard: interrupts.StopGuard
    tracer: Any = None
    writer: BackgroundWriter | None = None

    @property
    def iopub(self) -> IOPubPublisher:
        return self.iopub_socket

    def get_parent(self, channel: str | None = None) -> Message:
        return iopub.owning_request().message

    def enter_eventloop(self) -> None:
        """Run no GUI toolkit's loop between cells."""

    def _input_request(self, *args: Any, **kwargs: Any) -> str:
        self.tracer.io.wait_for_turn()
        self.iopub.drain()
        return super()._input_request(*args, **kwargs)

    async def _at_shutdown(self) -> None:
        """Leave child processes to the supervisor, which kills them without a wait."""

    async def handle(self, socket: Any, frames: list[bytes]) -> None:
        idents, parts = self.session.feed_identities(frames)
        try:
            message = self.session.deserialize(parts)
        except ValueError:
            return
        request = ActiveRequest(message, parts[1])
        iopub.set_current_request(request)
        self.set_parent(idents, message)
        number = message["header"].get(NUMBER, 0)
        self.supervisor.begin(number)
        if not number:
            self.iopub.publish("status", {"execution_state": "busy"})
        try:
            if message["msg_type"] == "execute_request":
                await self._handle_execute(socket, idents, request)
            else:
                await self._handle_other(socket, idents, message)
        finally:
            # A widget sends its next change only once the kernel is done with the last.
            if not number or message["msg_type"].startswith("comm_"):
                iopub.set_current_request(request)
                self.iopub.publish("status", {"execution_state": "idle"})
            iopub.set_current_request(NO_REQUEST)
            self.supervisor.begin(0)

    async def _handle_other(self, socket: Any, idents: list[bytes], message: Message) -> None:
        msg_type = message["msg_type"]
        try:
            if self.tracer and msg_type in _USES_NAMESPACE:
                self.tracer.expose(to_callback=msg_type.startswith("comm_"))
            if msg_type == RESUME:
                self.tracer.resume(message["content"])
            elif msg_type == CLOSE_WIDGETS:
                unshown, seen = message["content"]["unshown"], message["content"]["seen"]
                self.tracer.release_copies()
                close_unused(unshown, lambda: self.iopub.last_output_id == seen)
            elif msg_type == LATE_CHANGES:
                report = self.tracer.late_changes(**message["content"])
                reply_type = msg_type.replace("_request", "_reply")
                self.session.send(socket, reply_type, report, message, idents)
            else:
                with self.shell.builtin_trap:
                    result = self.shell_handlers[msg_type](socket, idents, message)
                    if inspect.isawaitable(result):
                        await result
        except (Exception, SystemExit) as error:
            if msg_type.endswith("_request"):
                reply_type = msg_type.replace("_request", "_reply")
                self.session.send(socket, reply_type, _error_reply(error), message, idents)
        self.iopub.drain()

    async def _handle_execute(
        self, socket: Any, idents: list[bytes], request: ActiveRequest
    ) -> None:
        message = request.message
        content, trace_request = message["content"], message["metadata"].get("strata")
        if content.get("silent"):
            content["store_history"] = False
        elif NUMBER not in message["header"]:
            echo = {"code": content["code"], "execution_count": self.execution_count}
            self.iopub.publish("execute_input", echo)
        run = None
        self.stop_guard.begin_request()
        if trace_request is not None:
            if trace_request.get("unattended"):
                content["allow_stdin"] = False
            run = interrupts.interruptibly(partial(self.tracer.begin, trace_request))
        if run is not None:
            run.blobs.make_room = partial(ask_for_room, self, request.message)
            run.blobs.writer = self.writer
        reply: Message = {"status": "ok"}
        if trace_request is not None and run is None:
            reply = _error_reply(KeyboardInterrupt())
        elif run is None or run.refusal is None:
            reply = await self._run_cell(content)
        self.stop_guard.end_code()
        if not self.iopub.connected:  # The cell forked, and this is the child.
            sys.stdout.flush()
            os._exit(0)
        was_stopped = self.supervisor.cancelled
        caught_interrupt = was_stopped and reply["status"] == "ok"
        if caught_interrupt:
            reply = _error_reply(KeyboardInterrupt())
        if was_stopped and run is not None:
            self.iopub.publish(STORING, {})
        self.iopub.drain()
        metadata: Message = {PUBLISHED: request.published}
        iopub.set_current_request(NO_REQUEST)
        if run is not None:
            finish = partial(self.tracer.finish, run, reply["status"] == "ok", was_stopped)
            # The work is done by now, so it takes a second interrupt to throw it away.
            trace = interrupts.interruptibly(finish, ignore_first=not was_stopped)
            if trace is None:
                reply = _error_reply(KeyboardInterrupt())
            else:
                metadata["strata"] = trace
                if caught_interrupt:
                    trace.setdefault("notes", {})[CAUGHT_INTERRUPT] = True
                if trace_request.get("describe") and (groups := trace.get("groups")):
                    metadata["variables"] = describe_variables(groups, self.shell.user_ns)
        reply["execution_count"] = self.execution_count
        if content.get("store_history"):  # IPython has moved on to the next cell's number.
            reply["execution_count"] -= 1
        header = self.session.msg_header("execute_reply")
        frames = self.session.frames(
            header, request.packed_header, metadata, messages.pack_content(reply)
        )
        messages.send_frames(socket, idents + frames)

    async def _run_cell(self, content: Message) -> Message:
        shell = self.shell
        shell._last_traceback = None
        shell._last_traceback_during_displayhook = False
        self._forward_input(content.get("allow_stdin", False))
        try:
            try:
                interrupts.on_interrupt(signal.default_int_handler)
                self.stop_guard.check()
                result = await self._run_in_shell(content)
            finally:
                interrupts.ignore()
        except (Exception, KeyboardInterrupt, SystemExit, asyncio.CancelledError) as error:
            interrupts.ignore()
            reply = _error_reply(error)
        else:
            reply = {"status": "ok"}
            if not result.success or shell._last_traceback_during_displayhook:
                errors = result.error_before_exec, result.error_in_exec
                last = getattr(sys, "last_value", None)  # Where the display hook's error is.
                raised = next((error for error in errors if error is not None), last)
                reply = _error_reply(raised, shell._last_traceback)
        self._restore_input()
        expressions = content.get("user_expressions") if reply["status"] == "ok" else None
        reply["user_expressions"] = shell.user_expressions(expressions) if expressions else {}
        reply["payload"] = shell.payload_manager.read_payload()
        if reply["payload"]:
            shell.payload_manager.clear_payload()
        return reply

    async def _run_in_shell(self, content: Message) -> Any:
        """Do as `do_execute` does, but transform and compile the cell once instead of thrice."""
        shell, code = self.shell, content["code"]
        options = {name: content.get(name, False) for name in ("silent", "store_history")}
        try:
            cell, failure = shell.transform_cell(code), None
        except Exception:
            cell, failure = code, sys.exc_info()
        shell.displayhook.cell = cell
        prepared = {"transformed_cell": cell, "preprocessing_exc_tuple": failure}
        if ("await" in cell or "async" in cell) and shell.should_run_async(code, **prepared):
            if shell.trio_runner or shell.loop_runner is not _asyncio_runner:
                return shell.run_cell(code, **options)
            interrupts.cancel_on_interrupt()
        result = None
        try:
            result = await shell.run_cell_async(code, **options, **prepared)
        finally:
            shell.events.trigger("post_execute")
            if not options["silent"]:
                shell.events.trigger("post_run_cell", result)
        return result


def _error_reply(error: object, traceback: list[str] | None = None) -> Message:
    try:
        value = str(error)
    except Exception:
        value = "<exception str() failed>"
    name = type(error).__name__
    return {"status": "error", "ename": name, "evalue": value, "traceback": traceback or []}
