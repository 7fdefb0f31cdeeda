"""A read-only store for `zarr` over a `FilePath`, so that a mount's rules hold for every chunk."""

import asyncio
import builtins
from collections.abc import AsyncIterator, Iterable
from contextlib import closing
from typing import Any

import numpy as np
from zarr.abc.buffer import Buffer, BufferPrototype
from zarr.abc.store import ByteRequest, OffsetByteRequest, RangeByteRequest, Store

from ndwire._formats.paths import FileChanged, FilePath, join, open_if_there


class ChunkStore(Store):
    """Serves one read of one array, and notes the version of each file that it gave."""

    supports_writes = supports_deletes = supports_listing = False

    def __init__(self, folder: FilePath, max_bytes: int) -> None:
        super().__init__(read_only=True)
        self._folder, self._max_bytes = folder, max_bytes
        self._versions: dict[str, str | None] = {}

    def __eq__(self, other: object) -> bool:
        return self is other

    @property
    def given(self) -> builtins.list[str]:
        """The keys that were asked for."""
        return list(self._versions)

    def require_unchanged(self, key: str) -> None:
        """Raises `FileChanged` if a chunk has been written, made or removed since it was given."""
        self._read(key, RangeByteRequest(0, 0))

    async def get(
        self, key: str, prototype: BufferPrototype, byte_range: ByteRequest | None = None
    ) -> Buffer | None:
        data = await asyncio.to_thread(self._read, key, byte_range)
        return None if data is None else prototype.buffer.from_array_like(data)

    def _read(self, key: str, wanted: ByteRequest | None) -> Any:
        file = open_if_there(join(self._folder, key.split("/")))
        if file is None:
            self._note(key, None)
            return None
        with closing(file):
            self._note(key, file.version)
            if wanted is None:
                start, stop = 0, file.size
            elif isinstance(wanted, RangeByteRequest):
                start, stop = wanted.start, wanted.end
            elif isinstance(wanted, OffsetByteRequest):
                start, stop = wanted.offset, file.size
            else:
                start, stop = file.size - wanted.suffix, file.size
            if not 0 <= start <= stop <= file.size or not file.size:
                raise ValueError(f"the chunk {key!r} is truncated")
            if stop - start > self._max_bytes:
                raise ValueError(f"the chunk {key!r} has more bytes than its shape needs")
            data = np.empty(stop - start, np.uint8)
            if len(data):
                file.read_into(start, data.data)
            return data

    def _note(self, key: str, version: str | None) -> None:
        if self._versions.setdefault(key, version) != version:
            raise FileChanged

    async def get_partial_values(
        self, prototype: BufferPrototype, key_ranges: Iterable[tuple[str, ByteRequest | None]]
    ) -> builtins.list[Buffer | None]:
        return [await self.get(key, prototype, wanted) for key, wanted in key_ranges]

    # Reading chunks needs none of the rest, which a `Store` must have.

    async def exists(self, key: str) -> bool:
        raise NotImplementedError

    async def set(self, key: str, value: Buffer) -> None:
        raise NotImplementedError

    async def delete(self, key: str) -> None:
        raise NotImplementedError

    def list_prefix(self, prefix: str) -> AsyncIterator[str]:
        raise NotImplementedError

    def list_dir(self, prefix: str) -> AsyncIterator[str]:
        raise NotImplementedError

    def list(self) -> AsyncIterator[str]:
        raise NotImplementedError
