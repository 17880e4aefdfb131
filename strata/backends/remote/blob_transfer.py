"""Moves blobs between the notebook's store and a worker, when the other side lacks them."""

from __future__ import annotations

import asyncio
import hashlib
from collections.abc import Awaitable, Callable, Iterable
from contextlib import suppress

from strata.backends.remote.connection import WorkerConnection
from strata.cache.bucket import Bucket, BucketError
from strata_kernel.common import transfer
from strata_kernel.common.blobs import Blobs
from strata_kernel.common.transfer import PIECE_BYTES, IncomingBlob

_AT_ONCE = 4
_LARGEST_SIGNED_UPLOAD = 5 * 10**9  # S3's limit for one request.


class BlobTransfer:
    """A copier of blobs over one connection, a few pieces at a time. Raises `WorkerError`."""

    def __init__(self, connection: WorkerConnection, blobs: Blobs, tenant: str) -> None:
        self._connection, self._blobs = connection, blobs
        store = connection.address.signed_store
        # An upload is not verified until we read it, so each worker has a folder of its own.
        route = hashlib.sha256(connection.address.url.encode()).hexdigest()[:32]
        self._bucket = Bucket(store, tenant, f"transit/{route}") if store else None

    async def send(self, names: Iterable[str]) -> None:
        """Skips a blob that our store lacks too. The kernel then asks for a replay."""
        if names := sorted(set(names)):
            await self._move(self._send_one, await self._connection.call("lacking", names))

    async def fetch(self, names: Iterable[str]) -> None:
        await self._move(self._fetch_one, transfer.missing_blobs(self._blobs, sorted(set(names))))

    async def _move(self, move_one: Callable[[str], Awaitable[None]], names: list[str]) -> None:
        pending = iter(names)

        async def work() -> None:
            for name in pending:
                await move_one(name)

        tasks = [asyncio.create_task(work()) for _ in names[:_AT_ONCE]]
        try:
            await asyncio.gather(*tasks)
        except (OSError, BucketError) as error:
            problem = f"could not exchange a value: {error}"
            raise self._connection.address.error(problem, "failed") from None
        finally:
            for task in tasks:
                task.cancel()

    async def _send_one(self, name: str) -> None:
        with suppress(FileNotFoundError):
            if self._bucket:
                url = await asyncio.to_thread(self._download_url, self._bucket, name)
                await self._connection.call("download", name, url)
                return
            offset, has_more = 0, True
            while has_more:
                piece = await asyncio.to_thread(transfer.read_piece, self._blobs, name, offset)
                await self._connection.call("write", name, offset, piece=piece)
                offset, has_more = offset + len(piece), len(piece) == PIECE_BYTES

    def _download_url(self, bucket: Bucket, name: str) -> str:
        if not bucket.has(name):
            with transfer.open_blob(self._blobs, name) as file:
                bucket.upload(name, file)
        return bucket.sign(name, "get_object")

    async def _fetch_one(self, name: str) -> None:
        connection, bucket = self._connection, self._bucket
        if bucket and await connection.call("size", name) <= _LARGEST_SIGNED_UPLOAD:
            if not await asyncio.to_thread(bucket.has, name):
                url = await asyncio.to_thread(bucket.sign, name, "put_object")
                await connection.call("upload", name, url)
            await asyncio.to_thread(self._download, bucket, name)
            return
        with IncomingBlob(self._blobs, name) as arrival:
            offset, has_more = 0, True
            while has_more:
                piece = await connection.call("read", name, offset)
                await asyncio.to_thread(arrival.write, piece)
                offset, has_more = offset + len(piece), len(piece) == PIECE_BYTES
            arrival.finish()

    def _download(self, bucket: Bucket, name: str) -> None:
        with IncomingBlob(self._blobs, name) as arrival:
            for piece in bucket.pieces(name):
                arrival.write(piece)
            arrival.finish()
