"""The shared memory that a lane's bulk bytes pass through on one host.

It has no name, so only the two ends can reach it and it goes when they do. Its size is sealed, so
neither can make the other fault. The server only copies to and from it, and computes on memory of
its own, so whatever a client writes here can spoil nothing but that client's tensor.
"""

import mmap
import os
import sys

import numpy as np

from ndwire.wire.tensors import Array

# Small enough to stay in the cache between the two copies.
SLOTS, SLOT_BYTES = 4, 1 << 20


def create() -> int:
    """The descriptor of a new segment. Its pages take no memory until they are used."""
    assert sys.platform == "linux"
    import fcntl

    descriptor = os.memfd_create("ndwire", os.MFD_CLOEXEC | os.MFD_ALLOW_SEALING)
    try:
        os.ftruncate(descriptor, SLOTS * SLOT_BYTES)
        seals = fcntl.F_SEAL_SHRINK | fcntl.F_SEAL_GROW | fcntl.F_SEAL_SEAL
        fcntl.fcntl(descriptor, fcntl.F_ADD_SEALS, seals)
    except OSError:
        os.close(descriptor)
        raise
    return descriptor


class Segment:
    def __init__(self, descriptor: int) -> None:
        self._memory = mmap.mmap(descriptor, SLOTS * SLOT_BYTES)
        self._slots = np.frombuffer(self._memory, np.uint8).reshape(SLOTS, SLOT_BYTES)

    def slot(self, turn: int) -> Array:
        slot: Array = self._slots[turn % SLOTS]
        return slot

    def release(self) -> None:
        """Frees its pages, even if the other end keeps it."""
        self._memory.madvise(mmap.MADV_REMOVE)
