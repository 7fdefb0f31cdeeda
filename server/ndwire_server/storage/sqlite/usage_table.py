"""The SQL for usage by tenant and day."""

from datetime import date

from ndwire_server.storage.sqlite.tables import SqliteTable
from ndwire_server.storage.usage_table import TenantDay, UsageTable, Used

_INCREMENTS = ", ".join(f"{column} = {column} + excluded.{column}" for column in Used._fields)
_SUMS = ", ".join(f"sum({column})" for column in Used._fields)


class SqliteUsageTable(SqliteTable, UsageTable):
    def add(self, key: TenantDay, used: Used) -> None:
        self._query(
            "INSERT INTO usage VALUES (?, ?, ?, ?, ?, ?, ?) "
            f"ON CONFLICT (day, owner) DO UPDATE SET {_INCREMENTS}",
            *(key.day.isoformat(), key.tenant, *used),
        )

    def page(self, start: TenantDay, last: date, count: int) -> dict[TenantDay, Used]:
        rows = self._query(
            "SELECT * FROM usage WHERE (day, owner) >= (?, ?) AND day <= ? "
            "ORDER BY day, owner LIMIT ?",
            *(start.day.isoformat(), start.tenant, last.isoformat(), count),
        )
        return {
            TenantDay(date.fromisoformat(day), tenant): Used(*used) for day, tenant, *used in rows
        }

    def totals(self, first: date, last: date) -> dict[str, Used]:
        sql = f"SELECT owner, {_SUMS} FROM usage WHERE day BETWEEN ? AND ? GROUP BY owner"
        rows = self._query(sql, first.isoformat(), last.isoformat())
        return {tenant: Used(*used) for tenant, *used in rows}
