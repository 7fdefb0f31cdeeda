"""`FileService`. The contract of each method is in `protos/ndwire/v1/file_service.proto`."""

from ndwire._formats.entry import Entry
from ndwire._formats.files import split_key
from ndwire._formats.items import Filters
from ndwire._formats.selection import Found, select_page
from ndwire.ops.spec import Spec
from ndwire.v1 import file_pb2, tensor_pb2
from ndwire.wire.tensors import encode_spec
from ndwire_server.rpc.context import RpcContext
from ndwire_server.rpc.sharing import PAGE_BYTES
from ndwire_server.rpc.store import page_size
from ndwire_server.storage.mounts.mounts import Mounts
from ndwire_server.storage.mounts.store import cancelled_by, checkpoint

# A page ends early after this long, so that no proxy gives up on it.
_PAGE_SECONDS = 2.0
_MAX_MESSAGE = 2000


def _describe(key: str, entry: Entry, rows: range | None, spec: Spec) -> file_pb2.FileEntry:
    tensor = tensor_pb2.FileTensor(
        path=str(entry.path),
        name=entry.name,
        version=entry.version,
        spec=encode_spec(entry.spec(rows)),
    )
    if rows is not None:
        tensor.rows.start, tensor.rows.stop = rows.start, rows.stop
    return file_pb2.FileEntry(key=key, tensor=tensor, spec=encode_spec(spec))


def _describe_found(found: Found) -> file_pb2.FileEntry:
    if found.entry and found.spec:
        return _describe(found.key, found.entry, found.rows, found.spec)
    assert found.failure
    message = file_pb2.FileEntry(key=found.key.encode(errors="backslashreplace").decode())
    text = str(found.failure)[:_MAX_MESSAGE].encode(errors="backslashreplace").decode()
    message.failure.reason, message.failure.message = found.failure.reason or "", text
    return message


class FileService:
    """Lists mounts and the tensors in their files. It reads only headers."""

    def __init__(self, mounts: Mounts) -> None:
        self._mounts = mounts

    def ListMounts(
        self, request: file_pb2.ListMountsRequest, rpc: RpcContext
    ) -> file_pb2.ListMountsResponse:
        usable = self._mounts.usable_by(rpc.tenant)
        return file_pb2.ListMountsResponse(
            mounts=[file_pb2.Mount(name=each.name, writable=each.writable) for each in usable]
        )

    def ListFiles(
        self, request: file_pb2.ListFilesRequest, rpc: RpcContext
    ) -> file_pb2.ListFilesResponse:
        selection, root = request.selection, self._mounts.root(rpc.tenant)
        ndim = selection.ndim if selection.HasField("ndim") else None
        filters = Filters(list(selection.match), ndim, selection.split, selection.block_rows)
        globs, count = list(selection.globs), page_size(request.page_size)
        with cancelled_by(rpc.cancelled):
            page, cursor = select_page(
                root, globs, filters, request.page_token, count, _PAGE_SECONDS, checkpoint
            )
        response, size = file_pb2.ListFilesResponse(next_page_token=cursor), 0
        for found in page:
            response.entries.append(message := _describe_found(found))
            size += message.ByteSize()
            if size > PAGE_BYTES:
                response.next_page_token = found.cursor
                break
        return response

    def OpenFile(
        self, request: file_pb2.OpenFileRequest, rpc: RpcContext
    ) -> file_pb2.OpenFileResponse:
        with cancelled_by(rpc.cancelled):
            parts, name = split_key(self._mounts.root(rpc.tenant), request.key)
            asked = tensor_pb2.FileTensor(path="/".join(parts), name=name)
            entry = self._mounts.entry(rpc.tenant, asked)
        return file_pb2.OpenFileResponse(entry=_describe(entry.key, entry, None, entry.spec()))
