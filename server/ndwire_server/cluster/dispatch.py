"""Has the cluster carry out orders and give up tensors, through losses, with a short lineage."""

import json
import logging
import threading
import weakref
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from functools import partial
from typing import Any, NamedTuple

from ndwire.errors import Error, error, received
from ndwire.v1 import tensor_pb2
from ndwire.wire.tensors import Array, spec_of, write_bytes
from ndwire_server.cluster.attempt import NETWORK_BYTES, Attempt, Setback, crashed, load, lost
from ndwire_server.cluster.lineage import Order, Place, Resident, Result, Source
from ndwire_server.cluster.members import Members
from ndwire_server.meter import METER
from ndwire_server.store.blobs import Blob, Blobs
from ndwire_server.workers.host_memory import HostMemory
from ndwire_server.workers.interface import Home, Tensor, Terms
from ndwire_server.workers.queueing import Result as Value

log = logging.getLogger(__name__)

TRIES = 3
# The most orders that a value descends from, before its inputs are spooled and start afresh.
_MAX_ANCESTRY = 32
# What a task may carry through the scheduler. Larger inputs go straight to a worker.
_INLINE_BYTES = 2 << 20


class Delivery(NamedTuple):
    tensors: list[Tensor | None]
    """The kept ones, and then those that came to the server."""
    notes: Any
    device: str


class _LacksInput(Setback):
    """A lost input was computed again, and that failed."""


class Cluster(Home):
    device = "the cluster"
    transfer_bytes = NETWORK_BYTES

    def __init__(
        self, members: Members, blobs: Blobs, memory: HostMemory, patience_seconds: float
    ) -> None:
        self.members = members
        self._blobs = blobs
        self._memory = memory
        self._patience_seconds = patience_seconds
        self._stored: dict[int, Place] = {}
        """Named tensors and jobs' shared values stay on the workers until they are deleted."""
        blobs.on_remove.append(lambda key: self._stored.pop(key, None))

    def adopt(self, blob: Blob) -> Tensor:
        """It goes to a worker when work there first needs it."""
        place = self._stored.setdefault(blob.key, Place()) if blob.stays else None
        return Tensor(Resident(blob.spec, blob, place), self)

    def spool(self, array: Array) -> Tensor:
        return Tensor(Resident(spec_of(array), self._blobs.spool(array)), self)

    def operands(
        self, tensors: Sequence[Tensor], lasting: bool
    ) -> tuple[list[Source | bytes], list[Tensor]]:
        """An order's inputs, and what must be held while it runs. `lasting` ones join a lineage."""
        room, inputs, held = _INLINE_BYTES, list[Source | bytes](), []
        for tensor in tensors:
            array = tensor.array
            if not tensor.home and array.nbytes <= room:
                room -= array.nbytes
                write_bytes(message := tensor_pb2.Tensor(), array)
                inputs.append(message.SerializeToString())
                continue
            if not tensor.home:
                tensor = self.spool(array) if lasting else Tensor(Resident(spec_of(array), array))
            held.append(tensor)
            inputs.append(tensor.array.source)
        return inputs, held

    def perform(self, order: Order, returned_bytes: int, what: object, terms: Terms) -> Delivery:
        if order.kept:
            self._shorten(order, terms)

        def run(attempt: Attempt) -> Delivery:
            copies, parcel = attempt.run(order)
            report = json.loads(parcel.report)
            if report.get("lacks_input"):
                _forget_computed(order.sources)
                raise _LacksInput
            METER.take_over(report["counted"])
            if failure := report["failure"]:
                # Dask may have taken the task away, and then asked for it after all.
                raise Setback if failure[0] == "CANCELLED" else received(*failure)
            kept = []
            for index, (spec, copy) in enumerate(zip(order.kept, copies, strict=True)):
                kept.append(resident := Resident(spec, Result(order, index)))
                resident.place.copy = copy._replace(address=report["address"])
                resident.source.on_gpu = report["on_gpu"][index]
                self._memory.charge(resident, terms.owner)
            order.places = [weakref.ref(resident.place) for resident in kept]
            for tensor in filter(None, parcel.tensors):
                self._memory.charge(tensor.array, terms.owner)
            tensors = [*(Tensor(resident, self) for resident in kept), *parcel.tensors]
            return Delivery(tensors, report["notes"], report["device"])

        kept_bytes = sum(spec.nbytes for spec in order.kept)
        room = partial(self._memory.reserve, returned_bytes, what, terms, (), kept_bytes)
        return self._persist(run, terms, room, crashed)

    def to_host(self, array: Resident, cancelled: threading.Event) -> Array:
        return self.fetch(array.source, Terms(cancelled))

    def fetch(self, source: Source, terms: Terms) -> Array:
        if isinstance(blob := source.origin, Blob):
            return load(blob, terms)

        def gather(attempt: Attempt) -> Array:
            if not (tensor := attempt.fetch(source).tensors[0]):
                _forget_computed([source])
                raise _LacksInput
            array: Array = tensor.array
            self._memory.charge(array, terms.owner)
            return array

        otherwise = partial(lost, "workers keep dying as it is computed again")
        room = partial(self._memory.reserve, source.spec.nbytes, f"fetching {source.spec}", terms)
        with METER.timing("transfer"):
            return self._persist(gather, terms, room, otherwise)

    def _persist(
        self,
        work: Callable[[Attempt], Value],
        terms: Terms,
        room: Callable[[], AbstractContextManager[None]],
        otherwise: Callable[[], Error],
    ) -> Value:
        for tried in range(TRIES):
            # A job's unit can go back to its queue, but would then lose count of its tries.
            patience = 0 if terms.is_batch and not tried else self._patience_seconds
            try:
                with Attempt(self.members, terms, patience, room) as attempt:
                    return work(attempt)
            except Setback as setback:
                METER.retried("cluster")
                log.info("work met a loss on the cluster: %s", str(setback) or "a worker left")
                lacks_input = isinstance(setback, _LacksInput)
            # The list of workers may not show the loss yet.
            if terms.cancelled.wait(0.6):
                raise error("CANCELLED", "it was cancelled")
        raise lost("computing it again fails") if lacks_input else otherwise()

    def _shorten(self, order: Order, terms: Terms) -> None:
        """Inputs are cut, not results, so a value that a loop keeps reading is cut only once."""
        if len(order.ancestry) <= _MAX_ANCESTRY:
            return
        for source in sorted(order.sources, key=lambda each: -len(each.ancestry)):
            if len(order.ancestry) <= _MAX_ANCESTRY // 2:
                return
            if source.spec.nbytes > self._memory.limit // 2:
                source.origin, source.ancestry = None, frozenset()
                continue
            source.origin = self._blobs.spool(self.fetch(source, terms))
            source.ancestry = frozenset()
            # The scheduler remembers the ancestors of a key for as long as it is in use.
            if place := source.place():
                place.copy = None


def _forget_computed(sources: Sequence[Source]) -> None:
    seen, stack = set(), list(sources)
    while stack:
        source = stack.pop()
        if source not in seen and isinstance(origin := source.origin, Result):
            seen.add(source)
            stack += origin.order.sources
            if place := source.place():
                place.copy = None
