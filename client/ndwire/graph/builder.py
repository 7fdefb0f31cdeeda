"""Builds graphs from ops. Every step of every graph is checked here, on client and server."""

import sys
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Mapping, Sequence
from functools import lru_cache, partial
from types import NoneType
from typing import Any
from weakref import WeakValueDictionary

from ndwire._cache import SizedCache
from ndwire.errors import Error, within
from ndwire.ops import CATALOGUE
from ndwire.ops.attributes import Attrs
from ndwire.ops.dtypes import DTYPES
from ndwire.ops.record import Composite, Input, Op, Primitive, Reads, Step
from ndwire.ops.spec import MAX_RANK, Form, Shape, Spec, invalid
from ndwire.ops.term import Operand, Term

# A program applies few ops to few forms, over and over.
_CALLS: "SizedCache[Hashable, Call]" = SizedCache(16 << 20)
# Those that hold functions are remembered only while something else keeps them.
_LARGE_CALLS: "WeakValueDictionary[Hashable, Call]" = WeakValueDictionary()
_CALL_BYTES, _INPUT_BYTES = 1024, 128
_INT = frozenset({int})
# Two values of one of these types are equal only if no op can tell them apart.
_EXACT = frozenset({bool, int, str, NoneType, *map(type, DTYPES.values())})
# A call weighs 1, and 1 more for each so many bytes that it writes or reads, up to a limit.
_BYTES_PER_WEIGHT, _MAX_WEIGHT = 128 << 10, 8


@lru_cache(1 << 14)
def representative(form: Form) -> Spec:
    """Gives a spec that stands for a form, and for no value. It hashes faster than the form."""
    return Spec(*form)


class Call:
    """An op with its attributes, checked for inputs of certain forms.

    It is a step without the values, so all the steps of a loop's every turn share a few calls.
    """

    __slots__ = (
        *("__weakref__", "_absent", "_wanted", "arity", "attrs"),
        *("is_view", "only_output", "op", "outputs", "weight"),
    )

    def __init__(
        self, op: Primitive, inputs: Sequence[Spec | None], attrs: Attrs, outputs: tuple[Spec, ...]
    ) -> None:
        self.op, self.attrs, self.arity, self.is_view = op, attrs, len(inputs), op.is_view
        self.outputs = tuple([representative(spec.form) for spec in outputs])
        """The forms of its outputs."""
        self.only_output = self.outputs[0] if len(outputs) == 1 else None
        self._absent = (None,) * (len(op.inputs) - len(inputs))
        self._wanted = (True,) * len(outputs)
        touched = () if op.is_view else inputs[1:] if op.updates else (*inputs, *outputs)
        nbytes = max([x.nbytes for x in touched if x], default=0)
        self.weight = min(1 + nbytes // _BYTES_PER_WEIGHT, _MAX_WEIGHT)
        """Roughly how many small steps it is worth, in deciding that a batch is full."""

    def step(self, inputs: Sequence[Spec | None], label: str) -> Step:
        """Makes a step for these inputs, with new specs for its outputs."""
        forms = self.outputs
        outputs = (forms[0].twin(),) if len(forms) == 1 else tuple(map(Spec.twin, forms))
        given = tuple(inputs) + self._absent
        return tuple.__new__(Step, (self.op, given, self.attrs, outputs, self._wanted, label))


def check_step(
    op: Primitive,
    inputs: Sequence[Spec | None],
    given: Mapping[str, object],
    read_sizes: Callable[[Spec], Shape],
    label: str = "",
) -> Step:
    """Checks an op's inputs and attributes, and makes the step."""
    return check_call(op, inputs, given, read_sizes).step(inputs, label)


def check_call(
    op: Primitive,
    inputs: Sequence[Spec | None],
    given: Mapping[str, object],
    read_sizes: Callable[[Spec], Shape],
) -> Call:
    """Checks an op's inputs and attributes, unless the same have been checked lately.

    `read_sizes` gives the elements of an input that decides a shape.
    """
    # This is much of the cost of an op on a remote array, hence the plain loops.
    key: list[Hashable] = [op]
    for x in inputs:
        key.append(x and x.form)
    try:
        if given:
            key.append(exact_key(given) or (None, attributes_key(op, op.with_defaults(given))))
        return _CALLS.get(tuple(key)) or _infer(tuple(key), op, inputs, given, read_sizes)
    except Error as cause:
        raise within(op.name, cause) from None


def exact_key(given: Mapping[str, Any]) -> Hashable:
    """Makes a key of attributes that have not been checked, if all are of simple types."""
    key: tuple[object, ...] = ()
    for name, value in given.items():
        kind = type(value)
        if kind in _EXACT:
            key += name, kind, value
        elif (kind is tuple or kind is list) and _INT.issuperset(map(type, value)):
            key += name, tuple, tuple(value)
        else:
            return None
    return key


def attributes_key(op: Op, attrs: Attrs) -> Hashable:
    """Makes a hashable key that is equal only for attributes that give the same results."""
    return repr(attrs) if op.has_number_attributes else tuple(attrs.values())


def _infer(
    key: Hashable,
    op: Primitive,
    inputs: Sequence[Spec | None],
    given: Mapping[str, object],
    read_sizes: Callable[[Spec], Shape],
) -> Call:
    """Runs an op's shape rule, and caches the call unless it depends on elements."""
    if op.parameters and (known := _LARGE_CALLS.get(key)):
        return known
    attrs = op.with_defaults(given)
    ports = zip(op.inputs, complete(op, inputs), strict=True)
    arguments = [_sizes(p, x, read_sizes) if x and p.reads is Reads.SIZES else x for p, x in ports]
    inferred = op.infer(*arguments, **attrs)
    call = Call(op, inputs, attrs, inferred if isinstance(inferred, tuple) else (inferred,))
    if op.parameters:
        _LARGE_CALLS[key] = call
    elif tuple not in map(type, arguments):
        _CALLS.put(key, call, _CALL_BYTES + _INPUT_BYTES * len(arguments))
    return call


def check_count(op: Op, count: int) -> None:
    """Requires that an op is given no more inputs than it has ports."""
    if count > len(op.inputs):
        takes = f"only {', '.join(op.input_names)}" if op.inputs else "none"
        raise invalid(f"{count} inputs were given, but it takes {takes}")


def complete(op: Op, inputs: Sequence[Spec | None]) -> tuple[Spec | None, ...]:
    """Pads the inputs with None to one for each port, and requires those that are not optional."""
    check_count(op, len(inputs))
    inputs = (*inputs, *[None] * (len(op.inputs) - len(inputs)))
    for port, value in zip(op.inputs, inputs, strict=True):
        if value is None and not port.optional:
            raise invalid(f"the input {port.name} is missing")
    return inputs


def _sizes(port: Input, value: Spec, read_sizes: Callable[[Spec], Shape]) -> Shape:
    """Checks an input that gives a shape, and reads its elements."""
    if value.ndim != 1 or value.dtype.name not in ("int32", "int64") or value.size > MAX_RANK:
        raise invalid(
            f"{port.name} must be 1-D int32 or int64 with at most {MAX_RANK} entries, not {value}"
        )
    return read_sizes(value)


def label_within(label: str, op: Op) -> str:
    """Labels the steps of a composite. Equal labels are one object, as a tape needs them to be."""
    return sys.intern(f"{label}: {op.name}") if label else op.name


class Builder(ABC):
    """Turns ops into steps, wherever those are kept. It is the `Emit` of its terms."""

    label = ""
    """Where the next steps come from."""
    _expanding = False

    @abstractmethod
    def _append(
        self, op: Primitive, inputs: Sequence[Spec | None], given: Mapping[str, object]
    ) -> Sequence[Spec]:
        """Checks and records one step, and returns its outputs."""

    @abstractmethod
    def _constant(self, number: complex) -> Spec:
        """Makes a weak scalar value from a Python number."""

    @abstractmethod
    def read(self, x: Term) -> Shape:
        """Reads the elements of a short integer vector, after running all that it depends on."""

    def keep(self, x: Term) -> Spec:
        """Takes the value out of a term, so that it stays usable once the term is gone."""
        return x.value

    def add(
        self, op: Op, inputs: Sequence[Spec | None], given: Mapping[str, object]
    ) -> Sequence[Spec]:
        """Adds a primitive's step, or those that a composite expands to. Returns the outputs."""
        op = op.taking(len(inputs), given)
        if isinstance(op, Primitive):
            return self._append(op, inputs, given)
        assert isinstance(op, Composite)
        if self._expanding:
            return self._expand(op, inputs, given)
        # Errors name the op that was asked for, both now and when its steps run.
        label = self.label
        self.label = label_within(label, op)
        self._expanding = True
        try:
            return self._expand(op, inputs, given)
        except Error as cause:
            raise within(op.name, cause) from None
        finally:
            self.label, self._expanding = label, False

    def _expand(
        self, op: Composite, inputs: Sequence[Spec | None], given: Mapping[str, object]
    ) -> list[Spec]:
        terms: list[object] = [value and Term(self, value) for value in complete(op, inputs)]
        result = op.expand(*terms or [self], **op.with_defaults(given))
        results = result if isinstance(result, tuple) else (result,)
        return [term.astype(term.dtype).value for term in results]

    def outputs(self, op: str, /, *inputs: "Operand | None", **attrs: Any) -> tuple[Term, ...]:
        """Adds an op by its name, and returns all of its outputs as terms."""
        values = [
            x.value if isinstance(x, Term) else x if x is None else self._constant(x)
            for x in inputs
        ]
        return tuple([Term(self, value) for value in self.add(CATALOGUE[op], values, attrs)])

    def __call__(self, op: str, /, *inputs: "Operand | None", **attrs: Any) -> Term:
        """Adds an op by its name, and returns its first output as a term."""
        return self.outputs(op, *inputs, **attrs)[0]


class Graph(Builder):
    """A builder that keeps its checked steps in a list, each after the steps that it reads from.

    `read_sizes` is also handed the steps so far, since it may have to run some of them.
    """

    def __init__(self, read_sizes: Callable[[Sequence[Step], Spec], Shape]) -> None:
        self.steps: list[Step] = []
        self._read_sizes = partial(read_sizes, self.steps)

    def _append(
        self, op: Primitive, inputs: Sequence[Spec | None], given: Mapping[str, object]
    ) -> Sequence[Spec]:
        self.steps.append(check_step(op, inputs, given, self._read_sizes, self.label))
        return self.steps[-1].outputs

    def _constant(self, number: complex) -> Spec:
        return self("constant", value=number).value

    def read(self, x: Term) -> Shape:
        return self._read_sizes(x.value)


class NeedsElements(Exception):
    """A shape depends on a computed value, so the rest can be checked only as the graph runs."""


def no_sizes(*arguments: object) -> Shape:
    """Refuses to read elements: the `read_sizes` of a graph whose shapes must be known ahead."""
    raise invalid("here a shape cannot depend on a tensor's elements")
