"""`Call` and `Run`: from a request's bytes to the executor, and back to a reply's."""

from collections.abc import Callable, Hashable
from functools import lru_cache
from typing import Any, TypeAlias, TypeVar

from ndwire.errors import Error, error, quote, within
from ndwire.graph.request import Request, call_request
from ndwire.ops import find_op
from ndwire.ops.spec import Form, Spec, invalid
from ndwire.v1 import run_pb2, tensor_pb2
from ndwire.wire import codec
from ndwire.wire import tensors as wire
from ndwire.wire.attributes import read_attributes
from ndwire.wire.codec import Decoded
from ndwire.wire.graphs import read_nodes
from ndwire_server.rpc.operands import Operands
from ndwire_server.rpc.results import pack_results
from ndwire_server.runtime.executor import Outcome
from ndwire_server.runtime.prepared import STRUCTURE_BYTES
from ndwire_server.workers.interface import Tensor

Message = TypeVar("Message", run_pb2.CallRequest, run_pb2.RunRequest)
Specs: TypeAlias = dict[str, Spec]

_FORMS = frozenset(run_pb2.ResultForm.values())


def _call_request(message: run_pb2.CallRequest, inputs: Specs, cotangents: Specs) -> Request:
    op = find_op(message.op)
    try:
        attrs = read_attributes(message.attributes)
    except Error as cause:
        raise within(op.name, cause) from None
    outputs = list(message.outputs) or op.output_names
    return call_request(op, inputs, attrs, outputs, cotangents, list(message.gradient.wrt))


def _run_request(message: run_pb2.RunRequest, inputs: Specs, cotangents: Specs) -> Request:
    return Request(
        read_nodes(message.graph),
        inputs,
        {name: name for name in message.outputs},
        {name: (name, cotangent) for name, cotangent in cotangents.items()},
        list(message.gradient.wrt),
    )


@lru_cache
def _response_head(device: str) -> bytes:
    return run_pb2.CallResponse(device=device).SerializeToString()


def _without_session(head: Any) -> bytes:
    copy = type(head)()
    copy.CopyFrom(head)
    copy.options.ClearField("session_id")
    serialised: bytes = copy.SerializeToString(deterministic=True)
    return serialised


class Work(Operands):
    """One request."""

    def call(self, serialised: bytes) -> bytes:
        request = codec.CALL_REQUEST.decode(serialised)
        return self._answer(request, _call_request, find_op(request.head.op).name)

    def run(self, serialised: bytes) -> bytes:
        request = codec.RUN_REQUEST.decode(serialised)
        if not request.head.outputs and not request.head.gradient.wrt:
            raise invalid("the request asks for no outputs and no gradients")
        self.backend.executor.limits.check_nodes(len(request.head.graph.nodes))
        return self._answer(request, _run_request, "")

    def _answer(
        self,
        request: Decoded[Message, tensor_pb2.Operand],
        to_request: Callable[[Message, Specs, Specs], Request],
        context: str,
    ) -> bytes:
        form, session = run_pb2.RESULT_FORM_UNSPECIFIED, None
        if request.head.HasField("options"):
            options = request.head.options
            if (form := options.result_form) not in _FORMS:
                raise invalid(f"unknown result_form {form}")
            if options.session_id:
                session = self.session(options.session_id)
                request = request._replace(head_bytes=_without_session(request.head))
            keep = form == run_pb2.RESULT_FORM_HANDLE
            self.terms = self.terms._replace(device=options.device, keep=keep)
        if not session:
            self.rpc.refuse_if_last()
        outcome: Outcome = self._execute(request, to_request, context)
        outputs, gradients, device = outcome
        if self.terms.cancelled.is_set():
            raise error("CANCELLED", "the call was cancelled")
        slots, tensors = [("output", name) for name in outputs], list(outputs.values())
        if gradients:
            slots += [("gradient", name) for name in gradients]
            tensors += gradients.values()

        def hold(index: int) -> tensor_pb2.Handle:
            nonlocal session
            session = session or self.backend.sessions.open(self.owner)
            self.backend.executor.memory.charge(tensors[index].array, self.owner)
            return tensor_pb2.Handle(session_id=session.id, id=session.hold(tensors[index]))

        name_bytes = len("".join([*outputs, *gradients]).encode())
        results = pack_results(tensors, form, name_bytes, hold)
        return codec.RESPONSE.encode(_response_head(device), zip(slots, results, strict=True))

    def _execute(
        self,
        decoded: Decoded[Message, tensor_pb2.Operand],
        to_request: Callable[[Message, Specs, Specs], Request],
        context: str,
    ) -> Outcome:
        executor, (head, head_bytes, slots, operands) = self.backend.executor, decoded
        forms: list[tuple[Form, bool]] = []
        tensors: list[Tensor | None] = []
        for (role, name), operand in zip(slots, operands, strict=True):
            try:
                form, tensor = self._operand(operand)
            except Error as cause:
                raise within(context, within(f"{role} {quote(name)}", cause)) from None
            forms.append((form, bool(tensor and tensor.array.flags.c_contiguous)))
            tensors.append(tensor)
        # Their messages hold a second copy of the elements.
        operands.clear()
        is_given = tuple([tensor is not None for tensor in tensors])
        structure: Hashable = to_request, head_bytes, slots, tuple(forms), is_given
        if prepared := executor.plans.get(structure):
            return executor.repeat(prepared, tensors, self.terms)

        specs: dict[str, Specs] = {"input": {}, "cotangent": {}}
        values: dict[Spec, Tensor | None] = {}
        for (role, name), (form, _), tensor in zip(slots, forms, tensors, strict=True):
            specs[role][name] = value = Spec(*form)
            values[value] = tensor
        request = to_request(head, specs["input"], specs["cotangent"])
        if head.gradient.omit_outputs:
            if not request.wrt:
                raise invalid("omit_outputs needs a gradient to return instead")
            request = request._replace(outputs={})
        size = len(head_bytes) + sum(len(name) + 64 for _, name in slots)
        key = structure if size <= STRUCTURE_BYTES else None
        return executor.execute(request, values, self.terms, key)

    def _operand(self, operand: wire.Array | tensor_pb2.Operand) -> tuple[Form, Tensor | None]:
        if not isinstance(operand, tensor_pb2.Operand):
            return (operand.dtype, operand.shape, False), Tensor(operand)
        source = operand.WhichOneof("source")
        if source == "spec":
            return wire.decode_spec(operand.spec).form, None
        tensor = self.tensor(operand)
        return (tensor.array.dtype, tensor.array.shape, source == "scalar"), tensor
