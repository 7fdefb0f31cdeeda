"""`TensorService`. The contract of each method is in `protos/ndwire/v1/service.proto`."""

import itertools
import secrets
import sys
import time
from collections.abc import Iterator

from ndwire import __version__
from ndwire.errors import error
from ndwire.ops import CATALOGUE
from ndwire.v1 import catalogue_pb2, profile_pb2, server_pb2, session_pb2, stream_pb2, tensor_pb2
from ndwire.wire.services import FEATURE_LEVEL
from ndwire.wire.tensors import decode_spec, encode_spec, spec_of
from ndwire_server.base.context import RunContext
from ndwire_server.health import Health
from ndwire_server.rpc.context import RpcContext
from ndwire_server.rpc.describe import describe_op
from ndwire_server.rpc.operands import Resources
from ndwire_server.rpc.stream import SessionStream
from ndwire_server.rpc.work import Work
from ndwire_server.sessions.dataflow import Dataflow
from ndwire_server.sessions.session import Session as ClientSession


class TensorService:
    """Serves calls, graphs, sessions and transfers, and describes the server."""

    def __init__(self, resources: Resources, limits: server_pb2.Limits, health: Health) -> None:
        self.limits = limits
        self._resources, self._health = resources, health
        self._scheduler, self._sessions = resources.scheduler, resources.sessions
        self._dataflow = Dataflow(resources.scheduler, resources.memory_wait_seconds)
        self._id = secrets.token_hex(8)
        self._started = time.monotonic()

    def _run_context(self, rpc: RpcContext, session: ClientSession) -> RunContext:
        return rpc.run_context(self._resources.memory_wait_seconds)._replace(holding=session.pinned)

    def identify(self) -> tuple[str, float]:
        """The server's id, which is new at each start, and its uptime in seconds."""
        return self._id, time.monotonic() - self._started

    def Call(self, request: bytes, rpc: RpcContext) -> bytes:
        with Work(self._resources, rpc) as work:
            return work.call(request)

    def Run(self, request: bytes, rpc: RpcContext) -> bytes:
        with Work(self._resources, rpc) as work:
            return work.run(request)

    def OpenSession(
        self, request: session_pb2.OpenSessionRequest, rpc: RpcContext
    ) -> session_pb2.OpenSessionResponse:
        rpc.refuse_if_draining()
        session = self._sessions.open(rpc.tenant, request.lease_seconds)
        return session_pb2.OpenSessionResponse(
            session_id=session.id, lease_seconds=session.lease_seconds, feature_level=FEATURE_LEVEL
        )

    def RenewSession(
        self, request: session_pb2.RenewSessionRequest, rpc: RpcContext
    ) -> session_pb2.RenewSessionResponse:
        with self._sessions.use(rpc.tenant, request.session_id) as session:
            return session_pb2.RenewSessionResponse(lease_seconds=session.lease_seconds)

    def CloseSession(
        self, request: session_pb2.CloseSessionRequest, rpc: RpcContext
    ) -> session_pb2.CloseSessionResponse:
        self._sessions.close(rpc.tenant, request.session_id)
        return session_pb2.CloseSessionResponse()

    def Free(self, request: session_pb2.FreeRequest, rpc: RpcContext) -> session_pb2.FreeResponse:
        with self._sessions.use(rpc.tenant, request.session_id) as session:
            session.free(request.ids)
        return session_pb2.FreeResponse()

    def Session(self, stream: Iterator[bytes], rpc: RpcContext) -> None:
        requests = map(stream_pb2.SessionRequest.FromString, stream)
        first = next(requests, stream_pb2.SessionRequest())
        with self._sessions.use(rpc.tenant, first.session_id) as session:
            serving = SessionStream(session, self._dataflow, self._resources, rpc)
            if rpc.when_ended(serving.detach):
                serving.serve(itertools.chain([first], requests))

    def Upload(self, stream: Iterator[bytes], rpc: RpcContext) -> session_pb2.UploadResponse:
        first = session_pb2.UploadRequest.FromString(next(stream, b""))
        if not first.HasField("header"):
            raise error("BAD_MESSAGE", "an upload must start with a header")
        spec = decode_spec(first.header.spec)
        rpc.timing.subject = "", [spec]
        with self._sessions.use(rpc.tenant, first.header.session_id) as session:
            session.vacate(first.header.handle_id)
            what = f"an upload of {spec}"
            context = self._run_context(rpc, session)
            own = session.host_arrays()
            array = self._scheduler.memory.allocate(spec, what, context, own)
            rpc.fill(array, stream)
            key = session.hold(self._scheduler.hold(array, rpc.tenant), first.header.handle_id)
            handle = tensor_pb2.Handle(session_id=session.id, id=key)
        return session_pb2.UploadResponse(handle=handle)

    def Download(self, request: session_pb2.DownloadRequest, rpc: RpcContext) -> None:
        with self._sessions.use(rpc.tenant, request.handle.session_id) as session:
            context = self._run_context(rpc, session)
            tensor = self._scheduler.open(session.get(request.handle.id), context)
            spec = spec_of(tensor.array)
            rpc.timing.subject = "", [spec]
            array = self._scheduler.to_host(tensor, context)
            first = session_pb2.DownloadResponse(spec=encode_spec(spec))
            rpc.respond(first.SerializeToString())
            rpc.respond(array)

    def ListOps(
        self, request: catalogue_pb2.ListOpsRequest, rpc: RpcContext
    ) -> catalogue_pb2.ListOpsResponse:
        return catalogue_pb2.ListOpsResponse(ops=map(describe_op, CATALOGUE.values()))

    def ReadProfile(
        self, request: profile_pb2.ReadProfileRequest, rpc: RpcContext
    ) -> profile_pb2.ReadProfileResponse:
        return self._resources.profiles.read(rpc.tenant, request)

    def GetServerInfo(
        self, request: server_pb2.GetServerInfoRequest, rpc: RpcContext
    ) -> server_pb2.GetServerInfoResponse:
        limits, memory = server_pb2.Limits(), self._scheduler.memory.limit_of(rpc.tenant)
        limits.CopyFrom(self.limits)
        limits.memory_per_name_bytes = memory or 0
        loaded = [name for name in ("numpy", "scipy", "cupy", "grpc") if name in sys.modules]
        workers = self._scheduler.statuses()
        return server_pb2.GetServerInfoResponse(
            version=__version__,
            libraries={name: sys.modules[name].__version__ for name in loaded},
            workers=[server_pb2.WorkerInfo(**each._asdict()) for each in workers],
            problems={each.cause: str(each) for each in self._health.problems(workers)},
            limits=limits,
            uptime_seconds=time.monotonic() - self._started,
            server_id=self._id,
            sessions=len(self._sessions),
            disk_used_bytes=self._resources.blobs.used,
        )
