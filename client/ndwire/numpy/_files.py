"""Functions that read and write the program's own files, buffers and iterators."""

from typing import Any

import numpy as np

from ndwire.numpy._dispatch import downloading, to_remote


class NpzFile(np.lib.npyio.NpzFile[Any]):
    """An open `.npz` archive, which uploads each array when it is looked up."""

    def __getitem__(self, key: str) -> Any:
        return to_remote(super().__getitem__(key))


def _loaded(found: Any) -> Any:
    """Uploads what `load` read. A memory map stays local, since it is a view of its file."""
    if type(found) is np.lib.npyio.NpzFile:
        found.__class__ = NpzFile
    return to_remote(found)


def _buffer_view(local: Any) -> Any:
    """Uploads a view of `bytes`. That of any other buffer stays local, as its memory may change."""
    if type(local.base) is not bytes:
        return local
    array = to_remote(local)
    array.flags.writeable = False
    return array


for _writer in np.save, np.savez, np.savez_compressed, np.savetxt:
    downloading(_writer)
for _reader in np.loadtxt, np.genfromtxt, np.fromfile, np.fromiter, np.fromregex, np.fromstring:
    downloading(_reader, to_remote)
downloading(np.load, _loaded)
downloading(np.frombuffer, _buffer_view)
