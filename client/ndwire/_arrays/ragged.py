"""Traces through sizes that elements decide, such as that of `x[mask]`, by guessing them.

The guess is a number that is larger than most real sizes. Each step that follows from it is written
in a form that suits any size, and the server checks those steps as it runs them.
`_transforms/ragged.py` makes sure that no guess is left in the graph.
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import cast

from ndwire.graph.builder import Graph, complete
from ndwire.ops import CATALOGUE
from ndwire.ops.record import Layout, Op, Primitive, Reads, Step
from ndwire.ops.spec import Shape, Spec

# They differ by a prime, so no step of a slice leaves both with one remainder.
GUESSES = 100_003, 120_014
_LEAST_GUESS = 50_000
_END = 2**63 - 1


class Ragged:
    """A trace's guess, and its values that have a size which follows from that."""

    def __init__(self, guess: int) -> None:
        self.guess = guess
        self.values: set[Spec] = set()
        self._real_sizes: set[int] = set()
        """Those of the other values, which may be as large as a guess."""

    def unknown_axes(self, spec: Spec | None) -> list[int]:
        """The axes of a value whose sizes come from the guess."""
        if not spec or spec not in self.values:
            return []
        return [axis for axis, size in enumerate(spec.shape) if self._is_guess(size)]

    def _is_guess(self, size: int) -> bool:
        return size >= _LEAST_GUESS and size not in self._real_sizes

    def _note(
        self, inputs: Sequence[Spec | None], outputs: Sequence[Spec], is_ragged: bool
    ) -> None:
        self._real_sizes.update(n for x in inputs if x and x not in self.values for n in x.shape)
        if is_ragged:
            self.values.update(x for x in outputs if any(map(self._is_guess, x.shape)))

    def whole_step(
        self, op: Op, inputs: Sequence[Spec | None], given: Mapping[str, object], label: str
    ) -> Step | None:
        """Makes a step of an op as it was asked for, if its expansion would hold a guess."""
        is_ragged = not self.values.isdisjoint(inputs)
        guess = self.guess if all(x.size for x in inputs if x) else 0

        def read_sizes(steps: Sequence[Step], value: Spec) -> Shape:
            nonlocal is_ragged
            is_ragged = True
            return (guess,) * value.size

        op = op.taking(len(inputs), given)
        outputs = tuple(x.twin() for x in Graph(read_sizes).add(op, inputs, given))
        if not is_ragged:
            return None
        self._note(inputs, outputs, is_ragged=True)
        # The server needs an input that gives only a shape, so it must not be pruned.
        ports = tuple(replace(port, reads=Reads.ELEMENTS) for port in op.inputs)
        record, wanted = cast(Primitive, replace(op, inputs=ports)), (True,) * len(outputs)
        return Step(record, complete(op, inputs), op.with_defaults(given), outputs, wanted, label)

    def slice_step(self, x: Spec, axis: int, part: slice, label: str) -> Step:
        """Slices an axis of unknown size. Even `[:3]` gives a size that is unknown."""
        step, size = part.step or 1, len(range(x.shape[axis])[part])
        first, last = (0, _END) if step > 0 else (_END, -_END)
        start = first if part.start is None else max(min(part.start, _END), -_END)
        stop = last if part.stop is None else max(min(part.stop, _END), -_END)
        shape = list(x.shape)
        shape[axis] = size if self._is_guess(size) else self.guess
        attrs = {
            "start": (*[0] * axis, start),
            "stop": (*[_END] * axis, stop),
            "step": (*[1] * axis, step),
        }
        op = cast(Primitive, CATALOGUE["slice"])
        return Step(op, (x,), op.with_defaults(attrs), (Spec(x.dtype, shape),), (True,), label)

    def generalised(self, step: Step) -> Step:
        """Notes a new step, and rewrites it so that it suits any size, where that can be done."""
        self._note(step.inputs, step.outputs, not self.values.isdisjoint(step.inputs))
        x, attrs = next(iter(step.inputs), None), dict(step.attrs)
        if not x or not (axes := self.unknown_axes(x)) or not isinstance(step.op, Primitive):
            return step
        if step.op.layout is Layout.RESHAPE and attrs.get("shape") is not None:
            if len(free := self.unknown_axes(step.out)) == 1:
                attrs["shape"] = tuple(-1 if i in free else n for i, n in enumerate(step.out.shape))
        elif attrs.get("start") is not None and attrs.get("stop") is not None:
            for name in ("start", "stop"):
                ends = zip(attrs[name], x.shape, strict=False)
                attrs[name] = tuple(
                    _from_end(index, size) if axis in axes else index
                    for axis, (index, size) in enumerate(ends)
                )
        return step._replace(attrs=attrs)


def _from_end(index: int, size: int) -> int:
    """Counts an index that is near the end of an axis from that end."""
    return _END if index >= size else index - size if index > size // 2 else index
