"""The record that describes an op: its signature, docs, rules and traits."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, replace
from enum import Enum, auto
from functools import cached_property
from typing import Any, NamedTuple, TypeAlias

from ndwire._cache import SizedCache
from ndwire.errors import unknown
from ndwire.ops.attributes import Attribute, Attrs
from ndwire.ops.spec import Spec, invalid
from ndwire.ops.subgraph import functions
from ndwire.ops.term import Term

Scatter: TypeAlias = Callable[[Term | None], Term]
"""A gradient that is zero outside a part of its input. It adds that part to the input's total so
far, or to zeros if there is none, so its cost does not depend on the size of the whole."""

VjpRule: TypeAlias = Callable[..., Term | Scatter | list[Term]]
"""A gradient rule. `rule(g, out, *inputs, **attrs)` builds one input's gradient from the cotangent
`g`. The result may still be broadcast, and of a wider dtype. With several outputs, `out` is a
tuple, and so is `g`, with None for each that has no cotangent. The rule of a variadic input gives
a list, with a gradient for each input, or None if none flows to it."""

BatchInputs: TypeAlias = Sequence[Any]
"""A term for each input of a step, or None for one that is absent or whose elements are not read.
A batched term has a new first axis, for the items. The other terms are shared by all items."""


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
    WINDOW = auto()
    """Returns a strided view of a row-major input, or of a copy of any other."""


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
    half_flops: float = 0
    """The part of `flops` that is in half-precision products, which a GPU has faster units for."""
    widened: int = 0
    """The part of `scratch` in float32 copies that a GPU does without. `bytes` has it twice."""


class Step(NamedTuple):
    """One application of a primitive to some values, checked and with every attribute filled in."""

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
        """Gives its first output, which for most ops is the only one."""
        return self.outputs[0]


class Shared(NamedTuple):
    """Marks an output of a batching rule that is the same for all items, and has no batch axis."""

    term: Term


BatchRule: TypeAlias = Callable[[Step, BatchInputs, int], Sequence[Term | Shared]]
"""A batching rule. `rule(step, inputs, count)` builds the outputs for `count` items from the step
for one. At least one input is batched. The outputs may have any shapes that keep the elements in
order, since they are then reshaped."""


@dataclass(frozen=True)
class Input:
    """Describes one input of an op, with its gradient rule."""

    name: str
    doc: str
    _: KW_ONLY
    optional: bool = False
    reads: Reads = Reads.ELEMENTS
    vjp: VjpRule | None = None
    stands_for: str = ""
    """For an input that only gives a shape, the attribute that can say the same."""
    variadic: bool = False
    """It is the last input, and stands for one or more, named with 0, 1 and so on after it."""
    flows: bool = False
    """Whether a gradient flows to it through the ops that a composite is made of."""

    @property
    def differentiable(self) -> bool:
        """Says whether a gradient flows to it."""
        return self.flows or self.vjp is not None


@dataclass(frozen=True)
class Output:
    """Describes one output of an op."""

    name: str
    doc: str
    _: KW_ONLY
    constant: bool = False
    """No gradient flows back through it."""
    variadic: bool = False
    """It is the only output, and stands for as many as the op's functions return."""


OUT = (Output("out", "The result."),)
X = Input("x", "A tensor.", flows=True)
"""The usual input of a composite."""


@dataclass(frozen=True, eq=False)
class Op:
    """What every op's record has: a name, docs and a signature.

    `summary` and `doc` are the text of its entry in the manual. An op that is `cpu_only` keeps any
    graph that has it off the GPUs.
    """

    name: str
    summary: str
    doc: str = ""
    _: KW_ONLY
    inputs: tuple[Input, ...]
    attributes: tuple[Attribute, ...] = ()
    outputs: tuple[Output, ...] = OUT
    cpu_only: bool = False
    parameters: Callable[..., list[Spec]] | None = None
    """For an op that holds functions, `parameters(name, *inputs)` gives the forms that the function
    in that attribute is called with. Its gradient rule is also told which inputs are `varying`."""

    def taking(self, count: int, attrs: Mapping[str, object] | None = None) -> "Op":
        """Gives a variadic op a port for each of `count` inputs. Other ops stay as they are.

        Functions in `attrs` decide its outputs, and whether it is `cpu_only`.
        """
        op = _with_numbered_ports(self, count) if self.is_variadic else self
        if self.parameters and attrs and (held := functions(attrs)):
            outputs = max([len(each.outputs) for each in held])
            return _with_outputs(op, outputs, any(each.cpu_only for each in held))
        return op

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
        """Says whether any of its inputs only gives a shape."""
        return any(port.reads is not Reads.ELEMENTS for port in self.inputs)

    @cached_property
    def has_number_attributes(self) -> bool:
        """Says whether equal attributes may still differ, as 0.0 and -0.0 do, or 1 and 1.0."""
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
        """Checks the given attributes and converts them to their types. None means not given."""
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
        """Checks and converts the given attributes, and fills in the defaults of the rest."""
        attrs = self._defaults | self.coerce(given)
        for name in self._required:
            if attrs[name] is None:
                raise invalid(f"{name} is required")
        return attrs

    def iterations(self, attrs: Attrs) -> int:
        """Reads how many iterations these attributes ask for. Only a primitive can iterate."""
        return 0

    @property
    def signature(self) -> str:
        """Formats its inputs, attributes and outputs as one line, for the manual."""
        inputs = ", ".join(
            f"{p.name}0, {p.name}1, ..." if p.variadic else f"[{p.name}]" if p.optional else p.name
            for p in self.inputs
        )
        attributes = ", ".join(
            each.name if each.default is None else f"{each.name}={each.default}"
            for each in self.attributes
        )
        arguments = "; ".join(filter(None, (inputs, attributes)))
        outputs = (f"{p.name}0, {p.name}1, ..." if p.variadic else p.name for p in self.outputs)
        return f"{self.name}({arguments}) -> {', '.join(outputs)}"


@dataclass(frozen=True, eq=False, kw_only=True)
class Primitive(Op):
    """An op that has a kernel on the server.

    Beside its rules are its traits, which are all that the compiler's passes know of it. Each
    trait's default is safe for an op that writes new row-major outputs.
    """

    infer: Callable[..., Spec | tuple[Spec, ...]]
    """The shape rule. `infer(*inputs, **attrs)` checks its arguments and returns new specs. It
    never sees elements, except that an input that it reads as sizes comes as a tuple of them."""
    cost: Callable[..., Cost]
    """`cost(step, *inputs)` estimates a step's work, and bounds its scratch space."""
    batching: BatchRule
    """How it runs for many items at once, under `vmap` and in a job."""
    runs_by_item: bool = False
    """With the attribute `batch_dims`, its kernel is called for each item. See `ops.itemwise`."""
    layout: Layout = Layout.STRIDED
    widens: bool = False
    """Its gradient rules get their inputs in the dtype that it computes in, so they get half
    precision as float32."""
    updates: bool = False
    """Its output is its first input with a part changed, so a plan may write in place."""
    overwrites_inputs: bool = False
    """Its kernel may use the memory of any input that a plan lists in its attribute `spent`.
    The attribute `reused` has, for each output, the position of the input it takes, or None."""
    returns_new_memory: bool = False
    """Its outputs are sure to share no memory with its inputs, so an update may overwrite them."""
    is_elementwise: bool = False
    """Each element of its output depends only on the same element of each broadcast input."""
    is_selection: bool = False
    """It is elementwise, and its first input chooses which of the others each element is from."""
    ufunc: str | None = None
    """The name of the one NumPy or SciPy ufunc that computes it for every dtype, if one does."""
    rereads_complex_operands: bool = False
    """After a complex result overflows, its kernel reads the operands again. So it cannot write
    that result over one of them."""
    gradient_repeats_work: bool = False
    """Its gradient repeats a costly step, so repeats are worth looking for in a small graph too."""
    iteration_attribute: str | None = None
    """The attribute that counts its iterations, which a server may limit."""

    @cached_property
    def is_view(self) -> bool:
        """Says whether its output may be a view of its first input."""
        return self.layout in (Layout.VIEW, Layout.RESHAPE, Layout.WINDOW)

    def iterations(self, attrs: Attrs) -> int:
        """Reads how many iterations these attributes ask for: 0 if the op does not iterate."""
        if self.parameters:
            steps = (step for each in functions(attrs) for step in each.steps)
            return max((step.op.iterations(step.attrs) for step in steps), default=0)
        return (attrs[self.iteration_attribute] or 0) if self.iteration_attribute else 0


@dataclass(frozen=True, eq=False, kw_only=True)
class Composite(Op):
    """An op that is replaced by other ops as it is added to a graph.

    It gets its kernels, cost, gradient and batching from those ops.
    """

    expand: Callable[..., Term | tuple[Term, ...]]
    """`expand(*inputs, **attrs)` builds its results from other ops. An op with no inputs is given
    the `Emit` in their place."""
    is_view = False


_NUMBERED_OPS: SizedCache[tuple[object, ...], Op] = SizedCache(1 << 20)
# The first ports of each variadic op, which it shares for any number of inputs.
_NUMBERED_PORTS: dict[Op, tuple[Input, ...]] = {}
_SHARED_PORTS = 1 << 13


def _with_numbered_ports(op: Op, count: int) -> Op:
    """Copies a variadic op's record, with numbered ports in place of its variadic one."""
    if variant := _NUMBERED_OPS.get((op, count)):
        return variant
    *fixed, last = op.inputs
    numbered, ports = max(count - len(fixed), 1), _NUMBERED_PORTS.get(op, ())
    if missing := range(len(ports), numbered):
        ports += tuple(replace(last, name=f"{last.name}{i}", variadic=False) for i in missing)
        _NUMBERED_PORTS[op] = ports[:_SHARED_PORTS]
    variant = replace(op, inputs=(*fixed, *ports[:numbered]))
    _NUMBERED_OPS.put((op, count), variant, 1024 + 16 * count + 256 * max(count - _SHARED_PORTS, 0))
    return variant


def _with_outputs(op: Op, count: int, cpu_only: bool) -> Op:
    """Copies the record of an op that holds functions, with an output for each of their results."""
    if not op.outputs[0].variadic:
        return op
    if not (variant := _NUMBERED_OPS.get(key := (op, count, cpu_only))):
        (port,) = op.outputs
        ports = tuple(Output(f"{port.name}{i}", port.doc) for i in range(max(count, 1)))
        variant = replace(op, outputs=ports, cpu_only=cpu_only)
        _NUMBERED_OPS.put(key, variant, 1024 + 256 * count)
    return variant


def passthrough(g: Term, *rest: object, **attrs: object) -> Term:
    """Passes the cotangent on unchanged: the gradient rule of an op that broadcasts or converts.

    Differentiation undoes broadcasting and conversion after every rule, so nothing is left to do.
    """
    return g
