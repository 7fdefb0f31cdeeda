"""The SQL for jobs' output folders."""

from ndwire_server.storage.output_table import OutputRow, OutputTable
from ndwire_server.storage.sqlite.tables import SqliteTable


class SqliteOutputTable(SqliteTable, OutputTable):
    def get(self, seq: int) -> OutputRow | None:
        row = self._row("SELECT * FROM outputs WHERE job = ?", seq)
        return OutputRow._make(row) if row else None

    def unclosed(self) -> list[OutputRow]:
        return list(map(OutputRow._make, self._query("SELECT * FROM outputs WHERE NOT closed")))

    def plan(self, seq: int, planned: int) -> None:
        self._query("UPDATE outputs SET planned = ? WHERE job = ?", planned, seq)

    def advance(self, seq: int, written: int, shards: int) -> None:
        sql = "UPDATE outputs SET written = ?, shards = ? WHERE job = ?"
        self._query(sql, written, shards, seq)

    def close(self, seq: int) -> None:
        self._query("UPDATE outputs SET closed = 1 WHERE job = ?", seq)
