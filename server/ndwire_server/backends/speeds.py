"""How fast a device is: as guessed, as measured at start-up, and as its finished work shows."""

import threading
from collections import Counter, deque
from collections.abc import Hashable
from operator import attrgetter
from typing import Any, NamedTuple
from weakref import WeakSet

from ndwire.ops.record import Cost
from ndwire_server.compiler.plan import Plan

# A slow run is believed once there have been this many in a row.
_SAMPLES = 3
# A device is doubted if it seems this many times slower than its hardware suggests.
_DOUBTFUL_RATIO = 2
# It is tried again after losing this often, and then after twice as many losses each time.
_FIRST_TRIAL, _MOST_LOSSES = 8, 4096
# The time of a smaller copy is mostly its fixed cost.
_TIMED_COPY_BYTES = 4 << 20
_COPIES = "copies"


class Speed(NamedTuple):
    """Rates, per second. They need only be right enough to choose between devices."""

    flops: float
    double_flops: float
    bytes: float
    launches: float
    transfer_bytes: float
    """To or from the host."""
    start_seconds: float
    half_flops: float = 0
    """In half-precision products. 0 stands for the same as `flops`."""
    widens: bool = True
    """Whether it copies half precision to float32 to multiply it."""

    def with_rate(self, name: str, rate: float) -> "Speed":
        change: dict[str, Any] = {name: rate}
        return self._replace(**change)

    def parts(self, cost: Cost) -> tuple[float, ...]:
        """The seconds that each of its rates accounts for."""
        return (
            (cost.flops - cost.half_flops) / self.flops,
            cost.half_flops / (self.half_flops or self.flops),
            cost.double_flops / self.double_flops,
            (cost.bytes if self.widens else cost.bytes - 2 * cost.widened) / self.bytes,
            cost.launches / self.launches,
        )

    def seconds(self, cost: Cost) -> float:
        return self.start_seconds + sum(self.parts(cost))


class Estimator:
    """Says how long one device takes over a plan, and learns from the runs that it finishes.

    Each kind of work has its own correction: the least ratio of actual to estimated time among its
    last few runs. The least is taken since accidents only ever slow a run down.
    """

    def __init__(self, nominal: Speed) -> None:
        self.nominal = nominal
        """What its hardware suggests."""
        self.measured = nominal
        self._ratios: dict[Hashable, deque[float]] = {}
        self._losses = Counter[Hashable]()
        self._has_run = WeakSet[Plan]()
        self._lock = threading.Lock()

    @property
    def transfer_bytes(self) -> float:
        return self.measured.transfer_bytes / self._correction(_COPIES)

    def seconds(self, plan: Plan) -> float:
        working = sum(self.measured.parts(plan.cost)) * self._correction(self._kind(plan))
        return self.measured.start_seconds + working

    def ran(self, plan: Plan, seconds: float, was_disturbed: bool) -> None:
        """Takes note of a run that computed all its results.

        One that shared the device, or was the plan's first and so may have compiled kernels, can
        show only that the device is faster than was thought.
        """
        expected = sum(self.measured.parts(plan.cost))
        # A loop or a branch may take any time, whatever its estimate.
        if not expected or seconds <= 0 or plan.has_functions:
            return
        kind, ratio = self._kind(plan), seconds / expected
        is_typical = plan in self._has_run and not was_disturbed
        self._has_run.add(plan)
        if is_typical or ratio < self._correction(kind):
            self._add(kind, ratio)

    def copied(self, nbytes: int, seconds: float) -> None:
        if nbytes >= _TIMED_COPY_BYTES and seconds > 0:
            self._add(_COPIES, seconds * self.measured.transfer_bytes / nbytes)

    def is_due_a_trial(self, plan: Plan) -> bool:
        """Counts a plan that the device would have won at its nominal speed, and has lost.

        Says whether it should get the plan all the same, since a device that gets no work could
        never correct a figure that is too low.
        """
        if self.seconds(plan) < _DOUBTFUL_RATIO * self.nominal.seconds(plan.cost):
            return False
        with self._lock:
            self._losses[kind := self._kind(plan)] += 1
            losses = self._losses[kind]
        return losses >= _FIRST_TRIAL and (losses.bit_count() == 1 or not losses % _MOST_LOSSES)

    def _kind(self, plan: Plan) -> Hashable:
        """The plan's heaviest op, and the rate that most limits it."""
        parts = self.measured.parts(plan.cost)
        heaviest = max(plan.shares, key=attrgetter("share"), default=None)
        return heaviest and heaviest.op, parts.index(max(parts))

    def _correction(self, kind: Hashable) -> float:
        with self._lock:
            return min(self._ratios.get(kind, (1.0,)))

    def _add(self, kind: Hashable, ratio: float) -> None:
        with self._lock:
            ratios = self._ratios.setdefault(kind, deque([1.0], _SAMPLES))
            if ratio * _DOUBTFUL_RATIO < min(ratios):
                self._losses.pop(kind, None)
            ratios.append(ratio)
