"""Tensors that a server keeps under names."""

import builtins
import secrets
from collections.abc import Iterable
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Any

from ndwire._arrays.array import RemoteArray
from ndwire._arrays.connection import Connection
from ndwire._deadline import Deadline
from ndwire._request_operands import RequestOperands, sendable
from ndwire._store.sharing import read_audience, write_audience
from ndwire._store.text import check_text
from ndwire._transport.retry import retry, through_restarts
from ndwire.errors import error, quote
from ndwire.ops.dtypes import Dtype
from ndwire.ops.spec import Shape
from ndwire.v1 import store_pb2
from ndwire.wire.tensors import decode_spec, random_handle_id

# How long `put` and `get` wait for the server, or for memory that other uploads hold.
_BUDGET = through_restarts(5.0)


@dataclass(frozen=True, kw_only=True)
class TensorInfo:
    """The description of a named tensor, from `Tensors.put` or `Tensors.list`."""

    name: str
    """The name that it is stored under."""
    dtype: Dtype
    """Its NumPy dtype."""
    shape: Shape
    """Its shape, as a tuple."""
    nbytes: int
    """The size of its elements."""
    saved: datetime
    """When it was saved, in UTC."""
    resident: bool
    """Whether it is loaded in the server's memory, as well as on disk."""
    shared_with: tuple[str, ...] = ()
    """The tenants that you share it with, or `("*",)` for everyone."""


def _info(message: store_pb2.StoredTensor) -> TensorInfo:
    spec = decode_spec(message.spec)
    return TensorInfo(
        name=message.name,
        dtype=spec.dtype,
        shape=spec.shape,
        nbytes=spec.nbytes,
        saved=datetime.fromtimestamp(message.saved_time, UTC),
        resident=message.resident,
        shared_with=read_audience(message.shared_with),
    )


class Tensors:
    """The tensors that a server keeps on disk under names. It is `client.tensors`.

    Unlike remote arrays, they outlive the client and restarts of the server.

    Example:
        client.tensors.put("guide/w", np.eye(2))
        w = client.tensors.get("guide/w")
        assert float(w.sum()) == 2
        assert [each.name for each in client.tensors.list("guide/")] == ["guide/w"]
        client.tensors.delete("guide/w")
    """

    def __init__(self, connection: Connection) -> None:
        self._connection = connection

    def put(self, name: str, array: Any) -> TensorInfo:
        """Saves a local or remote array under a name, and returns its `TensorInfo`.

        It is on disk when this returns, and has replaced any tensor of that name. A name is any
        text of 1 to 1,024 bytes. A large array that you have stored before is not sent again.
        """
        deadline = Deadline()
        name, value = check_text(name, "a tensor's name"), sendable(array, "put", deadline)

        def attempt() -> store_pb2.SaveTensorResponse:
            request = store_pb2.SaveTensorRequest(name=name)
            with RequestOperands(
                self._connection.transfers, deadline, may_be_stored=True
            ) as operands:
                operands.write(request.value, value)
                reply = store_pb2.SaveTensorResponse
                return self._connection.transport.unary("SaveTensor", request, reply, deadline)

        return _info(retry(attempt, _BUDGET, deadline).tensor)

    def append(self, name: str, rows: Any) -> TensorInfo:
        """Adds rows to the end of a named tensor, in time that depends on them alone.

        `rows` is a local or remote array of the tensor's dtype, and of its shape but for the first
        size. They are on disk when this returns, and are the last rows of the `TensorInfo` that it
        gives. An unknown name raises `NotFound`, so `put` it first, with no rows if need be.
        """
        deadline, request_id = Deadline(), secrets.token_hex(16)
        name, value = check_text(name, "a tensor's name"), sendable(rows, "append", deadline)

        def attempt() -> store_pb2.AppendTensorResponse:
            request = store_pb2.AppendTensorRequest(name=name, request_id=request_id)
            with RequestOperands(self._connection.transfers, deadline) as operands:
                operands.write(request.rows, value)
                reply = store_pb2.AppendTensorResponse
                return self._connection.transport.unary("AppendTensor", request, reply, deadline)

        return _info(retry(attempt, _BUDGET, deadline).tensor)

    def get(self, name: str) -> RemoteArray:
        """Returns a named tensor as a `RemoteArray`, without downloading it.

        The array keeps its value if the name is later replaced or deleted. An unknown name raises
        `NotFound`. "ada/w" is the tensor "w" that ada shares, unless you have one of that name.
        """
        deadline = Deadline()
        request = store_pb2.GetTensorRequest(
            name=check_text(name, "a tensor's name"), handle_id=random_handle_id()
        )

        def attempt() -> RemoteArray:
            session = self._connection.session(deadline)
            request.session_id = session.stream.session_id
            reply = self._connection.transport.unary(
                "GetTensor", request, store_pb2.GetTensorResponse, deadline
            )
            return RemoteArray(session.adopt(decode_spec(reply.tensor.spec), reply.handle.id))

        return retry(attempt, _BUDGET, deadline)

    def list(self, prefix: str = "", *, shared: bool = False) -> builtins.list[TensorInfo]:
        """Returns a `TensorInfo` for each name that starts with `prefix`, sorted by name.

        With `shared`, it lists the tensors that others share with you instead of your own.
        """
        prefix, found = check_text(prefix, "the prefix"), builtins.list[TensorInfo]()
        request = store_pb2.ListTensorsRequest(prefix=prefix, shared=shared)
        while True:
            page = self._page(request)
            if page.shared != request.shared:
                # The server is too old to share anything.
                return []
            found += [_info(each) for each in page.tensors]
            request.page_token = page.next_page_token
            if not request.page_token:
                return found

    def _page(self, request: store_pb2.ListTensorsRequest) -> store_pb2.ListTensorsResponse:
        reply = store_pb2.ListTensorsResponse
        return self._connection.transport.unary("ListTensors", request, reply, Deadline())

    def share(self, name: str, to: str | Iterable[str] | None) -> None:
        """Says who else may read one of your tensors, as "YOUR-TENANT/NAME", until you delete it.

        `to` is a tenant's name, a list of them, or "*" for everyone. It replaces the earlier
        choice, so an empty list ends the sharing. An unknown name raises `NotFound`.
        """
        request = store_pb2.ShareTensorRequest(
            name=check_text(name, "a tensor's name"), audience=write_audience(to)
        )
        reply = store_pb2.ShareTensorResponse
        self._connection.transport.unary("ShareTensor", request, reply, Deadline())

    def delete(self, name: str) -> None:
        """Removes a named tensor. Remote arrays and jobs that use its value keep it.

        An unknown name raises `NotFound`.
        """
        request = store_pb2.DeleteTensorRequest(name=check_text(name, "a tensor's name"))
        first = self._page(store_pb2.ListTensorsRequest(prefix=name, page_size=1)).tensors
        reply, existed = store_pb2.DeleteTensorResponse, any(each.name == name for each in first)
        if not self._connection.transport.remove("DeleteTensor", request, reply, existed):
            missing = error("NO_SUCH_TENSOR", f"no tensor is stored as {quote(name)}")
            raise self._connection.transport.explain(missing)
