"""Tensors in the files of a server's mounts."""

import builtins
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from os import PathLike

from ndwire._arrays.array import RemoteArray
from ndwire._arrays.connection import Connection
from ndwire._deadline import Deadline
from ndwire._store.selection import as_text, selection
from ndwire._transport.retry import retry, through_restarts
from ndwire.errors import Error, received
from ndwire.ops.dtypes import Dtype
from ndwire.ops.spec import Shape
from ndwire.v1 import file_pb2
from ndwire.wire.tensors import decode_spec

_BUDGET = through_restarts(5.0)


@dataclass(frozen=True, kw_only=True)
class MountInfo:
    """A folder or an S3 prefix that the server offers, from `MountedFiles.mounts`."""

    name: str
    """What the paths of its files start with."""
    writable: bool
    """Whether jobs may write their results there."""


@dataclass(frozen=True, kw_only=True)
class FileInfo:
    """A tensor in a file, or a file or a tensor that cannot be read, from `MountedFiles.list`."""

    key: str
    """What `MountedFiles.open` takes, as in "data/model.safetensors:fc.weight"."""
    dtype: Dtype | None = None
    """The NumPy dtype that it is read as, or None if there is an error."""
    shape: Shape | None = None
    """Its shape, or None if there is an error."""
    nbytes: int = 0
    """The size of its elements, once they are read."""
    error: Error | None = None
    """Why it cannot be read, or None."""


def _info(entry: file_pb2.FileEntry) -> FileInfo:
    if entry.HasField("failure"):
        return FileInfo(key=entry.key, error=received(entry.failure.reason, entry.failure.message))
    spec = decode_spec(entry.spec)
    return FileInfo(key=entry.key, dtype=spec.dtype, shape=spec.shape, nbytes=spec.nbytes)


class MountedFiles:
    """The tensors in the files of a server's mounts. It is `client.files`.

    A mount is a folder or an S3 prefix that the operator offers under a name. The server reads
    its files, so their elements never pass through the client.

    Example:
        with tempfile.TemporaryDirectory() as folder, ndwire.local(mounts={"data": folder}) as own:
            np.save(f"{folder}/w.npy", np.arange(12).reshape(4, 3))
            assert [each.shape for each in own.files.list("data/*.npy")] == [(4, 3)]
            assert own.files.open("data/w.npy")[1:3].sum().item() == 33
    """

    def __init__(self, connection: Connection) -> None:
        self._connection = connection

    def mounts(self) -> builtins.list[MountInfo]:
        """Returns a `MountInfo` for each mount that you may use, sorted by name."""
        request, reply = file_pb2.ListMountsRequest(), file_pb2.ListMountsResponse
        found = self._connection.transport.unary("ListMounts", request, reply, Deadline())
        return [MountInfo(name=each.name, writable=each.writable) for each in found.mounts]

    def list(
        self,
        glob: str | PathLike[str] | Iterable[str | PathLike[str]] = "**",
        *,
        match: str | Iterable[str] | None = None,
        ndim: int | None = None,
    ) -> builtins.list[FileInfo]:
        """Returns a `FileInfo` for each tensor in the files that fit, in the order of their paths.

        Args:
            glob: One pattern or several, each starting with a mount's name. `*` stays within a
                folder, and `**` crosses folders. A folder or a shard index stands for its files.
            match: One pattern or several. Only tensors whose name or key fits one are listed.
            ndim: Only tensors with this many axes.

        Only headers are read. A file that cannot be read has one entry, with an `error`. An unknown
        mount raises `NotFound`.
        """
        return [*self._each(selection(glob, match, ndim))]

    def _each(self, chosen: file_pb2.FileSelection) -> Iterator[FileInfo]:
        request, reply = file_pb2.ListFilesRequest(selection=chosen), file_pb2.ListFilesResponse
        while True:
            page = self._connection.transport.unary("ListFiles", request, reply, Deadline())
            yield from map(_info, page.entries)
            request.page_token = page.next_page_token
            if not request.page_token:
                return

    def open(self, key: str | PathLike[str]) -> RemoteArray:
        """Returns a file's tensor as a `RemoteArray`, after reading only the header.

        `key` is "MOUNT/FILE", or "MOUNT/FILE:NAME" where the file has several tensors. The elements
        are read when an op needs them, and after `w[a:b]` or `w[i]` only those rows are. If the
        file has changed by then, the op fails with the reason "FILE_CHANGED".

        An unknown mount, file or tensor raises `NotFound`.
        """
        deadline, request = Deadline(), file_pb2.OpenFileRequest(key=as_text(key, "the key"))

        def attempt() -> RemoteArray:
            transport = self._connection.transport
            reply = transport.unary("OpenFile", request, file_pb2.OpenFileResponse, deadline)
            return RemoteArray(self._connection.session(deadline).put_file(reply.entry.tensor))

        return retry(attempt, _BUDGET, deadline)
