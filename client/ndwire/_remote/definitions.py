"""The graphs that a session holds, so that each structure is sent and checked only once."""

import hashlib
from collections import OrderedDict
from collections.abc import Hashable, Sequence
from typing import NamedTuple

from ndwire._remote.stream import Stream
from ndwire.ops.record import Step
from ndwire.ops.spec import Spec
from ndwire.v1 import stream_pb2
from ndwire.wire.graphs import write_definition

# The most steps that the session's graphs hold between them, and the least that one counts for.
_CAPACITY = 1 << 16
_LEAST = 64


class Definition(NamedTuple):
    message: stream_pb2.DefineCommand
    hash: bytes
    weight: int


def define(steps: Sequence[Step], inputs: Sequence[Spec], outputs: Sequence[Spec]) -> Definition:
    message = write_definition(steps, inputs, outputs)
    message.hash = hashlib.sha256(message.SerializeToString(deterministic=True)).digest()
    return Definition(message, message.hash, max(len(steps), _LEAST))


def _structure(steps: Sequence[Step], inputs: Sequence[Spec], outputs: Sequence[Spec]) -> Hashable:
    """Equal for graphs that have the same definition, and far quicker to make."""
    positions: dict[Spec | None, int] = {value: index for index, value in enumerate(inputs)}
    key: list[Hashable] = [(type(value), value.dtype, value.shape, value.weak) for value in inputs]
    for step in steps:
        # By repr, since 0.0 equals -0.0.
        attrs = step.attrs and repr(step.attrs)
        key.append((step.op, step.label, attrs or None, *map(positions.get, step.inputs)))
        for value in step.outputs:
            positions[value] = len(positions)
    return tuple(key), tuple(map(positions.get, outputs))


class Definitions:
    """The client decides what the session forgets, so it always knows what the server lacks."""

    def __init__(self, stream: Stream) -> None:
        self._stream = stream
        self._held: OrderedDict[bytes, tuple[Definition, Hashable]] = OrderedDict()
        self._by_structure: dict[Hashable, Definition] = {}
        self._weight = 0

    def find(
        self, steps: Sequence[Step], inputs: Sequence[Spec], outputs: Sequence[Spec]
    ) -> Definition:
        structure = _structure(steps, inputs, outputs)
        definition = self._by_structure.get(structure) or define(steps, inputs, outputs)
        self.ensure(definition, structure)
        return definition

    def ensure(self, definition: Definition, structure: Hashable = None) -> None:
        """Sends the definition if the session lacks it, in place of those unused for longest."""
        if definition.hash in self._held:
            self._held.move_to_end(definition.hash)
            return
        while self._held and self._weight + definition.weight > _CAPACITY:
            _, (old, old_structure) = self._held.popitem(last=False)
            self._by_structure.pop(old_structure, None)
            self._weight -= old.weight
            self._stream.add(stream_pb2.Command(free=stream_pb2.FreeCommand(hashes=[old.hash])))
        self._stream.add(stream_pb2.Command(define=definition.message))
        self._held[definition.hash] = definition, structure
        self._weight += definition.weight
        if structure:
            self._by_structure[structure] = definition
