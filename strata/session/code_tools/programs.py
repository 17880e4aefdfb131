"""Starting ty and ruff where a notebook's cells run: in its tenant's sandbox, if it has one."""

from __future__ import annotations

import asyncio
from asyncio.subprocess import DEVNULL, PIPE, Process
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from msgspec import Struct

from strata import system
from strata.environments.sandbox import Command, Sandbox
from strata.session.errors import SessionError

SECONDS = 30.0


class ToolFailed(SessionError):
    """A failure of ty or ruff."""


class Programs(Struct, frozen=True):
    """A starter of programs in one folder, with no more access than the notebook's cells have."""

    folder: Path
    inherited: Mapping[str, str]
    sandbox: Sandbox | None

    async def start(
        self, arguments: Sequence[str], reads: Sequence[Path] = (), stderr: Any = DEVNULL
    ) -> Process:
        # Variables such as RUFF_OUTPUT_FILE would take the answer elsewhere.
        variables = {k: v for k, v in self.inherited.items() if not k.startswith("RUFF_")}
        variables = (self.sandbox.variables if self.sandbox else {}) | variables | {"NO_COLOR": "1"}
        program = [path] if (path := Path(arguments[0])).is_absolute() else []
        command = Command(arguments, self.folder, variables, reads=[*program, *reads])
        try:
            return await command.start(self.sandbox, stdin=PIPE, stdout=PIPE, stderr=stderr)
        except OSError as error:
            raise ToolFailed(f"{path.name} did not start: {error.strerror}") from None

    async def run(
        self, arguments: Sequence[str], text: str = "", reads: Sequence[Path] = ()
    ) -> str:
        """What a program prints when it is given `text`."""
        name, process = Path(arguments[0]).name, await self.start(arguments, reads, stderr=PIPE)
        try:
            async with asyncio.timeout(SECONDS):
                output, errors = await process.communicate(text.encode(errors="replace"))
        except TimeoutError:
            raise ToolFailed(f"{name} did not answer within {SECONDS:g} s") from None
        finally:
            await end(process)
        if process.returncode:
            raise ToolFailed(errors.decode(errors="replace").strip()[:2000] or f"{name} failed")
        return output.decode(errors="replace")


async def end(process: Process) -> None:
    if process.returncode is None:
        system.kill_process_group(process.pid)
        await process.wait()
