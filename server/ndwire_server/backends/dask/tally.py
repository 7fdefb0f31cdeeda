"""Brings the time that workers spend for this server into its ledger, while they spend it.

A worker keeps a ledger for each server, and gives a reading of it when asked and with each task's
report. A reading has totals, so one that is lost, late or repeated does no harm. Work that is
cancelled or computed again sends no report, and is counted all the same.
"""

import secrets
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, cast

from ndwire._cache import SizedCache
from ndwire_server.base.ledger import LEDGER, PHASES, Ledger, Payer, Phase
from ndwire_server.base.timing import Timing

_CAPACITY, _BYTES_PER_TOTAL = 16 << 20, 256


class WorkerLedger(Ledger):
    """The time that one worker has spent on one server's tasks."""

    def __init__(self) -> None:
        super().__init__()
        self._id = secrets.token_hex(8)
        self._tasks: dict[Payer, tuple[str, dict[Phase, float]]] = {}
        """The id of each running task, and its phases so far."""

    @contextmanager
    def running(self, task_id: str, timing: Timing) -> Iterator[None]:
        """Has a task's time counted here, and shown by `progress` meanwhile."""
        timing.ledger, self._tasks[timing] = self, (task_id, dict.fromkeys(PHASES, 0.0))
        try:
            yield
        finally:
            del self._tasks[timing]

    def progress(self) -> dict[str, list[float]]:
        """Gives each running task's phases, as of the last reading."""
        return {task_id: list(phases.values()) for task_id, phases in self._tasks.copy().values()}

    def reading(self) -> dict[str, Any]:
        """Gives each total so far: a phase's, or a tenant's on a kind of device."""
        with self._lock:
            self._catch_up()
            totals = [(phase, "", seconds) for phase, seconds in self._seconds.items()]
            for tenant, usage in self._usage.items():
                totals += [("cpu", tenant, usage.cpu_seconds), ("gpu", tenant, usage.gpu_seconds)]
        return {"id": self._id, "totals": totals}

    def _count(
        self, now: float, since: float, phase: Phase | None, device: str, payer: Payer
    ) -> None:
        super()._count(now, since, phase, device, payer)
        if phase and (task := self._tasks.get(payer)):
            task[1][phase] += max(now - since, 0)


class Tally:
    """Remembers how much of each worker's ledger this server has counted."""

    def __init__(self) -> None:
        self.server = secrets.token_hex(8)
        """What workers know this server by."""
        # A worker may come back with its ledger, so only the longest silent ones are forgotten.
        self._counted = SizedCache[str, dict[tuple[str, str], float]](_CAPACITY)
        self._watched: dict[str, Timing] = {}
        """What was last heard of each task that is awaited."""
        self._lock = threading.Lock()

    @contextmanager
    def watching(self, task_id: str, timing: Timing) -> Iterator[None]:
        """Surrounds the wait for a task's report. If none comes, `timing` gets what is known."""
        heard = self._watched[task_id] = Timing()
        try:
            yield
        except BaseException:
            if not heard.worker:
                heard.queue = time.monotonic() - heard.began
            timing.absorb(heard)
            raise
        finally:
            del self._watched[task_id]

    def hear(self, worker: str, device: str, progress: dict[str, list[float]]) -> None:
        for task_id, phases in progress.items():
            if heard := self._watched.get(task_id):
                heard.worker, heard.device = worker, device
                heard.queue, heard.transfer, heard.compute = phases

    def count(self, reading: dict[str, Any]) -> bool:
        """Counts what is new in a reading, and says whether anything was."""
        has_grown = False
        with self._lock:
            counted = self._counted.get(reading["id"]) or {}
            for kind, tenant, total in reading["totals"]:
                if (more := total - counted.get((kind, tenant), 0)) <= 0:
                    continue
                counted[kind, tenant], has_grown = total, True
                if kind in ("cpu", "gpu"):
                    LEDGER.charge(tenant, kind, more)
                else:
                    LEDGER.add(cast(Phase, kind), more)
            self._counted.put(reading["id"], counted, _BYTES_PER_TOTAL * (len(counted) + 1))
        return has_grown
