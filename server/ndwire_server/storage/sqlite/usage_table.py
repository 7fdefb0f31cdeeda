"""The SQL for usage by tenant and day."""

from dataclasses import astuple, fields
from datetime import date

from ndwire_server.base.ledger import Usage
from ndwire_server.storage.sqlite.tables import SqliteTable
from ndwire_server.storage.usage_table import TenantDay, UsageTable

_COLUMNS = [field.name for field in fields(Usage)]
_INCREMENTS = ", ".join(f"{column} = {column} + excluded.{column}" for column in _COLUMNS)
_SUMS = ", ".join(f"sum({column})" for column in _COLUMNS)


class SqliteUsageTable(SqliteTable, UsageTable):
    def add(self, key: TenantDay, usage: Usage) -> None:
        self._query(
            "INSERT INTO usage VALUES (?, ?, ?, ?, ?, ?, ?) "
            f"ON CONFLICT (day, owner) DO UPDATE SET {_INCREMENTS}",
            *(key.day.isoformat(), key.tenant, *astuple(usage)),
        )

    def page(
        self, start: TenantDay, last: date, count: int, tenant: str | None
    ) -> dict[TenantDay, Usage]:
        rows = self._query(
            "SELECT * FROM usage WHERE (day, owner) >= (?, ?) AND day <= ? "
            "AND owner = coalesce(?, owner) ORDER BY day, owner LIMIT ?",
            *(start.day.isoformat(), start.tenant, last.isoformat(), tenant, count),
        )
        return {
            TenantDay(date.fromisoformat(day), owner): Usage(*rest) for day, owner, *rest in rows
        }

    def totals(self, first: date, last: date) -> dict[str, Usage]:
        sql = f"SELECT owner, {_SUMS} FROM usage WHERE day BETWEEN ? AND ? GROUP BY owner"
        rows = self._query(sql, first.isoformat(), last.isoformat())
        return {tenant: Usage(*rest) for tenant, *rest in rows}
