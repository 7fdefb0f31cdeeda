"""A tensor in a mount's file, as a value that is read when work needs its elements."""

import itertools
import threading
import weakref
from collections.abc import Iterable, Iterator

from ndwire._formats.entry import Entry
from ndwire._formats.stamps import Chunked, Stamp, stamp
from ndwire.errors import Error, error, quote
from ndwire.ops.spec import invalid
from ndwire.v1 import tensor_pb2
from ndwire.wire.tensors import Array, decode_spec, encode_spec
from ndwire_server.base.context import RunContext
from ndwire_server.base.timing import Span
from ndwire_server.storage.lazy import LazyTensor
from ndwire_server.storage.mounts.headers import changed, require_unchanged
from ndwire_server.storage.mounts.mounts import Mounts
from ndwire_server.storage.mounts.store import cancelled_by, checkpoint
from ndwire_server.storage.tensor_cache import TensorCache

# Blobs have the keys from 0 up.
_KEYS = itertools.count(-1, -1)
_POLL_SECONDS = 0.05


class MountedTensor(LazyTensor):
    """What a `FileTensor` stands for. If that has a spec, making this reads nothing.

    Once read, its elements stay in the cache for as long as it lives, or until room is needed.
    """

    # Even a cached one has its file looked at, which may wait for a network.
    is_resident = False

    def __init__(
        self,
        message: tensor_pb2.FileTensor,
        mounts: Mounts,
        cache: TensorCache,
        context: RunContext,
    ) -> None:
        mounts.resolve(context.tenant, message.path)
        # A part of a request would keep all of that in memory.
        self._message = tensor_pb2.FileTensor()
        self._message.CopyFrom(message)
        self._rows = None
        if message.HasField("rows"):
            self._rows = range(message.rows.start, message.rows.stop)
        self._mounts, self._cache, self._tenant = mounts, cache, context.tenant
        self._key, self._loading = next(_KEYS), threading.Lock()
        self._stamp: Stamp | None = None
        if message.HasField("spec"):
            self.spec = decode_spec(message.spec)
        else:
            with cancelled_by(context.cancelled):
                self.spec = self._entry().spec(self._rows)
        weakref.finalize(self, cache.discard, self._key).atexit = False

    def load(self, context: RunContext, own: Iterable[Array] = ()) -> Array:
        with cancelled_by(context.cancelled):
            while not self._loading.acquire(timeout=_POLL_SECONDS):
                checkpoint()
            try:
                entry, was_read = self._checked_entry(), self._stamp is not None
                if (array := self._cache.get(self._key)) is None:
                    array = self._read(entry, self._rows, context, own)
                    self._cache.add(self._key, array)
                else:
                    require_unchanged(entry)
                if was_read:
                    self._require_same_chunks(entry)
                self._cache.keep(self._key, array)
                return array
            finally:
                self._loading.release()

    def describe(self, context: RunContext) -> tensor_pb2.FileTensor:
        """Gives a message with its spec and version, which names the same elements later."""
        if not self._message.version:
            with cancelled_by(context.cancelled):
                self._checked_entry()
        if self._rows is not None and self.spec.shape[:1] != (len(self._rows),):
            raise invalid(
                f"{self.spec} is not {len(self._rows)} rows of {quote(self._message.path)}"
            )
        self._message.spec.CopyFrom(encode_spec(self.spec))
        self._message.ClearField("offset")
        self._message.ClearField("stamp")
        return self._message

    def blocks(self, context: RunContext, size: int) -> Iterator[Array]:
        """Yields its rows in arrays of about `size` bytes, so that it need not fit in memory."""
        with cancelled_by(context.cancelled):
            entry = self._checked_entry()
        rows = range(self.spec.shape[0]) if self._rows is None else self._rows
        step = max(size * len(rows) // self.spec.nbytes, 1)
        for start in range(0, len(rows), step):
            yield self._read(entry, rows[start : start + step], context, ())
        with cancelled_by(context.cancelled):
            self._require_same_chunks(entry)

    def _entry(self) -> Entry:
        entry = self._mounts.entry(self._tenant, self._message)
        # Every later read must give the same elements.
        self._message.version = self._message.version or entry.version
        return entry

    def _checked_entry(self) -> Entry:
        entry = self._entry()
        if (found := entry.spec(self._rows)).form != self.spec.form:
            raise invalid(f"{quote(entry.key)} is {found}, and not {self.spec}")
        return entry

    def _require_same_chunks(self, entry: Entry) -> None:
        """Notes the versions of a Zarr array's chunks, or raises if they are not those noted."""
        if isinstance(source := entry.source, Chunked) and entry.shape and self.spec.size:
            band = source.band(self._rows or range(entry.shape[0]))
            found = stamp(source, band, entry.path.is_remote, checkpoint)
            self._stamp = self._stamp or found
            if found != self._stamp:
                raise changed(entry.path)

    def _read(
        self, entry: Entry, rows: range | None, context: RunContext, own: Iterable[Array]
    ) -> Array:
        """Reads rows into an array that is charged to the tenant, with room kept for decoding."""
        spec, memory = entry.spec(rows), self._cache.memory
        what = f"reading {spec} from {quote(entry.key)}"
        scratch = entry.scratch_bytes(rows)
        try:
            room = memory.reserve(spec.nbytes + scratch, what, context, own)
        except Error as cause:
            if cause.reason != "MEMORY_LIMIT":
                raise
            hint = "read some rows at a time, as in w[:1000], or run a job with block_rows"
            raise error("MEMORY_LIMIT", f"{cause}; {hint}") from None
        with room, cancelled_by(context.cancelled), Span(context.timing, "transfer", "from a file"):
            # This comes after the reservation, which refuses a vast array at once.
            if not self._stamp:
                self._require_same_chunks(entry)
            array = entry.read(rows, memory.pool.empty(spec.shape, spec.dtype), checkpoint)
            memory.charge(array, context.tenant)
        return array
