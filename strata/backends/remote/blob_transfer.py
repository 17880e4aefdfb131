"""Copying blobs between the local store and a worker, directly or through signed URLs."""

from __future__ import annotations

import asyncio
import errno
import hashlib
from collections.abc import Awaitable, Callable, Iterable
from contextlib import suppress

from strata.backends.remote.connection import WorkerConnection
from strata.cache.bucket import Bucket, BucketError
from strata.cache.trace import AliasGroup
from strata_kernel.common.blobs import PIECE_BYTES, Blobs, IncomingBlob

_TRANSFERS_AT_ONCE = 4
_LARGEST_SIGNED_UPLOAD = 5 * 10**9  # S3's limit for one request.


class BlobTransfer:
    """A copier of the blobs that a worker or the local store lacks. Raises `WorkerError`."""

    def __init__(self, connection: WorkerConnection, blobs: Blobs, tenant: str) -> None:
        self._connection, self._blobs = connection, blobs
        self._skipped: set[str] = set()
        store = connection.address.signed_store
        # An upload is not verified until we read it, so each worker has a folder of its own.
        route = hashlib.sha256(connection.address.url.encode()).hexdigest()[:32]
        self._bucket = Bucket(store, tenant, f"transit/{route}") if store else None

    async def send(self, names: Iterable[str]) -> None:
        """Skips a blob that our store lacks too. The kernel then asks for a replay."""
        if names := sorted(set(names)):
            await self._move(self._send_one, await self._connection.call("lacking", names))

    async def fetch(self, names: Iterable[str]) -> None:
        """Skips a blob that our disk has no room for."""
        await self._move(self._fetch_if_room, self._blobs.missing(sorted(set(names))))

    def as_fetched(self, group: AliasGroup) -> AliasGroup:
        """Without all its blobs it has no stored form, and only a replay brings it back."""
        return group if self._skipped.isdisjoint(group.blobs) else group.without_pickle()

    async def _fetch_if_room(self, name: str) -> None:
        try:
            await self._fetch_one(name)
        except OSError as error:
            if error.errno not in (errno.ENOSPC, errno.EDQUOT, errno.EROFS):
                raise
            self._skipped.add(name)

    async def _move(self, move_one: Callable[[str], Awaitable[None]], names: list[str]) -> None:
        pending = iter(names)

        async def work() -> None:
            for name in pending:
                await move_one(name)

        tasks = [asyncio.create_task(work()) for _ in names[:_TRANSFERS_AT_ONCE]]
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
                piece = await asyncio.to_thread(self._blobs.read_piece, name, offset)
                await self._connection.call("write", name, offset, piece=piece)
                offset, has_more = offset + len(piece), len(piece) == PIECE_BYTES

    def _download_url(self, bucket: Bucket, name: str) -> str:
        if not bucket.has(name):
            with self._blobs.open(name) as file:
                bucket.upload(name, file)
        return bucket.sign(name, "get_object")

    async def _fetch_one(self, name: str) -> None:
        connection, bucket = self._connection, self._bucket
        if bucket and await connection.call("size", name) <= _LARGEST_SIGNED_UPLOAD:
            if not await asyncio.to_thread(bucket.has, name):
                url = await asyncio.to_thread(bucket.sign, name, "put_object")
                await connection.call("upload", name, url)
            await asyncio.to_thread(self._blobs.receive, name, bucket.pieces(name))
            return
        with IncomingBlob(self._blobs, name) as incoming:
            offset, has_more = 0, True
            while has_more:
                piece = await connection.call("read", name, offset)
                await asyncio.to_thread(incoming.write, piece)
                offset, has_more = offset + len(piece), len(piece) == PIECE_BYTES
            incoming.finish()
