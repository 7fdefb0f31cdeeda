"""`FunctionService`. Each method's contract is in `protos/ndwire/v1/function_service.proto`."""

from collections.abc import Iterable

from ndwire.errors import Error, quote, within
from ndwire.ops.spec import Form, invalid
from ndwire.v1 import function_pb2
from ndwire.wire import tensors as wire
from ndwire_server.base.tensor import Tensor
from ndwire_server.functions.expanding import Expansion, expand
from ndwire_server.functions.ports import Ports
from ndwire_server.functions.published import Published
from ndwire_server.functions.registry import Listed, name_for, split_name
from ndwire_server.functions.source import Port
from ndwire_server.jobs.queue import Queue
from ndwire_server.rpc.context import RpcContext
from ndwire_server.rpc.operands import Operands, Resources
from ndwire_server.rpc.publishing import Publication, spec_of_found
from ndwire_server.rpc.sharing import PAGE_BYTES, Loan, read_audience, write_audience
from ndwire_server.rpc.store import page_size
from ndwire_server.rpc.work import Work
from ndwire_server.sessions.session import Session


def _port(port: Port) -> function_pb2.FunctionPort:
    shape = port.shape or ()
    names = [size if isinstance(size, str) else "" for size in shape]
    return function_pb2.FunctionPort(
        name=port.name,
        dtype=wire.encode_dtype(port.dtype),
        shape=[-1 if isinstance(size, str) else size for size in shape],
        size_names=names if any(names) else (),
        unknown_rank=port.shape is None,
        optional=port.optional,
    )


def _describe(tenant: str, function: Listed | Published) -> function_pb2.FunctionInfo:
    row = function.row if isinstance(function, Listed) else function.body.row
    ports = Ports.from_json(row.ports)
    info = function_pb2.FunctionInfo(
        name=name_for(tenant, row.owner, row.name),
        version=row.version,
        versions=function.versions,
        inputs=map(_port, ports.inputs),
        outputs=map(_port, ports.outputs),
        batched=row.batched,
        source=row.kind,
        published_time=row.published,
        size_bytes=row.size,
    )
    if tenant == row.owner:
        write_audience(info.shared_with, function.audience)
    return info


class FunctionService:
    """Publishes, describes, shares, calls and deletes functions."""

    def __init__(self, resources: Resources, queue: Queue) -> None:
        self._resources = resources
        self._functions = resources.functions
        self._queue = queue

    def PublishFunction(
        self, request: function_pb2.PublishFunctionRequest, rpc: RpcContext
    ) -> function_pb2.PublishFunctionResponse:
        with Publication(self._resources, rpc) as publication:
            published = publication.publish(request)
        return function_pb2.PublishFunctionResponse(function=_describe(rpc.tenant, published))

    def GetFunction(
        self, request: function_pb2.GetFunctionRequest, rpc: RpcContext
    ) -> function_pb2.GetFunctionResponse:
        published = self._functions.find(rpc.tenant, request.name, request.version)
        return function_pb2.GetFunctionResponse(function=_describe(rpc.tenant, published))

    def ListFunctions(
        self, request: function_pb2.ListFunctionsRequest, rpc: RpcContext
    ) -> function_pb2.ListFunctionsResponse:
        count, size = page_size(request.page_size), 0
        response = function_pb2.ListFunctionsResponse()
        for listed in self._functions.page(rpc.tenant, request.page_token, count + 1):
            if len(response.functions) == count or size > PAGE_BYTES:
                response.next_page_token = response.functions[-1].name
                break
            response.functions.append(_describe(rpc.tenant, listed))
            size += response.functions[-1].ByteSize()
        return response

    def DeleteFunction(
        self, request: function_pb2.DeleteFunctionRequest, rpc: RpcContext
    ) -> function_pb2.DeleteFunctionResponse:
        existed = self.delete(rpc.tenant, request.name, request.version)
        return function_pb2.DeleteFunctionResponse(existed=existed)

    def ShareFunction(
        self, request: function_pb2.ShareFunctionRequest, rpc: RpcContext
    ) -> function_pb2.ShareFunctionResponse:
        self._functions.share(rpc.tenant, request.name, read_audience(request.audience))
        key = split_name(rpc.tenant, request.name)
        self._end_loans(*key, self._functions.versions(*key))
        return function_pb2.ShareFunctionResponse()

    def CallFunction(self, request: bytes, rpc: RpcContext) -> bytes:
        with Work(self._resources, rpc) as work:
            return work.call_function(request)

    def ExpandFunction(
        self, request: function_pb2.ExpandFunctionRequest, rpc: RpcContext
    ) -> function_pb2.ExpandFunctionResponse:
        published = self._functions.find(rpc.tenant, request.name, request.version)
        with Operands(self._resources, rpc) as operands:
            session = operands.session(request.session_id) if request.session_id else None
            operands.profile(request.profile)
            names = tuple(sorted(request.inputs))
            forms, arguments = list[Form](), list[Tensor | None]()
            for name in names:
                try:
                    form, tensor = operands.argument(request.inputs[name])
                except Error as cause:
                    raise within(f"input {quote(name)}", cause) from None
                forms.append(form)
                arguments.append(tensor)
            scheduler, context = self._resources.scheduler, operands.context
            expansion = expand(scheduler, published, names, tuple(forms), arguments, context)
            response = function_pb2.ExpandFunctionResponse(
                version=published.version,
                outputs=expansion.function.signature.outputs,
                fixed_inputs=expansion.fixed_inputs,
            )
            response.graph.MergeFromString(expansion.function.graph)
            for name, scalar in expansion.scalars.items():
                wire.write_scalar(response.scalars[name], scalar.item())
            if session:
                self._lend(published, expansion, session, response)
            elif expansion.tensors:
                raise invalid(
                    "the function has tensors, so session_id must name a session for them"
                )
        return response

    def delete(self, tenant: str, name: str, version: int) -> bool:
        """Deletes a version, or for 0 all, and readers' handles. Returns whether there was any."""
        deleted = self._functions.delete(tenant, name, version)
        self._end_loans(*split_name(tenant, name), deleted)
        self._queue.retry_now()
        return bool(deleted)

    def _lend(
        self,
        published: Published,
        expansion: Expansion,
        session: Session,
        response: function_pb2.ExpandFunctionResponse,
    ) -> None:
        """Gives a session handles to a function's tensors."""
        is_own = session.tenant == published.owner
        loan = Loan("function", published.owner, published.name, published.version)
        for name, value in expansion.tensors.items():
            if isinstance(value, Tensor):
                self._resources.scheduler.memory.charge(value.array, session.tenant)
                response.constants.append(name)
            held = response.tensors[name]
            held.spec.CopyFrom(wire.encode_spec(spec_of_found(value)))
            held.handle.session_id = session.id
            held.handle.id = session.hold(value) if is_own else session.borrow(value, loan)
        # The sharing may have ended since the function was looked up.
        loan.end([session], self._functions.audience(loan.owner, loan.name, loan.version))

    def _end_loans(self, owner: str, name: str, versions: Iterable[int]) -> None:
        for version in versions:
            audience = self._functions.audience(owner, name, version)
            Loan("function", owner, name, version).end(self._resources.sessions.all(), audience)
