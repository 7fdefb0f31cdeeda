"""The SQL for jobs' output folders."""

from ndwire_server.storage.output_table import OutputRow, OutputTable
from ndwire_server.storage.sqlite.tables import SqliteTable


class SqliteOutputTable(SqliteTable, OutputTable):
    def get(self, seq: int) -> OutputRow | None:
        row = self._row("SELECT * FROM outputs WHERE job = ?", seq)
        return OutputRow._make(row) if row else None

    def unclosed(self) -> list[OutputRow]:
        return list(map(OutputRow._make, self._query("SELECT * FROM outputs WHERE NOT closed")))

    def add_shard(self, seq: int, written: int) -> None:
        sql = "UPDATE outputs SET written = ?, shards = shards + 1 WHERE job = ?"
        self._query(sql, written, seq)

    def close(self, seq: int) -> None:
        self._query("UPDATE outputs SET closed = 1 WHERE job = ?", seq)
