"""The tensors that a request's operands stand for."""

from collections.abc import Container, Sequence
from contextlib import ExitStack
from functools import partial
from threading import Event
from typing import NamedTuple, Self, cast

from ndwire.ops.spec import Form, invalid
from ndwire.v1 import tensor_pb2
from ndwire.v1.profile_pb2 import ProfileTag
from ndwire.wire import tensors as wire
from ndwire.wire.chunks import pieces
from ndwire_server.base.context import RunContext
from ndwire_server.base.tensor import Tensor
from ndwire_server.functions.registry import Functions
from ndwire_server.rpc.context import RpcContext
from ndwire_server.scheduler.scheduler import Scheduler
from ndwire_server.sessions.profiles import Profiles
from ndwire_server.sessions.registry import Sessions
from ndwire_server.sessions.session import Session
from ndwire_server.storage.blobs import Blob, Blobs
from ndwire_server.storage.lazy import LazyTensor
from ndwire_server.storage.mounts.mounts import Mounts
from ndwire_server.storage.mounts.tensors import MountedTensor
from ndwire_server.storage.names import Names


class Resources(NamedTuple):
    """What the services have in common."""

    scheduler: Scheduler
    sessions: Sessions
    blobs: Blobs
    names: Names
    functions: Functions
    mounts: Mounts
    profiles: Profiles
    memory_wait_seconds: float

    def file(self, message: tensor_pb2.FileTensor, context: RunContext) -> MountedTensor:
        return MountedTensor(message, self.mounts, self.blobs.cache, context)


def _pinned(sessions: Sequence[Session], waiting: Container[Event]) -> list[Tensor]:
    return [tensor for session in sessions for tensor in session.pinned(waiting)]


class Operands:
    """Finds one request's operands. The sessions that it names stay open until this is left."""

    def __init__(self, resources: Resources, rpc: RpcContext) -> None:
        self.resources = resources
        self.rpc = rpc
        self.tenant = rpc.tenant
        self.context = rpc.run_context(resources.memory_wait_seconds)
        self._in_use: ExitStack | None = None
        self._sessions: tuple[Session, ...] = ()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *failure: object) -> None:
        if self._in_use:
            self._in_use.close()

    def session(self, session_id: str) -> Session:
        """Finds one of the tenant's sessions, and keeps it open for this request."""
        self._in_use = in_use = self._in_use or ExitStack()
        session = in_use.enter_context(self.resources.sessions.use(self.tenant, session_id))
        session.calls.add(self.context.cancelled)
        in_use.callback(session.calls.discard, self.context.cancelled)
        if session not in self._sessions:
            self._sessions += (session,)
            self.context = self.context._replace(holding=partial(_pinned, self._sessions))
        return session

    def profile(self, tag: ProfileTag) -> None:
        """Measures the rest of this request for one of the tenant's profiles, if that is open."""
        if profiled := self.resources.profiles.find(self.tenant, tag):
            self._in_use = in_use = self._in_use or ExitStack()
            in_use.enter_context(profiled.whole(self.context.timing))

    def tensor(self, message: tensor_pb2.Operand) -> Tensor:
        """Returns an operand's tensor, loading it if it is on disk."""
        return self.opened(self.find(message))

    def opened(self, found: Tensor | LazyTensor) -> Tensor:
        tensor = self.resources.scheduler.open(found, self.context)
        if tensor is not found:
            self.context = self.context.also_holding([tensor])
        return tensor

    def argument(self, operand: tensor_pb2.Operand) -> tuple[Form, Tensor | None]:
        """Returns an operand's form, and its tensor unless it is only a spec."""
        source = operand.WhichOneof("source")
        if source == "spec":
            return wire.decode_spec(operand.spec).form, None
        tensor = self.tensor(operand)
        return (tensor.array.dtype, tensor.array.shape, source == "scalar"), tensor

    def blob(self, message: tensor_pb2.Operand) -> Blob:
        """Returns an operand as a blob of the tenant's own, writing it to disk if need be."""
        return self.as_blob(self.find(message))

    def as_blob(self, found: Tensor | LazyTensor, like: Blob | None = None) -> Blob:
        """`like` is a blob of the tenant's, which is used again if it has the same elements."""
        scheduler, blobs = self.resources.scheduler, self.resources.blobs
        if isinstance(found, MountedTensor) and found.spec.nbytes > self._block_bytes:
            blocks = found.blocks(self.context, self._block_bytes)
            parts = (piece for block in blocks for piece in pieces(block))
            return blobs.sync(blobs.spool_pieces(found.spec, parts, self.tenant))
        if not isinstance(found, Blob):
            found = scheduler.open(found, self.context)
        blob = found if isinstance(found, Blob) else scheduler.blob_of(found)
        if blob and blob.owner in (None, self.tenant):
            return blobs.sync(blob)
        # What another tenant shares is copied, so that its owner can always free its own space.
        array = blob.peek() if blob else scheduler.to_host(cast(Tensor, found), self.context)
        return like if like and like.holds(array) else blobs.write(array, self.tenant)

    @property
    def _block_bytes(self) -> int:
        """How much of a file is read at once, to be copied to a blob."""
        memory = self.resources.scheduler.memory
        return min(memory.limit, memory.limit_of(self.tenant) or memory.limit) // 8

    def find(self, message: tensor_pb2.Operand) -> Tensor | LazyTensor:
        """Returns an operand as it is, in memory or on disk."""
        match message.WhichOneof("source"):
            case "tensor":
                return Tensor(wire.read_tensor(message.tensor))
            case "scalar":
                return Tensor(wire.read_scalar(message.scalar))
            case "handle":
                return self.session(message.handle.session_id).get(message.handle.id)
            case "stored":
                return self.resources.names.find(self.tenant, message.stored)[1]
            case "file":
                return self.resources.file(message.file, self.context)
        raise invalid(
            "set one of tensor, handle, stored, file, scalar and, where it is enough, spec"
        )
