"""`PublishFunction`: from a request to a checked function whose blobs are on disk."""

from collections.abc import Mapping
from contextlib import closing

import numpy as np

from ndwire.errors import Error, error, format_size, quote, within
from ndwire.ops.spec import Spec, invalid
from ndwire.v1 import function_pb2, tensor_pb2
from ndwire.wire.graphs import count_nodes
from ndwire.wire.tensors import Array, spec_of
from ndwire_server.base.tensor import Tensor
from ndwire_server.functions.graph_source import GraphSource
from ndwire_server.functions.models import model_source, prepare_model
from ndwire_server.functions.ports import Ports
from ndwire_server.functions.published import Published
from ndwire_server.functions.registry import Draft, check_name
from ndwire_server.functions.source import Source
from ndwire_server.jobs.batch import check_text
from ndwire_server.rpc.operands import Operands
from ndwire_server.scheduler.preparing import Preparation
from ndwire_server.storage.blobs import Blob
from ndwire_server.storage.function_tables import SOURCE
from ndwire_server.storage.lazy import LazyTensor
from ndwire_server.storage.mounts.tensors import MountedTensor

# protobuf reads no longer message.
_MAX_MODEL_BYTES = 2**31 - 1
# Parsing a model copies it, and taking its tensors out copies them again.
_MODEL_COPIES = 2
# They go into the list of every tenant that the function is shared with.
_MAX_PORTS_BYTES = 256 << 10


def spec_of_found(found: Tensor | LazyTensor) -> Spec:
    return found.spec if isinstance(found, LazyTensor) else spec_of(found.array)


class Publication(Operands):
    """Serves one `PublishFunction`. Nothing is written until the function has been checked."""

    def publish(self, request: function_pb2.PublishFunctionRequest) -> Published:
        functions = self.resources.functions
        check_name(request.name)
        check_text("a request's id", request.request_id, may_be_empty=True)
        if earlier := functions.made_by(self.tenant, request.name, request.request_id):
            return earlier
        if not (kind := request.WhichOneof("source")):
            raise invalid("a function needs a source: set graph or onnx")
        draft = self._of_graph(request) if kind == "graph" else self._of_model(request)
        self._require_wanted()
        return functions.publish(self.tenant, request.name, draft, request.request_id)

    def _of_graph(self, request: function_pb2.PublishFunctionRequest) -> Draft:
        message = request.graph
        self.resources.scheduler.limits.check_nodes(count_nodes(message.graph))
        for name in [name for name, x in request.tensors.items() if x.HasField("scalar")]:
            if name in message.scalars:
                raise error("BAD_GRAPH", f"the value {quote(name)} is defined twice")
            message.scalars[name].CopyFrom(request.tensors[name].scalar)
            del request.tensors[name]
        tensors = self._tensors(request.tensors)
        source = GraphSource(message, _specs(tensors))
        ports = _ports(source, request.batched, has_row_axis=False)
        if request.batched:
            source.check_stacks()
        blobs = self._store(request.name, message.SerializeToString(deterministic=True), tensors)
        return Draft("graph", request.batched, ports, source, blobs)

    def _of_model(self, request: function_pb2.PublishFunctionRequest) -> Draft:
        found, tensors = self.find(request.onnx), self._tensors(request.tensors)
        if (spec := spec_of_found(found)).dtype != np.uint8 or spec.ndim != 1:
            raise invalid(f"a model must be a uint8 vector of its bytes, not {spec}")
        if spec.size > _MAX_MODEL_BYTES:
            raise invalid(
                f"the model has {format_size(spec.size)}, but ONNX allows less than 2 GiB; send "
                "its weights apart from it, as external tensors"
            )
        model = np.ascontiguousarray(self._elements(found))
        # Files are read before the turn is taken, since a mount may be slow.
        tensors |= {n: self.opened(x) for n, x in tensors.items() if isinstance(x, MountedTensor)}
        memory, size = self.resources.scheduler.memory, _MODEL_COPIES * spec.size
        preparation = Preparation(self.resources.scheduler, self.context)
        with memory.reserve(size, "reading the model", self.context, [model]), closing(preparation):
            with preparation.running():
                structure, own = prepare_model(
                    model, _specs(tensors), lambda name: self._elements(tensors[name]), preparation
                )
            tensors |= {name: Tensor(array) for name, array in own.items()}
            source = model_source(structure, _specs(tensors))
            tensors = {name: x for name, x in tensors.items() if name in source.tensor_names}
            ports = _ports(source, request.batched, has_row_axis=True)
            blobs = self._store(request.name, structure, tensors)
        return Draft("onnx", request.batched, ports, source, blobs)

    def _tensors(
        self, operands: Mapping[str, tensor_pb2.Operand]
    ) -> dict[str, Tensor | LazyTensor]:
        tensors = {}
        for name in sorted(operands):
            check_text("a tensor's name", name)
            try:
                tensors[name] = self.find(operands[name])
            except Error as cause:
                raise within(f"tensor {quote(name)}", cause) from None
        return tensors

    def _elements(self, found: Tensor | LazyTensor) -> Array:
        if isinstance(found, Blob):
            return found.peek()
        return self.resources.scheduler.to_host(self.opened(found), self.context)

    def _store(
        self, name: str, source: bytes, tensors: Mapping[str, Tensor | LazyTensor]
    ) -> dict[str, Blob]:
        """Makes each a blob. A tensor that is unchanged since the last version is that version's.

        The source is always written, so that no version is free of the quota.
        """
        earlier = self.resources.functions.newest_tensors(self.tenant, name)
        blobs, written = {}, dict[int, Blob]()
        for tensor, found in {**tensors, SOURCE: Tensor(np.frombuffer(source, np.uint8))}.items():
            self._require_wanted()
            # Tied weights are one handle under two names.
            if id(found) not in written:
                written[id(found)] = self.as_blob(found, earlier.get(tensor))
            blobs[tensor] = written[id(found)]
        return blobs

    def _require_wanted(self) -> None:
        if self.context.cancelled.is_set():
            raise error("CANCELLED", "the call was cancelled, and nothing was published")


def _specs(tensors: Mapping[str, Tensor | LazyTensor]) -> dict[str, Spec]:
    return {name: spec_of_found(found) for name, found in tensors.items()}


def _ports(source: Source, batched: bool, has_row_axis: bool) -> Ports:
    ports = Ports(tuple(source.inputs), tuple(source.outputs))
    if len(ports.to_json()) > _MAX_PORTS_BYTES:
        most = format_size(_MAX_PORTS_BYTES)
        raise invalid(f"the names and shapes of a function's inputs and outputs must fit in {most}")
    return ports.with_rows(has_row_axis) if batched else ports
