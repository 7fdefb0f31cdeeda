"""Tensors that are stored under names, which each tenant has its own set of, and may share."""

import hashlib
import threading
import time
import weakref
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

from ndwire.errors import Error, error, quote
from ndwire.ops.spec import Spec, invalid
from ndwire.wire.tensors import Array, spec_of
from ndwire_server.storage.blobs import Blob, Blobs
from ndwire_server.storage.database import Database
from ndwire_server.storage.function_tables import NOBODY, Audience, SharedName
from ndwire_server.storage.tables import NameRow

# How long a repeat of an append is recognised.
_REPEAT_SECONDS = 3600.0


class NamedTensor(NamedTuple):
    """What a client is told of a stored tensor."""

    name: str
    spec: Spec
    saved: float
    is_resident: bool


def _unknown(name: str) -> Error:
    return error("NO_SUCH_TENSOR", f"no tensor is stored as {quote(name)}")


def _check_rows(name: str, spec: Spec, rows: Spec) -> None:
    if not spec.ndim:
        raise invalid(f"{quote(name)} is 0-d, so it has no rows to add to")
    if (rows.dtype, rows.ndim, rows.shape[1:]) != (spec.dtype, spec.ndim, spec.shape[1:]):
        wanted = ", ".join(map(str, ("N", *spec.shape[1:])))
        hint = "; give one row as row[None]" * (rows.shape == spec.shape[1:])
        raise invalid(
            f"{quote(name)} is {spec}, so its new rows must be {spec.dtype}[{wanted}], "
            f"not {rows}{hint}"
        )


class Names:
    def __init__(self, database: Database, blobs: Blobs) -> None:
        self._database = database
        self._blobs = blobs
        self._appending = weakref.WeakValueDictionary[tuple[str, str], threading.Semaphore]()

    def save(self, tenant: str, name: str, blob: Blob) -> NamedTensor:
        """Stores a blob under a name, durably, in place of any that the name had."""
        with self._database.transaction():
            row = self._put(tenant, name, blob)
        return self._describe(row, blob.spec)

    def _put(self, tenant: str, name: str, blob: Blob) -> NameRow:
        self._blobs.keep(blob, tenant)
        row = NameRow(name=name, blob=blob.key, saved=time.time())
        if (old := self._database.names.put(tenant, row)) is not None:
            self._blobs.release([old], tenant)
        return row

    def append(
        self, tenant: str, name: str, rows: Callable[[], Array], request_id: str
    ) -> NamedTensor:
        """Adds rows to a name's tensor, durably. A repeat of a `request_id` adds none."""
        request = hashlib.sha256(repr((name, request_id)).encode()).digest()[:16]
        with self._database.lock:
            turn = self._appending.setdefault((tenant, name), threading.Semaphore())
        with turn:
            if request_id and (earlier := self._database.appends.get(tenant, request)):
                return NamedTensor(name=name, spec=earlier[1], saved=earlier[0], is_resident=False)
            array, entry = rows(), None
            while not entry:
                entry = self._append(tenant, name, array, request if request_id else None)
        return entry

    def _append(
        self, tenant: str, name: str, rows: Array, request: bytes | None
    ) -> NamedTensor | None:
        """Returns None, and changes nothing, if the name is saved or deleted meanwhile."""
        database = self._database
        with database.lock:
            if not database.names.get(tenant, name):
                if database.shares.find("tensor", tenant, name):
                    raise invalid(f"{quote(name)} is shared, and only its owner can append")
                raise error(
                    "NO_SUCH_TENSOR", f"{_unknown(name)}; put it first, with no rows if need be"
                )
            entry, old = self.find(tenant, name)
        _check_rows(name, old.spec, spec_of(rows))
        if not len(rows):
            return entry
        blob = self._blobs.append(old, rows, tenant)
        is_kept = False
        try:
            with database.transaction():
                if not (now := database.names.get(tenant, name)) or now.blob != old.key:
                    return None
                row = self._put(tenant, name, blob)
                database.appends.delete_before(row.saved - _REPEAT_SECONDS)
                if request:
                    database.appends.insert(tenant, request, row.saved, blob.spec)
            is_kept = True
        finally:
            # A traceback would keep it, and the next append would find the file's end taken.
            if blob.removal and not is_kept:
                blob.removal()
        return self._describe(row, blob.spec)

    def find(self, tenant: str, name: str) -> tuple[NamedTensor, Blob]:
        """Looks up a name of the tenant's own, or else one that is shared with it as "owner/name".

        The blob stays in memory once it is loaded, until room is needed.
        """
        with self._database.lock:
            owner, row = tenant, self._database.names.get(tenant, name)
            if not row and (shared := self._database.shares.find("tensor", tenant, name)):
                owner, row = shared.owner, self._database.names.get(*shared)
            if not row:
                raise _unknown(name)
            blob = self._blobs.get(row.blob)
        blob.keep_cached, blob.owner = True, owner
        return self._describe(row._replace(name=name), blob.spec), blob

    def owns(self, tenant: str, name: str) -> bool:
        return bool(self._database.names.get(tenant, name))

    def audience(self, owner: str, name: str) -> Audience:
        return self._database.shares.get("tensor", SharedName(owner, name))

    def share(self, tenant: str, name: str, audience: Audience) -> None:
        """Sets who else may read a name, whatever value it is given, until it is deleted."""
        share = partial(self._share, tenant, name, audience)
        # Revoking must work on a full disk, but nothing else may use up the reserve.
        if audience.is_within(self.audience(tenant, name)):
            self._database.with_reserve(share)
        else:
            share()

    def _share(self, tenant: str, name: str, audience: Audience) -> None:
        with self._database.transaction():
            if not self._database.names.get(tenant, name):
                raise _unknown(name)
            self._database.shares.put("tensor", SharedName(tenant, name), audience)

    def shared_page(self, tenant: str, prefix: str, after: str, count: int) -> list[NamedTensor]:
        """As `page`, for the tensors that others share with the tenant."""
        entries = []
        with self._database.lock:
            for shared in self._database.shares.page("tensor", tenant, prefix, after, count):
                ((row, spec),) = self._database.names.page(*shared, after="", count=1)
                entries.append(self._describe(row._replace(name=shared.in_full), spec))
        return entries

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
                self._database.shares.put("tensor", SharedName(tenant, name), NOBODY)
                self._blobs.release([old], tenant)
        return old is not None

    def _describe(self, row: NameRow, spec: Spec) -> NamedTensor:
        is_resident = self._blobs.is_resident(row.blob)
        return NamedTensor(name=row.name, spec=spec, saved=row.saved, is_resident=is_resident)
