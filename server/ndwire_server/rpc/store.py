"""`StoreService`. The contract of each method is in `protos/ndwire/v1/store_service.proto`."""

from ndwire.v1 import store_pb2
from ndwire.wire.tensors import encode_spec
from ndwire_server.jobs.batch import check_text
from ndwire_server.jobs.queue import Queue
from ndwire_server.rpc.context import RpcContext
from ndwire_server.rpc.operands import Operands, Resources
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
    """Saves, finds, lists and deletes named tensors."""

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
        return store_pb2.SaveTensorResponse(tensor=_describe(entry))

    def GetTensor(
        self, request: store_pb2.GetTensorRequest, rpc: RpcContext
    ) -> store_pb2.GetTensorResponse:
        tenant = rpc.tenant
        entry, blob = self._resources.names.find(tenant, request.name)
        response = store_pb2.GetTensorResponse(tensor=_describe(entry))
        if request.session_id:
            with self._resources.sessions.use(tenant, request.session_id) as session:
                session.vacate(request.handle_id)
                response.handle.session_id = session.id
                response.handle.id = session.hold(blob, request.handle_id)
        return response

    def ListTensors(
        self, request: store_pb2.ListTensorsRequest, rpc: RpcContext
    ) -> store_pb2.ListTensorsResponse:
        tenant, size = rpc.tenant, page_size(request.page_size)
        entries = self._resources.names.page(tenant, request.prefix, request.page_token, size + 1)
        return store_pb2.ListTensorsResponse(
            tensors=map(_describe, entries[:size]),
            next_page_token=entries[size - 1].name if len(entries) > size else "",
        )

    def DeleteTensor(
        self, request: store_pb2.DeleteTensorRequest, rpc: RpcContext
    ) -> store_pb2.DeleteTensorResponse:
        existed = self._resources.names.delete(rpc.tenant, request.name)
        self._queue.retry_now()
        return store_pb2.DeleteTensorResponse(existed=existed)
