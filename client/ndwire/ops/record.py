"""The record that describes an op: its signature, docs, shape rule, cost and gradient."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from enum import Enum, auto
from functools import cached_property
from typing import NamedTuple, TypeAlias

from ndwire._cache import SizedCache
from ndwire.errors import unknown
from ndwire.ops.attributes import Attribute, Attrs
from ndwire.ops.spec import Spec, invalid
from ndwire.ops.term import Term

Scatter: TypeAlias = Callable[[Term | None], Term]
"""A gradient that is zero outside a part of its input. It adds that part to the input's total so
far, or to zeros if there is none, so its cost does not depend on the size of the whole."""

Rule: TypeAlias = Callable[..., Term | Scatter | list[Term]]
"""`rule(g, out, *inputs, **attrs)` gives one input's gradient, which may still be broadcast and of
a wider dtype. With several outputs, `out` is a tuple, and so is `g`, with None for each that has no
cotangent. The rule of a variadic input gives a list, with a gradient for each input."""


WORKSPACE = 64 << 20
"""The bytes that the matrices or rows being worked on share, unless one alone needs more."""
ROW_BYTES = 256
"""The most temporary bytes for each element of a row that is sorted, scanned or transformed."""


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

    op: "Primitive"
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


@dataclass(frozen=True)
class Input:
    name: str
    doc: str
    optional: bool = False
    reads: Reads = Reads.ELEMENTS
    vjp: Rule | None = None
    stands_for: str = ""
    """For an input that only gives a shape, the attribute that can say the same."""
    variadic: bool = False
    """It is the last input, and stands for one or more, named with 0, 1 and so on after it."""
    flows: bool = False
    """Whether a gradient flows to it through the ops that a composite is made of."""

    @property
    def differentiable(self) -> bool:
        return self.flows or self.vjp is not None


@dataclass(frozen=True)
class Output:
    name: str
    doc: str
    constant: bool = False
    """No gradient flows back through it."""


OUT = (Output("out", "The result."),)
X = Input("x", "A tensor.", flows=True)
"""The usual input of a composite."""


@dataclass(frozen=True, eq=False)
class Op:
    name: str
    summary: str
    doc: str
    inputs: tuple[Input, ...]
    attributes: tuple[Attribute, ...] = field(default=(), kw_only=True)
    outputs: tuple[Output, ...] = field(default=OUT, kw_only=True)
    cpu_only: bool = field(default=False, kw_only=True)

    def taking(self, count: int) -> "Op":
        """The op with a port for each of `count` inputs, if it is variadic."""
        return _spread(self, count) if self.is_variadic else self

    @cached_property
    def is_variadic(self) -> bool:
        return bool(self.inputs) and self.inputs[-1].variadic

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
    def has_number_attributes(self) -> bool:
        """Whether equal attributes may still differ, as 0.0 and -0.0 do, or 1 and 1.0."""
        return any(each.type in ("float", "number") for each in self.attributes)

    @cached_property
    def _defaults(self) -> Attrs:
        return {each.name: each.default for each in self.attributes}

    @cached_property
    def _required(self) -> tuple[str, ...]:
        return tuple(each.name for each in self.attributes if each.required)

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
        attrs = self._defaults | self.coerce(given)
        for name in self._required:
            if attrs[name] is None:
                raise invalid(f"{name} is required")
        return attrs

    @property
    def signature(self) -> str:
        inputs = ", ".join(
            f"{p.name}0, {p.name}1, ..." if p.variadic else f"[{p.name}]" if p.optional else p.name
            for p in self.inputs
        )
        attributes = ", ".join(
            each.name if each.default is None else f"{each.name}={each.default}"
            for each in self.attributes
        )
        arguments = "; ".join(filter(None, (inputs, attributes)))
        return f"{self.name}({arguments}) -> {', '.join(self.output_names)}"


@dataclass(frozen=True, eq=False)
class Primitive(Op):
    """An op with a kernel."""

    infer: Callable[..., Spec | tuple[Spec, ...]]
    """`infer(*inputs, **attrs)` returns new specs, or raises. It never sees elements, except
    that an input that it reads as sizes comes as a tuple of them."""
    cost: Callable[..., Cost]
    """`cost(step, *inputs)`."""
    layout: Layout = Layout.STRIDED
    widens: bool = False
    """Its rules get every input in the dtype that it works in, so half precision as float32."""
    updates: bool = field(default=False, kw_only=True)
    """Its output is its first input with a part changed, so a plan may write in place."""

    @cached_property
    def is_view(self) -> bool:
        """Whether its output may be a view of its first input."""
        return self.layout in (Layout.VIEW, Layout.RESHAPE)


@dataclass(frozen=True, eq=False)
class Composite(Op):
    """An op that is replaced by others as it is added to a graph. They give it its gradient."""

    expand: Callable[..., Term | tuple[Term, ...]]
    """`expand(*inputs, **attrs)`. With no inputs, it is given the `Emit` in their place."""


_SPREAD_OPS: SizedCache[tuple[Op, int], Op] = SizedCache(1 << 20)
# The first ports of each variadic op, which all of its spread ops share.
_NUMBERED_PORTS: dict[Op, tuple[Input, ...]] = {}
_SHARED_PORTS = 1 << 13


def _spread(op: Op, count: int) -> Op:
    if spread := _SPREAD_OPS.get((op, count)):
        return spread
    *fixed, last = op.inputs
    numbered, ports = max(count - len(fixed), 1), _NUMBERED_PORTS.get(op, ())
    if missing := range(len(ports), numbered):
        ports += tuple(replace(last, name=f"{last.name}{i}", variadic=False) for i in missing)
        _NUMBERED_PORTS[op] = ports[:_SHARED_PORTS]
    spread = replace(op, inputs=(*fixed, *ports[:numbered]))
    _SPREAD_OPS.put((op, count), spread, 1024 + 16 * count + 256 * max(count - _SHARED_PORTS, 0))
    return spread


def passthrough(g: Term, *rest: object, **attrs: object) -> Term:
    """The rule of an op that only broadcasts or converts, which is undone for every rule."""
    return g


def free(step: Step, *inputs: Spec | None) -> Cost:
    """The cost of a view."""
    return Cost(launches=0)


def streaming(step: Step, *inputs: Spec | None) -> Cost:
    """The cost of one pass over the inputs and the output."""
    return Cost(flops=step.out.size, bytes=sum(x.nbytes for x in (*inputs, step.out) if x))


def blockwise(step: Step, *inputs: Spec | None, flops: int = 1) -> Cost:
    """The same, for `flops` an element and with temporaries that are the size of a block."""
    size = step.out.size
    return Cost(flops * size, 0, streaming(step, *inputs).bytes, 1, min(64 * size, 4 << 20))


def in_hand(count: int, each: int) -> int:
    """The scratch space for `count` matrices or rows that need `each` bytes."""
    return min(count * each, max(WORKSPACE, each))


def rowwise(x: Spec, length: int, flops: float, scratch: int) -> Cost:
    """The cost of working through x in rows. `flops` and `scratch` are for one element."""
    rows = x.size // max(length, 1)
    return Cost(flops * x.size, 0, 2 * scratch * x.size, 3, in_hand(rows, scratch * length))
