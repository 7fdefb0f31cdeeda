"""`Call` and `Run`: from a request message to the executor, and back to a reply."""

from collections.abc import Mapping

from ndwire.errors import Error, error, quote, within
from ndwire.graph.request import Request, call_request
from ndwire.ops import find_op
from ndwire.ops.spec import Spec, invalid
from ndwire.v1 import run_pb2, tensor_pb2
from ndwire.wire import tensors as wire
from ndwire.wire.attributes import read_attributes
from ndwire.wire.graphs import read_nodes
from ndwire_server.rpc.operands import Backend, Operands
from ndwire_server.rpc.results import write_results
from ndwire_server.rpc.visit import Visit
from ndwire_server.workers.interface import Tensor


class Work(Operands):
    """One request."""

    def __init__(self, backend: Backend, visit: Visit) -> None:
        super().__init__(backend, visit)
        self._visit = visit
        self._tensors: dict[Spec, Tensor] = {}

    def call(self, message: run_pb2.CallRequest) -> run_pb2.CallResponse:
        op = find_op(message.op)
        gradient = message.gradient
        try:
            inputs = self._operands(message.inputs, "input")
            cotangents = self._operands(gradient.cotangents, "cotangent")
            attrs = read_attributes(message.attributes)
        except Error as cause:
            raise within(op.name, cause) from None
        outputs = list(message.outputs) or op.output_names
        request = call_request(op, inputs, attrs, outputs, cotangents, list(gradient.wrt))
        response = run_pb2.CallResponse()
        self._answer(request, message, response)
        return response

    def run(self, message: run_pb2.RunRequest) -> run_pb2.RunResponse:
        if not message.outputs and not message.gradient.wrt:
            raise invalid("the request asks for no outputs and no gradients")
        self.backend.executor.limits.check_nodes(len(message.graph.nodes))
        cotangents = self._operands(message.gradient.cotangents, "cotangent")
        request = Request(
            read_nodes(message.graph),
            self._operands(message.inputs, "input"),
            {name: name for name in message.outputs},
            {name: (name, cotangent) for name, cotangent in cotangents.items()},
            list(message.gradient.wrt),
        )
        response = run_pb2.RunResponse()
        self._answer(request, message, response)
        return response

    def _operands(self, messages: Mapping[str, tensor_pb2.Operand], role: str) -> dict[str, Spec]:
        values = {}
        for name in messages:
            try:
                values[name] = self._operand(messages[name])
            except Error as cause:
                raise within(f"{role} {quote(name)}", cause) from None
        return values

    def _operand(self, message: tensor_pb2.Operand) -> Spec:
        if message.HasField("spec"):
            return wire.decode_spec(message.spec)
        tensor = self.tensor(message)
        value = wire.spec_of(tensor.array, weak=message.HasField("scalar"))
        self._tensors[value] = tensor
        return value

    def _answer(
        self,
        request: Request,
        message: run_pb2.CallRequest | run_pb2.RunRequest,
        response: run_pb2.CallResponse | run_pb2.RunResponse,
    ) -> None:
        options = message.options
        form = options.result_form
        if form not in run_pb2.ResultForm.DESCRIPTOR.values_by_number:
            raise invalid(f"unknown result_form {form}")
        if message.gradient.omit_outputs:
            if not request.wrt:
                raise invalid("omit_outputs needs a gradient to return instead")
            request = request._replace(outputs={})
        if not options.session_id:
            self._visit.refuse_if_last()
        session = self.session(options.session_id) if options.session_id else None
        keep = form == run_pb2.RESULT_FORM_HANDLE
        outcome = self.backend.executor.execute(
            request, self._tensors, self.terms._replace(device=options.device, keep=keep)
        )
        if self.terms.cancelled.is_set():
            raise error("CANCELLED", "the call was cancelled")
        response.device = outcome.device
        entries = [(t, response.outputs[name]) for name, t in outcome.outputs.items()]
        entries += [(t, response.gradients[name]) for name, t in outcome.gradients.items()]

        def hold(index: int) -> tensor_pb2.Handle:
            nonlocal session
            session = session or self.backend.sessions.open(self.owner)
            return tensor_pb2.Handle(session_id=session.id, id=session.hold(entries[index][0]))

        names = "".join([*outcome.outputs, *outcome.gradients])
        write_results(entries, form, len(names.encode()), hold)
