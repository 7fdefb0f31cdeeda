"""The graphs that a session holds, so that each structure is sent and checked only once."""

import hashlib
import marshal
from collections.abc import Hashable, Sequence
from contextlib import nullcontext
from struct import Struct
from typing import Any, NamedTuple

import numpy as np

from ndwire._arrays.stream import CommandStream
from ndwire._arrays.tape import Tape, entries
from ndwire._arrays.values import Value
from ndwire._cache import SizedCache
from ndwire._transport.probe import Probe
from ndwire.graph.builder import representative
from ndwire.graph.prune import prune
from ndwire.graph.size import graph_bytes
from ndwire.ops.record import Layout, Step
from ndwire.ops.spec import Spec
from ndwire.v1 import stream_pb2
from ndwire.v1.profile_pb2 import ProfileTag
from ndwire.wire.graphs import Immediate, packing, write_definition
from ndwire.wire.tensors import Number

# The bytes that a session's graphs may take at each end. The cache grows if graphs recur.
_INITIAL_CAPACITY, _MAX_CAPACITY = 16 << 20, 128 << 20
# A graph counts for at least this, which keeps their number within the server's limit.
_MIN_GRAPH_BYTES = 40 << 10
# After so many graphs for one structure, each of its numbers is an input of its own.
_MAX_REVISIONS = 3


class Definition(NamedTuple):
    """A graph as the command that sends it, and the hash by which later commands run it."""

    message: stream_pb2.DefineCommand
    hash: bytes
    size: int
    """An estimate of the bytes that it takes in a cache."""
    packing: Struct | None
    views: Sequence[bool]
    """For each output, whether the server may hold it as a view that is not row-major."""


def define(steps: Sequence[Step], inputs: Sequence[Spec], outputs: Sequence[Spec]) -> Definition:
    """Serialises and hashes a graph."""
    message = write_definition(steps, inputs, outputs)
    message.hash = hashlib.sha256(message.SerializeToString(deterministic=True)).digest()
    size = max(graph_bytes(steps, len(inputs)), _MIN_GRAPH_BYTES)
    scalars = [spec for spec in inputs if isinstance(spec, Immediate)]
    return Definition(message, message.hash, size, packing(scalars), _views(steps, inputs, outputs))


def _views(steps: Sequence[Step], inputs: Sequence[Spec], outputs: Sequence[Spec]) -> list[bool]:
    views = {spec for spec in inputs if spec.size > 1}
    for step in steps:
        if step.op.is_view and (step.op.layout is not Layout.RESHAPE or step.inputs[0] in views):
            views.add(step.out)
    return [spec in views for spec in outputs]


class _Batch(NamedTuple):
    """The graph for tapes of one structure, and how to take its inputs from such a tape."""

    definition: Definition
    imports: list[int]
    """The indices of the imports that it reads."""
    numbers: list[int]
    """The indices of the numbers that it reads."""
    leaders: list[int]
    """For each number, the index of the first that has always been the same. They are one input."""
    revisions: int
    """How often numbers that were one input have turned out to differ."""

    def suits(self, numbers: list[Number]) -> bool:
        return _bits(list(map(numbers.__getitem__, self.leaders))) == _bits(numbers)


def _bits(numbers: Any) -> bytes:
    """Makes a key that, unlike `==`, tells 0.0 from -0.0 and finds NaN the same as itself."""
    return marshal.dumps(numbers, 2)


def _scalar_spec(number: Number) -> Spec:
    """Makes the spec of an input for the dtype that the server will read that number as."""
    return representative((np.asarray(number).dtype, (), True)).twin(Immediate)


def _batch(tape: Tape, places: Sequence[int], earlier: _Batch | None) -> tuple[_Batch, int]:
    """Makes the graph that computes a tape's results at these places. Also returns its bytes.

    Equal numbers share an input. That keeps a run's command short, and shows the compiler which
    windows are the same. Numbers that an `earlier` batch had apart stay apart.
    """
    revisions = earlier.revisions + 1 if earlier else 0
    imports = [value.like.twin() for value in list(tape.imports)]
    results: list[Spec] = []
    scalars: dict[Hashable, tuple[int, Spec]] = {}
    steps, leaders, numbers = [], list[int](), iter(tape.numbers)
    for call, label, operands in entries(tape.code):
        inputs: list[Spec | None] = []
        for place in operands:
            if type(place) is int:
                inputs.append(results[place] if place >= 0 else imports[~place])
            elif place is None:
                inputs.append(None)
            else:
                index, number = len(leaders), next(numbers)
                if earlier:
                    kin: Hashable = earlier.leaders[index] if revisions < _MAX_REVISIONS else index
                else:
                    # Small integers in unrelated places are often equal by chance.
                    is_offset = call.op.inputs[len(inputs)].name == "offset"
                    kin = id(label) if type(number) is int and not is_offset else None
                if (key := (kin, _bits(number))) not in scalars:
                    scalars[key] = index, _scalar_spec(number)
                leaders.append(scalars[key][0])
                inputs.append(scalars[key][1])
        steps.append(step := call.step(inputs, label))
        results += step.outputs
    outputs = [results[place] for place in places]
    kept, needed = prune(steps, outputs, ())
    read = {index: spec for index, spec in enumerate(imports) if spec in needed}
    given = {index: spec for index, spec in scalars.values() if spec in needed}
    definition = define(kept, [*read.values(), *given.values()], outputs)
    size = max(graph_bytes(steps, len(imports)), definition.size)
    return _Batch(definition, list(read), list(given), leaders, revisions), size


class DefinitionCache:
    """Tracks which graphs the server holds for a session, and sends the ones that it lacks.

    The client makes every eviction, so it never has to ask what the server has. The capacity starts
    small, and grows whenever an evicted graph is needed again. So a long loop soon fits, while
    graphs that never recur take little memory.
    """

    def __init__(self, stream: CommandStream) -> None:
        self._stream = stream
        self._on_server = SizedCache[bytes, Definition](_INITIAL_CAPACITY)
        self._by_structure = SizedCache[object, _Batch](_INITIAL_CAPACITY)
        self._sent = SizedCache[bytes, bool](_MAX_CAPACITY)
        """The hashes of recent graphs, evicted or not, which show when a graph recurs."""

    def find(
        self, tape: Tape, outputs: Sequence[Value], probe: Probe | None
    ) -> tuple[Definition, list[Value], list[Number]]:
        """Returns the definition that computes some of a tape's results, and what to run it on.

        Steps that the outputs do not need are left out. The definition is sent if the server lacks
        it.
        """
        places = tuple([value.place for value in outputs])
        structure = (places, *tape.code)
        batch = self._by_structure.get(structure)
        labels = probe.recorded(label for _, label, _ in entries(tape.code)) if probe else ()
        if not (batch and batch.suits(tape.numbers)):
            with probe.span("compile", "define", labels) if probe else nullcontext():
                batch, size = _batch(tape, places, batch)
            self._grow_if_repeated(self._by_structure, batch.definition, size)
            self._by_structure.put(structure, batch, size)
        self.ensure(batch.definition, probe.batch_tag if probe else None)
        imports = list(tape.imports)
        inputs = [imports[index] for index in batch.imports]
        return batch.definition, inputs, list(map(tape.numbers.__getitem__, batch.numbers))

    def ensure(self, definition: Definition, tag: ProfileTag | None) -> None:
        """Sends the definition if the server lacks it, and evicts the least recently used."""
        if self._on_server.get(definition.hash):
            return
        self._grow_if_repeated(self._on_server, definition, definition.size)
        # Send first and record second, so that Ctrl-C cannot leave an unsent graph in the cache.
        self._stream.add(stream_pb2.Command(define=definition.message, profile=tag))
        self._sent.put(definition.hash, True, definition.size)
        if evicted := self._on_server.put(definition.hash, definition, definition.size):
            free = stream_pb2.FreeCommand(hashes=[old.hash for old in evicted])
            self._stream.add(stream_pb2.Command(free=free))

    def _grow_if_repeated(
        self, cache: SizedCache[Any, Any], definition: Definition, size: int
    ) -> None:
        if self._sent.get(definition.hash):
            cache.capacity = min(cache.capacity + size, _MAX_CAPACITY)
