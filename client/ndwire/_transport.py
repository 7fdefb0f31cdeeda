"""RPCs, on a lane if one is ready and otherwise by gRPC, with their retries and their counts."""

import itertools
import math
import random
import threading
import time
import weakref
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any, TypeVar

import grpc
from google.protobuf.message import Message

from ndwire import errors
from ndwire._channel import Channel, invoke
from ndwire._credentials import Credentials
from ndwire._deadline import LONGEST_SECONDS, Deadline, check_timeout
from ndwire._info import Stats
from ndwire._lanes import Lanes, OpenLane
from ndwire.wire import chunks
from ndwire.wire.lane import MAX_FIRST_BYTES, METHODS, Broken, frame
from ndwire.wire.tensors import Array

Result = TypeVar("Result")
Reply = TypeVar("Reply", bound=Message)

DEFAULT_TIMEOUT = 30.0

# The waits between attempts. Together they outlast gRPC's own pause between reconnections.
_BACKOFF_SECONDS = (0.05, 0.1, 0.2, 0.4, 0.8)


def pause_after(refusal: errors.Error, otherwise: float) -> float:
    """No shorter than the server asks, and uneven, so that refused clients come back apart."""
    return max(otherwise, refusal.retry_after or 0) * random.uniform(1, 1.25)


class Transport:
    def __init__(
        self, address: str, timeout: float, shared_memory: bool, credentials: Credentials
    ) -> None:
        self.address = address
        self.timeout = check_timeout(timeout)
        self._channel = Channel(address, self.timeout, credentials)
        self.lanes = Lanes(self._channel, shared_memory)
        self._lock = threading.Lock()
        self._round_trips = self._sent = self._received = 0
        self._settings = address, timeout, shared_memory, credentials
        weakref.finalize(self, self.lanes.close)

    def __reduce__(self) -> tuple[Any, ...]:
        return Transport, self._settings

    def stats(self) -> Stats:
        with self._lock:
            return Stats(
                round_trips=self._round_trips, bytes_sent=self._sent, bytes_received=self._received
            )

    def close(self) -> None:
        self._channel.is_closed = True
        self.lanes.close()
        self._channel.close()

    def unary(self, name: str, request: Message, reply: type[Reply], deadline: Deadline) -> Reply:
        return reply.FromString(self.exchange(name, request.SerializeToString(), deadline))

    def exchange(self, name: str, request: bytes, deadline: Deadline) -> bytes:
        return self._retry(partial(self._unary, name, request, deadline), deadline)

    def remove(self, name: str, request: Message, reply: type[Message], existed: bool) -> bool:
        """Makes an RPC that removes something, and returns whether there was anything to remove.

        A repeat cannot tell if an earlier try removed it, so the caller says if it `existed` first.
        """
        deadline, may_be_done = Deadline(), False

        def attempt(is_repeat: bool) -> bytes:
            nonlocal may_be_done
            may_be_done = existed and is_repeat
            return self._unary(name, request.SerializeToString(), deadline, is_repeat)

        try:
            answer = reply.FromString(self._retry(attempt, deadline))
        except errors.NotFound:
            if may_be_done:
                return True
            raise
        return may_be_done or getattr(answer, "existed", True)

    def upload(self, header: bytes, array: Array, deadline: Deadline) -> bytes:
        def send(held: OpenLane, _: bytes) -> bytes:
            self._count(0, sum(held.lane.send_elements(array)), 0)
            return self.came(held.reply())

        def attempt(is_repeat: bool) -> bytes:
            if held := self.lanes.await_one(deadline):
                with suppress(Broken):
                    return self._by_lane(held, "Upload", header, deadline, is_repeat, send)
            method = self._method("Upload", "stream_unary", is_repeat or bool(held))
            messages = itertools.chain([header], chunks.frames(array))
            return self.came(invoke(method, map(self.went, messages), deadline))

        return self._retry(attempt, deadline)

    def download(self, request: bytes, array: Array, deadline: Deadline) -> None:
        """Fills the array. The first response only repeats its spec."""

        def receive(held: OpenLane, _: bytes) -> bytes:
            try:
                self._count(0, 0, sum(held.lane.receive_elements(array)))
            except errors.Error:
                raise Broken from None
            return held.reply()

        def attempt(is_repeat: bool) -> None:
            if held := self.lanes.await_one(deadline):
                with suppress(Broken):
                    self._by_lane(held, "Download", request, deadline, is_repeat, receive)
                    return
            method = self._method("Download", "unary_stream", is_repeat or bool(held))
            stream = method(self.went(request), timeout=deadline.for_grpc())
            try:
                with deadline.on_abort(stream.cancel):
                    chunks.fill(array, itertools.islice(map(self.came, stream), 1, None))
            finally:
                stream.cancel()

        self._retry(attempt, deadline)

    @contextmanager
    def converse(self, frames: Iterable[bytes]) -> Iterator[Any]:
        """One `Session` call, with no retry. Its frames are not counted."""
        try:
            yield self._method("Session", "stream_stream")(frames)
        except grpc.RpcError as cause:
            raise self._channel.translate(cause, Deadline()) from None
        except ValueError:
            raise errors.Cancelled("the client is closed") from None

    def count_round_trip(self) -> None:
        self._count(1, 0, 0)

    def check_process(self) -> None:
        """Call it before taking any lock, since a fork may have copied one that was held."""
        if self._channel.is_inherited:
            raise errors.Unavailable(
                "this client was in use before a fork, which a gRPC channel does not survive; "
                "call ndwire.connect in the child, or send it the client as an argument of a task"
            )

    def _unary(self, name: str, payload: bytes, deadline: Deadline, is_repeat: bool) -> bytes:
        suits_lane = name in METHODS and len(payload) <= MAX_FIRST_BYTES
        if suits_lane and (held := self.lanes.take()):
            try:
                return self._by_lane(held, name, payload, deadline, is_repeat)
            except Broken:
                is_repeat = True
        method = self._method(name, "unary_unary", is_repeat)
        reply = self.came(invoke(method, self.went(payload), deadline))
        # A client that makes one call has no use for a lane.
        if suits_lane and self._round_trips > 1:
            self.lanes.grow()
        return reply

    def _by_lane(
        self,
        held: OpenLane,
        name: str,
        request: bytes,
        deadline: Deadline,
        is_repeat: bool,
        go_on: Callable[[OpenLane, bytes], bytes] | None = None,
    ) -> bytes:
        """The RPC's first response, or what `go_on` makes of it. `Broken` asks for another try."""
        lane, seconds, reply, is_sound = held.lane, deadline.left, b"", False
        try:
            with deadline.on_abort(held.close):
                lane.allow(seconds if seconds <= LONGEST_SECONDS else math.inf)
                lane.write(frame(METHODS[name], request, is_repeat, seconds))
                reply = held.reply()
                result, is_sound = go_on(held, reply) if go_on else reply, True
            return result
        except errors.Error:
            is_sound = True
            raise
        except Broken:
            self.lanes.explain(held, deadline)
            raise
        finally:
            if is_sound:
                self.lanes.give_back(held)
            else:
                held.close()
            self._count(1, len(request), len(reply))

    def went(self, message: bytes) -> bytes:
        self._count(0, len(message), 0)
        return message

    def came(self, message: bytes) -> bytes:
        self._count(0, 0, len(message))
        return message

    def _count(self, round_trips: int, sent: int, received: int) -> None:
        with self._lock:
            self._round_trips += round_trips
            self._sent += sent
            self._received += received

    def _method(self, name: str, shape: str, is_repeat: bool = False) -> Any:
        method = self._channel.method(name, shape, is_repeat)
        self.count_round_trip()
        return method

    def _retry(self, attempt: Callable[[bool], Result], deadline: Deadline) -> Result:
        """Every RPC is safe to repeat, so it is while the server is away or busy."""
        self.check_process()
        began, pauses = time.monotonic(), iter(_BACKOFF_SECONDS)
        for tried in itertools.count():
            try:
                return attempt(bool(tried))
            except grpc.RpcError as cause:
                # A future raises itself, and that cycle would keep the callers' arrays alive.
                failure = self._channel.translate(cause.with_traceback(None), deadline)
            except errors.Error as cause:
                failure = errors.within("", cause)
            except ValueError:
                # gRPC's word for a channel that another thread has just closed.
                if not self._channel.is_closed:
                    raise
                failure = errors.Cancelled("the client is closed")
            deadline.check_abort()
            pause = math.inf
            is_away = failure.reason in (None, "SHUTTING_DOWN")
            if is_away and isinstance(failure, errors.Unavailable):
                pause = pause_after(failure, next(pauses, math.inf))
            elif failure.reason == "SERVER_BUSY" and time.monotonic() - began < self.timeout:
                pause = pause_after(
                    failure, _BACKOFF_SECONDS[min(tried, len(_BACKOFF_SECONDS) - 1)]
                )
            if pause >= deadline.left:
                break
            time.sleep(pause)
        try:
            raise failure
        finally:
            # Its traceback holds this frame, which would make the same kind of cycle.
            del failure
