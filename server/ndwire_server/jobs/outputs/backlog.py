"""The results of a job that wait in the data directory, and when they make a shard."""

SHARD_BYTES = 256 << 20
# Readers parse a whole header to find one tensor, so it is kept to a few MB.
SHARD_TENSORS = 32768
SHARD_NAME_LENGTH = 4 << 20
# One transaction swaps all of a shard's units.
SHARD_UNITS = 1024

_LEAST_SHARD_BYTES = 64 << 10
# A job pauses at two shards' worth, so it takes about a quarter of its tenant's room at most.
_SHARDS_IN_ROOM = 8
_SHARDS_WAITING = 2


class Backlog:
    """Counts the done units that are in no shard. Units may be done in any order."""

    def __init__(self, written: int) -> None:
        self.shard_bytes = SHARD_BYTES
        self._written = self._ready = self._highest = written
        """The items before these indices are in shards, are all done, and include the last done."""
        self._units: dict[int, tuple[int, int]] = {}
        """The items and bytes of each unit, by its first index."""
        self._bytes = self._ready_bytes = self._ready_units = 0

    def fit(self, room: int) -> None:
        """Makes shards smaller if the tenant may store only `room` more bytes."""
        share = (room + self._bytes) // _SHARDS_IN_ROOM
        self.shard_bytes = min(max(share, _LEAST_SHARD_BYTES), SHARD_BYTES)

    def add(self, first: int, items: int, size: int) -> None:
        self._units[first] = items, size
        self._bytes += size
        self._highest = max(self._highest, first + items)
        while unit := self._units.get(self._ready):
            self._ready += unit[0]
            self._ready_bytes += unit[1]
            self._ready_units += 1

    def remove_before(self, written: int) -> None:
        while self._written < min(written, self._ready):
            items, size = self._units.pop(self._written)
            self._written += items
            self._bytes -= size
            self._ready_bytes -= size
            self._ready_units -= 1

    @property
    def has_shard(self) -> bool:
        """Whether enough consecutive items are done to fill a shard."""
        return (
            self._ready_bytes >= self.shard_bytes
            or self._ready - self._written >= SHARD_TENSORS
            or self._ready_units >= SHARD_UNITS
        )

    @property
    def pause_at(self) -> int | None:
        """The index from which no more items should run for now, if too much is waiting.

        Earlier items still run, since the waiting results cannot be written before them.
        """
        return self._highest if self._bytes >= _SHARDS_WAITING * self.shard_bytes else None
