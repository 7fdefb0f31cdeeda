"""The SQL for jobs, their blobs and their units."""

import sqlite3
import time
from collections.abc import Sized
from itertools import takewhile

from ndwire.wire.jobs import FINAL, MAX_ITEMS
from ndwire_server.storage.sqlite.tables import SqliteTable
from ndwire_server.storage.tables import (
    NO_TENANT,
    FinishedUnit,
    Job,
    JobBlobTable,
    JobFilter,
    JobOptions,
    JobPlace,
    JobTable,
    StateTotals,
    UnitRow,
    UnitTable,
)

# The casts keep a damaged time, which the check for damage cannot see, from failing a listing.
_SELECT_JOBS = (
    "SELECT jobs.*, coalesce((SELECT folder FROM outputs WHERE job = seq), ''), "
    "CAST(queued AS REAL), CAST(started AS REAL), CAST(retry_of AS TEXT) "
    "FROM jobs LEFT JOIN job_details ON job = seq"
)
# SQLite's `lower` knows only ASCII, but is much faster than a call to Python.
_FOLDED_NAME = (
    "CASE length(name) WHEN length(CAST(name AS BLOB)) THEN lower(name) "
    "ELSE casefold(CAST(name AS BLOB)) END"
)
_FINISHED_COLUMNS = "first, count, blob, coalesce(size, 0)"
# Where the unit that holds item ?2 of job ?1 begins.
_FIRST_OF_ITEM = "coalesce((SELECT max(first) FROM units WHERE job = ?1 AND first <= ?2), 0)"
# Whether a row of `job_blobs` is of no more use to its job, which is final or has no `state`.
_IS_UNNEEDED = (
    "(state IS NULL OR role = 'input' OR (role != 'result' AND state != 'completed_with_failures'))"
)


def _placeholders(values: Sized) -> str:
    return ", ".join("?" * len(values))


def _add_to_totals(row: str, sign: str) -> str:
    return f"""
        INSERT INTO job_totals VALUES ({row}.owner, {row}.state, {sign}1,
            {sign}{row}.items, {sign}{row}.succeeded, {sign}{row}.failed)
        ON CONFLICT (owner, state) DO UPDATE SET jobs = jobs + excluded.jobs,
            items = items + excluded.items, succeeded = succeeded + excluded.succeeded,
            failed = failed + excluded.failed;
    """


def prepare_connection(db: sqlite3.Connection) -> None:
    """Gives a connection what `SqliteJobTable` needs beyond the format. All of it is in memory.

    Triggers keep the sums of each tenant's jobs, so a transaction that fails undoes those too.
    """
    db.create_function("casefold", 1, lambda name: name.decode().casefold(), deterministic=True)
    add, subtract = _add_to_totals("new", "+"), _add_to_totals("old", "-")
    db.executescript(f"""
        CREATE TEMP TABLE job_totals (
            owner, state, jobs, items, succeeded, failed, PRIMARY KEY (owner, state)
        ) WITHOUT ROWID;
        INSERT INTO job_totals SELECT owner, state, count(), sum(items), sum(succeeded), sum(failed)
            FROM jobs GROUP BY owner, state;
        CREATE TEMP TRIGGER job_added AFTER INSERT ON jobs BEGIN {add} END;
        CREATE TEMP TRIGGER job_changed AFTER UPDATE ON jobs BEGIN {subtract} {add} END;
        CREATE TEMP TRIGGER job_deleted AFTER DELETE ON jobs BEGIN {subtract} END;
    """)


def _matching(search: str) -> tuple[str, list[str]]:
    """Returns the condition for `JobFilter.search`, and its values."""
    if not search:
        return "TRUE", []
    return f"(instr({_FOLDED_NAME}, ?) OR instr(id, ?) = 1)", [search.casefold()] * 2


class SqliteJobTable(SqliteTable, JobTable):
    def insert(
        self, *, job_id: str, tenant: str, request_id: str, options: JobOptions, bookmark: str
    ) -> Job:
        now = time.time()
        row = self._row(
            "INSERT INTO jobs (id, owner, request_id, name, priority, device, state, "
            "created, updated, bookmark) VALUES (?, ?, ?, ?, ?, ?, 'submitting', ?, ?, ?) "
            "RETURNING *",
            *(job_id, tenant, request_id, options.name, options.priority, options.device),
            *(now, now, bookmark),
        )
        job = Job._make((*row, options.output, None, None, options.retry_of))
        if job.retry_of:
            self._set_detail(job.seq, "retry_of", job.retry_of)
        if job.output:
            sql = "INSERT INTO outputs (job, folder, shards) VALUES (?, ?, ?)"
            self._query(sql, job.seq, job.output, options.first_shard)
        return job

    def _set_detail(self, seq: int, column: str, value: object) -> None:
        self._query(
            f"INSERT INTO job_details (job, {column}) VALUES (?1, ?2) "
            f"ON CONFLICT (job) DO UPDATE SET {column} = ?2",
            *(seq, value),
        )

    def _find(self, condition: str, *values: object) -> Job | None:
        row = self._row(f"{_SELECT_JOBS} WHERE {condition} LIMIT 1", *values)
        return Job._make(row) if row else None

    def by_seq(self, seq: int) -> Job | None:
        return self._find("seq = ?", seq)

    def by_id(self, job_id: str) -> Job | None:
        return self._find("id = ?", job_id)

    def by_request(self, tenant: str, request_id: str) -> Job | None:
        return self._find("owner = ? AND request_id = ?", tenant, request_id)

    def updated_before(self, state: str, moment: float) -> Job | None:
        return self._find("state = ? AND updated < ?", state, moment)

    def newest(self, wanted: JobFilter, count: int, before: int) -> list[Job]:
        matches, texts = _matching(wanted.search)
        # A plus keeps SQLite from a column's index, so that it reads by `seq` and need not sort.
        rows = self._query(
            f"{_SELECT_JOBS} WHERE +owner = coalesce(?, owner) "
            f"AND +state IN ({_placeholders(wanted.states)}) AND seq < ? AND {matches} "
            "ORDER BY seq DESC LIMIT ?",
            *(wanted.tenant, *wanted.states, before, *texts, count),
        )
        return list(map(Job._make, rows))

    def beyond(self, wanted: JobFilter, place: JobPlace, count: int, rising: bool) -> list[Job]:
        matches, texts = _matching(wanted.search)
        owners = [] if wanted.tenant is None else [wanted.tenant]
        index = "jobs_by_owner WHERE owner = ? AND" if owners else "jobs_by_state WHERE"
        sign, direction = (">", "ASC") if rising else ("<", "DESC")
        jobs = list[Job]()
        # One state's jobs are in an index by when they ended, so only that many are read.
        for state in wanted.states:
            columns, start = (["updated", "seq"], place) if state in FINAL else (["seq"], place[1:])
            order = ", ".join(f"{column} {direction}" for column in columns)
            rows = self._query(
                f"{_SELECT_JOBS} WHERE seq IN (SELECT seq FROM jobs INDEXED BY {index} state = ? "
                f"AND ({', '.join(columns)}) {sign} ({_placeholders(columns)}) AND {matches} "
                f"ORDER BY {order} LIMIT ?)",
                *(*owners, state, *start, *texts, count),
            )
            jobs += map(Job._make, rows)
        # A job whose state changed between two queries was found twice.
        latest = {job.seq: job for job in jobs}.values()
        return sorted(latest, key=lambda job: job.place, reverse=not rising)[:count]

    def retries(self, job_id: str, count: int) -> list[Job]:
        sql = f"{_SELECT_JOBS} WHERE retry_of = ? ORDER BY job DESC LIMIT ?"
        return list(map(Job._make, self._query(sql, job_id, count)))

    def runnable(self) -> list[Job]:
        sql = f"{_SELECT_JOBS} WHERE state IN ('queued', 'running') ORDER BY updated, seq"
        return list(map(Job._make, self._query(sql)))

    def unpurged(self) -> dict[int, str]:
        rows = self._query(
            "SELECT job, coalesce(owner, ?) FROM ("
            "SELECT job FROM units UNION SELECT job FROM job_blobs EXCEPT SELECT seq FROM jobs "
            f"UNION SELECT job FROM job_blobs JOIN jobs ON job = seq WHERE {_IS_UNNEEDED}"
            ") LEFT JOIN jobs ON job = seq "
            f"WHERE seq IS NULL OR state IN ({_placeholders(FINAL)})",
            *(NO_TENANT, *FINAL),
        )
        return dict(rows)

    def totals(self, tenant: str | None = None) -> list[StateTotals]:
        rows = self._query(
            "SELECT state, sum(jobs), sum(items), sum(succeeded), sum(failed) FROM job_totals "
            "WHERE owner = coalesce(?, owner) AND jobs GROUP BY state",
            tenant,
        )
        return list(map(StateTotals._make, rows))

    def set_state(self, seq: int, state: str) -> None:
        self._query("UPDATE jobs SET state = ?, updated = ? WHERE seq = ?", state, time.time(), seq)

    def set_queued(self, seq: int) -> None:
        self.set_state(seq, "queued")
        self._set_detail(seq, "queued", time.time())

    def set_started(self, seq: int) -> None:
        self._set_detail(seq, "started", time.time())

    def add_items(self, seq: int, items: int, bookmark: str) -> None:
        sql = "UPDATE jobs SET items = items + ?, bookmark = ? WHERE seq = ?"
        self._query(sql, items, bookmark, seq)

    def add_results(self, seq: int, succeeded: int, failed: int) -> None:
        sql = "UPDATE jobs SET succeeded = succeeded + ?, failed = failed + ? WHERE seq = ?"
        self._query(sql, succeeded, failed, seq)

    def delete(self, seq: int) -> None:
        self._query("DELETE FROM jobs WHERE seq = ?", seq)
        self._query("DELETE FROM job_details WHERE job = ?", seq)
        self._query("DELETE FROM outputs WHERE job = ?", seq)


class SqliteJobBlobTable(SqliteTable, JobBlobTable):
    def insert(self, seq: int, role: str, name: str, key: int) -> bool:
        sql = "INSERT OR IGNORE INTO job_blobs VALUES (?, ?, ?, ?) RETURNING 1"
        return bool(self._query(sql, seq, role, name, key))

    def get(self, seq: int, role: str, name: str) -> int | None:
        sql = "SELECT blob FROM job_blobs WHERE job = ? AND role = ? AND name = ?"
        key: int | None = self._value(sql, seq, role, name)
        return key

    def delete(self, seq: int, role: str, name: str) -> None:
        sql = "DELETE FROM job_blobs WHERE job = ? AND role = ? AND name = ?"
        self._query(sql, seq, role, name)

    def page(self, seq: int, role: str, after: str, count: int) -> list[tuple[str, int]]:
        return self._query(
            "SELECT name, blob FROM job_blobs WHERE job = ? AND role = ? AND name > ? "
            "ORDER BY name LIMIT ?",
            *(seq, role, after, count),
        )

    def delete_inputs(self, seq: int, batch_first: int) -> list[int]:
        # Their names are BATCH_FIRST/BLOB, and "0" is the character after "/".
        rows = self._query(
            "DELETE FROM job_blobs WHERE job = ? AND role = 'input' AND name > ? AND name < ? "
            "RETURNING blob",
            *(seq, f"{batch_first}/", f"{batch_first}0"),
        )
        return [key for (key,) in rows]

    def delete_unneeded(self, seq: int, limit: int) -> list[int]:
        rows = self._query(
            "DELETE FROM job_blobs WHERE job = ?1 AND (role, name) IN (SELECT role, job_blobs.name "
            f"FROM job_blobs LEFT JOIN jobs ON job = seq WHERE job = ?1 AND {_IS_UNNEEDED} "
            "LIMIT ?2) RETURNING blob",
            *(seq, limit),
        )
        return [key for (key,) in rows]


class SqliteUnitTable(SqliteTable, UnitTable):
    def put(self, seq: int, row: UnitRow) -> None:
        self._query(
            "REPLACE INTO units (job, first, count, batch_first, blob, alone, crashes, state) "
            "VALUES (?, ?, ?, ?, ?, ?, ?, 'waiting')",
            *(seq, *row),
        )

    def first_waiting(self, seq: int) -> UnitRow | None:
        row = self._row(
            "SELECT first, count, batch_first, blob, alone, crashes FROM units "
            "INDEXED BY units_by_state WHERE state = 'waiting' AND job = ? ORDER BY first LIMIT 1",
            seq,
        )
        return UnitRow._make(row) if row else None

    def is_last_of_batch(self, seq: int, first: int, batch_first: int) -> bool:
        return not self._query(
            "SELECT 1 FROM units WHERE state IN ('waiting', 'running') AND job = ?1 "
            "AND first >= ?2 AND first < ?2 + ?3 AND batch_first = ?2 AND first != ?4 LIMIT 1",
            *(seq, batch_first, MAX_ITEMS, first),
        )

    def finished(self, seq: int, start: int, count: int) -> list[FinishedUnit]:
        rows = self._query(
            f"SELECT {_FINISHED_COLUMNS}, state FROM units LEFT JOIN blobs ON blob = id "
            f"WHERE job = ?1 AND first + count > ?2 AND first >= {_FIRST_OF_ITEM} "
            "ORDER BY first LIMIT ?3",
            *(seq, start, count),
        )
        return [FinishedUnit._make(row[:-1]) for row in takewhile(lambda x: x[-1] == "done", rows)]

    def next_done(self, seq: int, start: int, count: int) -> list[FinishedUnit]:
        rows = self._query(
            f"SELECT {_FINISHED_COLUMNS} FROM units LEFT JOIN blobs ON blob = id "
            "WHERE state = 'done' AND job = ? AND first >= ? ORDER BY first LIMIT ?",
            *(seq, start, count),
        )
        return list(map(FinishedUnit._make, rows))

    def with_failures(
        self, seq: int, start: int, count: int, past_gaps: bool = False
    ) -> list[FinishedUnit]:
        not_done = self._value(
            "SELECT min(first) FROM units INDEXED BY units_by_state "
            f"WHERE state IN ('waiting', 'running') AND job = ?1 AND first >= {_FIRST_OF_ITEM}",
            *(seq, start),
        )
        rows = self._query(
            f"SELECT {_FINISHED_COLUMNS} FROM failed_units CROSS JOIN units USING (job, first) "
            "LEFT JOIN blobs ON blob = id WHERE job = ?1 AND first + count > ?2 "
            f"AND state = 'done' AND first >= {_FIRST_OF_ITEM} AND first < coalesce(?3, 1 << 62) "
            "ORDER BY first LIMIT ?4",
            *(seq, start, None if past_gaps else not_done, count),
        )
        return list(map(FinishedUnit._make, rows))

    def running_items(self) -> int:
        return int(self._value("SELECT coalesce(sum(count), 0) FROM units WHERE state = 'running'"))

    def _update(self, seq: int, first: int, changes: str, *values: object) -> None:
        self._query(f"UPDATE units SET {changes} WHERE job = ? AND first = ?", *values, seq, first)

    def set_state(self, seq: int, first: int, state: str) -> None:
        self._update(seq, first, "state = ?", state)

    def set_items(self, seq: int, first: int, items: int) -> None:
        self._update(seq, first, "count = ?", items)

    def set_done(self, seq: int, first: int, results: int) -> None:
        self._update(seq, first, "state = 'done', blob = ?", results)

    def set_has_failures(self, seq: int, first: int) -> None:
        self._query("INSERT OR IGNORE INTO failed_units VALUES (?, ?)", seq, first)

    def requeue_running(self) -> None:
        self._query("UPDATE units SET state = 'waiting' WHERE state = 'running'")

    def running(self) -> list[tuple[int, UnitRow]]:
        rows = self._query(
            "SELECT job, first, count, batch_first, blob, alone, crashes FROM units "
            "WHERE state = 'running'"
        )
        return [(seq, UnitRow._make(row)) for seq, *row in rows]

    def delete_in_states(self, seq: int, *states: str) -> None:
        sql = f"DELETE FROM units WHERE state IN ({_placeholders(states)}) AND job = ?"
        self._query(sql, *states, seq)

    def delete_some(self, seq: int, limit: int) -> int:
        for table in ("failed_units", "units"):
            rows = self._query(
                f"DELETE FROM {table} WHERE job = ?1 AND first IN "
                f"(SELECT first FROM {table} WHERE job = ?1 LIMIT ?2) RETURNING 1",
                *(seq, limit),
            )
        return len(rows)
