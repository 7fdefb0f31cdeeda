"""`GRPCInferenceService`, whose contract is in `protos/inference/inference.proto`."""

import re
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from threading import TIMEOUT_MAX, Event, Timer
from typing import Any, NamedTuple

from ndwire import __version__
from ndwire.errors import Cancelled, DeadlineExceeded, NotFound, error, format_size, quote
from ndwire.ops.spec import invalid
from ndwire.wire.tensors import Array
from ndwire_server.base.memory import Reservation
from ndwire_server.base.tensor import Tensor
from ndwire_server.functions.calling import call_function
from ndwire_server.functions.published import Published
from ndwire_server.functions.registry import name_for
from ndwire_server.functions.source import Port
from ndwire_server.rpc.context import RpcContext
from ndwire_server.rpc.inference import inference_pb2 as messages
from ndwire_server.rpc.inference import tensors
from ndwire_server.rpc.operands import Resources

_EXTENSIONS = ("binary_tensor_data", "model_configuration")
# Protobuf cannot write a message of 2 GiB.
_MAX_OUTPUT_BYTES = 1 << 30
_PAGE_SIZE = 256


class Inference(NamedTuple):
    """What an infer request asks for, whatever carried it."""

    inputs: Mapping[str, Array]
    outputs: Sequence[str]
    """Empty means all of them."""
    timeout_microseconds: int
    """0 is no limit."""


def _sizes(port: Port) -> list[int]:
    """A port's shape, with -1 for a size that may differ. The protocol has no unknown rank."""
    shape = ("",) if port.shape is None else port.shape
    return [-1 if isinstance(size, str) else size for size in shape]


def _metadata(port: Port) -> dict[str, Any]:
    datatype = tensors.DATATYPES.get(port.dtype, port.dtype.name.upper())
    return {"name": port.name, "datatype": datatype, "shape": _sizes(port)}


def _configuration(port: Port) -> dict[str, Any]:
    datatype = tensors.DATATYPES.get(port.dtype, "INVALID")
    return {"name": port.name, "data_type": f"TYPE_{datatype}", "dims": _sizes(port)}


def _read(request: messages.ModelInferRequest) -> Inference:
    raw = request.raw_input_contents
    if raw and len(raw) != len(request.inputs):
        counts = f"{len(request.inputs)} inputs, but {len(raw)} raw_input_contents"
        raise error("BAD_MESSAGE", f"there are {counts}")
    inputs: dict[str, Array] = {}
    for index, each in enumerate(request.inputs):
        with tensors.reading(each.name, inputs):
            tensors.check_parameters(each.parameters)
            spec = tensors.spec_of(each.datatype, each.shape)
            if not raw:
                inputs[each.name] = tensors.from_contents(each.contents, spec)
            elif each.contents.ListFields():
                raise error("BAD_MESSAGE", "it has both contents and raw_input_contents")
            else:
                inputs[each.name] = tensors.from_bytes(raw[index], spec)
    for output in request.outputs:
        tensors.check_parameters(output.parameters)
    timeout = request.parameters.get("timeout", messages.InferParameter())
    if timeout.WhichOneof("parameter_choice") not in (None, "int64_param", "uint64_param"):
        raise error("BAD_MESSAGE", "'timeout' must be an integer")
    outputs = list(dict.fromkeys(each.name for each in request.outputs))
    return Inference(inputs, outputs, timeout.int64_param or timeout.uint64_param)


@contextmanager
def _limited(rpc: RpcContext, microseconds: int) -> Iterator[None]:
    """Cancels the RPC's work that long after the RPC began."""
    if microseconds < 0:
        raise invalid("'timeout' must not be negative")
    if not 0 < microseconds < TIMEOUT_MAX * 1e5:
        yield
        return
    rpc.deadline = min(rpc.deadline, rpc.began + microseconds / 1e6)
    timer = Timer(rpc.deadline - time.monotonic(), rpc.cancelled.set)
    timer.start()
    try:
        yield
    except (Cancelled, DeadlineExceeded):
        if time.monotonic() < rpc.deadline:
            raise
        raise error("TIMED_OUT", f"it was not done within {microseconds:,} microseconds") from None
    finally:
        timer.cancel()


class GRPCInferenceService:
    """Serves published functions as the protocol's models. HTTP uses it too."""

    def __init__(self, resources: Resources, stopping: Event) -> None:
        self._resources = resources
        self._stopping = stopping

    def find(self, name: str, version: str, rpc: RpcContext) -> Published:
        """Finds one of the caller's functions. An empty version is the newest."""
        if not re.fullmatch("([1-9][0-9]{0,17})?", version):
            raise error("NO_SUCH_FUNCTION", f"versions are numbers from 1, not {quote(version)}")
        return self._resources.functions.find(rpc.tenant, name, int(version or 0))

    def reserve(self, size: int, what: str, rpc: RpcContext) -> Reservation:
        """Sets memory aside for reading or writing a message."""
        context = rpc.run_context(self._resources.memory_wait_seconds)
        return self._resources.scheduler.memory.reserve(size, what, context)

    def infer(self, published: Published, asked: Inference, rpc: RpcContext) -> dict[str, Array]:
        """Runs a function, and returns its outputs in the order in which they were asked for."""
        rpc.refuse_if_draining()
        names = asked.outputs or [port.name for port in published.outputs]
        for port in published.outputs:
            if port.name in names and port.dtype not in tensors.DATATYPES:
                raise invalid(
                    f"output {quote(port.name)} is {port.dtype}, which this protocol lacks"
                )
        scheduler = self._resources.scheduler
        inputs = {name: Tensor(array) for name, array in asked.inputs.items()}
        with _limited(rpc, asked.timeout_microseconds):
            context = rpc.run_context(self._resources.memory_wait_seconds)
            _, results = call_function(scheduler, published, inputs, names, context)
            outputs = {name: scheduler.to_host(results[name], context) for name in names}
        if (size := sum(each.nbytes for each in outputs.values())) > _MAX_OUTPUT_BYTES:
            sizes = f"{format_size(size)}, and a response holds {format_size(_MAX_OUTPUT_BYTES)}"
            raise error("MESSAGE_LIMIT", f"the outputs take {sizes}")
        return outputs

    def ServerLive(
        self, request: messages.ServerLiveRequest, rpc: RpcContext
    ) -> messages.ServerLiveResponse:
        return messages.ServerLiveResponse(live=True)

    def ServerReady(
        self, request: messages.ServerReadyRequest, rpc: RpcContext
    ) -> messages.ServerReadyResponse:
        return messages.ServerReadyResponse(ready=not self._stopping.is_set())

    def ModelReady(
        self, request: messages.ModelReadyRequest, rpc: RpcContext
    ) -> messages.ModelReadyResponse:
        try:
            self.find(request.name, request.version, rpc)
        except NotFound:
            return messages.ModelReadyResponse(ready=False)
        return messages.ModelReadyResponse(ready=not self._stopping.is_set())

    def ServerMetadata(
        self, request: messages.ServerMetadataRequest, rpc: RpcContext
    ) -> messages.ServerMetadataResponse:
        return messages.ServerMetadataResponse(
            name="ndwire", version=__version__, extensions=_EXTENSIONS
        )

    def ModelMetadata(
        self, request: messages.ModelMetadataRequest, rpc: RpcContext
    ) -> messages.ModelMetadataResponse:
        published = self.find(request.name, request.version, rpc)
        describe = messages.ModelMetadataResponse.TensorMetadata
        return messages.ModelMetadataResponse(
            name=request.name,
            versions=map(str, published.versions),
            platform=f"ndwire_{published.kind}",
            inputs=[describe(**_metadata(port)) for port in published.inputs],
            outputs=[describe(**_metadata(port)) for port in published.outputs],
        )

    def ModelConfig(
        self, request: messages.ModelConfigRequest, rpc: RpcContext
    ) -> messages.ModelConfigResponse:
        published = self.find(request.name, request.version, rpc)
        config = messages.ModelConfig(name=request.name, platform=f"ndwire_{published.kind}")
        for port in published.inputs:
            config.input.add(**_configuration(port), optional=port.optional)
        for port in published.outputs:
            config.output.add(**_configuration(port))
        return messages.ModelConfigResponse(config=config)

    def RepositoryIndex(
        self, request: messages.RepositoryIndexRequest, rpc: RpcContext
    ) -> messages.RepositoryIndexResponse:
        response, name = messages.RepositoryIndexResponse(), ""
        while page := self._resources.functions.page(rpc.tenant, name, _PAGE_SIZE):
            for row, versions, _ in page:
                name = name_for(rpc.tenant, row.owner, row.name)
                for version in versions:
                    response.models.add(name=name, version=str(version), state="READY")
        return response

    def ModelInfer(self, serialised: bytes, rpc: RpcContext) -> bytes:
        request = messages.ModelInferRequest.FromString(serialised)
        published = self.find(request.model_name, request.model_version, rpc)
        outputs = self.infer(published, _read(request), rpc)
        response = messages.ModelInferResponse(
            model_name=request.model_name, model_version=str(published.version), id=request.id
        )
        with self.reserve(2 * sum(each.nbytes for each in outputs.values()), "the response", rpc):
            for name, array in outputs.items():
                datatype = tensors.DATATYPES[array.dtype]
                response.outputs.add(name=name, datatype=datatype, shape=array.shape)
                response.raw_output_contents.append(array.tobytes())
            return response.SerializeToString()
