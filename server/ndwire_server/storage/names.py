"""Tensors that are stored under names, which each tenant has its own set of."""

import time
from functools import partial
from typing import NamedTuple

from ndwire.errors import error, quote
from ndwire.ops.spec import Spec
from ndwire_server.storage.blobs import Blob, Blobs
from ndwire_server.storage.database import Database
from ndwire_server.storage.tables import NameRow


class NamedTensor(NamedTuple):
    """What a client is told of a stored tensor."""

    name: str
    spec: Spec
    saved: float
    is_resident: bool


class Names:
    def __init__(self, database: Database, blobs: Blobs) -> None:
        self._database = database
        self._blobs = blobs

    def save(self, tenant: str, name: str, blob: Blob) -> NamedTensor:
        """Stores a blob under a name, durably, in place of any that the name had."""
        with self._database.transaction():
            self._blobs.keep(blob, tenant)
            row = NameRow(name=name, blob=blob.key, saved=time.time())
            if (old := self._database.names.put(tenant, row)) is not None:
                self._blobs.release([old], tenant)
        return self._describe(row, blob.spec)

    def find(self, tenant: str, name: str) -> tuple[NamedTensor, Blob]:
        """Looks a name up. Its blob stays in memory once it is loaded, until room is needed."""
        with self._database.lock:
            if not (row := self._database.names.get(tenant, name)):
                raise error("NO_SUCH_TENSOR", f"no tensor is stored as {quote(name)}")
            blob = self._blobs.get(row.blob)
        blob.keep_cached = True
        return self._describe(row, blob.spec), blob

    def page(self, tenant: str, prefix: str, after: str, count: int) -> list[NamedTensor]:
        """Lists, in order, up to `count` names that have the prefix and come after `after`."""
        rows = self._database.names.page(tenant, prefix, after, count)
        return [self._describe(row, spec) for row, spec in rows]

    def delete(self, tenant: str, name: str) -> bool:
        """Deletes a name, even on a full disk, and returns whether it existed."""
        return self._database.with_reserve(partial(self._delete, tenant, name))

    def _delete(self, tenant: str, name: str) -> bool:
        with self._database.transaction():
            if (old := self._database.names.delete(tenant, name)) is not None:
                self._blobs.release([old], tenant)
        return old is not None

    def _describe(self, row: NameRow, spec: Spec) -> NamedTensor:
        is_resident = self._blobs.is_resident(row.blob)
        return NamedTensor(name=row.name, spec=spec, saved=row.saved, is_resident=is_resident)
