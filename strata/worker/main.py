"""The `strata-worker` command."""

from __future__ import annotations

import argparse
import asyncio
import os
import sys
from collections.abc import Sequence
from pathlib import Path

from tornado.httpserver import HTTPServer
from tornado.netutil import bind_sockets

from strata import system
from strata.worker.app import WorkerApp, WorkerKernels
from strata_kernel.remote.blob_cache import DEFAULT_CAP_BYTES
from strata_kernel.remote.bootstrap import default_home
from strata_kernel.remote.relay import RelayConfig

TOKEN = "STRATA_WORKER_TOKEN"


def main(argv: Sequence[str] | None = None) -> int:
    parser = _parser()
    options = parser.parse_args(argv)
    token = os.environ.pop(TOKEN, "").strip() or None  # Cells do not inherit it.
    if token is None and not system.is_loopback(options.host):
        parser.error(f"a worker runs any code that it is sent, so {options.host!r} needs {TOKEN}")
    try:
        asyncio.run(_serve(options, token))
    except (OSError, OverflowError) as error:
        print(f"error: {error}", file=sys.stderr)
        return 2
    return 0


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="strata-worker",
        description=f"Run notebook cells in this Python for Strata servers that know {TOKEN}.",
        formatter_class=argparse.ArgumentDefaultsHelpFormatter,
    )
    add = parser.add_argument
    add("--host", default="127.0.0.1", help="the address to listen on")
    add("--port", type=_count, default=9000, help="0 takes any free port")
    add("--dir", type=Path, default=default_home(), help="for values and working folders")
    add("--runtime-id", help="change it to make this worker's stored results stale")
    add("--max-kernels", type=_count, default=32, help="the most kernels at once")
    add("--pool-size", type=_count, default=1, help="spare kernels for each notebook")
    add("--cache-mb", type=_count, default=DEFAULT_CAP_BYTES >> 20, help="the cap on kept values")
    return parser


def _count(text: str) -> int:
    if not text.isdecimal():
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number")
    return int(text)


async def _serve(options: argparse.Namespace, token: str | None) -> None:
    home, inherited = options.dir.expanduser().resolve(), dict(os.environ)
    home.mkdir(mode=0o700, parents=True, exist_ok=True)
    kernels = WorkerKernels(inherited, options.pool_size, options.max_kernels)
    config = RelayConfig(
        home, inherited, kernels.launch, options.cache_mb << 20, options.runtime_id
    )
    worker = WorkerApp(config, kernels, token)
    server, sockets = HTTPServer(worker, max_body_size=1), bind_sockets(options.port, options.host)
    server.add_sockets(sockets)
    stopping = asyncio.Event()
    system.on_interrupt(stopping.set, or_terminate=True)
    print(f"Listening on http://{options.host}:{sockets[0].getsockname()[1]}", flush=True)
    await stopping.wait()
    server.stop()
    await worker.close()


if __name__ == "__main__":
    sys.exit(main())
