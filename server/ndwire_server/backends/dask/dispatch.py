"""Has the cluster carry out orders and give up tensors, through losses, with a short lineage."""

import json
import logging
import weakref
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from functools import partial
from typing import Any, NamedTuple

from ndwire.errors import Error, error, received
from ndwire.v1 import tensor_pb2
from ndwire.wire.chunks import pieces
from ndwire.wire.tensors import Array, spec_of, write_bytes
from ndwire_server.backends.dask.attempt import (
    NETWORK_BYTES,
    Attempt,
    RetryableLoss,
    crashed,
    load,
    lost,
)
from ndwire_server.backends.dask.lineage import Order, Place, Resident, Result, Source, burden
from ndwire_server.backends.dask.members import Members
from ndwire_server.backends.queueing import Result as Value
from ndwire_server.base.context import RunContext
from ndwire_server.base.memory import HostMemory
from ndwire_server.base.meter import METER
from ndwire_server.base.tensor import Location, Tensor
from ndwire_server.storage.blobs import Blob, Blobs

log = logging.getLogger(__name__)

_TRIES = 3
# An attempt is no try if a worker was retired meanwhile, or the scheduler went away.
_MAX_ATTEMPTS = 20
# A value is spooled, and starts afresh, once it descends from this many orders, or once they keep
# this many times its size.
_MAX_HISTORY = 32
_BURDEN_SHARE = 4
_PIECE_BYTES = 64 << 20
# What a task may carry through the scheduler. Larger inputs go straight to a worker.
_INLINE_BYTES = 2 << 20


class Delivery(NamedTuple):
    tensors: list[Tensor | None]
    """The kept ones, and then those that came to the server."""
    notes: Any
    device: str


class _LacksInput(RetryableLoss):
    """A lost input was computed again, and that failed."""


class Cluster(Location):
    device = "the cluster"
    transfer_bytes = NETWORK_BYTES

    def __init__(
        self, members: Members, blobs: Blobs, memory: HostMemory, wait_seconds: float
    ) -> None:
        self.members = members
        self._blobs = blobs
        self._memory = memory
        self._wait_seconds = wait_seconds
        self._stored: dict[int, Place] = {}
        """Named tensors and jobs' shared values stay on the workers until they are deleted."""
        blobs.on_remove.append(lambda key: self._stored.pop(key, None))

    def has_room(self) -> bool:
        """Whether half of the server's memory is free, once it has let go of spooled tensors."""
        memory = self._memory
        while memory.used >= memory.limit // 2:
            if not memory.evict(None):
                return False
        return True

    def adopt(self, blob: Blob) -> Tensor:
        """It goes to a worker when work there first needs it."""
        place = self._stored.setdefault(blob.key, Place()) if blob.keep_cached else None
        return Tensor(Resident(blob.spec, blob, place), self)

    def spool(self, array: Array, tenant: str) -> Tensor:
        return Tensor(Resident(spec_of(array), self._blobs.spool(array, tenant)), self)

    def operands(
        self, tensors: Sequence[Tensor], lasting: bool, tenant: str
    ) -> tuple[list[Source | bytes], list[Tensor]]:
        """An order's inputs, and what must be held while it runs. `lasting` ones join a lineage."""
        room, inputs, held = _INLINE_BYTES, list[Source | bytes](), []
        for tensor in tensors:
            array = tensor.array
            if not tensor.location and array.nbytes <= room:
                room -= array.nbytes
                write_bytes(message := tensor_pb2.Tensor(), array)
                inputs.append(message.SerializeToString())
                continue
            if not tensor.location:
                tensor = (
                    self.spool(array, tenant)
                    if lasting
                    else Tensor(Resident(spec_of(array), array))
                )
            held.append(tensor)
            inputs.append(tensor.array.source)
        return inputs, held

    def perform(
        self, order: Order, returned_bytes: int, what: object, context: RunContext
    ) -> Delivery:
        if order.kept:
            self._shorten(order, context)

        def run(attempt: Attempt) -> Delivery:
            copies, payload = attempt.run(order)
            report = json.loads(payload.report)
            if report.get("lacks_input"):
                _forget_computed(order.sources)
                raise _LacksInput
            METER.take_over(report["counted"])
            if failure := report["failure"]:
                # Dask may have taken the task away, and then asked for it after all.
                raise RetryableLoss if failure[0] == "CANCELLED" else received(*failure)
            kept = []
            for index, (spec, copy) in enumerate(zip(order.kept, copies, strict=True)):
                kept.append(resident := Resident(spec, Result(order, index)))
                resident.place.copy = copy._replace(address=report["address"])
                resident.source.on_gpu = report["on_gpu"][index]
                self._memory.charge(resident, context.tenant)
            order.places = [weakref.ref(resident.place) for resident in kept]
            for tensor in filter(None, payload.tensors):
                self._memory.charge(tensor.array, context.tenant)
            tensors = [*(Tensor(resident, self) for resident in kept), *payload.tensors]
            return Delivery(tensors, report["notes"], report["device"])

        kept_bytes = sum(spec.nbytes for spec in order.kept)
        room = partial(self._memory.reserve, returned_bytes, what, context, (), kept_bytes)
        return self._persist(run, context, room, crashed)

    def fetch(self, source: Source, context: RunContext) -> Array:
        if isinstance(blob := source.origin, Blob):
            return load(blob, context)
        return self._gather(source, context)

    def _gather(self, source: Source, context: RunContext, span: range | None = None) -> Array:
        def gather(attempt: Attempt) -> Array:
            if not (tensor := attempt.fetch(source, span).tensors[0]):
                _forget_computed([source])
                raise _LacksInput
            array: Array = tensor.array
            self._memory.charge(array, context.tenant)
            return array

        otherwise = partial(lost, "workers keep dying as it is computed again")
        size = len(span) * source.spec.dtype.itemsize if span else source.spec.nbytes
        room = partial(self._memory.reserve, size, f"fetching {source.spec}", context)
        with METER.timing("transfer"):
            return self._persist(gather, context, room, otherwise)

    def _persist(
        self,
        work: Callable[[Attempt], Value],
        context: RunContext,
        room: Callable[[], AbstractContextManager[None]],
        otherwise: Callable[[], Error],
    ) -> Value:
        members, tries, deaths = self.members, 0, self.members.deaths
        for attempts in range(_MAX_ATTEMPTS):
            # A job's unit can go back to its queue, but would then lose count of its tries.
            wait_seconds = 0 if context.is_batch and not attempts else self._wait_seconds
            farewells = members.farewells
            try:
                with Attempt(members, context, wait_seconds, room) as attempt:
                    return work(attempt)
            except RetryableLoss as loss:
                METER.retried("cluster")
                why, lacks_input = str(loss), isinstance(loss, _LacksInput)
                log.info("work met a loss on the cluster: %s", why or "a worker left")
            # The list of workers may not show the loss yet.
            if context.cancelled.wait(0.6):
                raise error("CANCELLED", "it was cancelled")
            if (tries := tries + (members.farewells == farewells)) == _TRIES:
                break
        if lacks_input:
            raise lost("computing it again fails")
        if members.deaths > deaths:
            raise otherwise()
        raise error("CLUSTER_FAILED", f"the server cannot exchange data with its workers: {why}")

    def _shorten(self, order: Order, context: RunContext) -> None:
        """Inputs are cut, not results, so a value that a loop keeps reading is cut only once."""
        is_long = len(order.history()) > _MAX_HISTORY
        made: dict[Order, list[Source]] = {}
        for source in dict.fromkeys(order.sources):
            if isinstance(origin := source.origin, Result):
                made.setdefault(origin.order, []).append(source)
        histories = {parent: parent.history() for parent in made}
        for parent in sorted(made, key=lambda each: -len(histories[each])):
            size = sum(source.spec.nbytes for source in made[parent])
            is_heavy = burden(histories[parent]) > max(_BURDEN_SHARE * size, _INLINE_BYTES)
            if is_heavy or (is_long and len(order.history()) > _MAX_HISTORY // 2):
                for source in made[parent]:
                    self._cut(source, context)

    def _cut(self, source: Source, context: RunContext) -> None:
        spec = source.spec
        if self._blobs.is_large(spec):
            count = min(self._memory.limit // 8, _PIECE_BYTES) // spec.dtype.itemsize + 1
            spans = (range(i, min(i + count, spec.size)) for i in range(0, spec.size, count))
            parts = (part for span in spans for part in pieces(self._gather(source, context, span)))
            source.origin = self._blobs.spool_pieces(spec, parts, context.tenant)
        else:
            source.origin = self._blobs.spool(self.fetch(source, context), context.tenant)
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
