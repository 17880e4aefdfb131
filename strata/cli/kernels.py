"""`strata kernels` and `strata console`."""

from __future__ import annotations

import asyncio
import sys
from argparse import Namespace
from collections.abc import Sequence
from typing import TYPE_CHECKING

from strata import system
from strata.cli.outcome import FAILED, OK, CommandFailed, SetupError, columns, finish
from strata.cli.sessions import open_session, prepare_to_run
from strata.languages.kinds import PROSE
from strata.notebook.document import Notebook
from strata.notebook.protocol.replies import InstalledKernel
from strata.scheduler.scratch import ScratchFailed
from strata.session.listings import installed_kernels
from strata_kernel.process import KernelDied

if TYPE_CHECKING:
    from strata.kernels.client import KernelClient

_SUPPORT = {"python": "traced", "r": "in order, sharing data", "other": "in order"}
_CONSOLE = ("-P", "-m", "strata.cli.console_app", "--no-confirm-exit")


def list_kernels(args: Namespace) -> int:
    kernels = installed_kernels()
    return finish(args, {"kernels": [each.model_dump() for each in kernels]}, _table(kernels))


def _table(kernels: Sequence[InstalledKernel]) -> list[str]:
    rows = [("NAME", "LANGUAGE", "CELLS RUN", "TITLE")]
    for each in kernels:
        support = "never" if each.problem else _SUPPORT[each.support]
        rows.append((each.name, each.language, support, each.problem or each.display_name))
    return columns(rows)


def console(args: Namespace) -> int:
    return asyncio.run(_console(args))


async def _console(args: Namespace) -> int:
    async with open_session(args.directory) as session:
        cell = _console_cell(session.notebook, args.cell)
        await prepare_to_run(session, sync=not args.no_sync)
        try:
            async with session.runner.kernels.copy_of(cell, args.replay) as copy:
                heading = f"A copy of the state after cell {cell}. The notebook does not see it."
                print(heading, *copy.notes, sep="\n", file=sys.stderr)
                return await _attach_console(copy.kernel)
        except (ScratchFailed, KernelDied) as error:
            raise CommandFailed(str(error)) from None


def _console_cell(notebook: Notebook, cell_id: str | None) -> str:
    runnable = [cell.id for cell in notebook.cells if cell.active and cell.language != PROSE]
    if cell_id is not None and notebook.cell(cell_id).id not in runnable:
        raise SetupError(f"cell {cell_id} does not run, so it has no state")
    if not runnable:
        raise SetupError("this notebook has no code")
    return cell_id or runnable[-1]


async def _attach_console(kernel: KernelClient) -> int:
    system.on_interrupt(kernel.interrupt)
    process = await asyncio.create_subprocess_exec(
        sys.executable, *_CONSOLE, "--existing", str(kernel.connection_file)
    )
    return FAILED if await process.wait() else OK
