"""The process's seconds and bytes, as a whole and by tenant. Time is counted while it passes."""

import threading
import time
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import astuple, dataclass
from operator import add
from typing import Literal, TypeAlias

Phase: TypeAlias = Literal["queue", "transfer", "compute"]
Direction: TypeAlias = Literal["received", "sent"]

PHASES: tuple[Phase, ...] = ("queue", "transfer", "compute")


@dataclass(slots=True)
class Usage:
    """What one tenant has used."""

    cpu_seconds: float = 0.0
    gpu_seconds: float = 0.0
    received_bytes: int = 0
    sent_bytes: int = 0
    requests: int = 0

    def add(self, device: str, seconds: float) -> None:
        if device == "cpu":
            self.cpu_seconds += seconds
        else:
            self.gpu_seconds += seconds

    def __add__(self, other: "Usage") -> "Usage":
        return Usage(*map(add, astuple(self), astuple(other)))


class Payer:
    """Whom some work counts against."""

    tenant = ""
    shares: Mapping[str, float] | None = None
    """For merged calls, each tenant's fraction. It then has the place of `tenant`."""


class Ledger:
    """Adds up time and bytes from any thread, whether or not anything shows them."""

    def __init__(self) -> None:
        self._seconds: dict[str, float] = dict.fromkeys(PHASES, 0.0)
        self._bytes = {"received": 0, "sent": 0}
        self._usage: dict[str, Usage] = defaultdict(Usage)
        self._running: dict[object, tuple[float, Phase | None, str, Payer]] = {}
        """Each clock, with the moment up to which it has been counted."""
        self._lock = threading.Lock()

    def start(
        self, key: object, now: float, phase: Phase | None, device: str, payer: Payer
    ) -> None:
        """Starts a clock for a phase, for the payer's use of a device, or for both."""
        self._running[key] = now, phase, device, payer

    def stop(self, key: object, now: float) -> None:
        with self._lock:
            if clock := self._running.pop(key, None):
                self._count(now, *clock)

    def add(self, phase: Phase, seconds: float) -> None:
        """Counts time that no clock here has measured."""
        with self._lock:
            self._seconds[phase] += seconds

    def charge(self, tenant: str, device: str, seconds: float) -> None:
        """Counts a tenant's use of another process's device."""
        with self._lock:
            self._usage[tenant].add(device, seconds)

    def moved(self, tenant: str, received: int, sent: int, seconds: float, requests: int) -> None:
        """Counts bytes, their time in transfer, and requests that have ended."""
        with self._lock:
            self._bytes["received"] += received
            self._bytes["sent"] += sent
            self._seconds["transfer"] += seconds
            usage = self._usage[tenant]
            usage.received_bytes += received
            usage.sent_bytes += sent
            usage.requests += requests

    def read(self) -> tuple[dict[str, float], dict[str, int]]:
        """Returns the seconds of each phase and the bytes in each direction. None ever falls."""
        with self._lock:
            self._catch_up()
            return dict(self._seconds), dict(self._bytes)

    def take_usage(self) -> dict[str, Usage]:
        """Returns what each tenant has used since the last call, with the work that is running."""
        with self._lock:
            self._catch_up()
            usage, self._usage = self._usage, defaultdict(Usage)
        # That is for health checks, and for callers who could not say who they are.
        usage.pop("", None)
        return dict(usage)

    def _catch_up(self) -> None:
        now = time.monotonic()
        for key, clock in self._running.copy().items():
            if now > clock[0]:
                self._count(now, *clock)
                self._running[key] = now, *clock[1:]

    def _count(
        self, now: float, since: float, phase: Phase | None, device: str, payer: Payer
    ) -> None:
        # A reader may have counted past the moment at which a clock was told to stop.
        if (seconds := now - since) <= 0:
            return
        if phase:
            self._seconds[phase] += seconds
        if device and payer.shares:
            for tenant, share in payer.shares.items():
                self._usage[tenant].add(device, seconds * share)
        elif device:
            self._usage[payer.tenant].add(device, seconds)


LEDGER = Ledger()
