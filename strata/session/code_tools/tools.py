"""A session's code tools. They work on the session's own text, and read no cell from the disk."""

from __future__ import annotations

import asyncio
from collections.abc import AsyncIterator, Collection, Sequence
from contextlib import asynccontextmanager, suppress
from pathlib import Path

from strata.analysis.plain_python import from_ipython
from strata.notebook import ws_payloads as payloads
from strata.notebook.document import Cell
from strata.notebook.errors import InvalidEdit
from strata.notebook.protocol.changes import CellTexts
from strata.notebook.structure import Change
from strata.session.code_tools import ruff
from strata.session.code_tools.diagnostics import DiagnosticFilter
from strata.session.code_tools.language_server import Finding, LanguageServer, Location
from strata.session.code_tools.module import CellCode, NotebookModule
from strata.session.code_tools.programs import SECONDS, Programs, ToolFailed
from strata.session.code_tools.rename import Renaming, plan_rename, renamed_in_tests
from strata.session.errors import SessionError
from strata.session.events import Abandoned
from strata.session.session import Session

_IDLE_SECONDS = 600.0
_MAX_HOVER_CHARACTERS = 20_000
_MAX_FILE_BYTES = 4 * 2**20
_LINES_ABOVE, _LINES_BELOW = 20, 400


class CodeTools:
    """The owner of a session's language server, which starts when first asked and ends when idle.

    `lint`, `hover` and `definition` give an empty answer when the tools cannot be used.
    """

    def __init__(self, session: Session) -> None:
        self._session = session
        self._server: LanguageServer | None = None
        self._started_for: object = None
        self._lock = asyncio.Lock()
        self._linting = asyncio.Lock()  # However many clients ask, one ruff runs at a time.
        self._idle: asyncio.TimerHandle | None = None
        session.events.subscribe(lambda _: self._stop_soon(), Abandoned)

    async def lint(self, request_id: str | int) -> payloads.LintReplyPayload:
        async with self._linting:
            return await self._lint(request_id)

    async def _lint(self, request_id: str | int) -> payloads.LintReplyPayload:
        session = self._session
        notebook, cells = session.notebook, self._cells()
        reply = payloads.LintReplyPayload(request_id=request_id)
        module = await asyncio.to_thread(NotebookModule, cells)
        from_ruff: list[Finding] = []
        from_ty: list[Finding] = []
        try:
            session.runs.check_allowed()
            from_ruff = await ruff.check(self._programs(), module) if cells else []
        except SessionError as error:
            reply.problem = str(error) if isinstance(error, ToolFailed) else None
        with suppress(SessionError):
            async with self._asking() as server:
                await server.show(module)
                from_ty = await server.diagnostics() if cells else []
        if not (environment := session.environment.current):
            return reply

        def judge() -> dict[str, list[payloads.CodeDiagnostic]]:
            code = [c for c in notebook.cells if c.language != "markdown"]
            texts = [text for cell in code for text in (cell.source, cell.test_source)]
            mounts = {mount.name for cell in code for mount in notebook.settings(cell).mounts}
            mounts.update(n for c in code for t in c.annotations.tables for n in t.variables)
            folders = [notebook.working_dir, *kernel_packages]
            found = DiagnosticFilter(module, texts, mounts, environment, folders)
            return found.by_cell(from_ruff, from_ty)

        kernel_packages = self._server.reads if self._server else ()
        reply.cells = [
            payloads.CellLint(
                cell_id=c, source_hash=notebook.cell(c).source_hash, diagnostics=found
            )
            for c, found in (await asyncio.to_thread(judge)).items()
        ]
        return reply

    async def hover(self, query: payloads.CodeQueryPayload) -> payloads.HoverReplyPayload:
        reply = payloads.HoverReplyPayload(request_id=query.request_id)
        module = await self._module_for(query)
        if position := module.position(query.cell_id, query.cursor_pos):
            with suppress(SessionError):
                async with self._asking() as server:
                    await server.show(module)
                    found = await server.hover(position)
                if found and found[0] != "Unknown" and (span := module.span(*found[1:])):
                    reply.text = found[0][:_MAX_HOVER_CHARACTERS]
                    reply.start, reply.end = span.start, span.end
        return reply

    async def definition(self, query: payloads.CodeQueryPayload) -> payloads.DefinitionReplyPayload:
        reply = payloads.DefinitionReplyPayload(request_id=query.request_id)
        module = await self._module_for(query)
        if position := module.position(query.cell_id, query.cursor_pos):
            with suppress(SessionError):
                async with self._asking() as server:
                    await server.show(module)
                    found = await server.definitions(position)
                if here := sorted(each for each in found if each.path is None):
                    # ty lists every binding. The one in force is the last on a line above.
                    above = [each for each in here if each.start.line < position.line]
                    _, start, end = above[-1] if above else here[0]
                    reply.cell_id = module.section_at(start).cell.id
                    if span := module.span(start, end):
                        reply.start, reply.end = span.start, span.end
                elif found:
                    reply.file = await self._excerpt(found[0], server.reads)
        return reply

    async def rename(
        self, cell_id: str, offset: int, new_name: str, base_hash: str | None = None
    ) -> tuple[Change, Renaming]:
        """Rename what is at `offset` in every cell and variant, and in tests."""
        session = self._session
        session.document.reload()
        notebook = session.notebook
        notebook.cell(cell_id).check_unchanged(base_hash)
        cells = [self._code_of(c)._replace(is_swept=False) for c in self._in_running_order()]
        async with self._asking() as server:
            plan = await plan_rename(server, cells, cell_id, offset, new_name)
        edits = []
        for each in notebook.cells:
            source, tests = plan.sources.get(each.id, each.source), each.test_source
            if plan.is_global and each.language == "python":
                tests = renamed_in_tests(tests, plan.old_name, new_name)
            if (source, tests) != (each.source, each.test_source):
                edits.append(CellTexts(cell_id=each.id, source=source, tests=tests))
        return await session.structure.rewrite(edits, basis=notebook), plan

    async def format(self, cell_ids: Collection[str] | None) -> tuple[Change | None, list[str]]:
        """Format these Python cells, or all. Also returns those left for a syntax error."""
        session = self._session
        session.runs.check_allowed()
        session.document.reload()
        chosen = (
            session.notebook.cells if cell_ids is None else map(session.notebook.cell, cell_ids)
        )
        cells = {c.id: c for c in chosen if self._code_of(c).language == "python"}
        if cell_ids and not cells:
            raise InvalidEdit("only Python cells can be formatted")
        broken = await asyncio.to_thread(
            lambda: [c.id for c in cells.values() if not from_ipython(c.source).is_readable]
        )
        sound = [cell for cell in cells.values() if cell.id not in broken]
        sources = [cell.source for cell in sound]
        texts = await ruff.format_cells(self._programs(), sources) if sound else []
        edits = [
            CellTexts(cell_id=cell.id, source=text, base_hash=cell.source_hash)
            for cell, text in zip(sound, texts, strict=True)
            if text != cell.source
        ]
        return await session.structure.rewrite(edits) if edits else None, broken

    async def close(self) -> None:
        if self._idle:
            self._idle.cancel()
        server, self._server = self._server, None
        if server:
            await server.close()

    def _stop_soon(self) -> None:
        if not self._lock.locked():
            self._session.tasks.start(self.close())

    @asynccontextmanager
    async def _asking(self) -> AsyncIterator[LanguageServer]:
        async with self._lock:
            try:
                async with asyncio.timeout(SECONDS):
                    yield await self._current_server()
            except TimeoutError:
                await self.close()
                raise ToolFailed(f"the language server took over {SECONDS:g} s") from None
            finally:
                if self._idle:
                    self._idle.cancel()
                if self._session.document.closed:
                    await self.close()
                else:
                    loop = asyncio.get_running_loop()
                    self._idle = loop.call_later(_IDLE_SECONDS, self._stop_soon)

    async def _current_server(self) -> LanguageServer:
        """A new one once the packages or the working folder have changed."""
        session = self._session
        session.runs.check_allowed()
        environment, folder = session.environment.current, session.notebook.working_dir
        if environment is None:
            raise ToolFailed("the notebook's environment is not ready")
        if not (
            self._server and self._server.is_alive and self._started_for == (environment, folder)
        ):
            await self.close()
            self._server = await LanguageServer.start(self._programs(folder), environment)
            self._started_for = environment, folder
        return self._server

    def _programs(self, folder: Path | None = None) -> Programs:
        options = self._session.options
        return Programs(folder or self._session.notebook.folder, options.inherited, options.sandbox)

    async def _module_for(self, query: payloads.CodeQueryPayload) -> NotebookModule:
        """With the text that is being typed, which may not be saved yet."""
        asked = self._session.document.find_cell(query.cell_id)
        typed = query.code.replace("\r", " ")
        cells = [c._replace(source=typed) if c.id == asked.id else c for c in self._cells(asked)]
        return await asyncio.to_thread(NotebookModule, cells)

    def _cells(self, asked: Cell | None = None) -> list[CellCode]:
        """The cells that run, with `asked` in the place of its group's active variant."""
        variant = asked.annotations.variant if asked and not asked.active else None
        replaced = self._session.notebook.variants[variant[0]].active_cell_id if variant else None
        cells = self._in_running_order()
        return [self._code_of(c) for c in cells if (c.active or c is asked) and c.id != replaced]

    def _in_running_order(self) -> list[Cell]:
        cells = [cell for cell in self._session.notebook.cells if cell.language != "markdown"]
        if any(cell.annotations.after for cell in cells):
            order = {c: i for i, c in enumerate(self._session.runner.dag().topological_order)}
            running = iter(sorted((c for c in cells if c.id in order), key=lambda c: order[c.id]))
            cells = [next(running) if cell.id in order else cell for cell in cells]
        return cells

    def _code_of(self, cell: Cell) -> CellCode:
        notebook, runner = self._session.notebook, self._session.runner
        variant = cell.annotations.variant
        is_swept = bool(variant and notebook.variants[variant[0]].mode == "sweep")
        is_swept |= cell.annotations.per_variant
        is_foreign = cell.language == "python" and runner.kernels.other_kernel(cell.id)
        language = "other" if is_foreign else cell.language
        is_elsewhere = bool(runner.kernels.worker_of(cell.id) or notebook.settings(cell).kernel)
        if language == "python" and not is_swept:
            return CellCode(cell.id, language, cell.source, is_elsewhere=is_elsewhere)
        state = runner.state(cell.id)
        return CellCode(
            cell.id, language, cell.source, state.defines, state.references, is_swept, is_elsewhere
        )

    async def _excerpt(self, found: Location, reads: Sequence[Path]) -> payloads.FileExcerpt:
        """Read by a program in the sandbox, so that no link can lead the server out of it."""
        path, line = found.path or "", found.start.line
        text = await self._programs().run(["head", "-c", str(_MAX_FILE_BYTES), path], reads=reads)
        lines = text.removeprefix("\ufeff").replace("\r\n", "\n").split("\n")
        first = max(line - _LINES_ABOVE, 0)
        shown = "\n".join(lines[first : line + _LINES_BELOW])
        return payloads.FileExcerpt(path=path, line=line + 1, first_line=first + 1, text=shown)
