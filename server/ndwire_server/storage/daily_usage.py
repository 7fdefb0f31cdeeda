"""Moves each tenant's usage from the process's ledger to the database, by UTC day."""

import logging
import time
from collections import defaultdict
from contextlib import suppress
from datetime import UTC, date, datetime

from ndwire.errors import Error
from ndwire_server.base.ledger import Ledger, Usage
from ndwire_server.storage.database import Database
from ndwire_server.storage.usage_table import TenantDay

log = logging.getLogger(__name__)

_WRITE_SECONDS = 3.0


def today() -> date:
    return datetime.now(UTC).date()


class DailyUsage:
    """Writes usage every few seconds. Readers also get what is not yet written.

    The database's lock guards its state, so that no reader counts a write twice or not at all.
    """

    def __init__(self, database: Database, ledger: Ledger) -> None:
        self._database = database
        self._ledger = ledger
        self._unwritten = defaultdict[TenantDay, Usage](Usage)
        self._day = today()
        """The day on which the ledger was last emptied, which is the day of what it has now."""
        self._tried_at = time.monotonic()

    def tick(self) -> None:
        """Writes if it is time to. A server calls it several times a second. It never raises."""
        if time.monotonic() - self._tried_at > _WRITE_SECONDS or today() != self._day:
            self._tried_at = time.monotonic()
            # What a full disk refuses waits for the next try. The reserve is for deletes.
            with suppress(Error):
                self._write()

    def close(self) -> None:
        """Writes the rest, even on a full disk."""
        try:
            self._database.with_reserve(self._write)
        except Error as cause:
            log.warning("the latest usage could not be recorded: %s", cause)

    def page(
        self, start: TenantDay, last: date, count: int, tenant: str | None = None
    ) -> list[tuple[TenantDay, Usage]]:
        """As `UsageTable.page`."""
        with self._database.lock:
            self._collect()
            rows = self._database.usage.page(start, last, count, tenant)
            for key, usage in self._unwritten.items():
                if start <= key and key.day <= last and tenant in (None, key.tenant):
                    rows[key] = rows.get(key, Usage()) + usage
        return [(key, rows[key]) for key in sorted(rows)[:count]]

    def totals(self, first: date, last: date) -> dict[str, Usage]:
        """As `UsageTable.totals`."""
        with self._database.lock:
            self._collect()
            totals = self._database.usage.totals(first, last)
            for (day, tenant), usage in self._unwritten.items():
                if first <= day <= last:
                    totals[tenant] = totals.get(tenant, Usage()) + usage
        return totals

    def _collect(self) -> None:
        for tenant, usage in self._ledger.take_usage().items():
            self._unwritten[TenantDay(self._day, tenant)] += usage
        self._day = today()

    def _write(self) -> None:
        with self._database.lock:
            self._collect()
            if self._unwritten:
                with self._database.transaction(durable=False):
                    for key, usage in self._unwritten.items():
                        self._database.usage.add(key, usage)
                self._unwritten.clear()
