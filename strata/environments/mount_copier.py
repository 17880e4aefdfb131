"""The server's end of the process that fills and uploads mirrors."""

from __future__ import annotations

import asyncio
import json
import subprocess
import sys
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from strata import system
from strata.environments.sandbox import Command, Sandbox

_ARGUMENTS = (sys.executable, "-I", "-m", "strata_kernel.mounts.sync")
_ENDED = {"error": "the process that copies its files ended unexpectedly."}


class MountCopier:
    """Does one job at a time. Cancelling a job kills the process, and the next starts another."""

    def __init__(self, folder: Path, sandbox: Sandbox | None) -> None:
        self._folder, self._sandbox = folder, sandbox
        self._process: asyncio.subprocess.Process | None = None
        self._variables: Mapping[str, str] = {}
        self._turn = asyncio.Lock()

    async def send(
        self,
        job: Mapping[str, Any],
        variables: Mapping[str, str],
        on_progress: Callable[[Sequence[int]], None],
    ) -> Mapping[str, Any]:
        async with self._turn:
            try:
                process = await self._started(variables)
                assert process.stdin and process.stdout
                process.stdin.write(json.dumps(job).encode() + b"\n")
                while "progress" in (answer := json.loads(await process.stdout.readline())):
                    on_progress(answer["progress"])
                return answer
            except (OSError, ValueError):
                await self.close()
                return _ENDED
            except asyncio.CancelledError:
                await self.close()
                raise

    def post(self, job: Mapping[str, Any]) -> None:
        """Send a job that has no answer, and that a process which has ended need not hear."""
        if self._process and self._process.stdin:
            self._process.stdin.write(json.dumps(job).encode() + b"\n")

    async def close(self) -> None:
        process, self._process = self._process, None
        if process and process.returncode is None:
            system.kill_process_group(process.pid)
            await process.communicate()

    async def _started(self, variables: Mapping[str, str]) -> asyncio.subprocess.Process:
        if self._process and self._process.returncode is None and variables == self._variables:
            return self._process
        await self.close()
        self._variables = variables
        basics = self._sandbox.variables if self._sandbox else {}
        command = Command(_ARGUMENTS, self._folder, {**basics, **variables})
        with command.options(self._sandbox) as options:
            self._process = await asyncio.create_subprocess_exec(
                *options.pop("args"),
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=subprocess.DEVNULL,
                **options,
            )
        return self._process
