"""How each tensor on the cluster can be had again, if Dask cannot bring it back by itself.

Dask recomputes a task's result, but not data that was scattered, nor anything after its scheduler
restarts. So the server remembers the spooled tensors and the orders that each value came from.
"""

import threading
import weakref
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from ndwire.ops.record import Cost
from ndwire.ops.spec import Spec
from ndwire.wire.tensors import Array
from ndwire_server.storage.blobs import Blob


class Copy(NamedTuple):
    """A `TaskPayload` on the cluster, whose first tensor is the value."""

    future: Any
    address: str
    """Where it was put or made. Dask may have moved it since."""
    needs: frozenset[str] = frozenset()
    """The devices and workers without which Dask could not compute it again."""


class Place:
    """Dask frees the copy when this goes."""

    def __init__(self) -> None:
        self.copy: Copy | None = None
        self.lock = threading.Lock()


@dataclass(eq=False)
class Order:
    """One task's worth of work. An input that is bytes is a `Tensor` message."""

    work: str
    """The name of a `node.Work`."""
    description: bytes
    inputs: Sequence["Source | bytes"]
    cost: Cost
    device: str
    kept: Sequence[Spec] = ()
    """The first of its results, which stay on the cluster."""
    memory_bytes: int = 0
    """About what it needs of a worker."""
    is_batch: bool = False
    spread: bool = False
    """It goes to the least busy worker. Dask would consider only those that hold its inputs, and
    does not count jobs' tasks as load."""
    places: Sequence[weakref.ref[Place]] = ()

    @property
    def sources(self) -> list["Source"]:
        return [each for each in self.inputs if isinstance(each, Source)]

    @property
    def parents(self) -> set["Order"]:
        return {each.origin.order for each in self.sources if isinstance(each.origin, Result)}

    def history(self) -> set["Order"]:
        """The orders that losing everything would run again, and that the scheduler remembers."""
        found, stack = {self}, [self]
        while stack:
            new = stack.pop().parents - found
            found |= new
            stack += new
        return found


def burden(orders: Collection[Order]) -> int:
    """The bytes that are kept only for the sake of running these again."""
    inputs = [each for order in orders for each in order.inputs]
    spooled = {x for x in inputs if isinstance(x, Source) and isinstance(x.origin, Blob)}
    inline = sum(len(each) for each in inputs if isinstance(each, bytes))
    return inline + sum(source.spec.nbytes for source in spooled if not source.place())


class Result(NamedTuple):
    order: Order
    position: int


class Source:
    """A value's origin, which outlives the value while others descend from it."""

    def __init__(self, spec: Spec, origin: Blob | Array | Result, place: Place) -> None:
        self.spec = spec
        self.origin = origin
        self.place = weakref.ref(place)
        self.on_gpu = False


class Resident:
    """What stands for the array in a `Tensor` whose home is the cluster."""

    flags = np.empty(0).flags
    """A node plans for the real layout."""

    def __init__(
        self, spec: Spec, origin: Blob | Array | Result, place: Place | None = None
    ) -> None:
        self.dtype, self.shape, self.nbytes = spec.dtype, spec.shape, spec.nbytes
        self.place = place or Place()
        self.source = Source(spec, origin, self.place)

    @property
    def blob(self) -> Blob | None:
        origin = self.source.origin
        return origin if isinstance(origin, Blob) else None
