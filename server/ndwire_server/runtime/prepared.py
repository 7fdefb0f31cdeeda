"""The plans of recent requests, so that one of the same structure is not checked again."""

import threading
from collections.abc import Hashable
from typing import NamedTuple

from ndwire.ops.spec import Spec
from ndwire_server.workers.plan import Plan

# In steps. A plan counts for at least the second, and one of more than the third is not kept.
_CAPACITY, _LEAST, _MOST = 1 << 14, 16, 1 << 11


class Prepared(NamedTuple):
    plan: Plan
    inputs: dict[Spec, int]
    """For each value that it reads, the position among the request's tensors."""
    outputs: dict[str, Spec]
    gradients: dict[str, Spec]


def _weight(prepared: Prepared) -> int:
    return max(len(prepared.plan.steps), _LEAST)


class PlanCache:
    """It holds structure alone: never an element, and so never a result."""

    def __init__(self) -> None:
        self._plans: dict[Hashable, Prepared] = {}
        self._weight = 0
        self._lock = threading.Lock()
        self.get = self._plans.get

    def put(self, structure: Hashable, prepared: Prepared) -> None:
        """The oldest make room. Marking each use would cost more than making one again."""
        with self._lock:
            if _weight(prepared) <= _MOST and structure not in self._plans:
                self._plans[structure] = prepared
                self._weight += _weight(prepared)
            while self._weight > _CAPACITY:
                self._weight -= _weight(self._plans.pop(next(iter(self._plans))))
