"""The viewer's screen, keys and dialogs."""

from __future__ import annotations

import os
import shlex
import subprocess
import tempfile
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any, ClassVar

from rich.text import Text
from textual.app import App, ComposeResult
from textual.binding import Binding, BindingType
from textual.containers import Horizontal, Vertical, VerticalScroll
from textual.screen import ModalScreen
from textual.widgets import Footer, Input, OptionList, Static
from textual.widgets.option_list import Option

from strata.client import RemoteSession, ServerError
from strata.notebook import decoding
from strata.notebook import ws_payloads as frames
from strata.notebook.errors import NotebookError
from strata.notebook.models import EXTENSIONS
from strata.notebook.protocol.base import WireModel
from strata.notebook.protocol.cells import CellView
from strata.viewer import drawing
from strata.viewer.connection import SessionConnection, in_daemon_thread
from strata.viewer.state import ViewerCell, ViewerState

_REDRAW_SECONDS = 0.05
_MAX_LISTED = 12


class Viewer(App[None]):
    """The Textual app: a list of cells, beside the selected cell's source and output."""

    ENABLE_COMMAND_PALETTE = False
    CSS = """
    #bar { background: $panel; padding: 0 1; }
    #cells { width: 34%; max-width: 48; height: 1fr; max-height: 100%; border: none;
             text-wrap: nowrap; text-overflow: ellipsis; }
    #detail { padding: 0 1; scrollbar-size-vertical: 1; }
    #status { margin-bottom: 1; }
    #notes { border-top: solid $panel; padding: 0 1; max-height: 8; }
    ModalScreen { align: center middle; }
    .dialog { width: 64; height: auto; border: round $primary; background: $surface; padding: 0 1; }
    """
    BINDINGS: ClassVar[list[BindingType]] = [
        Binding("enter", "on_cell('cell_execute')", "Run"),
        Binding("R", "on_cell('cell_execute_rerun')", "Rerun"),
        Binding("a", "run_all", "Run all"),
        Binding("s", "stop", "Stop"),
        Binding("x", "on_cell('cell_cancel')", "Unqueue", show=False),
        Binding("K", "on_cell('cell_keep')", "Keep", show=False),
        Binding("e", "edit", "Edit"),
        Binding("c", "go_to_cause", "Cause"),
        Binding("f", "follow", "Follow"),
        Binding("r", "reopen", "Reopen"),
        Binding("q", "quit", "Quit"),
        Binding("j,down", "step(1)", show=False),
        Binding("k,up", "step(-1)", show=False),
        Binding("pagedown,space", "page(1)", show=False),
        Binding("pageup,b", "page(-1)", show=False),
    ]

    def __init__(self, connection: SessionConnection) -> None:
        super().__init__()
        self.connection = connection
        self.state = ViewerState()
        self._selected: str | None = None
        self._follows = True  # Whether the selection goes to the cell that runs.
        self._draw_pending = False
        self._drawn: dict[str, object] = {}
        self._rows: dict[str, Text] = {}
        self._list = OptionList(id="cells")
        self._detail = VerticalScroll(id="detail", can_focus=False)
        names = ("bar", "status", "source", "output", "notes")
        self._parts = {name: Static(id=name) for name in names}
        self._list.can_focus = False  # Its key bindings would override the app's.

    @property
    def cell(self) -> ViewerCell | None:
        return self.state.cells.get(self._selected or "")

    def compose(self) -> ComposeResult:
        yield self._parts["bar"]
        with Horizontal():
            yield self._list
            with self._detail:
                yield from (self._parts[name] for name in ("status", "source", "output"))
        yield self._parts["notes"]
        yield Footer()

    def on_mount(self) -> None:
        self._draw()
        self.run_worker(self.connection.run(self._on_frame, self._on_phase))

    def on_option_list_option_selected(self, click: OptionList.OptionSelected) -> None:
        self._select(click.option_id)

    def check_action(self, action: str, parameters: tuple[object, ...]) -> bool:
        if action in ("on_cell", "run_all", "stop", "edit"):
            return self.connection.phase == "live"
        return action != "reopen" or self.connection.phase == "closed"

    def action_run_all(self) -> None:
        self._send("notebook_run_all", background=True)

    def action_stop(self) -> None:
        self._send("notebook_cancel" if self.state.is_stopping else "notebook_interrupt")

    def action_on_cell(self, kind: str) -> None:
        if self._selected:
            self._send(kind, cell_id=self._selected, background=True)

    def action_step(self, step: int) -> None:
        if self._selected in (ids := list(self.state.cells)):
            self._select(ids[max(0, min(ids.index(self._selected) + step, len(ids) - 1))])

    def action_go_to_cause(self) -> None:
        causality = self.cell.view.causality if self.cell else None
        if causality and (origin := causality.details[0].cell_id) in self.state.cells:
            self._select(origin)

    def action_page(self, pages: int) -> None:
        self._detail.scroll_relative(y=pages * (self._detail.size.height - 1), animate=False)

    def action_follow(self) -> None:
        self._follows = not self._follows
        self._draw()

    def action_reopen(self) -> None:
        self.connection.reopen()

    async def action_edit(self) -> None:
        """The editor runs in a thread: the server drops a client that stops reading frames."""
        if cell := self.cell:
            with self.batch_update(), self.suspend():
                problem = await in_daemon_thread(
                    _edit_in_editor, self.connection.session, cell.view
                )
            self.refresh(layout=True)
            if problem:
                self._warn(problem, seconds=60)

    def _select(self, cell_id: str | None) -> None:
        self._selected, self._follows = cell_id, False
        self._send("cell_focus", cell_id=cell_id, author=self.connection.session.author)
        self._draw()

    def _send(self, kind: str, **fields: Any) -> None:
        self.run_worker(self.connection.send(kind, **fields))

    def _warn(self, message: str, seconds: float = 8) -> None:
        self.notify(drawing.plain(message), severity="error", timeout=seconds, markup=False)

    def _on_frame(self, frame: WireModel) -> None:
        match frame:
            case frames.ErrorPayload():
                self._warn(frame.error)
            case frames.CascadePromptPayload():
                cells = filter(None, map(self.state.cells.get, frame.cells_to_run[:-1]))
                titles = [drawing.title(cell.view) for cell in cells]
                effects = [
                    f"{drawing.title(cell.view)}: {effect.reason}"
                    for effect in frame.side_effects or ()
                    if (cell := self.state.cells.get(effect.cell_id))
                ]
                dialog = CascadeDialog(titles, effects)
                self.push_screen(dialog, partial(self._answer_cascade, frame))
            case frames.InputRequestPayload():
                self._close_input()
                self.push_screen(InputDialog(frame), partial(self._answer_input, frame.cell_id))
            case frames.CellStatusPayload(status="running") if self._follows:
                self._selected = frame.cell_id
            case (
                frames.CellOutputPayload() | frames.CellErrorPayload() | frames.RunFinishedPayload()
            ):
                self._close_input()  # Another client answered it, or the run was stopped.
        self.state.apply(frame)
        self._draw_soon()

    def _draw_soon(self) -> None:
        if not self._draw_pending:
            self._draw_pending = True
            self.set_timer(_REDRAW_SECONDS, self._draw)

    def _on_phase(self) -> None:
        self._draw_soon()
        self.refresh_bindings()
        self.clear_notifications()
        if self.connection.phase == "closed":
            reason = self.connection.close_reason.rstrip(".")
            self._warn(f"{reason}. Press r to reopen.", seconds=3600)
        elif self.connection.phase == "live" and self.connection.session.author:
            self._send("cell_focus", author=self.connection.session.author)

    def _answer_cascade(self, plan: frames.CascadePromptPayload, agreed: bool | None) -> None:
        if agreed:
            self._send(
                "cell_execute_cascade", cell_id=plan.cell_id, plan_id=plan.plan_id, background=True
            )

    def _answer_input(self, cell_id: str, value: str | None) -> None:
        if value is not None:
            self._send("input_reply", cell_id=cell_id, value=value)

    def _close_input(self) -> None:
        if isinstance(self.screen, InputDialog):
            self.screen.dismiss(None)

    def _draw(self) -> None:
        self._draw_pending = False
        state = self.state
        if self._selected not in state.cells:
            self._selected = next(iter(state.cells), None)
        self._draw_list()
        self._parts["bar"].update(self._bar())
        notes = [f"{note.source}: {note.text}" for note in reversed(state.notes)]
        self._parts["notes"].update(Text(drawing.plain("\n".join(notes))))
        self._parts["notes"].display = bool(notes)
        self._draw_detail(self.cell)

    def _bar(self) -> Text:
        state = self.state
        facts = [
            self.connection.phase,
            "stopping; s again kills the kernel" if state.is_stopping else "",
            "running" if state.is_running and not state.is_stopping else "",
            f"{len(state.queued)} queued" if state.queued else "",
            state.job and f"environment: {state.job}",
            "following" if self._follows else "",
            ", ".join(each.principal for each in state.collaborators),
        ]
        return Text.assemble(
            (drawing.plain(state.name), "bold"),
            drawing.plain("".join(f"  ·  {fact}" for fact in facts if fact)),
            (drawing.plain("".join(f"\n{fault}" for fault in state.file_errors[:3])), "red"),
        )

    def _draw_list(self) -> None:
        rows = {}
        for key, cell in self.state.cells.items():
            here = [p.principal for p in self.state.collaborators if p.focused_cell_id == key]
            rows[key] = drawing.row(cell.view, here, key in self.state.queued)
        if list(rows) != list(self._rows):
            self._list.set_options([Option(row, key) for key, row in rows.items()])
        else:
            for key in (key for key, row in rows.items() if row != self._rows[key]):
                self._list.replace_option_prompt(key, rows[key])
        self._rows = rows
        if self._selected:
            self._list.highlighted = self._list.get_option_index(self._selected)

    def _draw_detail(self, cell: ViewerCell | None) -> None:
        parts, detail = self._parts, self._detail
        was_at_end = detail.scroll_y >= detail.max_scroll_y
        parts["status"].update(drawing.status(cell) if cell else "There are no cells yet.")
        if self._changed("source", cell and (cell.view.source, cell.view.language)):
            parts["source"].update(drawing.source(cell.view) if cell else "")
        if self._changed("output", cell and (list(cell.output), cell.view.error)):
            parts["output"].update(drawing.output(cell) if cell else "")
        selection_moved = self._changed("cell", self._selected)
        if cell and cell.view.status == "running" and (was_at_end or selection_moved):
            detail.scroll_end(animate=False)
        elif selection_moved:
            detail.scroll_home(animate=False)

    def _changed(self, part: str, content: object) -> bool:
        """Whether `part` needs redrawing. Layout is slow, and most frames concern other cells."""
        before, self._drawn[part] = self._drawn.get(part), content
        return before != content


class CascadeDialog(ModalScreen[bool]):
    """A dialog that asks whether to run a cell's stale upstream cells first."""

    BINDINGS: ClassVar[list[BindingType]] = [
        Binding("y", "dismiss(True)"),
        Binding("enter", "accept_if_harmless"),
        Binding("n,escape", "dismiss(False)"),
    ]

    def __init__(self, titles: Sequence[str], side_effects: Sequence[str]) -> None:
        super().__init__()
        self._titles, self._side_effects = titles, side_effects

    def action_accept_if_harmless(self) -> None:
        if not self._side_effects:
            self.dismiss(True)

    def compose(self) -> ComposeResult:
        listed = [f"  {title}" for title in self._titles[:_MAX_LISTED]]
        if more := len(self._titles) - len(listed):
            listed.append(f"  and {more} more")
        if self._side_effects:
            listed += ["", "This repeats side effects:", *(f"  {e}" for e in self._side_effects)]
        lines = ["These cells must run first:", *listed, "", "Run them? y / n"]
        yield Static(Text("\n".join(lines)), classes="dialog")


class InputDialog(ModalScreen[str | None]):
    """A dialog that answers a cell's call of `input()`."""

    BINDINGS: ClassVar[list[BindingType]] = [Binding("escape", "dismiss(None)")]

    def __init__(self, request: frames.InputRequestPayload) -> None:
        super().__init__()
        self.request = request

    def compose(self) -> ComposeResult:
        with Vertical(classes="dialog"):
            yield Static(Text(drawing.plain(self.request.prompt) or "The cell waits for input."))
            yield Input(password=self.request.password)

    def on_input_submitted(self, event: Input.Submitted) -> None:
        self.dismiss(event.value)


def _edit_in_editor(session: RemoteSession, cell: CellView) -> str | None:
    """Edit a copy, and save it through the server. Returns a message if that failed."""
    descriptor, name = tempfile.mkstemp(EXTENSIONS.get(cell.language, ".txt"), "strata-cell-")
    os.close(descriptor)
    copy, text = Path(name), None
    copy.write_text(cell.source, encoding="utf-8")
    editor = os.environ.get("VISUAL") or os.environ.get("EDITOR") or "vi"
    problem = None
    try:
        # The variable is a command line, as it is for git.
        status = subprocess.call(f"{editor} {shlex.quote(name)}", shell=True)
        text = decoding.decode(copy.read_bytes(), copy)
        if status:
            problem = f"{editor} ended with status {status}"
        elif text != cell.source:
            session.edit_cell(cell.id, text, base_hash=cell.source_hash)
    except (ServerError, NotebookError, OSError) as error:
        problem = str(error)
    if problem and text != cell.source:
        return f"Not saved: {problem}. Your text is in {copy}"
    copy.unlink(missing_ok=True)
    return problem
