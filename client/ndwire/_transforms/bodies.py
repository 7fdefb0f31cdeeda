"""Traces the Python functions that a loop or a branch holds, and converts the trees they pass."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from itertools import islice
from typing import Any

import numpy as np

from ndwire._arrays import recording
from ndwire._arrays.array import RemoteArray
from ndwire._arrays.labels import caller
from ndwire._arrays.operands import ValueHolder, to_source
from ndwire._arrays.recording import Trace, current
from ndwire._arrays.session import Session
from ndwire._arrays.values import Source, Value
from ndwire._transforms.signatures import is_array
from ndwire._transforms.trees import (
    RecordFilter,
    Structure,
    count_leaves,
    flatten,
    leaf_paths,
    unflatten,
    unwrap,
)
from ndwire.errors import Error, quote
from ndwire.graph.prune import prune
from ndwire.graph.subgraphs import close
from ndwire.ops.spec import Spec, invalid
from ndwire.ops.subgraph import Subgraph

_NUMBERS = int, float, complex, np.number, np.bool_


def _is_operand(leaf: Any) -> bool:
    return is_array(leaf) or isinstance(leaf, _NUMBERS)


_RECORDS = RecordFilter(_is_operand)


def refusal(name: str, message: str) -> Error:
    """Makes the error for a misuse of the function of that name."""
    return invalid(f"{caller()}: {name}: {message}")


class Tree:
    """A flattened tree. Its arrays and numbers are its `operands`, and other leaves are fixed."""

    def __init__(self, tree: Any) -> None:
        self.leaves: list[Any] = []
        try:
            self.structure = flatten(tree, self.leaves, _RECORDS)
        except RecursionError:
            raise invalid(f"{caller()}: a tree holds itself, or nests too deeply") from None
        self._is_operand = list(map(_is_operand, self.leaves))

    @property
    def operands(self) -> list[Any]:
        return [
            x for x, is_operand in zip(self.leaves, self._is_operand, strict=True) if is_operand
        ]

    def rebuilt(self, operands: Sequence[Any]) -> Any:
        """Makes the same tree, with other operands."""
        supply, pairs = iter(operands), zip(self.leaves, self._is_operand, strict=True)
        return unflatten(self.structure, (next(supply) if is_op else x for x, is_op in pairs))

    def conform(self, other: "Tree") -> bool:
        """Puts its dicts' keys in the order of another tree's. Says whether the two then match."""
        if self.structure != other.structure:
            leaves = _reordered(self.structure, other.structure, iter(self.leaves))
            if leaves is None:
                return False
            self.structure, self.leaves = other.structure, leaves
            self._is_operand = list(map(_is_operand, leaves))
        triples = zip(self._is_operand, self.leaves, other.leaves, strict=True)
        return self._is_operand == other._is_operand and all(
            is_operand or unwrap(a) is unwrap(b) or unwrap(a) == unwrap(b)
            for is_operand, a, b in triples
        )

    def path(self, index: int) -> str:
        """Spells the way to an operand from the root, such as `[0]['w']`."""
        paths = zip(leaf_paths(self.structure), self._is_operand, strict=True)
        return [path for path, is_operand in paths if is_operand][index]

    def __str__(self) -> str:
        return quote(self.rebuilt([_Star()] * sum(self._is_operand)))


class _Star:
    def __repr__(self) -> str:
        return "*"


def _reordered(have: Structure, want: Structure, leaves: Iterator[Any]) -> list[Any] | None:
    """Lists a tree's leaves in another's order, or gives None if they differ in more than that."""
    if have == want:
        return list(islice(leaves, count_leaves(have)))
    if not have or not want or have[0] is not want[0] or len(have) != len(want):
        return None
    keys = [s[1] if isinstance(s[1], tuple) else range(len(s[2])) for s in (have, want)]
    if set(keys[0]) != set(keys[1]):
        return None
    wanted = dict(zip(keys[1], want[2], strict=True))
    parts = {k: _reordered(x, wanted[k], leaves) for k, x in zip(keys[0], have[2], strict=True)}
    ordered = [parts[key] for key in wanted]
    ordered += [_reordered(have[3], want[3], leaves)] if len(have) > 3 else []
    return None if None in ordered else [leaf for part in ordered for leaf in part or ()]


class Body:
    """The trace of one function that an op will hold. It may read any enclosing trace's values."""

    def __init__(self, session: Session) -> None:
        self.session, self._outer = session, current.trace
        self._tape = Trace()
        self._tape.enclosing = (*self._outer.enclosing, self._outer) if self._outer else ()
        self._tape.is_body = True
        self.inputs: list[Value] = []
        self.outputs: list[Source] = []

    def tracing(self) -> AbstractContextManager[None]:
        """Records the ops of a `with` block as this function's."""
        return recording.scope(self.session, self._tape)

    def parameter(self, form: Spec) -> Value:
        """Adds an input, and returns the value that stands for it."""
        self.inputs.append(Value(form.twin(), self.session, self._tape))
        return self.inputs[-1]

    def source(self, leaf: Any) -> Source:
        """Converts an array or a number that the function returns."""
        source = to_source(self.session, leaf, "a result")
        if isinstance(source, Value):
            recording.check_usable(source, self.session)
        if source.tape is not self._tape:
            self._tape.sources[source.spec] = source
        return source

    def captured(self) -> dict[Spec, Source]:
        """Ends the trace, and finds the values and numbers from outside that its results need."""
        tape, outer = self._tape, self._outer
        if outer:
            outer.uploaded_bytes += tape.uploaded_bytes
            for cell, version in tape.versions.items():
                if cell.trace is not outer:
                    outer.versions.setdefault(cell, version)
        needed = prune(tape.steps, [x.spec for x in self.outputs], ())[1]
        return {spec: source for spec, source in tape.sources.items() if spec in needed}

    def function(self, captured: Sequence[Spec]) -> Subgraph:
        """Makes the function, which takes the captured values after its own inputs."""
        inputs = [*(x.spec for x in self.inputs), *captured]
        return close(self._tape.steps, inputs, [x.spec for x in self.outputs])


Maker = Callable[[Value], Any]


def wrap(leaf: Any, value: Value, make: Callable[[], Maker]) -> Any:
    """Wraps a value as the type of array that a leaf is. `make` chooses one for a local leaf."""
    if value.spec.weak:
        return RemoteArray(value)
    is_number = type(leaf) is RemoteArray and leaf._value.spec.weak
    return leaf._of(value) if isinstance(leaf, ValueHolder) and not is_number else make()(value)
