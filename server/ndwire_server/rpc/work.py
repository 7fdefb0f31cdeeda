"""`Call` and `Run`: from a request message to the executor, and back to a reply."""

from collections.abc import Callable, Hashable, Mapping
from typing import TypeAlias, TypeVar

from ndwire.errors import Error, error, quote, within
from ndwire.graph.request import Request, call_request
from ndwire.ops import find_op
from ndwire.ops.spec import Form, Spec, invalid
from ndwire.v1 import run_pb2, tensor_pb2
from ndwire.wire import tensors as wire
from ndwire.wire.attributes import read_attributes
from ndwire.wire.graphs import read_nodes
from ndwire_server.rpc.operands import Operands
from ndwire_server.rpc.repeats import Repeats
from ndwire_server.rpc.results import write_results
from ndwire_server.runtime.executor import Outcome
from ndwire_server.runtime.prepared import STRUCTURE_BYTES, Prepared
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


class Work(Operands):
    """One request. Its message is used up."""

    _repeated: tuple[Specs, Prepared] | None = None
    """The inputs and the plan of a request that was like an earlier one."""

    def call(self, serialised: bytes, repeats: Repeats) -> run_pb2.CallResponse:
        message, response = run_pb2.CallRequest.FromString(serialised), run_pb2.CallResponse()
        is_plain = not message.HasField("gradient") and not message.options.result_form
        self._answer(message, response, _call_request, find_op(message.op).name)
        if is_plain and self._repeated and not self._in_use:
            if self.terms.device:
                message.options.device = self.terms.device
            repeats.note(serialised, message, *self._repeated)
        return response

    def run(self, message: run_pb2.RunRequest) -> run_pb2.RunResponse:
        if not message.outputs and not message.gradient.wrt:
            raise invalid("the request asks for no outputs and no gradients")
        self.backend.executor.limits.check_nodes(len(message.graph.nodes))
        response = run_pb2.RunResponse()
        self._answer(message, response, _run_request, "")
        return response

    def _answer(
        self,
        message: Message,
        response: run_pb2.CallResponse | run_pb2.RunResponse,
        to_request: Callable[[Message, Specs, Specs], Request],
        context: str,
    ) -> None:
        form, session_id, device = run_pb2.RESULT_FORM_UNSPECIFIED, "", ""
        if message.HasField("options"):
            options = message.options
            form, session_id, device = options.result_form, options.session_id, options.device
            message.ClearField("options")
        if form not in _FORMS:
            raise invalid(f"unknown result_form {form}")
        if not session_id:
            self.visit.refuse_if_last()
        session = self.session(session_id) if session_id else None
        if device or form == run_pb2.RESULT_FORM_HANDLE:
            self.terms = self.terms._replace(device=device, keep=form == run_pb2.RESULT_FORM_HANDLE)
        outcome: Outcome = self._execute(message, to_request, context)
        if self.terms.cancelled.is_set():
            raise error("CANCELLED", "the call was cancelled")
        response.device = outcome.device
        entries = [(t, response.outputs[name]) for name, t in outcome.outputs.items()]
        if outcome.gradients:
            entries += [(t, response.gradients[name]) for name, t in outcome.gradients.items()]

        def hold(index: int) -> tensor_pb2.Handle:
            nonlocal session
            session = session or self.backend.sessions.open(self.owner)
            tensor = entries[index][0]
            self.backend.executor.memory.charge(tensor.array, self.owner)
            return tensor_pb2.Handle(session_id=session.id, id=session.hold(tensor))

        names = "".join([*outcome.outputs, *outcome.gradients])
        write_results(entries, form, len(names.encode()), hold)

    def _execute(
        self, message: Message, to_request: Callable[[Message, Specs, Specs], Request], context: str
    ) -> Outcome:
        executor = self.backend.executor
        operands: list[tuple[str, str, Form, bool | None]] = []
        tensors: list[Tensor | None] = []
        roles: dict[str, Mapping[str, tensor_pb2.Operand]] = {"input": message.inputs}
        if has_gradient := message.HasField("gradient"):
            roles["cotangent"] = message.gradient.cotangents
        for role, messages in roles.items():
            for name in messages:
                try:
                    form, tensor = self._operand(messages[name])
                except Error as cause:
                    raise within(context, within(f"{role} {quote(name)}", cause)) from None
                operands.append((role, name, form, tensor and tensor.array.flags.c_contiguous))
                tensors.append(tensor)
        # What is left of the message then says what to do, and nothing of what to do it to.
        message.ClearField("inputs")
        if has_gradient:
            message.gradient.ClearField("cotangents")
        rest = message.SerializeToString(deterministic=True)
        structure: Hashable = message.DESCRIPTOR, rest, tuple(operands)
        if prepared := executor.plans.get(structure):
            self._repeated = {name: Spec(*form) for _, name, form, _ in operands}, prepared
            return executor.repeat(prepared, tensors, self.terms)

        specs: dict[str, Specs] = {"input": {}, "cotangent": {}}
        values: dict[Spec, Tensor | None] = {}
        for (role, name, form, _), tensor in zip(operands, tensors, strict=True):
            specs[role][name] = value = Spec(*form)
            values[value] = tensor
        request = to_request(message, specs["input"], specs["cotangent"])
        if message.gradient.omit_outputs:
            if not request.wrt:
                raise invalid("omit_outputs needs a gradient to return instead")
            request = request._replace(outputs={})
        size = len(rest) + sum(len(name) + 64 for _, name, _, _ in operands)
        key = structure if size <= STRUCTURE_BYTES else None
        return executor.execute(request, values, self.terms, key)

    def _operand(self, message: tensor_pb2.Operand) -> tuple[Form, Tensor | None]:
        source = message.WhichOneof("source")
        if source == "spec":
            return wire.decode_spec(message.spec).form, None
        tensor = self.tensor(message)
        return (tensor.array.dtype, tensor.array.shape, source == "scalar"), tensor
