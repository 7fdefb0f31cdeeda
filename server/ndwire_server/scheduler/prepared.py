"""The plans of recent requests, so that one of the same structure is not checked again."""

from collections.abc import Hashable
from typing import NamedTuple

from ndwire._cache import SizedCache
from ndwire.graph.size import graph_bytes
from ndwire.ops.spec import Spec
from ndwire.wire.codec import Slot
from ndwire_server.compiler.plan import Plan

STRUCTURE_BYTES = 1 << 14
"""A longer description of a request is not worth keeping a plan under."""

_CAPACITY = 32 << 20
# A larger plan is not kept, as it would push out too many others.
_MOST_BYTES = _CAPACITY // 8


class Prepared(NamedTuple):
    plan: Plan
    inputs: dict[Spec, int]
    """For each value that it reads, the position among the request's tensors."""
    slots: list[Slot]
    """The role and the name of each result."""
    name_bytes: int
    results: list[Spec]

    @property
    def size(self) -> int:
        """The bytes that keeping it takes."""
        return graph_bytes(self.plan.steps, len(self.inputs))


class PlanCache(SizedCache[Hashable, Prepared]):
    """It holds structure alone: never an element, and so never a result."""

    def __init__(self) -> None:
        super().__init__(_CAPACITY)

    def offer(self, structure: Hashable, prepared: Prepared) -> None:
        if (size := prepared.size + STRUCTURE_BYTES) <= _MOST_BYTES:
            self.put(structure, prepared, size)
