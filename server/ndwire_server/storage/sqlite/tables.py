"""The SQL for blobs and names. Jobs and functions have theirs in the files beside this."""

import json
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from typing import Any

from ndwire.errors import Error, error, quote
from ndwire.ops.dtypes import DTYPES
from ndwire.ops.spec import Spec
from ndwire_server.storage.sqlite.errors import damaged_database
from ndwire_server.storage.sqlite.manifest import SELECT_RECORDS, Manifest, NameRecord
from ndwire_server.storage.sqlite.schema import REFERRING_TABLES
from ndwire_server.storage.tables import (
    NO_TENANT,
    AppendTable,
    BlobRow,
    BlobTable,
    DeletedBlob,
    Holder,
    Holding,
    NameRow,
    NameTable,
    Referrer,
)

_SELECT_TENANTS = (
    "SELECT blob, owner FROM names UNION SELECT blob, owner FROM function_blobs "
    "UNION SELECT blob, owner FROM job_blobs JOIN jobs ON job = seq"
)
_SELECT_HOLDINGS = """
    SELECT 'tensor', name, 0, '', saved, blob, size
        FROM names JOIN blobs ON blob = id WHERE owner = ?1
    UNION ALL SELECT 'function', name, version, '', published, blob, blobs.size
        FROM functions JOIN function_blobs USING (owner, name, version) JOIN blobs ON blob = id
        WHERE owner = ?1
    UNION ALL SELECT 'job', jobs.id, 0, jobs.name, created, blob, size
        FROM jobs JOIN job_blobs ON job = seq JOIN blobs ON blob = blobs.id WHERE owner = ?1
"""
_IS_UNUSED = " AND ".join(
    f"NOT EXISTS (SELECT 1 FROM {table} WHERE blob = ?1)" for table in REFERRING_TABLES
)


class SqliteTable:
    """A table whose statements are run by `query`, which is `SqliteDatabase.query`."""

    def __init__(self, query: Callable[..., list[Any]]) -> None:
        self._query = query

    def _row(self, sql: str, *values: object) -> Any:
        """Runs a statement that gives at most one row, and returns that or None."""
        rows = self._query(sql, *values)
        return rows[0] if rows else None

    def _value(self, sql: str, *values: object) -> Any:
        """Runs a statement that gives at most one value, and returns that or None."""
        row = self._row(sql, *values)
        return row[0] if row else None


class RecordedTable(SqliteTable):
    """A table that also copies each committed change to the manifest."""

    def __init__(
        self,
        query: Callable[..., list[Any]],
        after_commit: Callable[[Callable[[], object]], None],
        manifest: Manifest,
    ) -> None:
        super().__init__(query)
        self._after_commit = after_commit
        self._manifest = manifest


def _read_spec(dtype: str, shape: str) -> Spec:
    try:
        return Spec(DTYPES[dtype], json.loads(shape))
    except (KeyError, TypeError, ValueError, Error):
        raise error("DATA_LOSS", "a stored tensor's dtype or shape is damaged") from None


class SqliteBlobTable(SqliteTable, BlobTable):
    def insert(self, row: BlobRow) -> None:
        spec = row.spec
        self._query(
            "INSERT OR IGNORE INTO blobs VALUES (?, ?, ?, ?, ?, ?)",
            *(row.key, spec.dtype.name, json.dumps(spec.shape), spec.nbytes),
            *(row.checksum, row.data),
        )

    def get(self, key: int) -> BlobRow | None:
        row = self._row("SELECT dtype, shape, checksum, data FROM blobs WHERE id = ?", key)
        if not row:
            return None
        dtype, shape, checksum, data = row
        return BlobRow(key=key, spec=_read_spec(dtype, shape), checksum=checksum, data=data)

    def delete_if_unused(self, key: int) -> DeletedBlob | None:
        row = self._row(
            f"DELETE FROM blobs WHERE id = ?1 AND {_IS_UNUSED} "
            "RETURNING size, typeof(data) = 'null'",
            key,
        )
        return DeletedBlob._make(row) if row else None

    def sizes_in_store(self) -> dict[int, int]:
        return dict(self._query("SELECT id, size FROM blobs WHERE typeof(data) = 'null'"))

    def keys_with_data(self) -> Iterator[int]:
        sql, key = "SELECT id, typeof(data) != 'null' FROM blobs WHERE id > ? ORDER BY id", -1
        while rows := self._query(f"{sql} LIMIT 256", key):
            yield from (each for each, has_data in rows if has_data)
            key = rows[-1][0]

    def in_store_by_tenant(self) -> list[tuple[str, int, Spec, int]]:
        found = []
        for tenant, key, dtype, shape, checksum in self._query(
            f"SELECT owner, id, dtype, shape, checksum FROM ({_SELECT_TENANTS}) "
            "JOIN blobs ON blob = id WHERE typeof(data) = 'null'"
        ):
            # A damaged row is reported when its tensor is read.
            with suppress(Error):
                found.append((tenant, key, _read_spec(dtype, shape), checksum))
        return found

    def referrers(self, key: int) -> list[Referrer]:
        rows = self._query(
            "SELECT 'tensor', name, owner FROM names WHERE blob = ?1 UNION "
            "SELECT 'function', name, owner FROM function_blobs WHERE blob = ?1 UNION "
            "SELECT 'job', id, owner FROM job_blobs JOIN jobs ON job = seq WHERE blob = ?1",
            key,
        )
        return list(map(Referrer._make, rows))

    def holdings(self, tenant: str) -> Iterator[Holding]:
        rows = self._query(_SELECT_HOLDINGS, tenant)
        return (Holding(Holder._make(row[:-2]), *row[-2:]) for row in rows)

    def bytes_by_tenant(self) -> dict[str, int]:
        sizes = dict(
            self._query(
                f"SELECT owner, sum(size) FROM ({_SELECT_TENANTS}) JOIN blobs ON blob = id "
                "GROUP BY owner"
            )
        )
        rest = self._value("SELECT coalesce(sum(size), 0) FROM blobs") - sum(sizes.values())
        return sizes | {NO_TENANT: sizes.get(NO_TENANT, 0) + rest}

    def shared_with_removed_jobs(self) -> dict[int, str]:
        return dict(
            self._query(
                f"SELECT blob, owner FROM ({_SELECT_TENANTS}) WHERE blob IN "
                "(SELECT blob FROM job_blobs WHERE job NOT IN (SELECT seq FROM jobs))"
            )
        )


class SqliteNameTable(RecordedTable, NameTable):
    def put(self, tenant: str, row: NameRow) -> int | None:
        old = self._delete_row(tenant, row.name)
        self._query("INSERT INTO names VALUES (?, ?, ?, ?)", tenant, row.name, row.blob, row.saved)
        stored = self._row(f"{SELECT_RECORDS} WHERE owner = ? AND name = ?", tenant, row.name)
        self._after_commit(partial(self._manifest.names.add, NameRecord(*stored)))
        return old

    def get(self, tenant: str, name: str) -> NameRow | None:
        sql = "SELECT name, blob, saved FROM names WHERE owner = ? AND name = ?"
        if row := self._row(sql, tenant, name):
            return NameRow._make(row)
        if self._manifest.names.get(tenant, name):
            raise damaged_database(f"it has lost the tensor {quote(name)}")
        return None

    def page(self, tenant: str, prefix: str, after: str, count: int) -> list[tuple[NameRow, Spec]]:
        rows = self._query(
            "SELECT name, blob, saved, dtype, shape FROM names JOIN blobs ON blob = id "
            "WHERE owner = ? AND name >= ? AND name != ? ORDER BY name LIMIT ?",
            *(tenant, max(prefix, after), after, count),
        )
        return [
            (NameRow(name=name, blob=blob, saved=saved), _read_spec(dtype, shape))
            for name, blob, saved, dtype, shape in rows
            if name.startswith(prefix)
        ]

    def delete(self, tenant: str, name: str) -> int | None:
        self._after_commit(partial(self._manifest.names.remove, tenant, name))
        return self._delete_row(tenant, name)

    def _delete_row(self, tenant: str, name: str) -> int | None:
        sql = "DELETE FROM names WHERE owner = ? AND name = ? RETURNING blob"
        key: int | None = self._value(sql, tenant, name)
        return key


class SqliteAppendTable(SqliteTable, AppendTable):
    def insert(self, tenant: str, request: bytes, saved: float, spec: Spec) -> None:
        values = tenant, request, saved, spec.dtype.name, json.dumps(spec.shape)
        self._query("INSERT INTO appends VALUES (?, ?, ?, ?, ?)", *values)

    def get(self, tenant: str, request: bytes) -> tuple[float, Spec] | None:
        sql = "SELECT saved, dtype, shape FROM appends WHERE owner = ? AND request = ?"
        row = self._row(sql, tenant, request)
        return (row[0], _read_spec(*row[1:])) if row else None

    def delete_before(self, saved: float) -> None:
        self._query(
            "DELETE FROM appends WHERE (owner, request) IN "
            "(SELECT owner, request FROM appends WHERE saved < ? ORDER BY saved LIMIT 8)",
            saved,
        )
