"""The record that describes an op: its signature, docs, shape rule, cost and gradient."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from enum import Enum, auto
from functools import cached_property
from typing import Any, NamedTuple, Protocol

from ndwire.errors import unknown
from ndwire.ops.attributes import Attribute, Attrs
from ndwire.ops.spec import Spec, invalid


class Reads(Enum):
    """How much of an input an op looks at."""

    ELEMENTS = auto()
    SPEC = auto()
    SIZES = auto()
    """Its elements are sizes that decide the output's shape, so the graph is split there."""


class Layout(Enum):
    """How an op treats memory, for the planner's estimate."""

    STRIDED = auto()
    """Reads any strides, and writes new row-major outputs."""
    DENSE = auto()
    """The same, but first copies each input that is not row-major."""
    VIEW = auto()
    """Returns a view of its input."""
    RESHAPE = auto()
    """Returns a view of a row-major input, and may copy any other."""


class Cost(NamedTuple):
    """An estimate of one step's work, and a bound on its temporary memory."""

    flops: float = 0
    """In float32 operations."""
    double_flops: float = 0
    bytes: float = 0
    """Read and written."""
    launches: float = 1
    """Array operations that must run one after another."""
    scratch: int = 0
    """Bytes, besides inputs and outputs."""


class Step(NamedTuple):
    """An op applied to values, checked, with every attribute filled in."""

    op: "Op"
    inputs: tuple[Spec | None, ...]
    attrs: Attrs
    outputs: tuple[Spec, ...]
    wanted: tuple[bool, ...]
    """The outputs that anything needs. A kernel may skip the others."""
    label: str = ""
    """Where it came from, for its errors."""

    @property
    def out(self) -> Spec:
        return self.outputs[0]


class Emit(Protocol):
    """Adds a step to the graph that is being differentiated, and returns its first output."""

    def __call__(self, op: str, /, *inputs: Spec, **attrs: Any) -> Spec: ...


@dataclass(frozen=True)
class Input:
    name: str
    doc: str
    optional: bool = False
    reads: Reads = Reads.ELEMENTS
    vjp: Callable[..., Spec] | None = None
    """`vjp(emit, step, g, *inputs)`, where g is the cotangent, or a tuple with one or None for
    each of several outputs. Its result may still be broadcast, and of a wider dtype."""
    stands_for: str = ""
    """For an input that only gives a shape, the attribute that can say the same."""


@dataclass(frozen=True)
class Output:
    name: str
    doc: str
    constant: bool = False
    """No gradient flows back through it."""


OUT = (Output("out", "The result."),)


@dataclass(frozen=True, eq=False)
class Op:
    name: str
    summary: str
    doc: str
    inputs: tuple[Input, ...]
    infer: Callable[..., Spec | tuple[Spec, ...]]
    """`infer(*inputs, **attrs)` returns new specs, or raises. It never sees elements, except
    that an input that it reads as sizes comes as a tuple of them."""
    cost: Callable[..., Cost]
    """`cost(step, *inputs)`."""
    attributes: tuple[Attribute, ...] = ()
    outputs: tuple[Output, ...] = OUT
    layout: Layout = Layout.STRIDED

    @cached_property
    def input_names(self) -> tuple[str, ...]:
        return tuple(port.name for port in self.inputs)

    @cached_property
    def output_names(self) -> tuple[str, ...]:
        return tuple(port.name for port in self.outputs)

    @cached_property
    def has_shape_inputs(self) -> bool:
        return any(port.reads is not Reads.ELEMENTS for port in self.inputs)

    @cached_property
    def _defaults(self) -> Attrs:
        return {each.name: each.default for each in self.attributes}

    @cached_property
    def _attributes(self) -> dict[str, Attribute]:
        return {attribute.name: attribute for attribute in self.attributes}

    def coerce(self, given: Mapping[str, object]) -> Attrs:
        """The given attributes in their own types. None counts as not given."""
        attrs = {}
        for name, value in given.items():
            if name not in self._attributes:
                known = (*self._attributes, *self.input_names)
                if name in self.input_names:
                    raise invalid(f"{name} is an input, not an attribute")
                raise invalid(unknown("attribute", name, known))
            if value is not None:
                attrs[name] = self._attributes[name].coerce(value)
        return attrs

    def with_defaults(self, given: Mapping[str, object]) -> Attrs:
        return self._defaults | self.coerce(given) if given else self._defaults

    @property
    def signature(self) -> str:
        inputs = ", ".join(f"[{p.name}]" if p.optional else p.name for p in self.inputs)
        attributes = ", ".join(
            each.name if each.default is None else f"{each.name}={each.default}"
            for each in self.attributes
        )
        arguments = f"{inputs}; {attributes}" if attributes else inputs
        return f"{self.name}({arguments}) -> {', '.join(self.output_names)}"
