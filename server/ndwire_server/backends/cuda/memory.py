"""One GPU's memory: a bounded pool, in which device copies make way for everything else."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from types import ModuleType
from typing import Any

from ndwire_server.backends.cuda.copies import DeviceCopies
from ndwire_server.kernels.device import DeviceArray


def allocation(array: DeviceArray) -> int:
    """Identifies the memory that an array lies in. Not every view in CuPy has a `base`."""
    return id(array.data.mem)


class _Borrowed(threading.local):
    """The blocks that this thread's run has taken from the uploads' free list."""

    def __init__(self) -> None:
        self.blocks: list[Any] = []


class GpuMemory:
    """Allocates for one GPU, which must be the calling thread's current one.

    The pool has a free list for each stream, and a block is reused at once on the stream that it
    was allocated on. So an array that another stream works on must live until that work is done.
    """

    def __init__(self, cupy: ModuleType, limit: int, upload_stream: Any) -> None:
        self.limit = limit
        self.copies = DeviceCopies(limit)
        self._pool = cupy.cuda.MemoryPool()
        self._pool.set_limit(size=limit)
        self._upload_stream = upload_stream
        self._borrowed = _Borrowed()
        self._transfers = self._transfers_ended = 0
        self._changed = threading.Condition()

    @property
    def used(self) -> int:
        """The bytes that cannot be evicted."""
        return max(int(self._pool.used_bytes()) - self.copies.idle_bytes, 0)

    def malloc(self, size: int, spare_awaited: bool = False) -> Any:
        """Allocates, evicting copies for as long as there is no room."""
        # The pool runs the garbage collector before it refuses, which is slow.
        if size <= self.limit and (excess := self._pool.used_bytes() + size - self.limit) > 0:
            self.copies.evict(excess, spare_awaited)
        while True:
            try:
                return self._pool.malloc(size)
            except MemoryError:
                if size > self.limit or not self.copies.evict(size, spare_awaited):
                    raise

    def malloc_for_kernels(self, size: int) -> Any:
        """Like `malloc`, but it also waits for the transfers that hold memory only for now."""
        while True:
            ended = self._transfers_ended
            try:
                return self.malloc(size)
            except MemoryError:
                with self._changed:
                    while self._transfers and self._transfers_ended == ended:
                        self._changed.wait()
                    if self._transfers_ended == ended:
                        break
        # The rest of a block that an upload has split is free on that stream alone.
        with self._upload_stream:
            block = self._pool.malloc(size)
        # An upload that was cancelled may still be writing to it.
        self._upload_stream.synchronize()
        self._borrowed.blocks.append(block)
        return block

    def end_run(self) -> None:
        """Lets uploads reuse what this thread's run has borrowed. Its kernels must be done."""
        self._borrowed.blocks.clear()

    @contextmanager
    def in_transit(self) -> Iterator[None]:
        """Marks a transfer whose memory will be free, or evictable, when the block ends."""
        with self._changed:
            self._transfers += 1
        try:
            yield
        finally:
            with self._changed:
                self._transfers -= 1
                self._transfers_ended += 1
                self._changed.notify_all()

    def give_back(self) -> None:
        """Returns the pool's free blocks to the driver."""
        self._pool.free_all_blocks()
