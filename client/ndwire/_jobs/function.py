"""Builds a job's graphs from an op or a Python function, as its items need them."""

import copy
import secrets
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, Self

from ndwire._arguments import Operand, name_list, to_operand
from ndwire._arrays.array import RemoteArray
from ndwire._arrays.connection import Connection
from ndwire._arrays.operands import ValueHolder
from ndwire._arrays.values import Scalar, Source, Value
from ndwire._deadline import Deadline
from ndwire._jobs import output_tree
from ndwire._jobs.fingerprint import Fingerprint, legacy_structure
from ndwire._outputs import named_outputs
from ndwire._request_operands import sendable
from ndwire._transforms.bindings import array_maker
from ndwire._transforms.ragged import trace_ragged
from ndwire._transforms.signatures import is_run_time
from ndwire._transforms.tracing import Output, stand_in
from ndwire._transforms.trees import flatten, unflatten
from ndwire.errors import Error, InvalidArgument, within
from ndwire.graph.function import check_names
from ndwire.ops import find_op
from ndwire.ops.spec import Spec, invalid
from ndwire.v1 import job_pb2
from ndwire.wire.attributes import write_attribute


class JobFunction(ABC):
    """What a job applies to each item. It makes a graph for each signature of item.

    New graphs and shared values collect in `graphs` and `shared`, and the submission removes them
    as it sends them. Everything that determines the results is added to the fingerprint.
    """

    def __init__(self, fingerprint: Fingerprint) -> None:
        self._fingerprint = fingerprint
        self._failures: dict[Hashable, Error] = {}
        self.graphs: dict[str, job_pb2.JobGraph] = {}
        self.shared: dict[str, Operand | Value] = {}
        # Names are random, since a resumed submission cannot know which the job already has.
        self._prefix = secrets.token_hex(6)
        self._names: dict[Hashable, str] = {}

    def graph_for(self, specs: Sequence[Spec]) -> str:
        """Returns the name of the graph for an item with these inputs, and makes it if it is new.

        A signature that was refused once raises the same error again.
        """
        key = "graph", self._signature(specs)
        if key not in self._names:
            if key in self._failures:
                raise within("", self._failures[key])
            try:
                graph = self._make_graph(specs)
            except InvalidArgument as cause:
                self._failures[key] = within("", cause)
                raise
            self.graphs[self._name(key)] = graph
        return self._names[key]

    def afresh(self) -> Self:
        """Returns a copy that has made no graph, for a job that has this one's `shared=` values."""
        other = copy.copy(self)
        JobFunction.__init__(other, Fingerprint(is_enabled=False))
        return other

    def _name(self, key: Hashable) -> str:
        return self._names.setdefault(key, f"{self._prefix}.{len(self._names)}")

    def _share_argument(self, place: object, value: Operand | Value) -> str:
        """Adds a value from `shared=`, and returns its name in the job.

        A resumed submission gives it the same name, so the job keeps the value that it began with.
        """
        self._fingerprint.add("shared", str(place))
        self._fingerprint.add_tensor("shared", value)
        self.shared[name := f"argument {place}{self._fingerprint.suffix}"] = value
        return name

    def _share(self, key: Hashable, value: Callable[[], Operand | Value]) -> str:
        """Adds a value that the function closes over, once for each key, and returns its name."""
        if key not in self._names:
            made = value()
            self._fingerprint.add_tensor("function", made)
            self.shared[self._name(key)] = made
        return self._names[key]

    @abstractmethod
    def _signature(self, specs: Sequence[Spec]) -> Hashable:
        """Returns a key that is equal for items that can share a graph."""

    @abstractmethod
    def _make_graph(self, specs: Sequence[Spec]) -> job_pb2.JobGraph:
        """Builds the graph for an item with these inputs."""


class OpFunction(JobFunction):
    """One op of the catalogue. An item's inputs go, in order, to those that are not shared."""

    def __init__(
        self,
        name: str,
        attrs: Mapping[str, object],
        outputs: str | Sequence[str] | None,
        shared: Mapping[str, Any],
        fingerprint: Fingerprint,
    ) -> None:
        super().__init__(fingerprint)
        op = self._op = find_op(name)
        try:
            op.with_defaults(attrs)
            self._attrs = op.coerce(attrs)
        except Error as cause:
            raise within(op.name, cause) from None
        self._outputs = op.output_names if outputs is None else name_list(outputs, "outputs")
        check_names(op, "output", self._outputs, op.output_names)
        is_bare = isinstance(outputs, str) or (outputs is None and len(self._outputs) == 1)
        markers = named_outputs(self._outputs, (output_tree.OUTPUT,) * len(self._outputs))
        self._output_tree = output_tree.encode(output_tree.OUTPUT if is_bare else markers)
        if not op.is_variadic:
            check_names(op, "input", list(shared), op.input_names)
        self._shared = {
            port: self._share_argument(port, sendable(x, f"{name}: {port}", Deadline()))
            for port, x in sorted(shared.items())
            if x is not None
        }
        fingerprint.add("op", name)
        fingerprint.add_settings("attrs", self._attrs)
        fingerprint.add("outputs", repr((self._outputs, is_bare)))
        fingerprint.add(
            "keys",
            repr((name, sorted(self._attrs.items()), self._output_tree, sorted(self._shared))),
        )

    def _signature(self, specs: Sequence[Spec]) -> Hashable:
        return len(specs)

    def _make_graph(self, specs: Sequence[Spec]) -> job_pb2.JobGraph:
        op = self._op.taking(len(specs) + len(self._shared))
        check_names(op, "input", list(self._shared), op.input_names)
        free = [port for port in op.input_names if port not in self._shared]
        if len(specs) > len(free):
            raise invalid(
                f"{op.name}: the item has {len(specs)} inputs, but there is room for {len(free)}"
            )
        # Inputs get a prefix, since an output of the op may have the same name as one.
        own = {port: f"{op.name}.{port}" for port in (*free[: len(specs)], *self._shared)}
        graph = job_pb2.JobGraph(
            item_inputs=[own[port] for port in free[: len(specs)]],
            shared_inputs={own[port]: name for port, name in self._shared.items()},
            outputs=self._outputs,
            layout=self._output_tree,
        )
        inputs = [own.get(port, "") for port in op.input_names]
        node = graph.graph.nodes.add(op=op.name, inputs=inputs, outputs=op.output_names)
        for name, value in self._attrs.items():
            write_attribute(node.attributes[name], value)
        return graph


class PythonFunction(JobFunction):
    """A function that is called as `f(*item, **shared, **attrs)`.

    It is traced once for each combination of dtypes and shapes among the items.
    """

    def __init__(
        self,
        f: Callable[..., Any],
        attrs: Mapping[str, Any],
        shared: Mapping[str, Any],
        connection: Connection,
        fingerprint: Fingerprint,
    ) -> None:
        super().__init__(fingerprint)
        name, keywords = getattr(f, "__name__", ""), dict(sorted({**attrs, **shared}.items()))
        fingerprint.add("op", f"function {name}")
        fingerprint.add_settings("attrs", attrs)
        fingerprint.add_settings("shared", shared)
        fingerprint.add("keys", repr((name, legacy_structure(keywords))))
        self._f = f
        self._connection = connection
        self._session = connection.session(Deadline())
        leaves: list[Any] = []
        structure = flatten(keywords, leaves)
        self._make = array_maker(f, leaves)
        self._shared_names: dict[Spec, str] = {}
        """For each placeholder among the keywords, the name of its shared value."""
        self._keywords = unflatten(structure, map(self._placeholder, leaves))

    def afresh(self) -> Self:
        other = super().afresh()
        # The session that it was first traced in may have ended since.
        session = other._session = self._connection.session(Deadline())
        leaves: list[Any] = []
        structure = flatten(self._keywords, leaves)
        renewed = (
            stand_in(None, Value(x._value.spec, session), self._make)
            if isinstance(x, ValueHolder)
            else x
            for x in leaves
        )
        other._keywords = unflatten(structure, renewed)
        return other

    def _placeholder(self, leaf: Any) -> Any:
        """Shares an array or a float among the keywords, and returns what f is traced with."""
        if not is_run_time(leaf):
            return leaf
        value = sendable(leaf, "a shared value", Deadline())
        spec = value.spec.twin()
        self._shared_names[spec] = self._share_argument(len(self._shared_names), value)
        return stand_in(None, Value(spec, self._session), self._make)

    def _capture(self, source: Source) -> str:
        """Shares a number or an array that f closes over, and returns its name."""
        if isinstance(source, Scalar):
            return self._share(repr(source.number), lambda: to_operand(source.number, "a number"))
        return self._share(source.spec, lambda: sendable(RemoteArray(source), "", Deadline()))

    def _signature(self, specs: Sequence[Spec]) -> Hashable:
        return tuple(spec.form for spec in specs)

    def _make_graph(self, specs: Sequence[Spec]) -> job_pb2.JobGraph:
        item = [stand_in(None, Value(spec.twin(), self._session), self._make) for spec in specs]
        leaves: list[Any] = []
        structure = flatten((tuple(item), self._keywords), leaves)
        sources = [leaf._value for leaf in leaves if isinstance(leaf, ValueHolder)]
        try:
            traced = trace_ragged(
                self._f, self._session, structure=structure, leaves=leaves, sources=sources
            )
        except Error:
            raise
        except (IndexError, ValueError, ZeroDivisionError, AssertionError) as cause:
            # This is how Python code meets a shape that it does not expect.
            raise invalid(f"for an item of {list(specs)}, the function raised {cause!r}") from None
        message = traced.definition.message
        names = [each.name for each in message.inputs]
        shared = [self._shared_names[source.spec] for source in sources[len(item) :]]
        shared += map(self._capture, traced.captured)
        markers = [output_tree.OUTPUT if leaf is Output else leaf for leaf in traced.leaves]
        outputs = message.outputs[: len(message.outputs) - len(traced.updated)]
        if not outputs:
            raise invalid("a job's function must return at least one array")
        graph = job_pb2.JobGraph(
            graph=message.graph,
            item_inputs=names[: len(item)],
            shared_inputs=dict(zip(names[len(item) :], shared, strict=True)),
            outputs=outputs,
            layout=output_tree.encode(unflatten(traced.structure, iter(markers))),
        )
        if self._fingerprint.is_enabled:
            self._fingerprint.add("function", self._canonical(graph))
        return graph

    def _canonical(self, graph: job_pb2.JobGraph) -> bytes:
        """Serialises a graph for hashing, without line numbers or the random part of names."""
        bare = job_pb2.JobGraph()
        bare.CopyFrom(graph)
        for node in bare.graph.nodes:
            node.ClearField("label")
        for port, name in graph.shared_inputs.items():
            bare.shared_inputs[port] = name.removeprefix(self._prefix)
        return bare.SerializeToString(deterministic=True)
