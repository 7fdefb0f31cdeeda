"""A client's RPCs, each on the best carrier that will take it, with their retries and counts."""

import weakref
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import Any, TypeVar

from google.protobuf.message import Message

from ndwire._deadline import Deadline, check_timeout
from ndwire._request_context import current_headers
from ndwire._transport.affinity import Affinity
from ndwire._transport.carrier import Carrier, CarrierProvider, Duplex, Refused, Rpc
from ndwire._transport.channel import Channel
from ndwire._transport.credentials import Credentials
from ndwire._transport.grpc_carrier import GrpcCarrier
from ndwire._transport.probe import Probe
from ndwire._transport.retry import RECONNECT_SECONDS, Result, RetryBudget, Transient, retry
from ndwire._transport.sockets import SocketLanes
from ndwire._transport.traffic import Traffic
from ndwire._transport.tunnels import Tunnels
from ndwire.errors import Error, NotFound, Unavailable
from ndwire.v1.server_pb2 import GetServerInfoResponse
from ndwire.wire.pipes import Broken
from ndwire.wire.tensors import Array

Reply = TypeVar("Reply", bound=Message)

DEFAULT_TIMEOUT = 30.0

_CLOSE_SECONDS = 0.5
# A profile's own reads are not the program's traffic.
_UNCOUNTED = "ReadProfile"
_PROBE_SECONDS = 2.0


def _close_lanes(channel: Channel, providers: Iterable[CarrierProvider]) -> None:
    """Closes the lanes and tunnels, unless they belong to the parent of this forked process."""
    if not channel.is_inherited:
        for provider in providers:
            provider.close()


class Transport:
    """Makes a client's RPCs. It picks a carrier for each, retries it, and counts its traffic."""

    def __init__(
        self, address: str, timeout: float, shared_memory: bool, credentials: Credentials
    ) -> None:
        self.address = address
        self.timeout = check_timeout(timeout)
        self.traffic = Traffic()
        self.probe: Probe | None = None
        """Set while a profile is being taken."""
        self._channel = channel = Channel(address, self.timeout, credentials)
        self._affinity = Affinity(address)
        self._grpc = GrpcCarrier(channel)
        self._tunnels = Tunnels(channel, self._affinity, self.traffic)
        self._sockets = SocketLanes(channel, (self._tunnels, self._grpc), shared_memory)
        self._providers = self._sockets, self._tunnels, self._grpc
        """The providers of carriers, fastest first."""
        self._budget: RetryBudget = {
            Transient.UNREACHABLE: RECONNECT_SECONDS,
            Transient.BUSY: self.timeout,
        }
        self._settings = address, timeout, shared_memory, credentials
        self._close_lanes = weakref.finalize(self, _close_lanes, channel, self._providers[:-1])
        # Sessions are closed at the interpreter's exit, which needs a lane.
        self._close_lanes.atexit = False

    def __reduce__(self) -> tuple[Any, ...]:
        return Transport, self._settings

    def close(self) -> None:
        self._channel.is_closed = True
        self._close_lanes()
        if not self._channel.is_inherited:
            self._tunnels.await_closed(_CLOSE_SECONDS)
        self._grpc.close()

    def check_process(self) -> None:
        """Raises if this client was inherited through a fork after it had connected.

        Call it before taking any lock, since the fork may have copied one that was held.
        """
        if self._channel.is_inherited:
            raise Unavailable(
                "this client was in use before a fork, which a gRPC channel does not survive; "
                "call ndwire.connect in the child, or send it the client as an argument of a task"
            )

    def unary(self, name: str, request: Message, reply: type[Reply], deadline: Deadline) -> Reply:
        """Makes a unary RPC, and parses its response as a `reply`."""
        return reply.FromString(self.exchange(name, request.SerializeToString(), deadline))

    def exchange(self, name: str, request: bytes, deadline: Deadline) -> bytes:
        """Makes a unary RPC of serialised messages."""
        return self._perform(Rpc(name, request, deadline), lambda carrier, rpc: carrier.unary(rpc))

    def remove(self, name: str, request: Message, reply: type[Message], existed: bool) -> bool:
        """Makes an RPC that removes something, and returns whether there was anything to remove.

        A retry finds nothing if an earlier try succeeded but its response was lost. So the caller
        checks first, and passes whether the thing `existed`.
        """
        may_be_done = False

        def use(carrier: Carrier, rpc: Rpc) -> bytes:
            nonlocal may_be_done
            may_be_done = existed and rpc.is_repeat
            return carrier.unary(rpc)

        try:
            answer = self._perform(Rpc(name, request.SerializeToString(), Deadline()), use)
        except NotFound:
            if may_be_done:
                return True
            raise
        return may_be_done or getattr(reply.FromString(answer), "existed", True)

    def upload(self, header: bytes, array: Array, deadline: Deadline) -> bytes:
        """Makes an `Upload` RPC of the array's elements, and returns its serialised response."""

        def use(carrier: Carrier, rpc: Rpc) -> bytes:
            return carrier.upload(rpc, array, lambda size: self.traffic.count(sent=size))

        return self._perform(Rpc("Upload", header, deadline), use, sent=array.nbytes)

    def download(self, request: bytes, array: Array, deadline: Deadline) -> None:
        """Makes a `Download` RPC, and writes the elements into the array."""

        def use(carrier: Carrier, rpc: Rpc) -> bytes:
            return carrier.download(rpc, array, lambda size: self.traffic.count(received=size))

        self._perform(Rpc("Download", request, deadline), use, received=array.nbytes)

    def stream(
        self, name: str, request: bytes, read: Callable[[Iterator[bytes]], Result]
    ) -> Result:
        """Makes an RPC with a stream of responses. Each try calls `read` from the first of them."""
        results: list[Result] = []

        def count(response: bytes) -> bytes:
            self.traffic.count(received=len(response))
            return response

        def use(carrier: Carrier, rpc: Rpc) -> bytes:
            carrier.stream(rpc, lambda responses: results.append(read(map(count, responses))))
            return b""

        self._perform(Rpc(name, request, Deadline()), use)
        return results[-1]

    def open_session_stream(self, first: bytes) -> Duplex:
        """Starts one `Session` RPC, with no retry. Its later messages are not counted."""
        rpc = Rpc("Session", first, Deadline())
        return self._attempt(rpc, lambda carrier, rpc: carrier.open_duplex(rpc))

    def explain(self, failure: Error) -> Error:
        """Rewords a "not found" error if the thing may be on another server at this address."""
        return self._affinity.explain(failure, self._probe) or failure

    def _probe(self) -> None:
        """Asks which server is at the address, over plain gRPC so that a proxy may pick any."""
        reply = self._grpc.unary(Rpc("GetServerInfo", b"", Deadline(_PROBE_SECONDS)))
        if (info := GetServerInfoResponse.FromString(reply)).server_id:
            self._affinity.observe(info.server_id, info.uptime_seconds)

    def _perform(
        self, rpc: Rpc, use: Callable[[Carrier, Rpc], bytes], sent: int = 0, received: int = 0
    ) -> bytes:
        """Makes an RPC with `use`, and retries it while the server is unreachable or busy.

        Every RPC of the protocol is safe to repeat. `sent` and `received` are the bytes of the
        elements that it moves outside its messages.
        """
        self.check_process()
        rpc.headers = current_headers()
        try:
            if (probe := self.probe) and rpc.method != _UNCOUNTED:
                with probe.span("wait", rpc.method) as span:
                    span.round_trips, span.sent = 1, len(rpc.request) + sent
                    reply = retry(partial(self._attempt, rpc, use), self._budget, rpc.deadline)
                    span.received = len(reply) + received
                    return reply
            return retry(partial(self._attempt, rpc, use), self._budget, rpc.deadline)
        except NotFound as failure:
            if better := self._affinity.explain(failure, self._probe):
                raise better from None
            raise

    def _attempt(self, rpc: Rpc, use: Callable[[Carrier, Rpc], Result]) -> Result:
        """Makes one try, on the first carrier that takes the RPC and does not break."""
        for provider in self._providers:
            if carrier := provider.acquire(rpc):
                tries, received = 1, 0
                try:
                    result = use(carrier, rpc)
                    received = len(result) if isinstance(result, bytes) else 0
                    return result
                except Refused:
                    tries = 0
                except Broken:
                    continue
                finally:
                    rpc.is_repeat = rpc.is_repeat or bool(tries)
                    if rpc.method != _UNCOUNTED:
                        self.traffic.count(tries, tries * len(rpc.request), received)
        raise AssertionError("plain gRPC takes every RPC")
