"""The graphs that a session holds, so that each structure is sent and checked only once."""

import hashlib
from collections import OrderedDict
from collections.abc import Sequence
from itertools import chain, count
from operator import attrgetter
from typing import NamedTuple

from ndwire._remote.stream import Stream
from ndwire.graph.builder import attributes_key
from ndwire.graph.prune import prune
from ndwire.ops.record import Step
from ndwire.ops.spec import Spec
from ndwire.v1 import stream_pb2
from ndwire.wire.graphs import write_definition

# The most steps that the session's graphs hold between them, and the least that one counts for.
_CAPACITY = 1 << 16
_LEAST = 64

_ORIGIN, _INPUTS, _OUTPUTS = attrgetter("op", "label"), attrgetter("inputs"), attrgetter("outputs")


class Definition(NamedTuple):
    message: stream_pb2.DefineCommand
    hash: bytes
    weight: int


def define(steps: Sequence[Step], inputs: Sequence[Spec], outputs: Sequence[Spec]) -> Definition:
    message = write_definition(steps, inputs, outputs)
    message.hash = hashlib.sha256(message.SerializeToString(deterministic=True)).digest()
    return Definition(message, message.hash, max(len(steps), _LEAST))


def _structure(
    steps: Sequence[Step], inputs: Sequence[Spec], outputs: Sequence[Spec]
) -> tuple[object, ...]:
    """Equal for graphs that have the same definition, and far quicker to make."""
    made = chain.from_iterable(map(_OUTPUTS, steps))
    position = dict(zip(chain(inputs, made), count())).get
    return (
        tuple([(type(value), value.form) for value in inputs]),
        tuple(map(_ORIGIN, steps)),
        tuple([attributes_key(step.op, step.attrs) for step in steps if step.attrs]),
        tuple(map(position, chain.from_iterable(map(_INPUTS, steps)))),
        tuple(map(position, outputs)),
    )


class Definitions:
    """The client decides what the session forgets, so it always knows what the server lacks."""

    def __init__(self, stream: Stream) -> None:
        self._stream = stream
        self._held: OrderedDict[bytes, Definition] = OrderedDict()
        self._weight = 0
        self._by_structure: dict[tuple[object, ...], tuple[Definition, list[int]]] = {}
        self._known_steps = 0

    def find(
        self, steps: Sequence[Step], inputs: Sequence[Spec], outputs: Sequence[Spec]
    ) -> tuple[Definition, list[int]]:
        """The graph of the steps that the outputs need, and which of the inputs it takes."""
        structure = _structure(steps, inputs, outputs)
        if (found := self._by_structure.get(structure)) is None:
            kept, needed = prune(steps, outputs, ())
            used = [index for index, value in enumerate(inputs) if value in needed]
            found = define(kept, [inputs[index] for index in used], outputs), used
            if self._known_steps > _CAPACITY:
                self._by_structure, self._known_steps = {}, 0
            self._by_structure[structure] = found
            self._known_steps += max(len(steps), _LEAST)
        self.ensure(found[0])
        return found

    def ensure(self, definition: Definition) -> None:
        """Sends the definition if the session lacks it, in place of those unused for longest."""
        if definition.hash in self._held:
            self._held.move_to_end(definition.hash)
            return
        while self._held and self._weight + definition.weight > _CAPACITY:
            _, old = self._held.popitem(last=False)
            self._weight -= old.weight
            self._stream.add(stream_pb2.Command(free=stream_pb2.FreeCommand(hashes=[old.hash])))
        self._stream.add(stream_pb2.Command(define=definition.message))
        self._held[definition.hash] = definition
        self._weight += definition.weight
