"""The counts that `client.stats()` reports."""

import threading

from ndwire._info import Stats


class Traffic:
    """Thread-safe counters of round trips and bytes."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._round_trips = self._sent = self._received = 0

    def count(self, round_trips: int = 0, sent: int = 0, received: int = 0) -> None:
        with self._lock:
            self._round_trips += round_trips
            self._sent += sent
            self._received += received

    def stats(self) -> Stats:
        with self._lock:
            return Stats(
                round_trips=self._round_trips, bytes_sent=self._sent, bytes_received=self._received
            )
