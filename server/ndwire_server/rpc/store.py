"""`StoreService`. The contract of each method is in `protos/ndwire/v1/store_service.proto`."""

from ndwire.v1 import store_pb2
from ndwire.wire.tensors import HEAD_BYTES, Array, decode_spec, encode_spec
from ndwire_server.jobs.batch import check_text
from ndwire_server.jobs.queue import Queue
from ndwire_server.rpc.context import RpcContext
from ndwire_server.rpc.operands import Operands, Resources
from ndwire_server.rpc.sharing import PAGE_BYTES, Loan, read_audience, write_audience
from ndwire_server.storage.names import NamedTensor

_MAX_PAGE = 1000


def page_size(asked: int) -> int:
    return min(asked or _MAX_PAGE, _MAX_PAGE)


def _describe(entry: NamedTensor) -> store_pb2.StoredTensor:
    return store_pb2.StoredTensor(
        name=entry.name,
        spec=encode_spec(entry.spec),
        saved_time=entry.saved,
        resident=entry.is_resident,
    )


class StoreService:
    """Saves, finds, lists, shares and deletes named tensors."""

    def __init__(self, resources: Resources, queue: Queue) -> None:
        self._resources = resources
        self._queue = queue

    def SaveTensor(
        self, request: store_pb2.SaveTensorRequest, rpc: RpcContext
    ) -> store_pb2.SaveTensorResponse:
        check_text("a tensor's name", request.name)
        with Operands(self._resources, rpc) as operands:
            blob = operands.blob(request.value)
            entry = self._resources.names.save(operands.tenant, request.name, blob)
        return store_pb2.SaveTensorResponse(tensor=self._with_audience(rpc.tenant, entry))

    def AppendTensor(
        self, request: store_pb2.AppendTensorRequest, rpc: RpcContext
    ) -> store_pb2.AppendTensorResponse:
        check_text("a tensor's name", request.name)
        check_text("a request's id", request.request_id, may_be_empty=True)
        with Operands(self._resources, rpc) as operands:

            def rows() -> Array:
                tensor = operands.tensor(request.rows)
                return self._resources.scheduler.to_host(tensor, operands.context)

            entry = self._resources.names.append(rpc.tenant, request.name, rows, request.request_id)
        return store_pb2.AppendTensorResponse(tensor=self._with_audience(rpc.tenant, entry))

    def FindTensor(
        self, request: store_pb2.FindTensorRequest, rpc: RpcContext
    ) -> store_pb2.FindTensorResponse:
        blobs, spec = self._resources.blobs, decode_spec(request.spec)
        if not request.HasField("crc32"):
            is_possible = blobs.may_have(rpc.tenant, spec, request.head[:HEAD_BYTES])
            return store_pb2.FindTensorResponse(is_possible=is_possible)
        response = store_pb2.FindTensorResponse()
        with Operands(self._resources, rpc) as operands:
            session = operands.session(request.session_id)
            for blob in blobs.with_crc(rpc.tenant, spec, request.crc32):
                if digest := blob.sha256(operands.context):
                    response.is_possible, response.sha256 = True, digest
                    response.handle.session_id, response.handle.id = session.id, session.hold(blob)
                    break
        return response

    def GetTensor(
        self, request: store_pb2.GetTensorRequest, rpc: RpcContext
    ) -> store_pb2.GetTensorResponse:
        tenant = rpc.tenant
        entry, blob = self._resources.names.find(tenant, request.name)
        response = store_pb2.GetTensorResponse(tensor=self._with_audience(tenant, entry))
        if request.session_id:
            with self._resources.sessions.use(tenant, request.session_id) as session:
                session.vacate(request.handle_id)
                response.handle.session_id = session.id
                if blob.owner is None or blob.owner == tenant:
                    response.handle.id = session.hold(blob, request.handle_id)
                else:
                    loan = Loan("tensor", blob.owner, entry.name.removeprefix(f"{blob.owner}/"))
                    response.handle.id = session.borrow(blob, loan, request.handle_id)
                    # The sharing may have ended since the name was looked up.
                    loan.end([session], self._resources.names.audience(loan.owner, loan.name))
        return response

    def ListTensors(
        self, request: store_pb2.ListTensorsRequest, rpc: RpcContext
    ) -> store_pb2.ListTensorsResponse:
        tenant, count, size = rpc.tenant, page_size(request.page_size), 0
        names = self._resources.names
        page = names.shared_page if request.shared else names.page
        response = store_pb2.ListTensorsResponse(shared=request.shared)
        for entry in page(tenant, request.prefix, request.page_token, count + 1):
            if len(response.tensors) == count or size > PAGE_BYTES:
                response.next_page_token = response.tensors[-1].name
                break
            message = _describe(entry) if request.shared else self._with_audience(tenant, entry)
            response.tensors.append(message)
            size += message.ByteSize()
        return response

    def DeleteTensor(
        self, request: store_pb2.DeleteTensorRequest, rpc: RpcContext
    ) -> store_pb2.DeleteTensorResponse:
        return store_pb2.DeleteTensorResponse(existed=self.delete(rpc.tenant, request.name))

    def ShareTensor(
        self, request: store_pb2.ShareTensorRequest, rpc: RpcContext
    ) -> store_pb2.ShareTensorResponse:
        self._resources.names.share(rpc.tenant, request.name, read_audience(request.audience))
        self._end_loans(rpc.tenant, request.name)
        return store_pb2.ShareTensorResponse()

    def delete(self, tenant: str, name: str) -> bool:
        """Deletes a name and its readers' handles, and returns whether it existed."""
        existed = self._resources.names.delete(tenant, name)
        self._end_loans(tenant, name)
        self._queue.retry_now()
        return existed

    def _with_audience(self, tenant: str, entry: NamedTensor) -> store_pb2.StoredTensor:
        message = _describe(entry)
        write_audience(message.shared_with, self._resources.names.audience(tenant, entry.name))
        return message

    def _end_loans(self, owner: str, name: str) -> None:
        audience = self._resources.names.audience(owner, name)
        Loan("tensor", owner, name).end(self._resources.sessions.all(), audience)
