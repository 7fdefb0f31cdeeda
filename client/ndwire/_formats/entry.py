"""A tensor in a file, as its header describes it."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol, TypeAlias

import numpy as np

from ndwire._formats.diagnosis import file_errors
from ndwire._formats.paths import FilePath
from ndwire.errors import Error, error, quote, within
from ndwire.ops.dtypes import BOOL, Dtype
from ndwire.ops.spec import Shape, Spec
from ndwire.wire.tensors import Array, is_supported

Checkpoint: TypeAlias = Callable[[], object]
"""Is called between the pieces of long work, and may raise to end it."""

MAX_AXES = 64
"""What NumPy allows."""


class Source(Protocol):
    """Where a format keeps a tensor's elements. A tensor without axes counts as one row."""

    def fill(self, entry: "Entry", rows: range, out: Array, checkpoint: Checkpoint) -> None:
        """Reads some rows into a C-contiguous array that has their shape, and is not empty."""

    def scratch_bytes(self, entry: "Entry", rows: range) -> int:
        """Bounds the memory that `fill` needs besides `out`."""


@dataclass(frozen=True, slots=True)
class Entry:
    """A tensor in a file. It holds nothing open, and any number of threads may read it at once."""

    path: FilePath
    name: str | None
    """Its name in an archive."""
    dtype: Dtype | None
    """The dtype that it is read as, or None if it cannot be read."""
    shape: Shape | None
    """Its shape, or None if even its header cannot be read."""
    version: str
    """That of the file, when the header was read."""
    source: Source | Error
    """An error is raised only on reading, so that a filter can still leave the tensor out.

    Its reason is "BAD_TENSOR" if the rest of the file is sound.
    """

    @property
    def key(self) -> str:
        return str(self.path) if self.name is None else f"{self.path}:{self.name}"

    def spec(self, rows: range | None = None) -> Spec:
        """Gives the dtype and shape that `read` would. Raises if the server cannot hold them."""
        _, dtype, shape = self._readable(rows)
        if not is_supported(dtype):
            hint = " (it holds text)" if dtype.kind in "US" else ""
            why = f"has the dtype {quote(str(dtype))[1:-1]}, which is not supported{hint}"
            raise tensor_error(self.path, self.name, why)
        try:
            return Spec(dtype, shape)
        except Error as cause:
            raise tensor_error(self.path, self.name, f"cannot be a tensor: {cause}") from None

    def scratch_bytes(self, rows: range | None = None) -> int:
        """Bounds the memory that `read` needs besides its result."""
        return self._readable(rows)[0].scratch_bytes(self, self._all() if rows is None else rows)

    def read(
        self,
        rows: range | None = None,
        out: Array | None = None,
        checkpoint: Checkpoint = lambda: None,
    ) -> Array:
        """Reads the tensor, or some consecutive rows of it, in C order and native byte order.

        `out` must be C-contiguous, with the result's dtype and shape. After an error it holds
        nothing of use. The reason is "FILE_CHANGED" if the file is no longer of this version.
        """
        source, dtype, shape = self._readable(rows)
        if out is not None and (out.dtype, out.shape, out.flags.c_contiguous) != (
            dtype,
            shape,
            True,
        ):
            raise ValueError(f"out must be a C-contiguous array of {dtype} and shape {shape}")
        with file_errors("read", self.path):
            out = np.empty(shape, dtype) if out is None else out
            if out.nbytes:
                source.fill(self, self._all() if rows is None else rows, out, checkpoint)
        if dtype == BOOL:
            # Kernels rely on a bool's byte being 0 or 1.
            np.minimum(out.view(np.uint8), 1, out=out.view(np.uint8))
        return out

    def _all(self) -> range:
        return range(self.shape[0] if self.shape else 1)

    def _readable(self, rows: range | None) -> tuple[Source, Dtype, Shape]:
        """Returns the source, and the dtype and shape of those rows, or raises why it cannot."""
        if isinstance(self.source, Error):
            raise within("", self.source)
        assert self.dtype is not None
        assert self.shape is not None
        if rows is None:
            return self.source, self.dtype, self.shape
        if not (self.shape and rows.step == 1 and 0 <= rows.start <= rows.stop <= self.shape[0]):
            why = f"{quote(self.key)} has the shape {self.shape}, so no rows"
            raise error("BAD_ARGUMENT", f"{why} {rows.start}:{rows.stop}")
        return self.source, self.dtype, (rows.stop - rows.start, *self.shape[1:])


def tensor_error(path: FilePath, name: str | None, why: str) -> Error:
    subject = "it" if name is None else quote(name)
    return error("BAD_TENSOR", f"cannot read {str(path)!r}: {subject} {why}")


def unreadable_tensor(path: FilePath, name: str | None, shape: Shape | None, why: str) -> Entry:
    """Makes the entry for a tensor that fails alone."""
    return Entry(path, name, None, shape, "", tensor_error(path, name, why))


def unreadable_file(path: FilePath, shape: Shape | None, why: str) -> Entry:
    """Makes the one entry for a file whose header is sound, but whose tensor cannot be read."""
    return Entry(
        path, None, None, shape, "", error("BAD_FILE", f"cannot read {str(path)!r}: {why}")
    )


def is_shape(lengths: Shape | list[object]) -> bool:
    """Says whether NumPy could have an array of this shape, given the memory."""
    return len(lengths) <= MAX_AXES and all(type(n) is int and 0 <= n < 2**63 for n in lengths)
