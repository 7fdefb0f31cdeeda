"""The shared memory that a lane's bulk bytes pass through on one host.

It has no name, so only the two ends can reach it and it goes when they do. Its size is sealed, so
neither can make the other fault. The server only copies to and from it, and computes on memory of
its own, so whatever a client writes here can spoil nothing but that client's tensor.
"""

import ctypes
import mmap
import os
import sys

import numpy as np

from ndwire.wire.tensors import Array

# Small enough to stay in the cache between the two copies.
SLOTS, SLOT_BYTES = 4, 1 << 20

# Linux's own numbers. A Python built for old kernels, as conda's is, has no names for them.
_MFD_CLOEXEC, _MFD_ALLOW_SEALING = 1, 2
_F_ADD_SEALS = 1033
_F_SEAL_SEAL, _F_SEAL_SHRINK, _F_SEAL_GROW = 1, 2, 4


def create() -> int:
    """Creates a segment, and returns its file descriptor. Its pages take no memory until used."""
    assert sys.platform == "linux"
    import fcntl

    # conda's Python lacks `os.memfd_create` too.
    libc = ctypes.CDLL(None, use_errno=True)
    descriptor: int = libc.memfd_create(b"ndwire", _MFD_CLOEXEC | _MFD_ALLOW_SEALING)
    if descriptor < 0:
        raise OSError(ctypes.get_errno(), "memfd_create failed")
    try:
        os.ftruncate(descriptor, SLOTS * SLOT_BYTES)
        fcntl.fcntl(descriptor, _F_ADD_SEALS, _F_SEAL_SHRINK | _F_SEAL_GROW | _F_SEAL_SEAL)
    except OSError:
        os.close(descriptor)
        raise
    return descriptor


class Segment:
    """A lane's shared memory, mapped as a ring of slots that each hold one piece of a tensor."""

    def __init__(self, descriptor: int) -> None:
        self._memory = mmap.mmap(descriptor, SLOTS * SLOT_BYTES)
        self._slots = np.frombuffer(self._memory, np.uint8).reshape(SLOTS, SLOT_BYTES)

    def slot(self, index: int) -> Array:
        """Returns the slot for a transfer's piece with that index."""
        slot: Array = self._slots[index % SLOTS]
        return slot

    def release(self) -> None:
        """Frees its pages, even if the other end keeps it."""
        self._memory.madvise(mmap.MADV_REMOVE)
