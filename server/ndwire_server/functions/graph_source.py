"""A function that was published as a graph of ndwire's own ops."""

from collections.abc import Callable, Mapping, Sequence

from ndwire.errors import Error, quote, within
from ndwire.graph.builder import Graph
from ndwire.graph.function import Signature, build
from ndwire.ops.record import Step
from ndwire.ops.spec import Shape, Spec, invalid
from ndwire.v1 import function_pb2
from ndwire.wire.tensors import Array, decode_dtype, read_scalar, spec_of
from ndwire_server.base.allowance import Allowance
from ndwire_server.compiler.executable import compile
from ndwire_server.compiler.function import Function
from ndwire_server.functions.source import Port, Source, Specialised


def _input_spec(port: function_pb2.FunctionPort) -> Spec:
    if port.unknown_rank or port.optional or min(port.shape, default=0) < 0:
        raise invalid(f"the input {quote(port.name)} of a graph needs a fixed shape and no default")
    try:
        return Spec(decode_dtype(port.dtype), port.shape)
    except Error as cause:
        raise within(f"input {quote(port.name)}", cause) from None


class GraphSource(Source):
    """A graph whose inputs have fixed shapes. Making one checks every node."""

    def __init__(self, message: function_pb2.GraphSource, tensors: Mapping[str, Spec]) -> None:
        names = tuple(message.output_names or message.outputs)
        if not names or len(names) != len(message.outputs):
            raise invalid("a function needs outputs, and either no output_names or one for each")
        if len(set(names)) < len(names) or "" in names:
            raise invalid(f"each output needs a name of its own, but they are {quote(list(names))}")
        scalars = {name: read_scalar(message.scalars[name]) for name in sorted(message.scalars)}
        given = list(map(_input_spec, message.inputs))
        self.inputs = [
            Port(port.name, spec.dtype, spec.shape)
            for port, spec in zip(message.inputs, given, strict=True)
        ]
        arguments = (*(port.name for port in self.inputs), *tensors, *scalars)
        function = Function.of(message.graph, Signature(arguments, tuple(message.outputs)))
        self._specialised = Specialised(function, scalars, weak=frozenset(scalars))
        self._forms = (
            *(spec.form for spec in (*given, *tensors.values())),
            *((*spec_of(x).form[:2], True) for x in scalars.values()),
        )
        self.outputs = self._output_ports(names)

    def specialise(
        self, inputs: Mapping[str, Spec], read: Callable[[str], Array], allowance: Allowance
    ) -> Specialised:
        return self._specialised

    def check_stacks(self) -> None:
        """Raises unless it can run for many rows at once."""
        executable = compile(self._specialised.function, self._forms)
        executable.require_fixed_shapes()
        executable.stacked(tuple(range(len(self.inputs))), 2)

    def _output_ports(self, names: Sequence[str]) -> list[Port]:
        """Where elements decide a shape, any sizes will do to find the dtypes and the ranks."""
        guessed = []

        def guess_sizes(steps: Sequence[Step], value: Spec) -> Shape:
            guessed.append(value)
            return (1,) * value.size

        function, arguments = self._specialised.function, [Spec(*form) for form in self._forms]
        specs = build(Graph(guess_sizes), function.nodes(), function.signature, arguments)
        return [
            Port(name, spec.dtype, ("",) * spec.ndim if guessed else spec.shape)
            for name, spec in zip(names, specs, strict=True)
        ]
