"""The graphs that a session holds, so that each structure is sent and checked only once."""

import hashlib
from collections.abc import Sequence
from itertools import chain, count
from operator import attrgetter
from typing import Any, NamedTuple

from ndwire._arrays.stream import CommandStream
from ndwire._cache import SizedCache
from ndwire.graph.builder import attributes_key
from ndwire.graph.prune import prune
from ndwire.graph.size import graph_bytes
from ndwire.ops.record import Step
from ndwire.ops.spec import Spec
from ndwire.v1 import stream_pb2
from ndwire.wire.graphs import write_definition

# The bytes that a session's graphs may take at each end: at first, and once they recur.
_INITIAL_CAPACITY, _MAX_CAPACITY = 16 << 20, 128 << 20
# A graph counts for at least this, which keeps their number within the server's limit.
_MIN_GRAPH_BYTES = 40 << 10

_ORIGIN, _INPUTS, _OUTPUTS = attrgetter("op", "label"), attrgetter("inputs"), attrgetter("outputs")


class Definition(NamedTuple):
    message: stream_pb2.DefineCommand
    hash: bytes
    size: int
    """The bytes that keeping it takes."""


def define(steps: Sequence[Step], inputs: Sequence[Spec], outputs: Sequence[Spec]) -> Definition:
    message = write_definition(steps, inputs, outputs)
    message.hash = hashlib.sha256(message.SerializeToString(deterministic=True)).digest()
    return Definition(message, message.hash, max(graph_bytes(steps, len(inputs)), _MIN_GRAPH_BYTES))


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


class DefinitionCache:
    """The client decides what the session forgets, so it always knows what the server lacks.

    Its caches start small, and grow by each graph that has to be made again. So a long loop comes
    to fit, while graphs that never recur leave little behind.
    """

    def __init__(self, stream: CommandStream) -> None:
        self._stream = stream
        self._on_server = SizedCache[bytes, Definition](_INITIAL_CAPACITY)
        self._by_structure = SizedCache[object, tuple[Definition, list[int]]](_INITIAL_CAPACITY)
        self._sent = SizedCache[bytes, bool](_MAX_CAPACITY)
        """The hashes of the graphs that would still be held at the largest capacity."""

    def find(
        self, steps: Sequence[Step], inputs: Sequence[Spec], outputs: Sequence[Spec]
    ) -> tuple[Definition, list[int]]:
        """The graph of the steps that the outputs need, and which of the inputs it takes."""
        structure = _structure(steps, inputs, outputs)
        if (found := self._by_structure.get(structure)) is None:
            kept, needed = prune(steps, outputs, ())
            used = [index for index, value in enumerate(inputs) if value in needed]
            definition, _ = found = define(kept, [inputs[index] for index in used], outputs), used
            size = max(graph_bytes(steps, len(inputs)), definition.size)
            self._grow_if_repeated(self._by_structure, definition, size)
            self._by_structure.put(structure, found, size)
        self.ensure(found[0])
        return found

    def ensure(self, definition: Definition) -> None:
        """Sends the definition if the session lacks it, in place of those unused for longest."""
        if self._on_server.get(definition.hash):
            return
        self._grow_if_repeated(self._on_server, definition, definition.size)
        # In this order, Ctrl-C cannot leave a graph that seems held but was never sent.
        self._stream.add(stream_pb2.Command(define=definition.message))
        self._sent.put(definition.hash, True, definition.size)
        if evicted := self._on_server.put(definition.hash, definition, definition.size):
            free = stream_pb2.FreeCommand(hashes=[old.hash for old in evicted])
            self._stream.add(stream_pb2.Command(free=free))

    def _grow_if_repeated(
        self, cache: SizedCache[Any, Any], definition: Definition, size: int
    ) -> None:
        if self._sent.get(definition.hash):
            cache.capacity = min(cache.capacity + size, _MAX_CAPACITY)
