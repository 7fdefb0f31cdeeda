"""Keeps a client with one server, where a proxy has several behind one address."""

import math
import threading
import time
from collections.abc import Callable
from contextlib import suppress

from ndwire.errors import Error

# How long a finding stands, whether of several servers or of only one.
_OBSERVATION_SECONDS = 60.0
# A round-robin proxy shows a second server within this many requests.
_PROBES = 4
# Allows for the time that an answer took to arrive.
_SLACK_SECONDS = 1.0
_RESOURCE_BY_REASON = {"SESSION_LOST": "session", "NO_SUCH_JOB": "job", "NO_SUCH_TENSOR": "tensor"}


class Affinity:
    """Tracks which server is the client's own, and whether others share its address.

    Sessions, jobs and named tensors live on one server, so the client keeps to the first that
    answers.
    """

    def __init__(self, address: str) -> None:
        self.server_id = ""
        self._address = address
        self._own_seen_at = self._other_seen_at = self._several_at = self._probed_at = -math.inf
        self._lock = threading.Lock()

    def observe(self, server_id: str, uptime: float) -> bool:
        """Records an answer, and returns whether it came from the client's own server."""
        now = time.monotonic()
        with self._lock:
            self.server_id = self.server_id or server_id
            is_own = server_id == self.server_id
            # A new id may only mean a restart. Two servers whose lifetimes overlap prove several.
            if is_own:
                overlap, self._own_seen_at = self._other_seen_at > self._own_seen_at, now
            else:
                overlap, self._other_seen_at = (
                    now - uptime + _SLACK_SECONDS < self._own_seen_at,
                    now,
                )
            if overlap:
                self._several_at = now
        return is_own

    @property
    def has_seen_several(self) -> bool:
        """Whether more than one server has lately been running behind the address."""
        return time.monotonic() <= self._several_at + _OBSERVATION_SECONDS

    def fail_over(self, old_id: str, new_id: str) -> None:
        """Makes another server the client's own, unless another thread has already done so."""
        with self._lock:
            if self.server_id == old_id:
                self.server_id, self._own_seen_at = new_id, time.monotonic()

    def explain(self, failure: Error, probe: Callable[[], object]) -> Error | None:
        """Rewords a "not found" error if the address has several servers, or else returns None.

        `probe` asks the address which server it is, and passes the answer to `observe`.
        """
        what, began = _RESOURCE_BY_REASON.get(failure.reason or ""), time.monotonic()
        if not what or not self.server_id:
            return None
        if began > max(self._several_at, self._probed_at) + _OBSERVATION_SECONDS:
            self._probed_at = began
            with suppress(Error):
                for _ in range(_PROBES):
                    probe()
        if not self.has_seen_several:
            return None
        better = type(failure)(
            f"{self._address} leads to more than one server, and the one that answered has no such "
            f"{what}; each keeps its own sessions, jobs and tensors, so give each an address of "
            "its own, or have the proxy send all requests to one",
            failure.reason,
        )
        better.request_id = failure.request_id
        return better
