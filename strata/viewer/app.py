"""The viewer's screen and keys."""

from __future__ import annotations

from functools import partial
from typing import Any, ClassVar

from rich.text import Text
from textual.app import App, ComposeResult
from textual.binding import Binding, BindingType
from textual.containers import Horizontal, VerticalScroll
from textual.widgets import Footer, OptionList, Static
from textual.widgets.option_list import Option

from strata.notebook import ws_payloads as frames
from strata.notebook.protocol.base import WireModel
from strata.viewer import drawing, editing
from strata.viewer.dialogs import Cascade, Question
from strata.viewer.link import Link, in_background
from strata.viewer.mirror import Cell, Mirror

_REDRAW_SECONDS = 0.05


class Viewer(App[None]):
    ENABLE_COMMAND_PALETTE = False
    CSS = """
    #bar { background: $panel; padding: 0 1; }
    #cells { width: 34%; max-width: 48; height: 1fr; max-height: 100%; border: none;
             text-wrap: nowrap; text-overflow: ellipsis; }
    #detail { padding: 0 1; scrollbar-size-vertical: 1; }
    #standing { margin-bottom: 1; }
    #notes { border-top: solid $panel; padding: 0 1; max-height: 8; }
    ModalScreen { align: center middle; }
    .dialog { width: 64; height: auto; border: round $primary; background: $surface; padding: 0 1; }
    """
    BINDINGS: ClassVar[list[BindingType]] = [
        Binding("enter", "on_cell('cell_execute')", "Run"),
        Binding("R", "on_cell('cell_execute_rerun')", "Rerun"),
        Binding("a", "send('notebook_run_all')", "Run all"),
        Binding("s", "send('notebook_cancel')", "Stop"),
        Binding("e", "edit", "Edit"),
        Binding("f", "follow", "Follow"),
        Binding("r", "reopen", "Reopen"),
        Binding("q", "quit", "Quit"),
        Binding("j,down", "step(1)", show=False),
        Binding("k,up", "step(-1)", show=False),
        Binding("pagedown,space", "page(1)", show=False),
        Binding("pageup,b", "page(-1)", show=False),
    ]

    def __init__(self, link: Link) -> None:
        super().__init__()
        self.link = link
        self.mirror = Mirror()
        self._selected: str | None = None
        self._follows = True  # Whether the selection goes to the cell that runs.
        self._is_due = False
        self._drawn: dict[str, object] = {}
        self._rows: dict[str, Text] = {}
        self._list = OptionList(id="cells")
        self._detail = VerticalScroll(id="detail", can_focus=False)
        names = ("bar", "standing", "source", "output", "notes")
        self._parts = {name: Static(id=name) for name in names}
        self._list.can_focus = False  # Its own keys would hide ours.

    @property
    def cell(self) -> Cell | None:
        return self.mirror.cells.get(self._selected or "")

    def compose(self) -> ComposeResult:
        yield self._parts["bar"]
        with Horizontal():
            yield self._list
            with self._detail:
                yield from (self._parts[name] for name in ("standing", "source", "output"))
        yield self._parts["notes"]
        yield Footer()

    def on_mount(self) -> None:
        self._draw()
        self.run_worker(self.link.follow(self._hear))

    def on_option_list_option_selected(self, click: OptionList.OptionSelected) -> None:
        self._choose(click.option_id)

    def check_action(self, action: str, parameters: tuple[object, ...]) -> bool:
        if action in ("on_cell", "send", "edit"):
            return self.link.phase == "live"
        return action != "reopen" or self.link.phase == "closed"

    def action_send(self, kind: str) -> None:
        self._send(kind)

    def action_on_cell(self, kind: str) -> None:
        if self._selected:
            self._send(kind, cell_id=self._selected)

    def action_step(self, step: int) -> None:
        if self._selected in (ids := list(self.mirror.cells)):
            self._choose(ids[max(0, min(ids.index(self._selected) + step, len(ids) - 1))])

    def action_page(self, pages: int) -> None:
        self._detail.scroll_relative(y=pages * (self._detail.size.height - 1), animate=False)

    def action_follow(self) -> None:
        self._follows = not self._follows
        self._draw()

    def action_reopen(self) -> None:
        self.link.reopen()

    async def action_edit(self) -> None:
        """Frames are still read meanwhile, or the server would drop us. Nothing is drawn."""
        if cell := self.cell:
            with self.batch_update(), self.suspend():
                problem = await in_background(editing.edit, self.link.session, cell.view)
            self.refresh(layout=True)
            if problem:
                self._warn(problem, seconds=60)

    def _choose(self, cell_id: str | None) -> None:
        self._selected, self._follows = cell_id, False
        self._announce()
        self._draw()

    def _announce(self) -> None:
        self._send("cell_focus", cell_id=self._selected, author=self.link.session.author)

    def _send(self, kind: str, **fields: Any) -> None:
        self.run_worker(self.link.send(kind, **fields))

    def _warn(self, message: str, seconds: float = 8) -> None:
        self.notify(drawing.plain(message), severity="error", timeout=seconds, markup=False)

    def _hear(self, frame: WireModel | None) -> None:
        match frame:
            case None:
                self._change_phase()
            case frames.ErrorPayload():
                self._warn(frame.error)
            case frames.CascadePromptPayload():
                cells = filter(None, map(self.mirror.cells.get, frame.cells_to_run[:-1]))
                titles = [drawing.title(cell.view) for cell in cells]
                self.push_screen(Cascade(titles), partial(self._cascade, frame))
            case frames.InputRequestPayload():
                self._drop_question()
                self.push_screen(Question(frame), partial(self._reply, frame.cell_id))
            case frames.CellStatusPayload(status="running") if self._follows:
                self._selected = frame.cell_id
            case frames.CellOutputPayload() | frames.CellErrorPayload():
                self._drop_question()  # Another client has answered it.
            case frames.RunFinishedPayload():
                self._drop_question()
        if frame:
            self.mirror.hear(frame)
        if not self._is_due:
            self._is_due = True
            self.set_timer(_REDRAW_SECONDS, self._draw)

    def _change_phase(self) -> None:
        self.refresh_bindings()
        self.clear_notifications()
        if self.link.phase == "closed":
            self._warn(f"{self.link.why.rstrip('.')}. Press r to reopen.", seconds=3600)
        elif self.link.phase == "live" and self.link.session.author:
            self._send("cell_focus", author=self.link.session.author)

    def _cascade(self, plan: frames.CascadePromptPayload, agreed: bool | None) -> None:
        if agreed:
            self._send("cell_execute_cascade", cell_id=plan.cell_id, plan_id=plan.plan_id)

    def _reply(self, cell_id: str, value: str | None) -> None:
        if value is not None:
            self._send("input_reply", cell_id=cell_id, value=value)

    def _drop_question(self) -> None:
        if isinstance(self.screen, Question):
            self.screen.dismiss(None)

    def _draw(self) -> None:
        self._is_due = False
        mirror = self.mirror
        if self._selected not in mirror.cells:
            self._selected = next(iter(mirror.cells), None)
        self._draw_list()
        self._parts["bar"].update(self._bar())
        notes = [f"{note.source}: {note.text}" for note in reversed(mirror.notes)]
        self._parts["notes"].update(Text(drawing.plain("\n".join(notes))))
        self._parts["notes"].display = bool(notes)
        self._draw_detail(self.cell)

    def _bar(self) -> Text:
        mirror = self.mirror
        facts = [
            self.link.phase,
            "running" * mirror.is_running,
            mirror.job and f"environment: {mirror.job}",
            "following" * self._follows,
            ", ".join(each.principal for each in mirror.others),
        ]
        return Text.assemble(
            (drawing.plain(mirror.name), "bold"),
            drawing.plain("".join(f"  ·  {fact}" for fact in facts if fact)),
            (drawing.plain("".join(f"\n{fault}" for fault in mirror.faults[:3])), "red"),
        )

    def _draw_list(self) -> None:
        others = self.mirror.others
        rows = {
            key: drawing.row(cell.view, [o.principal for o in others if o.focused_cell_id == key])
            for key, cell in self.mirror.cells.items()
        }
        if list(rows) != list(self._rows):
            self._list.set_options([Option(row, key) for key, row in rows.items()])
        else:
            for key in (key for key, row in rows.items() if row != self._rows[key]):
                self._list.replace_option_prompt(key, rows[key])
        self._rows = rows
        if self._selected:
            self._list.highlighted = self._list.get_option_index(self._selected)

    def _draw_detail(self, cell: Cell | None) -> None:
        parts, detail = self._parts, self._detail
        was_at_end = detail.scroll_y >= detail.max_scroll_y
        parts["standing"].update(drawing.standing(cell) if cell else "There are no cells yet.")
        if self._changed("source", cell and (cell.view.source, cell.view.language)):
            parts["source"].update(drawing.source(cell.view) if cell else "")
        if self._changed("output", cell and (list(cell.output), cell.view.error)):
            parts["output"].update(drawing.output(cell) if cell else "")
        is_another = self._changed("cell", self._selected)
        if cell and cell.view.status == "running" and (was_at_end or is_another):
            detail.scroll_end(animate=False)
        elif is_another:
            detail.scroll_home(animate=False)

    def _changed(self, part: str, basis: object) -> bool:
        """Highlighting and laying out a long text is slow, and most frames are of other cells."""
        before, self._drawn[part] = self._drawn.get(part), basis
        return before != basis
