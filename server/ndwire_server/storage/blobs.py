"""Immutable tensors on disk, with checksums: small ones in the database, large ones in files."""

import errno
import json
import logging
import secrets
import shutil
import threading
import weakref
import zlib
from collections import OrderedDict
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import partial
from io import BytesIO

import numpy as np

from ndwire.errors import Error, error, format_size, quote
from ndwire.ops.dtypes import DTYPES
from ndwire.ops.spec import Spec
from ndwire.wire.chunks import pieces
from ndwire.wire.tensors import Array, spec_of
from ndwire_server.base.context import RunContext
from ndwire_server.base.memory import HostMemory
from ndwire_server.base.quotas import Quotas
from ndwire_server.storage.blob_files import BlobFiles
from ndwire_server.storage.disk import disk_failure, sync_file, sync_folder
from ndwire_server.storage.sqlite.database import SqliteDatabase
from ndwire_server.storage.sqlite.reserve import HEADROOM

log = logging.getLogger(__name__)

_INLINE_BYTES = 256 << 10
_REMEDY = "restore it from a backup, or save or submit it again"


def _checksum(spec: Spec, parts: Iterable[Array]) -> int:
    total = zlib.crc32(f"{spec.dtype}{list(spec.shape)}".encode())
    for part in parts:
        total = zlib.crc32(part.data, total)
    return total


class Blob:
    """For as long as this object lives it can be loaded, even if nothing on disk refers to it."""

    def __init__(self, blobs: "Blobs", key: int, spec: Spec, checksum: int, data: bytes | None):
        self.key, self.spec, self.checksum, self.data = key, spec, checksum, data
        self.keep_cached = False
        """Whether it stays in memory after it is used, until room is needed."""
        self.is_synced = True
        """Whether it would survive the machine's death. A spooled one need not."""
        self.removal: weakref.finalize[[int, int], Blob] | None = None
        """What deletes it along with this object, while it has no row."""
        self._blobs = blobs
        self._loading = threading.Lock()

    @property
    def is_resident(self) -> bool:
        return self._blobs.is_resident(self.key)

    def load(self, context: RunContext, own: Iterable[Array] = ()) -> Array:
        """Its elements, of which there is one copy. `own` is as in `HostMemory.reserve`."""
        with self._loading:
            return self._blobs.load(self, context, own)

    @property
    def is_large(self) -> bool:
        return self.data is None and self._blobs.is_large(self.spec)

    def map(self) -> Array:
        """Its file as an array, which the system pages in and out. It counts against no limit."""
        return self._blobs.map(self)

    def read_bytes(self) -> bytes:
        """A stored message. It is short, and does not count against the memory limit."""
        array = np.empty(self.spec.shape, self.spec.dtype)
        self._blobs.read_into(self, array)
        return array.tobytes()


class Blobs:
    def __init__(
        self, directory: SqliteDatabase, memory: HostMemory, limit: int | None, quotas: Quotas
    ) -> None:
        self._directory = directory
        self._memory = memory
        self.limit = limit
        self._files = BlobFiles(directory.path)
        # Reentrant, because a finalizer may run in the middle of anything.
        self._lock = threading.RLock()
        self._objects = weakref.WeakValueDictionary[int, Blob]()
        self._loaded = weakref.WeakValueDictionary[int, Array]()
        self._kept: OrderedDict[int, Array] = OrderedDict()
        """Least recently used first. Each use of it is one atomic call, so it needs no lock."""
        self.used: int = directory.first("SELECT coalesce(sum(size), 0) FROM blobs")[0]
        self.on_remove: list[Callable[[int], object]] = []
        """Each is told the key of a blob that is gone, perhaps by a finalizer."""
        memory.evict, memory.evictable = self._evict, self._evictable
        try:
            self._files.folder.mkdir(exist_ok=True)
            sync_folder(directory.path)
            self._check_files()
        except OSError as cause:
            raise disk_failure(cause) from None

    @property
    def free(self) -> int:
        free = shutil.disk_usage(self._files.folder).free
        return free if self.limit is None else min(free, max(self.limit - self.used, 0))

    def _check_files(self) -> None:
        """Sweeps up after a crash, and reports the files that do not match the rows."""
        files, query = self._files, self._directory.query
        sizes = dict(map(tuple, query("SELECT id, size FROM blobs WHERE typeof(data) = 'null'")))
        files.sweep(sizes.keys())
        for key, size in sizes.items():
            if not (path := files.path(key)).exists() or path.stat().st_size < size:
                holders = query(
                    "SELECT 'tensor', name, owner FROM names WHERE blob = ?1 UNION "
                    "SELECT 'job', id, owner FROM job_blobs JOIN jobs ON job = seq WHERE blob = ?1",
                    key,
                )
                for kind, name, tenant in holders:
                    log.error(
                        "the %s %s of %s is damaged: blobs/%s is missing or cut short; %s",
                        *(kind, quote(name), quote(tenant), path.name, _REMEDY),
                    )
        if strays := files.strays(sizes.keys()):
            log.warning(
                "the database does not know %d files in %r, such as %s. They are kept, since it "
                "may have lost the changes that saved them; if nothing is missing, delete them",
                *(len(strays), str(files.folder), files.path(min(strays)).name),
            )

    def write(self, value: Array | bytes, tenant: str) -> Blob:
        """A blob that lasts only as long as its object, unless a transaction then keeps it."""
        array = np.frombuffer(value, np.uint8) if isinstance(value, bytes) else value
        return self.sync(self._create(spec_of(array), pieces(array), array.nbytes <= _INLINE_BYTES))

    def spool(self, array: Array, tenant: str) -> Blob:
        """A blob for this run of the server. The array stays in memory until room is needed."""
        blob = self.spool_pieces(spec_of(array), pieces(array), tenant)
        blob.keep_cached = True
        self._loaded[blob.key] = self._kept[blob.key] = array
        return blob

    def spool_pieces(self, spec: Spec, parts: Iterable[Array], tenant: str) -> Blob:
        return self._create(spec, parts, False)

    def is_large(self, spec: Spec) -> bool:
        """Whether it is too much to ask of the server's memory, unless a client reads it."""
        return spec.nbytes > self._memory.limit // 4

    def map(self, blob: Blob) -> Array:
        try:
            flat = np.memmap(self._files.path(blob.key), np.uint8, "r", shape=blob.spec.nbytes)
        except (OSError, ValueError):
            raise _damaged(blob, "cannot be read") from None
        if _checksum(blob.spec, pieces(flat)) != blob.checksum:
            raise _damaged(blob, "is damaged: its checksum does not match")
        return flat.view(blob.spec.dtype).reshape(blob.spec.shape)

    def sync(self, blob: Blob) -> Blob:
        if not blob.is_synced:
            try:
                sync_file(self._files.path(blob.key))
                sync_folder(self._files.folder)
            except OSError as cause:
                raise disk_failure(cause) from None
            blob.is_synced = True
        return blob

    def _create(self, spec: Spec, parts: Iterable[Array], is_inline: bool) -> Blob:
        blob = Blob(self, secrets.randbits(63), spec, 0, None)
        try:
            self._claim(spec.nbytes)
            self._remove_with(blob)
            if not is_inline:
                self._files.mark(blob.key)
            with BytesIO() if is_inline else self._files.path(blob.key).open("xb") as file:
                blob.checksum = _checksum(spec, (part for part in parts if file.write(part.data)))
                blob.data = file.getvalue() if isinstance(file, BytesIO) else None
        except OSError as cause:
            if blob.removal:
                blob.removal()
            raise disk_failure(cause) from None
        blob.is_synced = is_inline
        self._objects[blob.key] = blob
        return blob

    def _claim(self, size: int) -> None:
        free = shutil.disk_usage(self._files.folder).free
        with self._lock:
            if self.limit is not None and self.used + size > self.limit:
                raise error(
                    "DISK_LIMIT",
                    f"storing {format_size(size)} would pass the server's --disk-limit of "
                    f"{format_size(self.limit)}, of which {format_size(self.used)} is in use; "
                    "delete jobs or tensors, or on a cluster drop remote arrays",
                )
            if size + HEADROOM > free + self._directory.reserve.size:
                raise error(
                    "DISK_FULL",
                    f"the server's disk has {format_size(free)} free, too little to store "
                    f"{format_size(size)}; delete jobs or tensors, or other files on it",
                )
            self.used += size

    def keep(self, blob: Blob) -> None:
        """Gives it a row, in the transaction that refers to it."""
        if blob.removal:
            spec = blob.spec
            self._directory.query(
                "INSERT OR IGNORE INTO blobs VALUES (?, ?, ?, ?, ?, ?)",
                *(blob.key, spec.dtype.name, json.dumps(spec.shape), spec.nbytes),
                *(blob.checksum, blob.data),
            )
            self._directory.after_commit(partial(self._spare, blob))

    def release(self, keys: Iterable[int]) -> None:
        """Deletes those that nothing refers to any more, in a durable transaction."""
        files = []
        for key in keys:
            for size, is_file in self._directory.query(
                "DELETE FROM blobs WHERE id = ?1 "
                "AND NOT EXISTS (SELECT 1 FROM names WHERE blob = ?1) "
                "AND NOT EXISTS (SELECT 1 FROM job_blobs WHERE blob = ?1) "
                "RETURNING size, typeof(data) = 'null'",
                key,
            ):
                if is_file:
                    files.append(key)
                self._directory.after_commit(partial(self._remove_when_unused, key, size))
        self._files.mark_durably(files)

    def get(self, key: int) -> Blob:
        with self._directory.lock:
            if blob := self._objects.get(key):
                return blob
            row = self._directory.first("SELECT * FROM blobs WHERE id = ?", key)
            if row is None:
                raise error("DATA_LOSS", f"the stored tensor {key:016x} is missing; {_REMEDY}")
            spec = stored_spec(row["dtype"], row["shape"])
            blob = self._objects[key] = Blob(self, key, spec, row["checksum"], row["data"])
            return blob

    def is_resident(self, key: int) -> bool:
        return key in self._loaded

    def load(self, blob: Blob, context: RunContext, own: Iterable[Array]) -> Array:
        array = self._loaded.get(blob.key)
        if array is None:
            array = self._memory.allocate(blob.spec, f"loading {blob.spec}", context, own)
            self.read_into(blob, array)
            self._loaded[blob.key] = array
        if blob.keep_cached:
            self._kept.pop(blob.key, None)
            self._kept[blob.key] = array
        return array

    def read_into(self, blob: Blob, array: Array) -> None:
        flat = array.reshape(-1).view(np.uint8)
        if blob.data is None:
            try:
                with self._files.path(blob.key).open("rb") as file:
                    size = file.readinto(flat.data)
            except OSError as cause:
                if cause.errno not in (errno.ENOENT, errno.EIO):
                    raise disk_failure(cause) from None
                raise _damaged(blob, f"cannot be read: {cause.strerror}") from None
        elif (size := len(blob.data)) == len(flat):
            flat[:] = np.frombuffer(blob.data, np.uint8)
        if size != len(flat) or _checksum(blob.spec, [flat]) != blob.checksum:
            raise _damaged(blob, "is damaged: its checksum does not match")

    def used_by_tenant(self) -> dict[str, int]:
        rows = self._directory.query(
            "SELECT owner, sum(size) FROM (SELECT owner, blob FROM names UNION "
            "SELECT owner, blob FROM job_blobs JOIN jobs ON job = seq) JOIN blobs ON blob = id "
            "GROUP BY owner"
        )
        return dict(map(tuple, rows))

    def _evictable(self, tenant: str | None) -> int:
        arrays = list(self._kept.values())
        return sum(
            x.nbytes for x in arrays if tenant is None or self._memory.tenant_of(x) == tenant
        )

    def _evict(self, tenant: str | None) -> bool:
        if tenant is None:
            with suppress(KeyError):
                return self._kept.popitem(last=False) is not None
        for key, array in list(self._kept.items()):
            if self._memory.tenant_of(array) == tenant:
                self._kept.pop(key, None)
                return True
        return False

    def _spare(self, blob: Blob) -> None:
        if blob.removal:
            blob.removal.detach()
            blob.removal = None
            if blob.data is None:
                self._files.unmark(blob.key)

    def _remove_with(self, blob: Blob) -> None:
        blob.removal = weakref.finalize(blob, self._remove, blob.key, blob.spec.nbytes)
        blob.removal.atexit = False

    def _remove_when_unused(self, key: int, size: int) -> None:
        if blob := self._objects.get(key):
            self._remove_with(blob)
        else:
            self._remove(key, size)

    def _remove(self, key: int, size: int) -> None:
        self._kept.pop(key, None)
        for forget in self.on_remove:
            forget(key)
        self._files.remove(key)
        with self._lock:
            self.used -= size


def stored_spec(dtype: str, shape: str) -> Spec:
    try:
        return Spec(DTYPES[dtype], json.loads(shape))
    except (KeyError, TypeError, ValueError, Error):
        raise error("DATA_LOSS", "a stored tensor's dtype or shape is damaged") from None


def _damaged(blob: Blob, how: str) -> Error:
    where = f"blobs/{blob.key:016x}" if blob.data is None else f"{blob.key:016x}"
    return error("DATA_LOSS", f"the server's stored tensor {where} {how}; {_REMEDY}")
