"""Counts the bytes of blobs, in all and by tenant, and refuses those that would pass a limit."""

import threading
from collections import defaultdict

from ndwire.errors import error, format_size, quote
from ndwire_server.base.quotas import Quotas
from ndwire_server.storage.database import Database
from ndwire_server.storage.disk import HEADROOM
from ndwire_server.storage.tables import NO_TENANT

_MAKE_ROOM = "delete jobs or tensors or functions, or on a cluster drop remote arrays"


class DiskQuota:
    """Enforces `limit`, which is --disk-limit, the disk's own size, and each tenant's quota.

    The counts start from the database, and also cover the blobs that have no row.
    """

    def __init__(self, database: Database, limit: int | None, quotas: Quotas) -> None:
        self._database = database
        self._quotas = quotas
        self.limit = limit
        self._used_by = defaultdict(int, database.blobs.bytes_by_tenant())
        self.used = sum(self._used_by.values())
        # Reentrant, because a blob's finalizer may run in the middle of anything.
        self.lock = threading.RLock()

    @property
    def free(self) -> int:
        """What the disk and `limit` have left."""
        return self._within_limit(self._database.blob_store.free_bytes())

    @property
    def room_on_disk(self) -> int:
        """How much of the disk's free space blobs may take, whatever `limit` says."""
        return max(self._room(self._database.blob_store.free_bytes()), 0)

    def tenants_with_limits(self) -> list[tuple[int, int]]:
        """The bytes and the limit of each tenant that has both."""
        pairs = ((size, self._quotas.of(name).disk) for name, size in self.used_by_tenant().items())
        return [(size, limit) for size, limit in pairs if limit is not None]

    def room(self, tenant: str) -> int:
        """How many more bytes a tenant may store."""
        free, used = self._within_limit(self.room_on_disk), self._used_by[tenant]
        return int(min(self._quotas.most(self._quotas.of(tenant).disk, used + free) - used, free))

    def used_by_tenant(self) -> dict[str, int]:
        """The bytes of each known tenant that has any."""
        counts = self._used_by.copy()
        return {tenant: size for tenant, size in counts.items() if size and tenant != NO_TENANT}

    def claim(self, size: int, tenant: str) -> None:
        """Counts bytes that are about to be written, or raises DISK_LIMIT or DISK_FULL."""
        free = self._database.blob_store.free_bytes()
        room = self._room(free)
        with self.lock:
            if self.limit is not None and self.used + size > self.limit:
                raise error(
                    "DISK_LIMIT",
                    f"storing {format_size(size)} would pass the server's --disk-limit of "
                    f"{format_size(self.limit)}, of which {format_size(self.used)} is in use; "
                    f"{_MAKE_ROOM}",
                )
            if size > room:
                raise error(
                    "DISK_FULL",
                    f"the server's disk has {format_size(free)} free, too little to store "
                    f"{format_size(size)}; delete jobs or tensors or functions, or other files",
                )
            self._check_tenant(size, tenant, self._within_limit(room))
            self.used += size
            self._used_by[tenant] += size

    def transfer(self, size: int, giver: str, taker: str) -> None:
        """Counts bytes that are on the disk against another tenant, or raises DISK_LIMIT."""
        room = self._room(self._database.blob_store.free_bytes())
        with self.lock:
            self._check_tenant(size, taker, self._within_limit(room) + size)
            self._used_by[giver] -= size
            self._used_by[taker] += size

    def count(self, size: int, tenant: str) -> None:
        """Counts bytes that are on the disk already, whatever the limits."""
        self.release(-size, tenant)

    def release(self, size: int, tenant: str) -> None:
        """Stops counting the bytes of a blob that is gone."""
        with self.lock:
            self.used -= size
            self._used_by[tenant] -= size

    def _room(self, free: int) -> int:
        """How much of the disk's free space blobs may take. It is negative on a full disk."""
        return free + self._database.reserved_bytes - HEADROOM

    def _within_limit(self, size: int) -> int:
        return max(size if self.limit is None else min(size, self.limit - self.used), 0)

    def _check_tenant(self, size: int, tenant: str, free: int) -> None:
        used, own_limit = self._used_by[tenant], self._quotas.of(tenant).disk
        most = self._quotas.most(own_limit, used + free)
        if used + size > most:
            why = (
                "The rest of the disk is left for other tenants, unless --quotas sets a limit"
                if own_limit is None
                else "The server's operator sets that limit with --quotas"
            )
            raise error(
                "DISK_LIMIT",
                f"storing {format_size(size)} would pass the disk limit of the tenant "
                f"{quote(tenant)}, {format_size(int(most))}, of which {format_size(used)} is in "
                f"use; {_MAKE_ROOM}. {why}",
            )
