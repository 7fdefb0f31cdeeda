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

# The bytes that a session's graphs may take at each end. The cache grows if graphs recur.
_INITIAL_CAPACITY, _MAX_CAPACITY = 16 << 20, 128 << 20
# A graph counts for at least this, which keeps their number within the server's limit.
_MIN_GRAPH_BYTES = 40 << 10

_ORIGIN, _INPUTS, _OUTPUTS = attrgetter("op", "label"), attrgetter("inputs"), attrgetter("outputs")


class Definition(NamedTuple):
    """A graph as the command that sends it, and the hash by which later commands run it."""

    message: stream_pb2.DefineCommand
    hash: bytes
    size: int
    """An estimate of the bytes that it takes in a cache."""


def define(steps: Sequence[Step], inputs: Sequence[Spec], outputs: Sequence[Spec]) -> Definition:
    """Serialises and hashes a graph."""
    message = write_definition(steps, inputs, outputs)
    message.hash = hashlib.sha256(message.SerializeToString(deterministic=True)).digest()
    size = max(graph_bytes(steps, len(inputs)), _MIN_GRAPH_BYTES)
    return Definition(message=message, hash=message.hash, size=size)


def _structure(
    steps: Sequence[Step], inputs: Sequence[Spec], outputs: Sequence[Spec]
) -> tuple[object, ...]:
    """Returns a cache key that is equal for equal definitions, and far quicker to make than one."""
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
    """Tracks which graphs the server holds for a session, and sends the ones that it lacks.

    The client makes every eviction, so it never has to ask what the server has. The capacity starts
    small, and grows whenever an evicted graph is needed again. So a long loop soon fits, while
    graphs that never recur take little memory.
    """

    def __init__(self, stream: CommandStream) -> None:
        self._stream = stream
        self._on_server = SizedCache[bytes, Definition](_INITIAL_CAPACITY)
        self._by_structure = SizedCache[object, tuple[Definition, list[int]]](_INITIAL_CAPACITY)
        self._sent = SizedCache[bytes, bool](_MAX_CAPACITY)
        """The hashes of recent graphs, evicted or not, which show when a graph recurs."""

    def find(
        self, steps: Sequence[Step], inputs: Sequence[Spec], outputs: Sequence[Spec]
    ) -> tuple[Definition, list[int]]:
        """Returns the definition that computes the outputs, and the indices of the inputs it uses.

        Steps that the outputs do not need are left out. The definition is sent if the server lacks
        it.
        """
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
        """Sends the definition if the server lacks it, and evicts the least recently used."""
        if self._on_server.get(definition.hash):
            return
        self._grow_if_repeated(self._on_server, definition, definition.size)
        # Send first and record second, so that Ctrl-C cannot leave an unsent graph in the cache.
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
