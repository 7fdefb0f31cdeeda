"""The data directory's format. `docs/data-directory.md` explains it."""

from ndwire.wire import backups

SUSPECT_ALL_UNITS = """
    INSERT OR IGNORE INTO failed_units SELECT job, first FROM units JOIN jobs ON job = seq
    WHERE failed > 0 AND units.state = 'done'
"""
"""Fills `failed_units` where it is not known which of a job's units hold its failures."""

MIGRATIONS = (
    """
    CREATE TABLE blobs (
        id INTEGER PRIMARY KEY, dtype TEXT NOT NULL, shape TEXT NOT NULL, size INTEGER NOT NULL,
        checksum INTEGER NOT NULL, data BLOB
    );
    CREATE TABLE names (
        owner TEXT, name TEXT, blob INTEGER NOT NULL, saved REAL NOT NULL, PRIMARY KEY (owner, name)
    ) WITHOUT ROWID;
    CREATE INDEX names_by_blob ON names (blob);
    CREATE TABLE jobs (
        seq INTEGER PRIMARY KEY AUTOINCREMENT, id TEXT NOT NULL UNIQUE, owner TEXT NOT NULL,
        request_id TEXT NOT NULL, name TEXT NOT NULL, priority INTEGER NOT NULL,
        device TEXT NOT NULL, state TEXT NOT NULL, created REAL NOT NULL, updated REAL NOT NULL,
        items INTEGER NOT NULL DEFAULT 0, succeeded INTEGER NOT NULL DEFAULT 0,
        failed INTEGER NOT NULL DEFAULT 0, bookmark TEXT NOT NULL DEFAULT '',
        UNIQUE (owner, request_id)
    );
    CREATE INDEX jobs_by_state ON jobs (state, updated);
    CREATE INDEX jobs_by_turn ON jobs (priority DESC, updated) WHERE state IN ('queued', 'running');
    CREATE TABLE job_blobs (
        job INTEGER, role TEXT, name TEXT, blob INTEGER NOT NULL, PRIMARY KEY (job, role, name)
    ) WITHOUT ROWID;
    CREATE INDEX job_blobs_by_blob ON job_blobs (blob);
    CREATE TABLE units (
        job INTEGER, first INTEGER, count INTEGER NOT NULL, batch_first INTEGER NOT NULL,
        blob INTEGER NOT NULL, state TEXT NOT NULL, alone INTEGER NOT NULL DEFAULT 0,
        crashes INTEGER NOT NULL DEFAULT 0, PRIMARY KEY (job, first)
    ) WITHOUT ROWID;
    CREATE INDEX units_by_state ON units (state, job, first);
    """,
    f"""
    CREATE TABLE function_names (
        owner TEXT, name TEXT, last_version INTEGER NOT NULL, PRIMARY KEY (owner, name)
    ) WITHOUT ROWID;
    CREATE TABLE functions (
        owner TEXT, name TEXT, version INTEGER, kind TEXT NOT NULL, batched INTEGER NOT NULL,
        published REAL NOT NULL, request_id TEXT NOT NULL, size INTEGER NOT NULL,
        ports TEXT NOT NULL, PRIMARY KEY (owner, name, version)
    ) WITHOUT ROWID;
    CREATE TABLE function_blobs (
        owner TEXT, name TEXT, version INTEGER, tensor TEXT, blob INTEGER NOT NULL,
        PRIMARY KEY (owner, name, version, tensor)
    ) WITHOUT ROWID;
    CREATE INDEX function_blobs_by_blob ON function_blobs (blob);
    CREATE TABLE shares (
        kind TEXT, owner TEXT, name TEXT, reader TEXT, PRIMARY KEY (kind, owner, name, reader)
    ) WITHOUT ROWID;
    CREATE INDEX shares_by_reader ON shares (kind, reader, owner || '/' || name);
    CREATE TABLE appends (
        owner TEXT, request BLOB, saved REAL NOT NULL, dtype TEXT NOT NULL, shape TEXT NOT NULL,
        PRIMARY KEY (owner, request)
    ) WITHOUT ROWID;
    CREATE INDEX appends_by_time ON appends (saved);
    CREATE TABLE failed_units (job INTEGER, first INTEGER, PRIMARY KEY (job, first)) WITHOUT ROWID;
    {SUSPECT_ALL_UNITS};
    CREATE INDEX jobs_by_owner ON jobs (owner, state, updated);
    CREATE TABLE job_details (job INTEGER PRIMARY KEY, queued REAL, started REAL, retry_of TEXT);
    CREATE INDEX job_details_by_source ON job_details (retry_of) WHERE retry_of IS NOT NULL;
    CREATE TABLE outputs (
        job INTEGER PRIMARY KEY, folder TEXT NOT NULL, shards INTEGER NOT NULL,
        written INTEGER NOT NULL DEFAULT 0, planned INTEGER NOT NULL DEFAULT 0,
        closed INTEGER NOT NULL DEFAULT 0
    );
    CREATE TABLE usage (
        day TEXT, owner TEXT, cpu_seconds REAL NOT NULL, gpu_seconds REAL NOT NULL,
        received_bytes INTEGER NOT NULL, sent_bytes INTEGER NOT NULL, requests INTEGER NOT NULL,
        PRIMARY KEY (day, owner)
    ) WITHOUT ROWID;
    """,
)
"""Script i takes a directory from version i to i + 1. One that has been released never changes.

Until its release, the last one may gain tables. Its directory in `tests/jobs/formats` is then
written again.
"""

REFERRING_TABLES = ("names", "job_blobs", "function_blobs")
"""The tables whose column `blob` keeps a blob from being deleted."""

DATABASE, LOG, MARKER = "ndwire.db", "ndwire.db-wal", backups.MARKER
BACKUP_MARKER = "ndwire-backup"
"""A backup has this file until a server first starts on it."""

# SQLite's own table of counters holds the count of durable commits, so that needs no migration.
SELECT_COMMITS = "SELECT coalesce(max(seq), 0) FROM sqlite_sequence WHERE name = 'commits'"
SET_COMMITS = "REPLACE INTO sqlite_sequence (rowid, name, seq) VALUES (0, 'commits', ?)"
