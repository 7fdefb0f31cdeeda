"""The SQL for published functions and for sharing."""

from collections.abc import Mapping
from functools import partial

from ndwire.errors import quote
from ndwire_server.storage.function_tables import (
    Audience,
    FunctionRow,
    FunctionTable,
    SharedKind,
    SharedName,
    ShareTable,
)
from ndwire_server.storage.sqlite.errors import damaged_database
from ndwire_server.storage.sqlite.manifest import VersionRecord, function_record
from ndwire_server.storage.sqlite.tables import RecordedTable, SqliteTable

_IS_NAME = "owner = ? AND name = ?"
_IS_VERSION = f"{_IS_NAME} AND version = ?"
_FULL_NAME = "owner || '/' || name"
# The reader that stands for all tenants. No audience can name it.
_EVERYONE = ""


class SqliteFunctionTable(RecordedTable, FunctionTable):
    def insert(self, row: FunctionRow, blobs: Mapping[str, int]) -> FunctionRow:
        version = self._value(
            "INSERT INTO function_names VALUES (?, ?, 1) ON CONFLICT (owner, name) "
            "DO UPDATE SET last_version = last_version + 1 RETURNING last_version",
            *(row.owner, row.name),
        )
        row = row._replace(version=version)
        self._query("INSERT INTO functions VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?)", *row)
        for tensor, key in blobs.items():
            self._query("INSERT INTO function_blobs VALUES (?, ?, ?, ?, ?)", *row[:3], tensor, key)
        self._after_commit(partial(self._manifest.versions.add, VersionRecord(*row[:3])))
        self._after_commit(partial(self._manifest.functions.add, function_record(self._query, row)))
        return row

    def get(self, owner: str, name: str, version: int) -> FunctionRow:
        found = self._row(f"SELECT * FROM functions WHERE {_IS_VERSION}", owner, name, version)
        if not found:
            raise damaged_database(f"it has lost the function {quote(name)}")
        row = FunctionRow._make(found)
        return row._replace(batched=bool(row.batched))

    def blobs(self, row: FunctionRow) -> dict[str, int]:
        sql = f"SELECT tensor, blob FROM function_blobs WHERE {_IS_VERSION}"
        return dict(self._query(sql, *row[:3]))

    def versions(self, owner: str, name: str) -> tuple[int, ...]:
        sql = f"SELECT version FROM functions WHERE {_IS_NAME} ORDER BY version"
        versions = tuple(version for (version,) in self._query(sql, owner, name))
        last = self._manifest.versions.get(owner, name)
        if last and last.last_version not in versions and self._manifest.functions.get(*last[:3]):
            raise damaged_database(f"it has lost the function {quote(name)}")
        return versions

    def by_request(self, owner: str, name: str, request_id: str) -> int | None:
        sql = f"SELECT version FROM functions WHERE {_IS_NAME} AND request_id = ?"
        version: int | None = self._value(sql, owner, name, request_id)
        return version

    def names(self, owner: str, after: str, count: int) -> list[str]:
        sql = "SELECT DISTINCT name FROM functions WHERE owner = ? AND name > ? ORDER BY 1 LIMIT ?"
        return [name for (name,) in self._query(sql, owner, after, count)]

    def delete(self, owner: str, name: str, version: int) -> set[int]:
        self._after_commit(partial(self._manifest.functions.remove, owner, name, version))
        self._query(f"DELETE FROM functions WHERE {_IS_VERSION}", owner, name, version)
        sql = f"DELETE FROM function_blobs WHERE {_IS_VERSION} RETURNING blob"
        return {key for (key,) in self._query(sql, owner, name, version)}


class SqliteShareTable(SqliteTable, ShareTable):
    def put(self, kind: SharedKind, shared: SharedName, audience: Audience) -> None:
        self._query(f"DELETE FROM shares WHERE kind = ? AND {_IS_NAME}", kind, *shared)
        for reader in [*audience.tenants, *[_EVERYONE] * audience.everyone]:
            self._query("INSERT INTO shares VALUES (?, ?, ?, ?)", kind, *shared, reader)

    def get(self, kind: SharedKind, shared: SharedName) -> Audience:
        rows = self._query(
            f"SELECT reader FROM shares WHERE kind = ? AND {_IS_NAME}", kind, *shared
        )
        readers = frozenset(reader for (reader,) in rows)
        return Audience(readers - {_EVERYONE}, _EVERYONE in readers)

    def find(self, kind: SharedKind, reader: str, full_name: str) -> SharedName | None:
        row = self._row(
            "SELECT owner, name FROM shares INDEXED BY shares_by_reader "
            f"WHERE kind = ? AND reader IN (?, ?) AND {_FULL_NAME} = ? "
            "ORDER BY length(owner) DESC LIMIT 1",
            *(kind, reader, _EVERYONE, full_name),
        )
        return SharedName._make(row) if row else None

    def page(
        self, kind: SharedKind, reader: str, prefix: str, after: str, count: int
    ) -> list[SharedName]:
        found: dict[str, SharedName] = {}
        for audience in (reader, _EVERYONE):
            rows = self._query(
                "SELECT owner, name FROM shares INDEXED BY shares_by_reader "
                f"WHERE kind = ? AND reader = ? AND {_FULL_NAME} >= ? AND {_FULL_NAME} != ? "
                f"AND owner != ? ORDER BY {_FULL_NAME} LIMIT ?",
                *(kind, audience, max(prefix, after), after, reader, count),
            )
            found |= {shared.in_full: shared for shared in map(SharedName._make, rows)}
        return [found[name] for name in sorted(found)[:count] if name.startswith(prefix)]
