"""The worker's kernels: a pool for each notebook that has used it lately."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path

from strata.environments.environment import own_environment
from strata.kernels.pool import KernelDied, KernelPool, LaunchSpec
from strata.tasks import BackgroundTasks
from strata_kernel.process import KernelProcess

_MOST_POOLS = 4


class Kernels:
    def __init__(self, inherited: Mapping[str, str], pool_size: int, most: int) -> None:
        self.most, self.running = most, 0
        self._inherited, self._pool_size = inherited, pool_size
        self._pools: dict[Path, KernelPool] = {}  # The least recently used first.
        self._tasks = BackgroundTasks()

    async def launch(
        self, folder: Path, variables: Mapping[str, str], modules: list[str]
    ) -> KernelProcess:
        if self.running >= self.most:
            raise KernelDied(f"all {self.most} of its kernels are in use (see --max-kernels).")
        pool = self._pool_for(folder, variables)
        self.running += 1
        try:
            process = await pool.acquire_process()
        except BaseException:
            self._count_down()
            raise
        process.on_death(self._count_down)
        pool.warm(modules)
        return process

    async def close(self) -> None:
        for pool in self._pools.values():
            self._tasks.start(pool.close())
        await self._tasks.wait()

    def _count_down(self) -> None:
        self.running -= 1

    def _pool_for(self, folder: Path, variables: Mapping[str, str]) -> KernelPool:
        variables = {**self._inherited, **variables}
        spec = LaunchSpec(own_environment(), folder, variables, None, folder.stat().st_ino)
        pool = self._pools.pop(folder, None)
        if pool and pool.spec != spec:
            self._tasks.start(pool.close())
            pool = None
        self._pools[folder] = pool = pool or KernelPool(spec, self._pool_size)
        if len(self._pools) > _MOST_POOLS:
            self._tasks.start(self._pools.pop(next(iter(self._pools))).close())
        return pool
