"""`Call` and `Run`: from a request's bytes to the executor, and back to a reply's."""

from collections.abc import Callable, Hashable
from functools import lru_cache
from typing import Any, TypeAlias

from ndwire.errors import Error, error, quote, within
from ndwire.graph.request import Request, call_request
from ndwire.ops import find_op
from ndwire.ops.spec import Form, Spec, invalid
from ndwire.v1 import run_pb2, tensor_pb2
from ndwire.wire import codec
from ndwire.wire import tensors as wire
from ndwire.wire.attributes import read_attributes
from ndwire.wire.codec import Outline
from ndwire.wire.graphs import read_nodes
from ndwire_server.base.tensor import Tensor
from ndwire_server.rpc.operands import Operands
from ndwire_server.rpc.results import pack_results
from ndwire_server.scheduler.executor import Outcome
from ndwire_server.scheduler.prepared import STRUCTURE_BYTES
from ndwire_server.sessions.session import Session
from ndwire_server.storage.blobs import Blob

Specs: TypeAlias = dict[str, Spec]
ToRequest: TypeAlias = Callable[[Any, Specs, Specs], Request]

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

    _session: Session | None = None

    def call(self, serialised: bytes) -> bytes:
        return self._answer(*codec.CALL_REQUEST.decode(serialised), _call_request)

    def run(self, serialised: bytes) -> bytes:
        outline, operands = codec.RUN_REQUEST.decode(serialised)
        if not outline.head.outputs and not outline.head.gradient.wrt:
            raise invalid("the request asks for no outputs and no gradients")
        self.backend.executor.limits.check_nodes(len(outline.head.graph.nodes))
        return self._answer(outline, operands, _run_request)

    def _answer(self, outline: Outline[Any], operands: list[Any], to_request: ToRequest) -> bytes:
        head, head_bytes, slots, forms = outline
        result_form = run_pb2.RESULT_FORM_UNSPECIFIED
        if head.HasField("options"):
            result_form = self._apply(head.options)
            head_bytes = _without_session(head) if self._session else head_bytes
        if not self._session:
            self.rpc.refuse_if_last()
        if None in forms:
            tensors, forms, unusual = self._resolve(outline, operands)
        else:
            tensors, unusual = list(map(Tensor, operands)), ()
        structure = to_request, head_bytes, slots, forms, unusual
        if prepared := self.backend.executor.plans.get(structure):
            outcome = self.backend.executor.repeat(prepared, tensors, self.context)
        else:
            outline = Outline(head, head_bytes, slots, forms)
            outcome = self._execute(outline, tensors, to_request, structure)
        if self.context.cancelled.is_set():
            raise error("CANCELLED", "the call was cancelled")
        packed = pack_results(outcome.tensors, result_form, outcome.name_bytes, self._hold)
        values = list(zip(outcome.slots, packed, strict=True))
        return codec.RESPONSE.encode(_response_head(outcome.device), values)

    def _apply(self, options: run_pb2.RunOptions) -> run_pb2.ResultForm.ValueType:
        if (form := options.result_form) not in _FORMS:
            raise invalid(f"unknown result_form {form}")
        self._session = self.session(options.session_id) if options.session_id else None
        keep = form == run_pb2.RESULT_FORM_HANDLE
        self.context = self.context._replace(device=options.device, keep=keep)
        return form

    def _resolve(
        self, outline: Outline[Any], operands: list[Any]
    ) -> tuple[list[Tensor | None], tuple[Form | None, ...], Hashable]:
        """The operands' tensors and forms, and which are only a spec or are not row-major."""
        tensors: list[Tensor | None] = []
        forms, unusual = [], []
        for (role, name), known, operand in zip(
            outline.slots, outline.forms, operands, strict=True
        ):
            try:
                form, tensor = (known, Tensor(operand)) if known else self._operand(operand)
            except Error as cause:
                op = find_op(outline.head.op).name if hasattr(outline.head, "op") else ""
                raise within(op, within(f"{role} {quote(name)}", cause)) from None
            if not (tensor and tensor.array.flags.c_contiguous):
                unusual.append((len(tensors), tensor is None))
            tensors.append(tensor)
            forms.append(form)
        # Their messages hold a second copy of the elements.
        operands.clear()
        return tensors, tuple(forms), tuple(unusual)

    def _operand(self, operand: tensor_pb2.Operand) -> tuple[Form, Tensor | None]:
        source = operand.WhichOneof("source")
        if source == "spec":
            return wire.decode_spec(operand.spec).form, None
        tensor = self.tensor(operand)
        return (tensor.array.dtype, tensor.array.shape, source == "scalar"), tensor

    def _execute(
        self,
        outline: Outline[Any],
        tensors: list[Tensor | None],
        to_request: ToRequest,
        structure: Hashable,
    ) -> Outcome:
        """Checks, plans and runs a request of a new structure."""
        specs: dict[str, Specs] = {"input": {}, "cotangent": {}}
        values: dict[Spec, Tensor | None] = {}
        for (role, name), form, tensor in zip(outline.slots, outline.forms, tensors, strict=True):
            assert form
            specs[role][name] = value = Spec(*form)
            values[value] = tensor
        request = to_request(outline.head, specs["input"], specs["cotangent"])
        if outline.head.gradient.omit_outputs:
            if not request.wrt:
                raise invalid("omit_outputs needs a gradient to return instead")
            request = request._replace(outputs={})
        size = len(outline.head_bytes) + sum(len(name) + 64 for _, name in outline.slots)
        key = structure if size <= STRUCTURE_BYTES else None
        return self.backend.executor.execute(request, values, self.context, key)

    def _hold(self, index: int, value: Tensor | Blob) -> tensor_pb2.Handle:
        assert isinstance(value, Tensor)
        self._session = session = self._session or self.backend.sessions.open(self.tenant)
        self.backend.executor.memory.charge(value.array, self.tenant)
        return tensor_pb2.Handle(session_id=session.id, id=session.hold(value))
