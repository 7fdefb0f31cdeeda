"""Tensors that are kept under names."""

import time
from functools import partial
from typing import Any, NamedTuple

from ndwire.errors import error, quote
from ndwire.ops.spec import Spec
from ndwire_server.storage.blobs import Blob, Blobs, stored_spec
from ndwire_server.storage.disk import damaged_database
from ndwire_server.storage.sqlite.database import SqliteDatabase
from ndwire_server.storage.sqlite.manifest import SELECT_RECORDS, Record


class NamedTensor(NamedTuple):
    name: str
    spec: Spec
    saved: float
    is_resident: bool


class Names:
    def __init__(self, directory: SqliteDatabase, blobs: Blobs) -> None:
        self._directory = directory
        self._blobs = blobs
        self._manifest = directory.manifest

    def _record(self, record: Record) -> None:
        self._manifest.add(record._replace(commit=self._directory.commits))

    def save(self, tenant: str, name: str, blob: Blob) -> NamedTensor:
        with self._directory.transaction():
            old = self._unlink(tenant, name)
            self._blobs.keep(blob)
            row = tenant, name, blob.key, time.time()
            self._directory.query("INSERT INTO names VALUES (?, ?, ?, ?)", *row)
            stored = self._directory.first(
                f"{SELECT_RECORDS} WHERE owner = ? AND name = ?", *row[:2]
            )
            self._directory.after_commit(partial(self._record, Record(*stored)))
            self._blobs.release(old)
        return NamedTensor(name, blob.spec, row[-1], blob.is_resident)

    def find(self, tenant: str, name: str) -> tuple[NamedTensor, Blob]:
        with self._directory.lock:
            sql = "SELECT blob, saved FROM names WHERE owner = ? AND name = ?"
            if not (row := self._directory.first(sql, tenant, name)):
                if self._manifest.has(tenant, name):
                    raise damaged_database(f"it has lost the tensor {quote(name)}")
                raise error("NO_SUCH_TENSOR", f"no tensor is stored as {quote(name)}")
            blob = self._blobs.get(row["blob"])
        blob.keep_cached = True
        return NamedTensor(name, blob.spec, row["saved"], blob.is_resident), blob

    def page(self, tenant: str, prefix: str, after: str, count: int) -> list[NamedTensor]:
        rows: list[Any] = self._directory.query(
            "SELECT name, dtype, shape, saved, blob FROM names JOIN blobs ON blob = id "
            "WHERE owner = ? AND name >= ? AND name != ? ORDER BY name LIMIT ?",
            *(tenant, max(prefix, after), after, count),
        )
        return [
            NamedTensor(name, stored_spec(dtype, shape), saved, self._blobs.is_resident(key))
            for name, dtype, shape, saved, key in rows
            if name.startswith(prefix)
        ]

    def delete(self, tenant: str, name: str) -> bool:
        return self._directory.with_reserve(partial(self._delete, tenant, name))

    def _delete(self, tenant: str, name: str) -> bool:
        with self._directory.transaction():
            old = self._unlink(tenant, name)
            self._directory.after_commit(partial(self._manifest.remove, tenant, name))
            self._blobs.release(old)
        return bool(old)

    def _unlink(self, tenant: str, name: str) -> list[int]:
        sql = "DELETE FROM names WHERE owner = ? AND name = ? RETURNING blob"
        return [key for (key,) in self._directory.query(sql, tenant, name)]
