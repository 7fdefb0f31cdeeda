"""A server whose database reports damage whenever jobs are counted.

Damage to a running server's file would not do, since SQLite has so small a one in its cache.
"""

import sqlite3
import sys

from ndwire.cli import main


class Damaged(sqlite3.Connection):
    def execute(self, sql, *values):
        if sql.startswith("SELECT state, sum(jobs)"):
            damage = sqlite3.DatabaseError("database disk image is malformed")
            damage.sqlite_errorcode = sqlite3.SQLITE_CORRUPT
            raise damage
        return super().execute(sql, *values)


connect = sqlite3.connect
sqlite3.connect = lambda *arguments, **options: connect(*arguments, **options, factory=Damaged)
sys.exit(main())
