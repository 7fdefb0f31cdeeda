"""Remembers the calls that a composite op expands to, so that a repeat only has to record them."""

from collections.abc import Hashable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from ndwire._arrays.values import Scalar
from ndwire._cache import SizedCache
from ndwire.errors import Error
from ndwire.graph.builder import Builder, Call, check_call, exact_key, no_sizes
from ndwire.ops.record import Op, Primitive
from ndwire.ops.spec import Shape, Spec
from ndwire.ops.term import Term


class Expansion(NamedTuple):
    """A composite's steps. They number its inputs, then the numbers, then their own results."""

    numbers: list[complex]
    steps: list[tuple[Call, list[int]]]
    """Each call with its operands, of which -1 is one that is left out."""
    outputs: list[int]


# In steps. False marks a composite that has to be expanded every time.
_EXPANSIONS: SizedCache[Hashable, Expansion | bool] = SizedCache(1 << 13)


class _Expander(Builder):
    """Collects calls. It refuses whatever depends on more than the forms of the inputs."""

    def __init__(self) -> None:
        self.numbers: dict[Spec, complex] = {}
        self.steps: list[tuple[Call, Sequence[Spec | None], Sequence[Spec]]] = []

    def _append(
        self, op: Primitive, inputs: Sequence[Spec | None], given: Mapping[str, object]
    ) -> Sequence[Spec]:
        if op.has_shape_inputs and any(inputs[1:]):
            no_sizes()
        call = check_call(op, inputs, given, no_sizes)
        self.steps.append((call, inputs, outputs := call.step(inputs, "").outputs))
        return outputs

    def _constant(self, number: complex) -> Spec:
        if type(number) not in (bool, int, float, complex) or np.asarray(number).dtype.kind in "uO":
            no_sizes()
        spec = Scalar(number, np.asarray(number).dtype).spec
        self.numbers[spec] = number
        return spec

    def read(self, x: Term) -> Shape:
        return no_sizes()


def expansion(
    op: Op, forms: Sequence[Spec | None], attrs: Mapping[str, object]
) -> Expansion | None:
    """Finds a composite's expansion for inputs of these forms. None includes a call in error."""
    if (given := exact_key(attrs)) is None:
        return None
    key = op, given, *forms
    if (found := _EXPANSIONS.get(key)) is None:
        found = _expand(op, [form and form.twin() for form in forms], attrs)
        _EXPANSIONS.put(key, found or False, len(forms) + (len(found.steps) if found else 0) + 1)
    return found if isinstance(found, Expansion) else None


def _expand(op: Op, inputs: list[Spec | None], attrs: Mapping[str, object]) -> Expansion | None:
    expander = _Expander()
    try:
        outputs = expander.add(op, inputs, attrs)
    except Error:
        return None
    results = [spec for _, _, made in expander.steps for spec in made]
    if not set(results).issuperset(outputs):
        return None
    places = {spec: i for i, spec in enumerate((*inputs, *expander.numbers, *results))} | {None: -1}
    steps = [(call, [places[x] for x in operands]) for call, operands, _ in expander.steps]
    return Expansion(list(expander.numbers.values()), steps, [places[x] for x in outputs])
